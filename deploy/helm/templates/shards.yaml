{{- if .Values.replica.spanning.enabled }}
{{- range $rank := until (int .Values.replica.shards) }}
{{- with $ }}
---
# A StatefulSet for each rank, so that a scheduler finds its shards by its own ordinal.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-rank{{ $rank }}
spec:
  replicas: {{ .Values.replica.count }}
  serviceName: {{ .Release.Name }}-shards
  podManagementPolicy: Parallel
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {{- include "phalanx.labels" (list . "shard") | nindent 6 }}
      phalanx/rank: "{{ $rank }}"
  template:
    metadata:
      labels: {{- include "phalanx.labels" (list . "shard") | nindent 8 }}
        phalanx/rank: "{{ $rank }}"
    spec:
      {{- include "phalanx.pod" . | nindent 6 }}
      {{- include "phalanx.ownNode" . | nindent 6 }}
      {{- include "phalanx.shardNodes" . | nindent 6 }}
      # The sleep before SIGTERM, and the 30 s that the group then has to go on without this shard.
      terminationGracePeriodSeconds: {{ add (include "phalanx.schedulerGrace" .) 35 }}
      containers:
        - name: shard
          image: {{ include "phalanx.image" (list . .Values.replica.device) }}
          args: [shard]
          env:
            - {name: PHALANX_SHARD_SECRET_FILE, value: /run/phalanx/shard-secret}
            {{- include "phalanx.modelEnv" . | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 50061}
          # A shard leaves its group at SIGTERM, so it gets none until a scheduler deleted with it has gone.
          lifecycle:
            preStop:
              sleep: {seconds: {{ include "phalanx.schedulerGrace" . }}}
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
          {{- include "phalanx.container" . | nindent 10 }}
          {{- include "phalanx.shardResources" (list . 1) | nindent 10 }}
          volumeMounts: {{- include "phalanx.shardMounts" . | nindent 12 }}
      volumes:
        {{- include "phalanx.secretVolume" (list . "shard-secret") | nindent 8 }}
        {{- include "phalanx.shardVolumes" . | nindent 8 }}
{{- end }}
{{- end }}
{{- end }}
