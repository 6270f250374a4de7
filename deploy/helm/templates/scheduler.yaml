{{- if .Values.replica.spanning.enabled }}
{{- $shards := list }}
{{- range until (int .Values.replica.shards) }}
{{- $shards = append $shards (printf "%s-rank%d-$(REPLICA).%s-shards:50061" $.Release.Name . $.Release.Name) }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-scheduler
spec:
  replicas: {{ .Values.replica.count }}
  serviceName: {{ .Release.Name }}-schedulers
  podManagementPolicy: Parallel
  # The sets would roll independently, taking all replicas down at once, and a shard refuses another version.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {{- include "phalanx.labels" (list . "scheduler") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "phalanx.labels" (list . "scheduler") | nindent 8 }}
    spec:
      {{- include "phalanx.pod" . | nindent 6 }}
      {{- include "phalanx.ownNode" . | nindent 6 }}
      # The drain's delay and timeout, and time to stop.
      terminationGracePeriodSeconds: {{ include "phalanx.schedulerGrace" . }}
      containers:
        - name: scheduler
          image: {{ include "phalanx.image" (list . "scheduler") }}
          args:
            - scheduler
            - {{ quote .Values.model }}
            - --shards={{ join "," $shards }}
            {{- include "phalanx.schedulerFlags" . | nindent 12 }}
          env:
            - name: REPLICA
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - {name: PHALANX_SHARD_SECRET_FILE, value: /run/phalanx/shard-secret}
            {{- include "phalanx.schedulerEnv" . | nindent 12 }}
          {{- include "phalanx.api" 1 | nindent 10 }}
          {{- include "phalanx.container" . | nindent 10 }}
          resources: {{- toYaml .Values.replica.spanning.schedulerResources | nindent 12 }}
          volumeMounts:
            - {name: secret, mountPath: /run/phalanx, readOnly: true}
            - {name: models, mountPath: /models}
            - {name: crashes, mountPath: /crashes}
            - {name: tmp, mountPath: /tmp}
      volumes:
        {{- include "phalanx.schedulerSecrets" . | nindent 8 }}
        {{- include "phalanx.modelsVolume" . | nindent 8 }}
        - {name: crashes, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
{{- end }}
