apiVersion: v2
name: phalanx
description: Gateways, replicas and a KV store for Phalanx, an LLM inference server
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
