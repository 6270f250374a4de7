{{- if .Values.monitoring.podMonitors }}
{{- /* The jobs have the names that deploy/monitoring/alerts.yml expects. */}}
{{- $key := ternary "replica-api-key" "monitoring-key" .Values.gateway.enabled }}
{{- $jobs := list (dict "job" "phalanx" "component" (include "phalanx.schedulers" .) "key" $key) }}
{{- if .Values.gateway.enabled }}
{{- $jobs = append $jobs (dict "job" "phalanx-gateway" "component" "gateway" "key" "monitoring-key") }}
{{- end }}
{{- range $jobs }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $.Release.Name }}-{{ .component }}
  labels: {{ toJson $.Values.monitoring.labels }}
spec:
  selector:
    matchLabels: {{- include "phalanx.labels" (list $ .component) | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: 10s
      authorization:
        credentials: {name: {{ include "phalanx.secret" $ }}, key: {{ .key }}}
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ .job }}}
        - {action: replace, targetLabel: fleet, replacement: {{ quote $.Release.Name }}}
{{- end }}
{{- end }}
