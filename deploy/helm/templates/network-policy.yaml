{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $schedulers := include "phalanx.schedulers" . }}
{{- if $policy.clients }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-api
spec:
  podSelector:
    matchLabels: {{- include "phalanx.labels" (list . (ternary "gateway" $schedulers .Values.gateway.enabled)) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 50051}]
      from: {{- toYaml $policy.clients | nindent 8 }}
    {{- with $policy.monitoring }}
    - ports: [{port: 8000}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
{{- if .Values.gateway.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-schedulers
spec:
  podSelector:
    matchLabels: {{- include "phalanx.labels" (list . $schedulers) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 50051}]
      from:
        - podSelector:
            matchLabels: {{- include "phalanx.labels" (list . "gateway") | nindent 14 }}
    {{- /* A rule with no peers would allow all. */}}
    {{- with $policy.monitoring }}
    - ports: [{port: 8000}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
{{- if .Values.replica.spanning.enabled }}
---
# NCCL listens on ports of its own choosing, with no authentication, so only other shards may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-shards
spec:
  podSelector:
    matchLabels: {{- include "phalanx.labels" (list . "shard") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "phalanx.labels" (list . "shard") | nindent 14 }}
    - ports: [{port: 50061}]
      from:
        - podSelector:
            matchLabels: {{- include "phalanx.labels" (list . "scheduler") | nindent 14 }}
{{- end }}
{{- if and .Values.store.enabled (not .Values.store.external) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-store
spec:
  podSelector:
    matchLabels: {{- include "phalanx.labels" (list . "store") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector: {{- include "phalanx.anyOf" (list . "replica" "scheduler" "shard") | nindent 12 }}
{{- end }}
{{- end }}
