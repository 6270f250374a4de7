# One container running `serve`. Settings go in .env, beside this file: see .env.example.
name: phalanx

services:
  server: &server
    build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}
    command: [serve]
    env_file: [{path: .env, required: false}]
    environment:
      HF_TOKEN:
      PHALANX_MODEL: ${PHALANX_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      PHALANX_API_KEY:
      VLLM_API_KEY:
      PHALANX_ADMIN_KEY:
      # With no key, a web page must not reach the published port under a name of its own.
      PHALANX_ALLOWED_HOSTS: ${PHALANX_ALLOWED_HOSTS:-server gpu host.docker.internal}
      PHALANX_TENSOR_PARALLEL_SIZE:
      PHALANX_MIN_SHARDS: ${PHALANX_MIN_SHARDS:-1}
      PHALANX_HOST: 0.0.0.0
      PHALANX_PORT: 8000
      PHALANX_GRPC_PORT: 50051
      PHALANX_DRAIN_DELAY: 0
      PHALANX_DRAIN_TIMEOUT: 110
    ports: ["${BIND:-127.0.0.1}:${HTTP_PORT:-8000}:8000", "${BIND:-127.0.0.1}:${GRPC_PORT:-50051}:50051"]
    volumes: ["${MODELS:-models}:/models", "kernels:/kernels", "crashes:/crashes"]
    healthcheck: {test: [CMD, phalanx, health], interval: 5s, timeout: 5s, retries: 3, start_period: 30m}
    restart: unless-stopped
    # Longer than the drain.
    stop_grace_period: 2m
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging: {driver: json-file, options: {max-size: 20m, max-file: "3"}}

  # In place of the above, when it is named: `docker compose -f compose.single.yaml up gpu`.
  gpu:
    <<: *server
    profiles: [gpu]
    build: {context: .., dockerfile: deploy/Dockerfile, target: cuda}
    deploy: {resources: {reservations: {devices: [{driver: nvidia, capabilities: [gpu], count: all}]}}}
    # For NCCL: compose.gpu.yaml has the reasons.
    shm_size: 1gb
    ulimits: {memlock: -1}
    cap_add: [SYS_NICE]

volumes:
  models:
  kernels:
  crashes:
