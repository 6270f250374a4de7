# A fleet on CPU: HAProxy, two gateways, two replicas and a KV store.
# Settings go in .env, beside this file: see .env.example.
name: phalanx

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: json-file, options: {max-size: 20m, max-file: "3"}}

x-small-image: &small-image {context: .., dockerfile: deploy/Dockerfile, target: scheduler}

x-probe: &probe {interval: 5s, timeout: 5s, retries: 3, start_period: 30m}

x-environment: &environment
  HF_TOKEN:
  PHALANX_LOG_LEVEL:
  PHALANX_SHARD_SECRET_FILE: /secrets/shard

# Of gateways and schedulers. A gateway calls the replicas with the same key that it asks of clients.
x-api: &api
  PHALANX_API_KEY:
  VLLM_API_KEY:
  PHALANX_ADMIN_KEY:
  # With no key, a web page must not reach the published port under a name of its own.
  PHALANX_ALLOWED_HOSTS: ${PHALANX_ALLOWED_HOSTS:-haproxy gateway-a gateway-b scheduler-a scheduler-b host.docker.internal}
  PHALANX_HOST: 0.0.0.0
  PHALANX_PORT: 8000
  PHALANX_GRPC_PORT: 50051
  # A gateway can be back before HAProxy has seen it go, and HAProxy cannot send every refused request elsewhere.
  PHALANX_WAIT_FOR_START: 300
  PHALANX_DRAIN_TIMEOUT: 110

x-after-secret: &after-secret
  secret: {condition: service_completed_successfully}

# Holds the network namespace of a replica's shards. Their shared buffer and KV mirror are passed over abstract
# sockets, which belong to one. If a shard held it, that shard's restart would cut the other off.
x-namespace: &namespace
  <<: *service
  build: *small-image
  entrypoint: [tini, -e, "143", --, sleep, infinity]
  healthcheck: {disable: true}

x-shard: &shard
  <<: *service
  build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}
  environment: *environment
  volumes: ["${MODELS:-models}:/models", "kernels:/kernels", "secrets:/secrets:ro"]
  depends_on: *after-secret
  # A shard that is stopped alone gives its group 30 s to go on without it.
  stop_grace_period: 40s

x-first-shard: &first-shard
  <<: *shard
  command: [shard, --listen, "0.0.0.0:50061"]
  healthcheck: {<<: *probe, test: [CMD, phalanx, health, --address, "127.0.0.1:50061"]}

x-second-shard: &second-shard
  <<: *shard
  command: [shard, --listen, "0.0.0.0:50062"]
  healthcheck: {<<: *probe, test: [CMD, phalanx, health, --address, "127.0.0.1:50062"]}

x-scheduler: &scheduler
  <<: *service
  build: *small-image
  env_file: [{path: .env, required: false}]
  environment:
    <<: [*environment, *api]
    PHALANX_MODEL: ${PHALANX_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    PHALANX_DEVICE: cpu
    PHALANX_MIN_SHARDS: ${PHALANX_MIN_SHARDS:-1}
    PHALANX_KV_STORE_FILE: ${PHALANX_KV_STORE_FILE-/secrets/kv-store-url}
    PHALANX_KV_STORE_SECRET_FILE: /secrets/kv-store
    # Gateways hear of a drain at once.
    PHALANX_DRAIN_DELAY: 0
  # Longer than the drain.
  stop_grace_period: 2m
  volumes: ["${MODELS:-models}:/models", "crashes:/crashes", "secrets:/secrets:ro"]
  healthcheck: {<<: *probe, test: [CMD, phalanx, health, --address, "127.0.0.1:50051"]}

x-gateway: &gateway
  <<: *service
  build: *small-image
  command: [gateway, --one-model, --replicas, "scheduler-a:50051,scheduler-b:50051"]
  env_file: [{path: .env, required: false}]
  environment:
    <<: *api
    PHALANX_LOG_LEVEL:
    # Longer than HAProxy takes to see that a gateway is not ready, or that the other one is.
    PHALANX_DRAIN_DELAY: 5
  # Longer than the drain's delay and timeout together.
  stop_grace_period: 2m
  # Compose stops services in the reverse order, so the replicas outlast a gateway's drain.
  depends_on: [scheduler-a, scheduler-b]
  healthcheck: {<<: *probe, test: [CMD, phalanx, health, --address, "127.0.0.1:50051"]}

services:
  # Makes each secret once: that of the shards, the key of the stored pages, and Valkey's password. It runs as root,
  # who owns a new volume.
  secret:
    <<: *service
    build: *small-image
    restart: "no"
    user: "0"
    network_mode: none
    entrypoint: [sh, -c]
    command:
      - |
        set -e
        for file in /secrets/shard /secrets/kv-store /valkey/password; do
          test -s "$$file" || od -An -N32 -tx1 /dev/urandom | tr -d ' \n' > "$$file"
        done
        test -s /secrets/kv-store-url || echo "redis://:$$(cat /valkey/password)@valkey:6379" > /secrets/kv-store-url
    volumes: ["secrets:/secrets", "valkey-password:/valkey"]
    healthcheck: {disable: true}

  # A cache, with nothing on disk. It never sees the key of the pages that it holds.
  valkey:
    <<: *service
    image: docker.io/valkey/valkey:9.1-alpine
    user: "10001"
    # The password comes on standard input, which keeps it off the command line.
    entrypoint:
      - sh
      - -ec
      - |
        password=$$(cat /valkey/password)
        exec valkey-server - "$$@" <<END
        requirepass $$password
        END
      - valkey-server
    command: [--save, "", --maxmemory, "${KV_STORE_MEMORY:-2gb}", --maxmemory-policy, allkeys-lru]
    volumes: ["valkey-password:/valkey:ro"]
    depends_on: *after-secret
    healthcheck: {<<: *probe, test: [CMD, sh, -c, "REDISCLI_AUTH=$$(cat /valkey/password) valkey-cli ping | grep -q PONG"]}

  shards-a: *namespace
  shard-a0: {<<: *first-shard, network_mode: "service:shards-a"}
  shard-a1: {<<: *second-shard, network_mode: "service:shards-a"}
  scheduler-a:
    <<: *scheduler
    command: [scheduler, --shards, "shards-a:50061,shards-a:50062"]
    # Compose stops services in the reverse order, so the shards outlast the drain.
    depends_on: {<<: *after-secret, shard-a0: {condition: service_started}, shard-a1: {condition: service_started}}

  shards-b: *namespace
  shard-b0: {<<: *first-shard, network_mode: "service:shards-b"}
  shard-b1: {<<: *second-shard, network_mode: "service:shards-b"}
  scheduler-b:
    <<: *scheduler
    command: [scheduler, --shards, "shards-b:50061,shards-b:50062"]
    depends_on: {<<: *after-secret, shard-b0: {condition: service_started}, shard-b1: {condition: service_started}}

  gateway-a: *gateway
  gateway-b: *gateway

  haproxy:
    <<: *service
    image: docker.io/library/haproxy:3.0-alpine
    command: [haproxy, -W, -db, -f, /usr/local/etc/haproxy/haproxy.cfg]
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro,z"]
    ports: ["${BIND:-127.0.0.1}:${HTTP_PORT:-8000}:8000", "${BIND:-127.0.0.1}:${GRPC_PORT:-50051}:50051"]
    depends_on: [gateway-a, gateway-b]
    # Lets open requests finish.
    stop_signal: SIGUSR1
    stop_grace_period: 2m
    healthcheck: {<<: *probe, test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:8000/health"]}

  prometheus:
    <<: *service
    profiles: [monitoring]
    image: docker.io/prom/prometheus:v3.5.0
    # Prometheus takes one key, and not from the environment. It gets the one named `monitoring`, or else the first.
    entrypoint:
      - sh
      - -fc
      - |
        for key in $${PHALANX_API_KEY##*monitoring: }; do case $$key in *:) ;; *) break ;; esac; done
        echo "$$key" > /tmp/api-key; exec prometheus "$$@"
      - prometheus
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    environment: {PHALANX_API_KEY: "${PHALANX_API_KEY:-${VLLM_API_KEY:-}}"}
    volumes: ["./monitoring:/etc/prometheus:ro,z", "prometheus:/prometheus"]
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]

  grafana:
    <<: *service
    profiles: [monitoring]
    image: docker.io/grafana/grafana:12.1.1
    # Viewers need no login, and nobody can log in with the well-known first password.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
    volumes:
      - ./monitoring/grafana/provisioning:/etc/grafana/provisioning:ro,z
      - ./monitoring/grafana/dashboards:/var/lib/grafana/dashboards:ro,z
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    depends_on: [prometheus]

volumes:
  models:
  kernels:
  crashes:
  secrets:
  valkey-password:
  prometheus:
  grafana:
