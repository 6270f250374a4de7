apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: phalanx-scheduler
spec:
  replicas: 2
  serviceName: phalanx-schedulers
  podManagementPolicy: Parallel
  # The sets would roll independently, taking both replicas down at once, and a shard refuses another version.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: phalanx
      app.kubernetes.io/component: scheduler
  template:
    metadata:
      labels: *labels
    spec:
      # A Service called phalanx would otherwise set PHALANX_PORT and its like, which are our flags.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The drain's delay and timeout, and time to stop.
      terminationGracePeriodSeconds: 80
      # One pod to a node, so that the loss of a node costs one replica.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: phalanx}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: phalanx-scheduler
          args:
            - scheduler
            - Qwen/Qwen2.5-7B-Instruct
            - --shards=phalanx-rank0-$(REPLICA).phalanx-shards:50061,phalanx-rank1-$(REPLICA).phalanx-shards:50061
            - --device=cuda
            # While a shard's pod is away, the other serves alone.
            - --min-shards=1
            # Requests keep coming until every node has seen that this pod is going.
            - --drain-delay=10
            - --drain-timeout=60
            # A shard on a new node has an image and a model to download.
            - --start-timeout=900
            - --recovery-timeout=900
          env:
            - name: REPLICA
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - {name: HOME, value: /tmp}
            - {name: PHALANX_SHARD_SECRET_FILE, value: /run/phalanx/shard-secret}
            # A file, so that a key is revoked without a restart.
            - {name: PHALANX_API_KEY_FILE, value: /run/phalanx/api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: phalanx, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          # Not readiness: a scheduler may wait long for its shards, and a restart would not bring them sooner.
          startupProbe:
            grpc: {port: 50051, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          # Off while loading, recovering and draining.
          readinessProbe:
            grpc: {port: 50051}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 1
          livenessProbe:
            grpc: {port: 50051, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
            # A frozen scheduler cannot drain.
            terminationGracePeriodSeconds: 5
          resources:
            requests: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secret, mountPath: /run/phalanx, readOnly: true}
            - {name: models, mountPath: /models}
            - {name: crashes, mountPath: /crashes}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: secret
          secret:
            secretName: phalanx
            items: [{key: shard-secret, path: shard-secret}, {key: api-key, path: api-key}]
        - {name: models, emptyDir: {}}
        - {name: crashes, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
