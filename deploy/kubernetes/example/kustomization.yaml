# A whole deployment. Set the image, the engines and ingress.yaml's host; run ./make-secrets; `kubectl apply -k .`
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: responses-gateway
resources:
  - namespace.yaml
  - ../base
  - ../redis
  - ingress.yaml
# With the Prometheus Operator, uncomment these lines. Without it, see deploy/monitoring/prometheus-kubernetes.yml.
#components:
#  - ../monitoring
images:
  - name: responses-gateway
    newName: registry.example.com/responses-gateway
# A generated name ends in a hash of the content, so a changed setting or key rolls the pods.
configMapGenerator:
  - name: responses-gateway
    literals:
      # A headless Service: the gateway must see each engine to keep a conversation on one.
      - RG_UPSTREAM=dns+http://vllm.inference.svc.cluster.local:8000
secretGenerator:
  - name: responses-gateway
    envs: [gateway.env]
  - name: responses-gateway-redis
    envs: [redis.env]
