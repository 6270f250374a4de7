# Made from deploy/helm by scripts/render-kubernetes. Edit your own copy freely.
---
# A StatefulSet for each rank, so that a scheduler finds its shards by its own ordinal.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: phalanx-rank0
spec:
  replicas: 2
  serviceName: phalanx-shards
  podManagementPolicy: Parallel
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      app.kubernetes.io/name: "phalanx"
      app.kubernetes.io/component: shard
      phalanx/rank: "0"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: "phalanx"
        app.kubernetes.io/component: shard
        phalanx/rank: "0"
    spec:
      # A Service called phalanx would otherwise set PHALANX_PORT and its like, which are our flags.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: "phalanx"
                matchExpressions:
                  - {key: app.kubernetes.io/component, operator: In, values: [scheduler, shard]}
      nodeSelector: {}
      tolerations:
        - effect: NoSchedule
          key: nvidia.com/gpu
          operator: Exists
      # The sleep before SIGTERM, and the 30 s that the group then has to go on without this shard.
      terminationGracePeriodSeconds: 115
      containers:
        - name: shard
          image: phalanx-cuda
          args: [shard]
          env:
            - {name: PHALANX_SHARD_SECRET_FILE, value: /run/phalanx/shard-secret}
            - {name: HOME, value: /tmp}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: phalanx, key: hf-token, optional: true}
          ports:
            - {name: grpc, containerPort: 50061}
          # A shard leaves its group at SIGTERM, so it gets none until a scheduler deleted with it has gone.
          lifecycle:
            preStop:
              sleep: {seconds: 80}
          # A shard's port has TLS, which a kubelet's gRPC probes lack.
          startupProbe:
            tcpSocket: {port: 50061}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          # This decides only whether the shard's name resolves, which it must while a worker is being replaced.
          # Whether the replica can serve shows in the scheduler's readiness.
          readinessProbe:
            tcpSocket: {port: 50061}
            periodSeconds: 2
            timeoutSeconds: 2
          # Only for the service: it replaces a dead or stuck worker itself.
          livenessProbe:
            exec: {command: [phalanx, health, --live, "--address=127.0.0.1:50061"]}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
            # A frozen shard has no drain to wait for.
            terminationGracePeriodSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            limits:
              nvidia.com/gpu: 1
            requests:
              cpu: "4"
              memory: 16Gi
          volumeMounts:
            - {name: secret, mountPath: /run/phalanx, readOnly: true}
            - {name: models, mountPath: /models}
            - {name: kernels, mountPath: /kernels}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: secret
          secret:
            secretName: phalanx
            items:
              - {key: shard-secret, path: shard-secret}
        - {name: models, emptyDir: {}}
        - {name: kernels, emptyDir: {}}
        # NCCL asks for 1 GB, and a container has 64 MB.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
        - {name: tmp, emptyDir: {}}
---
# A StatefulSet for each rank, so that a scheduler finds its shards by its own ordinal.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: phalanx-rank1
spec:
  replicas: 2
  serviceName: phalanx-shards
  podManagementPolicy: Parallel
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      app.kubernetes.io/name: "phalanx"
      app.kubernetes.io/component: shard
      phalanx/rank: "1"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: "phalanx"
        app.kubernetes.io/component: shard
        phalanx/rank: "1"
    spec:
      # A Service called phalanx would otherwise set PHALANX_PORT and its like, which are our flags.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: "phalanx"
                matchExpressions:
                  - {key: app.kubernetes.io/component, operator: In, values: [scheduler, shard]}
      nodeSelector: {}
      tolerations:
        - effect: NoSchedule
          key: nvidia.com/gpu
          operator: Exists
      # The sleep before SIGTERM, and the 30 s that the group then has to go on without this shard.
      terminationGracePeriodSeconds: 115
      containers:
        - name: shard
          image: phalanx-cuda
          args: [shard]
          env:
            - {name: PHALANX_SHARD_SECRET_FILE, value: /run/phalanx/shard-secret}
            - {name: HOME, value: /tmp}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: phalanx, key: hf-token, optional: true}
          ports:
            - {name: grpc, containerPort: 50061}
          # A shard leaves its group at SIGTERM, so it gets none until a scheduler deleted with it has gone.
          lifecycle:
            preStop:
              sleep: {seconds: 80}
          # A shard's port has TLS, which a kubelet's gRPC probes lack.
          startupProbe:
            tcpSocket: {port: 50061}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          # This decides only whether the shard's name resolves, which it must while a worker is being replaced.
          # Whether the replica can serve shows in the scheduler's readiness.
          readinessProbe:
            tcpSocket: {port: 50061}
            periodSeconds: 2
            timeoutSeconds: 2
          # Only for the service: it replaces a dead or stuck worker itself.
          livenessProbe:
            exec: {command: [phalanx, health, --live, "--address=127.0.0.1:50061"]}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
            # A frozen shard has no drain to wait for.
            terminationGracePeriodSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            limits:
              nvidia.com/gpu: 1
            requests:
              cpu: "4"
              memory: 16Gi
          volumeMounts:
            - {name: secret, mountPath: /run/phalanx, readOnly: true}
            - {name: models, mountPath: /models}
            - {name: kernels, mountPath: /kernels}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: secret
          secret:
            secretName: phalanx
            items:
              - {key: shard-secret, path: shard-secret}
        - {name: models, emptyDir: {}}
        - {name: kernels, emptyDir: {}}
        # NCCL asks for 1 GB, and a container has 64 MB.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
        - {name: tmp, emptyDir: {}}
