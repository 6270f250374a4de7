{{- if not .Values.replica.spanning.enabled }}
{{- $replica := .Values.replica }}
# Each pod is a whole replica, so that its shards can use NVLink, and it can be replaced or added in one step.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-replica
spec:
  {{- if not $replica.autoscaling.enabled }}
  replicas: {{ $replica.count }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: {{ if $replica.surge }}0{{ else }}1{{ end }}, maxSurge: {{ $replica.surge }}}
  # Time for every gateway to find a new replica, through caches of DNS, before the next old one drains.
  minReadySeconds: 35
  progressDeadlineSeconds: 1800
  selector:
    matchLabels: {{- include "phalanx.labels" (list . "replica") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "phalanx.labels" (list . "replica") | nindent 8 }}
    spec:
      {{- include "phalanx.pod" . | nindent 6 }}
      {{- include "phalanx.spread" (list . "replica") | nindent 6 }}
      {{- include "phalanx.shardNodes" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ include "phalanx.schedulerGrace" . }}
      containers:
        - name: replica
          image: {{ include "phalanx.image" (list . $replica.device) }}
          args:
            - serve
            - {{ quote .Values.model }}
            - --tensor-parallel-size={{ $replica.shards }}
            {{- include "phalanx.schedulerFlags" . | nindent 12 }}
          env:
            # All ranks are in this pod, so NCCL's own ports need not be open to others.
            - {name: NCCL_SOCKET_IFNAME, value: lo}
            {{- include "phalanx.schedulerEnv" . | nindent 12 }}
          {{- include "phalanx.api" 1 | nindent 10 }}
          {{- include "phalanx.container" . | nindent 10 }}
          {{- include "phalanx.shardResources" (list . $replica.shards) | nindent 10 }}
          volumeMounts:
            {{- include "phalanx.shardMounts" . | nindent 12 }}
            - {name: crashes, mountPath: /crashes}
      volumes:
        {{- include "phalanx.schedulerSecrets" . | nindent 8 }}
        {{- include "phalanx.shardVolumes" . | nindent 8 }}
        - {name: crashes, emptyDir: {}}
{{- end }}
