# Made from deploy/helm by scripts/render-kubernetes. Edit your own copy freely.
---
# One budget for schedulers and shards, because the loss of any stops its replica. A budget for each kind would let a
# scheduler of one replica and a shard of another go together. After an eviction the scheduler is not ready until its
# replica serves again, which holds back the next.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: phalanx
spec:
  # All pods but one. A budget that spans several workloads must give this as a number.
  minAvailable: 5
  selector:
    matchLabels:
      app.kubernetes.io/name: "phalanx"
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [scheduler, shard]}
