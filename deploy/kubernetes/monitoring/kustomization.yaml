# Has the Prometheus Operator scrape the gateway, with the RG_METRICS_KEY of its Secret.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - pod-monitor.yaml
configurations:
  - name-reference.yaml
