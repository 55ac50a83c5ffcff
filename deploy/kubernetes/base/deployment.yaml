apiVersion: apps/v1
kind: Deployment
metadata:
  name: responses-gateway
spec:
  # No `replicas`: the autoscaler owns that number, and each apply would reset it.
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 25%
  template:
    spec:
      # RG_DRAIN_DELAY + RG_DRAIN_TIMEOUT + 10
      terminationGracePeriodSeconds: 140
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: responses-gateway
      containers:
        - name: gateway
          image: responses-gateway:0.1.0
          ports:
            - name: http
              containerPort: 8088
          envFrom:
            - configMapRef:
                name: responses-gateway
            - secretRef:
                name: responses-gateway
          env:
            # Named here so that a pod without it does not start, each with a private store of its own.
            - name: RG_STORE
              valueFrom:
                secretKeyRef:
                  name: responses-gateway
                  key: RG_STORE
            # Time for the Service and the ingress to stop sending requests to a pod that is leaving.
            - name: RG_DRAIN_DELAY
              value: "10"
            - name: RG_DRAIN_TIMEOUT
              value: "120"
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            # One worker uses one core at most, so a CPU limit would only add throttling.
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 256Mi}
