apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [worker.yaml, registry.yaml, redis.yaml]
# Its name follows its content, so a changed setting rolls the workers.
configMapGenerator:
  - name: memetag
    envs: [memetag.env]
