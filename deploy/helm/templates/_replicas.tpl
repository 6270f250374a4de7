{{/* What a replica has in both layouts: as one pod, and spanning nodes. */}}

{{/* The component whose pods run the schedulers. */}}
{{- define "phalanx.schedulers" -}}
{{ ternary "scheduler" "replica" .Values.replica.spanning.enabled }}
{{- end }}

{{/* The Secret's key that callers of a scheduler must have. */}}
{{- define "phalanx.schedulerKey" -}}
{{ ternary "replica-api-key" "api-key" .Values.gateway.enabled }}
{{- end }}

{{/* A gateway hears of a drain at once. A Service sends requests until every node has seen that the pod is going. */}}
{{- define "phalanx.drainDelay" -}}
{{ ternary 0 10 .Values.gateway.enabled }}
{{- end }}

{{- define "phalanx.drainTimeout" -}}
{{- with .Values.replica }}{{ ternary .spanning.drainTimeoutSeconds .drainTimeoutSeconds .spanning.enabled | int }}{{ end }}
{{- end }}

{{/* The drain's delay and timeout, and time to stop. */}}
{{- define "phalanx.schedulerGrace" -}}
{{ add (include "phalanx.drainDelay" .) (include "phalanx.drainTimeout" .) 10 }}
{{- end }}

{{- define "phalanx.schedulerFlags" -}}
- --device={{ .Values.replica.device }}
# While a shard is away, the others serve, if the model fits them.
- --min-shards=1
- --drain-delay={{ include "phalanx.drainDelay" . }}
- --drain-timeout={{ include "phalanx.drainTimeout" . }}
# A shard on a new node has an image and a model to download.
- --start-timeout=900
- --recovery-timeout=900
{{- range .Values.replica.flags }}
- {{ quote . }}
{{- end }}
{{- end }}

{{- define "phalanx.modelEnv" -}}
- {name: HOME, value: /tmp}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ include "phalanx.secret" . }}, key: hf-token, optional: true}
{{- with .Values.replica.env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* The routes that change a server exist only once a user adds this key to the Secret. */}}
{{- define "phalanx.adminEnv" -}}
- name: PHALANX_ADMIN_KEY
  valueFrom:
    secretKeyRef: {name: {{ include "phalanx.secret" . }}, key: admin-key, optional: true}
{{- end }}

{{- define "phalanx.schedulerEnv" -}}
# A file, so that a key is revoked without a restart.
- {name: PHALANX_API_KEY_FILE, value: /run/phalanx/{{ include "phalanx.schedulerKey" . }}}
{{ include "phalanx.adminEnv" . }}
{{- if .Values.store.enabled }}
- {name: PHALANX_KV_STORE_SECRET_FILE, value: /run/phalanx/kv-store-secret}
{{- if .Values.store.external }}
- name: PHALANX_KV_STORE
  valueFrom:
    secretKeyRef: {name: {{ include "phalanx.secret" . }}, key: kv-store-url}
{{- else }}
- name: STORE_PASSWORD
  valueFrom:
    secretKeyRef: {name: {{ include "phalanx.secret" . }}, key: kv-store-password}
- {name: PHALANX_KV_STORE, value: "redis://:$(STORE_PASSWORD)@{{ .Release.Name }}-store:6379"}
{{- end }}
{{- end }}
{{ include "phalanx.modelEnv" . }}
{{- end }}

{{- define "phalanx.schedulerSecrets" -}}
{{- $keys := list . (include "phalanx.schedulerKey" .) }}
{{- if .Values.store.enabled }}{{ $keys = append $keys "kv-store-secret" }}{{ end }}
{{- if .Values.replica.spanning.enabled }}{{ $keys = append $keys "shard-secret" }}{{ end }}
{{- include "phalanx.secretVolume" $keys }}
{{- end }}

{{- define "phalanx.modelsVolume" -}}
{{- with .Values.replica.modelsClaim -}}
- {name: models, persistentVolumeClaim: {claimName: {{ quote . }}}}
{{- else -}}
- {name: models, emptyDir: {}}
{{- end }}
{{- end }}

{{- define "phalanx.shardVolumes" -}}
{{ include "phalanx.modelsVolume" . }}
- {name: kernels, emptyDir: {}}
# NCCL asks for 1 GB, and a container has 64 MB.
- {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
- {name: tmp, emptyDir: {}}
{{- end }}

{{- define "phalanx.shardMounts" -}}
- {name: secret, mountPath: /run/phalanx, readOnly: true}
- {name: models, mountPath: /models}
- {name: kernels, mountPath: /kernels}
- {name: shm, mountPath: /dev/shm}
- {name: tmp, mountPath: /tmp}
{{- end }}

{{- define "phalanx.shardNodes" -}}
nodeSelector: {{ toJson .Values.replica.nodeSelector }}
tolerations: {{- toYaml .Values.replica.tolerations | nindent 2 }}
{{- end }}

{{/* Takes the context and the number of shards in the pod. */}}
{{- define "phalanx.shardResources" -}}
{{- $replica := (first .).Values.replica }}
{{- $gpus := ternary (dict "limits" (dict "nvidia.com/gpu" (last . | int))) dict (eq $replica.device "cuda") -}}
resources: {{- merge $gpus $replica.resources | toYaml | nindent 2 }}
{{- end }}

{{/* One pod to a node, so that the loss of a node costs one replica. */}}
{{- define "phalanx.ownNode" -}}
affinity:
  podAntiAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      - topologyKey: kubernetes.io/hostname
        labelSelector: {{- include "phalanx.anyOf" (list . "scheduler" "shard") | nindent 10 }}
{{- end }}
