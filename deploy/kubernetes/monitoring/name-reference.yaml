# A generated Secret's name ends in a hash, which kustomize adds only where it is told that a Secret is named.
nameReference:
  - kind: Secret
    fieldSpecs:
      - kind: PodMonitor
        path: spec/podMetricsEndpoints/authorization/credentials/name
