# A StatefulSet for each rank, so that a scheduler finds its shards by its own ordinal.
apiVersion: v1
kind: List
items:
  - apiVersion: apps/v1
    kind: StatefulSet
    metadata:
      name: phalanx-rank0
    spec:
      replicas: 2
      serviceName: phalanx-shards
      podManagementPolicy: Parallel
      updateStrategy: {type: OnDelete}
      selector:
        matchLabels: &rank0
          app.kubernetes.io/name: phalanx
          app.kubernetes.io/component: shard
          phalanx/rank: "0"
      template:
        metadata:
          labels: *rank0
        spec: &pod
          enableServiceLinks: false
          automountServiceAccountToken: false
          # The sleep before SIGTERM, and the 30 s that the group then has to go on without this shard.
          terminationGracePeriodSeconds: 115
          affinity:
            podAntiAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - topologyKey: kubernetes.io/hostname
                  labelSelector:
                    matchLabels: {app.kubernetes.io/name: phalanx}
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            fsGroup: 10001
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: shard
              image: phalanx-cuda
              args: [shard]
              env:
                - {name: HOME, value: /tmp}
                - {name: PHALANX_SHARD_SECRET_FILE, value: /run/phalanx/shard-secret}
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
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {nvidia.com/gpu: 1}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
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
                items: [{key: shard-secret, path: shard-secret}]
            - {name: models, emptyDir: {}}
            - {name: kernels, emptyDir: {}}
            # NCCL asks for 1 GB, and a container has 64 MB.
            - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
            - {name: tmp, emptyDir: {}}

  - apiVersion: apps/v1
    kind: StatefulSet
    metadata:
      name: phalanx-rank1
    spec:
      replicas: 2
      serviceName: phalanx-shards
      podManagementPolicy: Parallel
      updateStrategy: {type: OnDelete}
      selector:
        matchLabels: &rank1
          app.kubernetes.io/name: phalanx
          app.kubernetes.io/component: shard
          phalanx/rank: "1"
      template:
        metadata:
          labels: *rank1
        spec: *pod
