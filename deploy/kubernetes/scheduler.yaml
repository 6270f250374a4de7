# Made from deploy/helm by scripts/render-kubernetes. Edit your own copy freely.
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: phalanx-scheduler
spec:
  replicas: 2
  serviceName: phalanx-schedulers
  podManagementPolicy: Parallel
  # The sets would roll independently, taking all replicas down at once, and a shard refuses another version.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      app.kubernetes.io/name: "phalanx"
      app.kubernetes.io/component: scheduler
  template:
    metadata:
      labels:
        app.kubernetes.io/name: "phalanx"
        app.kubernetes.io/component: scheduler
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
      # The drain's delay and timeout, and time to stop.
      terminationGracePeriodSeconds: 80
      containers:
        - name: scheduler
          image: phalanx-scheduler
          args:
            - scheduler
            - "Qwen/Qwen2.5-7B-Instruct"
            - --shards=phalanx-rank0-$(REPLICA).phalanx-shards:50061,phalanx-rank1-$(REPLICA).phalanx-shards:50061
            - --device=cuda
            # While a shard is away, the others serve, if the model fits them.
            - --min-shards=1
            - --drain-delay=10
            - --drain-timeout=60
            # A shard on a new node has an image and a model to download.
            - --start-timeout=900
            - --recovery-timeout=900
          env:
            - name: REPLICA
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - {name: PHALANX_SHARD_SECRET_FILE, value: /run/phalanx/shard-secret}
            # A file, so that a key is revoked without a restart.
            - {name: PHALANX_API_KEY_FILE, value: /run/phalanx/api-key}
            - name: PHALANX_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: phalanx, key: admin-key, optional: true}
            - {name: HOME, value: /tmp}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: phalanx, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          # Not readiness: a start may wait long for other pods or for a download, and a restart would not hasten them.
          startupProbe:
            grpc: {port: 50051, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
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
            # A frozen process cannot drain.
            terminationGracePeriodSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests:
              cpu: "2"
              memory: 2Gi
          volumeMounts:
            - {name: secret, mountPath: /run/phalanx, readOnly: true}
            - {name: models, mountPath: /models}
            - {name: crashes, mountPath: /crashes}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: secret
          secret:
            secretName: phalanx
            items:
              - {key: api-key, path: api-key}
              - {key: shard-secret, path: shard-secret}
        - {name: models, emptyDir: {}}
        - {name: crashes, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
