# compose.yaml on four NVIDIA GPUs of one machine, two for each replica. Needs the NVIDIA Container Toolkit.
name: phalanx

# NCCL uses NVLink only between ranks that it takes to be on one machine, and otherwise falls back to sockets
# without a word. Memory handles pass over abstract sockets, which belong to a network namespace: compose.yaml
# already has a replica's shards share one.
x-namespace: &namespace
  # NCCL compares the device of /dev/shm, so the shards share this container's.
  ipc: shareable
  # NCCL keeps buffers there, and the default of 64 MB is too small.
  shm_size: 1gb

x-shard: &shard
  build: {target: cuda}
  # NCCL pins host memory.
  ulimits: {memlock: -1}
  # Unblocks the NUMA system calls with which that memory is placed near its GPU.
  cap_add: [SYS_NICE]

x-shard-environment: &shard-environment
  # The ranks share a network namespace, so NCCL's own ports need not be open to other containers.
  NCCL_SOCKET_IFNAME: lo

x-shard-a: &shard-a
  <<: *shard
  ipc: service:shards-a
  environment:
    <<: *shard-environment
    # Stands in for the host name, which NCCL also compares.
    NCCL_HOSTID: replica-a
  # Each shard must see its peer's GPU to reach it over NVLink. The scheduler says which one is whose.
  deploy: {resources: {reservations: {devices: [
    {driver: nvidia, capabilities: [gpu], device_ids: ["${GPU_A0:-0}", "${GPU_A1:-1}"]}]}}}

x-shard-b: &shard-b
  <<: *shard
  ipc: service:shards-b
  environment: {<<: *shard-environment, NCCL_HOSTID: replica-b}
  deploy: {resources: {reservations: {devices: [
    {driver: nvidia, capabilities: [gpu], device_ids: ["${GPU_B0:-2}", "${GPU_B1:-3}"]}]}}}

# A missing GPU is then an error, and not a slow server.
x-scheduler: &scheduler {environment: {PHALANX_DEVICE: cuda}}

services:
  secret: {extends: {file: compose.yaml, service: secret}}
  valkey: {extends: {file: compose.yaml, service: valkey}}

  shards-a: {<<: *namespace, extends: {file: compose.yaml, service: shards-a}}
  shard-a0: {<<: *shard-a, extends: {file: compose.yaml, service: shard-a0}}
  shard-a1: {<<: *shard-a, extends: {file: compose.yaml, service: shard-a1}}
  scheduler-a: {<<: *scheduler, extends: {file: compose.yaml, service: scheduler-a}}

  shards-b: {<<: *namespace, extends: {file: compose.yaml, service: shards-b}}
  shard-b0: {<<: *shard-b, extends: {file: compose.yaml, service: shard-b0}}
  shard-b1: {<<: *shard-b, extends: {file: compose.yaml, service: shard-b1}}
  scheduler-b: {<<: *scheduler, extends: {file: compose.yaml, service: scheduler-b}}

  gateway-a: {extends: {file: compose.yaml, service: gateway-a}}
  gateway-b: {extends: {file: compose.yaml, service: gateway-b}}
  haproxy: {extends: {file: compose.yaml, service: haproxy}}
  prometheus: {extends: {file: compose.yaml, service: prometheus}}
  grafana: {extends: {file: compose.yaml, service: grafana}}

volumes:
  models:
  kernels:
  crashes:
  secrets:
  valkey-password:
  prometheus:
  grafana:
