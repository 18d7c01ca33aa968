"""The DRA driver's calls and memory, on the tests' Kubernetes. `scripts/bench kubernetes` runs it."""

import json
import re
import statistics
import tempfile
import time
from pathlib import Path

import grpc
from kubernetes_rig import NAME, Cluster

ROUNDS = 1000
SERVICE = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"


def field(number: int, value: bytes) -> bytes:
    """A short protobuf field."""
    return bytes([number << 3 | 2, len(value)]) + value


def allocated_claim(cluster: Cluster) -> bytes:
    """As the kubelet names it."""
    request = {"name": "chips", "exactly": {"deviceClassName": "tpud.local", "count": 2}}
    kind = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim"}
    cluster.apply({**kind, "metadata": {"name": "pair"}, "spec": {"devices": {"requests": [request]}}})
    results = [{"request": "chips", "driver": "tpud.local", "pool": NAME, "device": f"chip-{n}"} for n in (0, 1)]
    patch = json.dumps({"status": {"allocation": {"devices": {"results": results}}}})
    cluster.run("kubectl", "patch", "resourceclaim", "pair", "--subresource=status", "--type=merge", "--patch", patch)
    uid = cluster.get("resourceclaims")["pair"]["metadata"]["uid"]
    return field(1, field(1, b"default") + field(2, uid.encode()) + field(3, b"pair"))


def private_mib(cluster: Cluster) -> float:
    status = Path(f"/proc/{cluster.pid('driver')}/status").read_text()
    return int(re.findall(r"RssAnon:\s+(\d+)", status)[0]) / 1024


def measure(cluster: Cluster) -> None:
    claims = allocated_claim(cluster)
    time.sleep(10)
    idle = private_mib(cluster)
    socket = f"unix:/proc/{cluster.first_process}/root/var/lib/kubelet/plugins/tpud.local/dra.sock"
    channel = grpc.insecure_channel(socket, [("grpc.default_authority", "localhost")])
    times: dict[str, list[float]] = {"NodePrepareResources": [], "NodeUnprepareResources": []}
    for _ in range(ROUNDS):
        for method, taken in times.items():
            call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(f"{SERVICE}/{method}")
            started = time.perf_counter()
            reply = call(claims)
            taken.append((time.perf_counter() - started) * 1000)
            assert b"tpud.local/tpu=" in reply or (method == "NodeUnprepareResources" and len(reply) < 50), reply
            time.sleep(0.01)
    print("\n| Call, for a claim of two chips | Median | p99 |\n|---|---|---|")
    for method, taken in times.items():
        print(f"| `{method}` | {statistics.median(taken):.1f} ms | {statistics.quantiles(taken, n=100)[-1]:.1f} ms |")
    print(
        f"\nThe driver has {idle:.1f} MiB of private memory when idle, and {private_mib(cluster):.1f} MiB afterwards."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        made = Cluster(Path(folder), chips=4)
        try:
            made.boot()
            measure(made)
        finally:
            made.close()
