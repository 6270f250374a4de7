{{- $schedulers := include "phalanx.schedulers" . }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  selector: {{- include "phalanx.labels" (list . (ternary "gateway" $schedulers .Values.gateway.enabled)) | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
# For calls with the admin key. A sleeping server is not ready, so the Service above could not wake it.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-admin
spec:
  publishNotReadyAddresses: true
  selector: {{- include "phalanx.labels" (list . (ternary "gateway" $schedulers .Values.gateway.enabled)) | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
# For gRPC clients that balance each call: the Service above balances only connections.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-{{ ternary "gateways" "schedulers" .Values.gateway.enabled }}
spec:
  clusterIP: None
  selector: {{- include "phalanx.labels" (list . (ternary "gateway" $schedulers .Values.gateway.enabled)) | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
{{- if .Values.gateway.enabled }}
---
# For gateways, to find the replicas.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-schedulers
spec:
  clusterIP: None
  # A replica tells its gateways whether it is ready, much sooner than DNS could.
  publishNotReadyAddresses: true
  selector: {{- include "phalanx.labels" (list . $schedulers) | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
{{- end }}
{{- if .Values.replica.spanning.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-shards
spec:
  clusterIP: None
  # A deleted shard lingers for its scheduler's drain, over the connections that it has. With a name, it would be
  # taken by the next scheduler, which would turn ready and then lose it.
  publishNotReadyAddresses: false
  selector: {{- include "phalanx.labels" (list . "shard") | nindent 4 }}
  ports:
    - {name: grpc, port: 50061, targetPort: grpc}
{{- end }}
{{- if and .Values.store.enabled (not .Values.store.external) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-store
spec:
  selector: {{- include "phalanx.labels" (list . "store") | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
