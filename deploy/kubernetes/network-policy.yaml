# Made from deploy/helm by scripts/render-kubernetes. Edit your own copy freely.
---
# NCCL listens on ports of its own choosing, with no authentication, so only other shards may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: phalanx-shards
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: "phalanx"
      app.kubernetes.io/component: shard
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: "phalanx"
              app.kubernetes.io/component: shard
    - ports: [{port: 50061}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: "phalanx"
              app.kubernetes.io/component: scheduler
