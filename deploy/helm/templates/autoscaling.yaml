{{- $ours := printf "namespace=%q, fleet=%q" .Release.Namespace .Release.Name }}
{{- $queries := dict }}
{{- if .Values.replica.autoscaling.enabled }}
{{- if .Values.replica.spanning.enabled }}
{{- fail "replica.autoscaling needs replicas of one pod: a replica that spans nodes is several StatefulSets." }}
{{- end }}
{{- $labels := printf "{job=\"phalanx\", %s}" $ours }}
{{- $_ := set $queries "replica" (printf "sum(vllm:num_requests_running%s + vllm:num_requests_waiting%s)" $labels $labels) }}
{{- end }}
{{- if and .Values.gateway.enabled .Values.gateway.autoscaling.enabled }}
{{- $_ := set $queries "gateway" (printf "sum(phalanx_requests_open{job=\"phalanx-gateway\", %s})" $ours) }}
{{- end }}
{{- range $component, $query := $queries }}
{{- $scaling := (get $.Values $component).autoscaling }}
{{- if gt (int $scaling.min) (int $scaling.max) }}
{{- fail (printf "%s.autoscaling.min is above its max." $component) }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $.Release.Name }}-{{ $component }}
spec:
  scaleTargetRef:
    name: {{ $.Release.Name }}-{{ $component }}
  minReplicaCount: {{ $scaling.min }}
  maxReplicaCount: {{ $scaling.max }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A pod is slow to get back, and the streams of one that goes must fit the others.
        scaleDown:
          stabilizationWindowSeconds: 600
          policies: [{type: Pods, value: 1, periodSeconds: 120}]
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "Autoscaling needs monitoring.prometheusUrl." $.Values.monitoring.prometheusUrl | quote }}
        query: {{ quote $query }}
        threshold: "{{ int $scaling.target }}"
        # Failed scrapes must not look like an idle fleet.
        ignoreNullValues: "false"
      {{- with $.Values.monitoring.triggerAuthentication }}
        authModes: bearer
      authenticationRef: {name: {{ quote . }}}
      {{- end }}
{{- end }}
