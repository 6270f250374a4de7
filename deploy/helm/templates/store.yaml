{{- if and .Values.store.enabled (not .Values.store.external) }}
# A cache: it has no disk, no copy and no disruption budget, since its loss costs only prefills.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-store
spec:
  replicas: 1
  # Two behind one Service would each have half of the pages.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "phalanx.labels" (list . "store") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "phalanx.labels" (list . "store") | nindent 8 }}
    spec:
      {{- include "phalanx.pod" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.store.nodeSelector }}
      containers:
        - name: valkey
          image: {{ .Values.store.image }}
          # The settings come on standard input, which keeps the password off the command line.
          command:
            - sh
            - -c
            - |
              exec valkey-server - "$@" <<END
              requirepass "${STORE_PASSWORD:?}"
              END
            - valkey-server
          args: [--save, "", --maxmemory, {{ int .Values.store.memoryMiB }}mb, --maxmemory-policy, allkeys-lru]
          env:
            - name: STORE_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "phalanx.secret" . }}, key: kv-store-password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: 6379}
            periodSeconds: 2
          # The kernel accepts connections for a frozen server, so this asks for an answer.
          livenessProbe:
            exec: {command: [sh, -c, 'REDISCLI_AUTH=$STORE_PASSWORD valkey-cli "$@" ping | grep -q PONG', probe]}
            periodSeconds: 10
            timeoutSeconds: 5
          {{- include "phalanx.container" . | nindent 10 }}
          resources:
            requests: {cpu: "1", memory: {{ div (mul .Values.store.memoryMiB 5) 4 }}Mi}
{{- end }}
