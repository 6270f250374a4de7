# docs/kubernetes.md explains the layouts, the secrets, scaling and upgrades.

# A hub name, or a folder under /models.
model: Qwen/Qwen2.5-7B-Instruct

# No images are published: build them, and push them as REGISTRY/phalanx-scheduler and REGISTRY/phalanx-cuda or -cpu.
image:
  registry: registry.example.com
  tag: 0.1.0
  pullSecrets: []

# The name of a Secret of your own. Otherwise the chart makes one, and keeps it through upgrades.
existingSecret: ""

gateway:
  # Without gateways, clients call the replicas, and a stream ends with its replica.
  enabled: true
  count: 2
  # The time that open streams have to finish on a gateway that is being replaced. It exits when the last one ends.
  drainTimeoutSeconds: 3600
  # More flags of `phalanx gateway`, as in --max-queued-requests=4096. Keep secrets out of them.
  flags: []
  env: []
  resources:
    requests: {cpu: "1", memory: 1Gi}
  nodeSelector: {}
  autoscaling:
    enabled: false
    min: 2
    max: 8
    # Open requests for each gateway.
    target: 500

replica:
  count: 2
  # In each replica. On cuda, each shard has one GPU.
  shards: 2
  device: cuda
  # The time that a stopping replica has for streams that no other replica can take. It exits when the last one ends.
  drainTimeoutSeconds: 3600
  # Replicas that an update may add before it stops an old one. 0 needs no spare GPUs, and stops one replica first.
  surge: 0
  # More flags of `phalanx serve`, as in --max-model-len=8192. Keep secrets out of them.
  flags: []
  env: []
  # Of each pod that holds shards. The chart adds the GPUs.
  resources:
    requests: {cpu: "4", memory: 16Gi}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # A PersistentVolumeClaim that all pods can mount at /models. Without one, each new pod downloads the model.
  modelsClaim: ""
  autoscaling:
    enabled: false
    min: 2
    max: 8
    # Running and waiting completions for each replica.
    target: 64
  # For a model that no node can hold: the scheduler and each shard have a pod and a node of their own.
  spanning:
    enabled: false
    # In place of the one above. A deleted shard waits for all of it, so it is short.
    drainTimeoutSeconds: 60
    schedulerResources:
      requests: {cpu: "2", memory: 2Gi}

store:
  enabled: true
  # Use the Valkey or Redis at the Secret's kv-store-url, and run none.
  external: false
  image: docker.io/valkey/valkey:9.1-alpine
  # For pages. The pod asks for a quarter more.
  memoryMiB: 8192
  nodeSelector: {}

monitoring:
  # PodMonitors, which need the Prometheus Operator.
  podMonitors: false
  # Their labels, by which a Prometheus selects them.
  labels: {}
  # The Prometheus that KEDA asks, for autoscaling.
  prometheusUrl: ""
  # A TriggerAuthentication with a bearerToken, if that Prometheus needs one.
  triggerAuthentication: ""

networkPolicy:
  enabled: true
  # The peers that may call the API. An empty list allows all.
  clients: []
  # The peers that may scrape gateways and replicas.
  monitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
