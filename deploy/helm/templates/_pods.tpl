{{/* What every kind of pod shares. A template that takes a list takes the chart's context first. */}}

{{/* The release's name is the app's name, so that two releases in a namespace never select each other's pods. */}}
{{- define "phalanx.labels" -}}
app.kubernetes.io/name: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* A label selector for the pods of several components. */}}
{{- define "phalanx.anyOf" -}}
matchLabels:
  app.kubernetes.io/name: {{ (first .).Release.Name | quote }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: [{{ rest . | join ", " }}]}
{{- end }}

{{- define "phalanx.image" -}}
{{- $image := (first .).Values.image -}}
{{ with $image.registry }}{{ . }}/{{ end }}phalanx-{{ last . }}{{ with $image.tag }}:{{ . }}{{ end }}
{{- end }}

{{- define "phalanx.secret" -}}
{{ .Values.existingSecret | default (printf "%s-secrets" .Release.Name) }}
{{- end }}

{{/* A pod is given only the keys that it needs. */}}
{{- define "phalanx.secretVolume" -}}
- name: secret
  secret:
    secretName: {{ include "phalanx.secret" (first .) }}
    items:
      {{- range rest . }}
      - {key: {{ . }}, path: {{ . }}}
      {{- end }}
{{- end }}

{{- define "phalanx.pod" -}}
# A Service called phalanx would otherwise set PHALANX_PORT and its like, which are our flags.
enableServiceLinks: false
automountServiceAccountToken: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "phalanx.container" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "phalanx.spread" -}}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "phalanx.labels" . | nindent 8 }}
{{- end }}

{{/* The ports and probes of a gateway or a scheduler. Takes the failed checks after which it is not ready. */}}
{{- define "phalanx.api" -}}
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
  failureThreshold: {{ . }}
livenessProbe:
  grpc: {port: 50051, service: liveness}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 3
  # A frozen process cannot drain.
  terminationGracePeriodSeconds: 5
{{- end }}
