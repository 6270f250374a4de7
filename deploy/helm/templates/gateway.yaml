{{- if .Values.gateway.enabled }}
{{- $gateway := .Values.gateway }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-gateway
spec:
  {{- if not $gateway.autoscaling.enabled }}
  replicas: {{ $gateway.count }}
  {{- end }}
  # An old gateway goes only once a new one has a replica that it can use.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  # A first gateway is not ready until a replica has loaded.
  progressDeadlineSeconds: 1800
  selector:
    matchLabels: {{- include "phalanx.labels" (list . "gateway") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "phalanx.labels" (list . "gateway") | nindent 8 }}
    spec:
      {{- include "phalanx.pod" . | nindent 6 }}
      {{- include "phalanx.spread" (list . "gateway") | nindent 6 }}
      nodeSelector: {{ toJson $gateway.nodeSelector }}
      # The drain's delay and timeout, and time to stop.
      terminationGracePeriodSeconds: {{ add 10 $gateway.drainTimeoutSeconds 10 }}
      containers:
        - name: gateway
          image: {{ include "phalanx.image" (list . "scheduler") }}
          args:
            - gateway
            - --replicas=dns:///{{ .Release.Name }}-schedulers:50051
            - --one-model
            # Requests keep coming until every node has seen that this pod is going.
            - --drain-delay=10
            - --drain-timeout={{ int $gateway.drainTimeoutSeconds }}
            # A replica on a new node has an image and a model to download.
            - --recovery-timeout=900
            {{- range $gateway.flags }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: HOME, value: /tmp}
            # A file, so that a key is revoked without a restart.
            - {name: PHALANX_API_KEY_FILE, value: /run/phalanx/api-key}
            - {name: PHALANX_REPLICA_API_KEY_FILE, value: /run/phalanx/replica-api-key}
            {{- include "phalanx.adminEnv" . | nindent 12 }}
            {{- with $gateway.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- /* With no replica ready, all gateways fail the check at once. For 30 s, requests still reach them, and wait. */}}
          {{- include "phalanx.api" 15 | nindent 10 }}
          {{- include "phalanx.container" . | nindent 10 }}
          resources: {{- toYaml $gateway.resources | nindent 12 }}
          volumeMounts:
            - {name: secret, mountPath: /run/phalanx, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        {{- include "phalanx.secretVolume" (list . "api-key" "replica-api-key") | nindent 8 }}
        - {name: tmp, emptyDir: {}}
{{- end }}
