apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: responses-gateway-redis
spec:
  serviceName: responses-gateway-redis
  template:
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: redis
          image: redis:8.12.0-alpine
          command: [redis-server]
          args: [
            --requirepass, "$(REDISCLI_AUTH)",
            --appendonly, "yes",
            --maxmemory, 2gb,
            --maxmemory-policy, noeviction,
          ]
          workingDir: /data
          env:
            # The name that redis-cli reads, in the probe and under `kubectl exec`.
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef:
                  name: responses-gateway-redis
                  key: REDIS_PASSWORD
          ports:
            - name: redis
              containerPort: 6379
          readinessProbe:
            exec:
              command: [redis-cli, -e, ping]
            periodSeconds: 2
            timeoutSeconds: 3
          resources:
            # Twice maxmemory: Redis forks to rewrite its file.
            requests: {cpu: 500m, memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 16Gi}
