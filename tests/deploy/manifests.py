"""Renders the Helm chart, and reads manifests as a cluster would."""

import functools
import os
import re
import shutil
import socket
import subprocess
import tempfile

import pytest
import yaml

from phalanx.net.addresses import split_address
from tests.commands import grpc_health, phalanx
from tests.deploy.images import ROOT, variables

CHART = ROOT / "deploy/helm"
KUSTOMIZE = ROOT / "deploy/kubernetes"
OLDEST_KUBERNETES = "1.30"
PROBES = ("startup", "readiness", "liveness")
SECRET = {
    "shard-secret": "between-us",
    "api-key": "for-clients",
    "monitoring-key": "for-prometheus",
    "replica-api-key": "for-gateways",
    "kv-store-secret": "for-the-stored-pages",
    "kv-store-password": "for-valkey",
    "kv-store-url": "redis://elsewhere:6379",
    "admin-key": "for-the-trainer",
    "hf-token": "for-the-hub",
}

needs_helm = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")


def helm(*arguments, kubeconfig=os.devnull):
    """It never sees a developer's own cluster."""
    with tempfile.TemporaryDirectory() as home:
        environment = {"PATH": os.environ["PATH"], "HOME": home, "KUBECONFIG": str(kubeconfig)}
        return subprocess.run(["helm", *arguments], env=environment, capture_output=True, text=True, timeout=120)


def template(*settings):
    return helm("template", "llm", CHART, "--kube-version", OLDEST_KUBERNETES, *(f"--set={each}" for each in settings))


@functools.cache
def render(*settings):
    done = template(*settings)
    assert done.returncode == 0, done.stderr
    return Manifests(done.stdout)


def selects(selector, labels):
    expressions = selector.get("matchExpressions", ())
    assert all(each["operator"] == "In" for each in expressions)
    return selector["matchLabels"].items() <= labels.items() and all(
        labels.get(each["key"]) in each["values"] for each in expressions
    )


class Manifests:
    def __init__(self, text):
        self.objects = [item for item in yaml.load_all(text, yaml.CSafeLoader) if item]
        self.workloads = self.of_kind("StatefulSet") | self.of_kind("Deployment")
        self.pods = [
            Pod(name, index, spec) for name, spec in self.workloads.items() for index in range(spec.get("replicas", 1))
        ]

    def of_kind(self, kind):
        return {item["metadata"]["name"]: item.get("spec", item) for item in self.objects if item["kind"] == kind}

    def running(self, *commands):
        return [pod for pod in self.pods if pod.command in commands]

    def selected(self, selector):
        return [pod for pod in self.pods if selects(selector, pod.labels)]

    def behind(self, service):
        return self.selected({"matchLabels": self.of_kind("Service")[service]["selector"]})

    def allows(self, caller, pod, port):
        """Whether the network policies let a pod, or with None an outsider, reach a port."""
        policies = [
            each for each in self.of_kind("NetworkPolicy").values() if pod in self.selected(each["podSelector"])
        ]
        return not policies or any(
            {"port": port} in rule.get("ports", [{"port": port}])
            and (
                not rule.get("from")
                or any("podSelector" in peer and caller in self.selected(peer["podSelector"]) for peer in rule["from"])
            )
            for policy in policies
            for rule in policy["ingress"]
        )


class Pod:
    def __init__(self, set_name, ordinal, workload):
        self.name = f"{set_name}-{ordinal}"
        self.ordinal = ordinal
        self.service = workload.get("serviceName")
        self.labels = workload["template"]["metadata"]["labels"] | {"apps.kubernetes.io/pod-index": str(ordinal)}
        self.spec = workload["template"]["spec"]
        [self.container] = self.spec["containers"]
        ours = re.search(r"phalanx-(\w+)(:|$)", self.container["image"])
        self.target = ours and ours[1]
        self.command = self.container["args"][0] if ours else "valkey"
        self.ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}

    def launch(self, folder):
        """The arguments and environment that a kubelet would give it, with its secrets' files under `folder`."""
        environment, folder = variables(self.target) if self.target else {}, folder / self.name

        def expanded(text):
            return re.sub(r"\$\((\w+)\)", lambda name: environment[name[1]], text)

        for variable in self.container["env"]:
            match variable.get("valueFrom"):
                case {"fieldRef": {"fieldPath": path}}:
                    value = self.labels[re.fullmatch(r"metadata\.labels\['(.+)'\]", path)[1]]
                case {"secretKeyRef": {"key": key}}:
                    value = SECRET[key]
                case None:
                    value = expanded(variable["value"])
            environment[variable["name"]] = value
        volumes = {volume["name"]: volume for volume in self.spec.get("volumes", ())}
        for mount in self.container.get("volumeMounts", ()):
            (path := folder / mount["mountPath"][1:]).mkdir(parents=True, exist_ok=True)
            for item in volumes[mount["name"]].get("secret", {}).get("items", []):
                (path / item["path"]).write_text(SECRET[item["key"]])
        paths = {name: f"{folder}{value}" for name, value in environment.items() if value.startswith("/")}
        return list(map(expanded, self.container.get("command", []) + self.container["args"])), environment | paths

    def probes(self, address, folder=None):
        return [self._probe(self.container[f"{kind}Probe"], address, folder) for kind in PROBES]

    def _probe(self, probe, address, folder):
        if "grpc" in probe:
            return grpc_health(address, probe["grpc"].get("service", ""))
        if "tcpSocket" in probe:
            socket.create_connection(split_address(address), timeout=20).close()
            return "SERVING"
        _, *arguments = probe["exec"]["command"]
        result = phalanx(*arguments, f"--address={address}", env=os.environ | self.launch(folder)[1])
        return result.stderr or "NOT_SERVING" if result.returncode else "SERVING"
