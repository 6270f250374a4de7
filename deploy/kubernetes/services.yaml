# Made from deploy/helm by scripts/render-kubernetes. Edit your own copy freely.
---
apiVersion: v1
kind: Service
metadata:
  name: phalanx
spec:
  selector:
    app.kubernetes.io/name: "phalanx"
    app.kubernetes.io/component: scheduler
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
# For calls with the admin key. A sleeping server is not ready, so the Service above could not wake it.
apiVersion: v1
kind: Service
metadata:
  name: phalanx-admin
spec:
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: "phalanx"
    app.kubernetes.io/component: scheduler
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
# For gRPC clients that balance each call: the Service above balances only connections.
apiVersion: v1
kind: Service
metadata:
  name: phalanx-schedulers
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: "phalanx"
    app.kubernetes.io/component: scheduler
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
apiVersion: v1
kind: Service
metadata:
  name: phalanx-shards
spec:
  clusterIP: None
  # A deleted shard lingers for its scheduler's drain, over the connections that it has. With a name, it would be
  # taken by the next scheduler, which would turn ready and then lose it.
  publishNotReadyAddresses: false
  selector:
    app.kubernetes.io/name: "phalanx"
    app.kubernetes.io/component: shard
  ports:
    - {name: grpc, port: 50061, targetPort: grpc}
