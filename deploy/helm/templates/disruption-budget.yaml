{{- $whole := list }}
{{- if .Values.gateway.enabled }}{{ $whole = append $whole "gateway" }}{{ end }}
{{- if .Values.replica.spanning.enabled }}
# One budget for schedulers and shards, because the loss of any stops its replica. A budget for each kind would let a
# scheduler of one replica and a shard of another go together. After an eviction the scheduler is not ready until its
# replica serves again, which holds back the next.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}
spec:
  # All pods but one. A budget that spans several workloads must give this as a number.
  minAvailable: {{ sub (mul .Values.replica.count (add1 .Values.replica.shards)) 1 }}
  selector: {{- include "phalanx.anyOf" (list . "scheduler" "shard") | nindent 4 }}
{{- else }}
{{- $whole = append $whole "replica" }}
{{- end }}
{{- range $whole }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ . }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "phalanx.labels" (list $ .) | nindent 6 }}
{{- end }}
