# Two replicas, each a scheduler and two GPU shards. A replica is the pods that share an ordinal.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - scheduler.yaml
  - shards.yaml
  - services.yaml
  - disruption-budget.yaml
  - network-policy.yaml
# No images are published: build them, push them, and name them here.
images:
  - name: phalanx-scheduler
    newName: registry.example.com/phalanx-scheduler
    newTag: 0.1.0
  - name: phalanx-cuda
    newName: registry.example.com/phalanx-cuda
    newTag: 0.1.0
