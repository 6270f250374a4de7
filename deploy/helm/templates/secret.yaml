{{- if not .Values.existingSecret }}
{{- $name := include "phalanx.secret" . }}
{{- /* All that the cluster's Secret has is kept, with the keys that a user has changed or added. */}}
{{- $data := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- range list "monitoring-key" "replica-api-key" "shard-secret" "kv-store-secret" "kv-store-password" }}
{{- $_ := set $data . (get $data . | default (randAlphaNum 43 | b64enc)) }}
{{- end }}
{{- $keys := printf "default: %s\nmonitoring: %s\n" (randAlphaNum 43) (get $data "monitoring-key" | b64dec) }}
{{- $_ := set $data "api-key" (get $data "api-key" | default (b64enc $keys)) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  annotations:
    # Clients' keys outlive `helm uninstall`.
    helm.sh/resource-policy: keep
data: {{- toYaml $data | nindent 2 }}
{{- end }}
