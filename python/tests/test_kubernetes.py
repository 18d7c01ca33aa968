"""Pods that claim chips of a v6e-8, on a real Kubernetes."""

import json
import re

import pytest
from conftest import eventually
from kubernetes_rig import IMAGE, Cluster, manifest
from node import variables_in

pytestmark = pytest.mark.root

SHOW = "env; ls /dev/vfio | xargs echo nodes; trap exit TERM; sleep 3600 & wait"


@pytest.fixture(scope="module")
def booted(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("k"), chips=8)
    try:
        cluster.boot()
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def cluster(booted):
    eventually(lambda: published(booted) == set(range(8)))
    yield booted
    booted.run("kubectl", "delete", "pods", "--all")
    eventually(lambda: not booted.leases())
    assert booted.run("ls", "/run/cdi") == ""


def published(cluster):
    slices = cluster.get("resourceslices").values()
    return {device["attributes"]["index"]["int"] for it in slices for device in it["spec"].get("devices", [])}


def pod(name, template):
    """The example, with an image that is here."""
    made = manifest("example-pods.yaml")[-1]
    made["metadata"]["name"] = name
    made["spec"].update(hostNetwork=True, terminationGracePeriodSeconds=1)
    made["spec"]["resourceClaims"][0]["resourceClaimTemplateName"] = template
    made["spec"]["containers"][0].update(image=IMAGE, imagePullPolicy="Never", command=["/busybox", "sh", "-c", SHOW])
    return made


def template(name, devices):
    kind = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate"}
    return {**kind, "metadata": {"name": name}, "spec": {"spec": {"devices": devices}}}


def named_chips(name, indices):
    selector = {"cel": {"expression": f'device.attributes["tpud.local"].index in {indices}'}}
    exactly = {"deviceClassName": "tpud.local", "count": len(indices), "selectors": [selector]}
    return template(name, {"requests": [{"name": "chips", "exactly": exactly}]})


def seen_by(cluster, name):
    """Its chips and its variables, once it runs."""
    log = eventually(
        lambda: "nodes" in (text := cluster.attempt("sh", "-c", f"cat /var/log/pods/*_{name}_*/*/*").stdout) and text
    )
    log = re.sub(r"(?m)^\S+ stdout F ", "", log)
    nodes = set(re.search("nodes (.*)", log)[1].split())
    assert "vfio" in nodes
    return sorted(map(int, nodes - {"vfio"})), variables_in(log)


def said_of(cluster, name, words):
    events = eventually(
        lambda: [
            it["message"]
            for it in cluster.get("events").values()
            if it["involvedObject"]["name"] == name and words in it["message"]
        ]
    )
    return events[0]


def test_pods_get_chips_of_their_own_wait_when_the_node_is_full_and_give_them_back(cluster):
    sizes = {"four": "four-chips", "two": "two-chips", "one": "one-chip", "another": "one-chip"}
    for name, size in sizes.items():
        cluster.apply(pod(name, size))
        eventually(lambda name=name: cluster.get("pods")[name]["spec"].get("nodeName"))
    seen = {name: seen_by(cluster, name) for name in sizes}
    assert [len(chips) for chips, _ in seen.values()] == [4, 2, 1, 1]
    assert sorted(chip for chips, _ in seen.values() for chip in chips) == list(range(8))
    bounds = [variables["TPU_CHIPS_PER_HOST_BOUNDS"] for _, variables in seen.values()]
    assert bounds[0] == "2,2,1" and bounds[1] in ("1,2,1", "2,1,1") and bounds[2:] == ["1,1,1"] * 2
    leases = {it["id"]: [chip["index"] for chip in it["chips"]] for it in cluster.leases()}
    assert all(sorted(leases[variables["TPUD_LEASE"]]) == chips for chips, variables in seen.values())

    cluster.apply(pod("late", "two-chips"))
    said_of(cluster, "late", "cannot allocate all claims")
    cluster.run("kubectl", "delete", "pod", "two")
    assert seen_by(cluster, "late")[0] == seen["two"][0]


def test_pods_share_the_node_with_tpud_run_and_a_set_that_cannot_work_says_why(cluster):
    job = cluster.start("job", "tpud", "run", "--chip-ids=0", "cat")
    cluster.as_admin("cordon", "7", "--reason=faulty")
    eventually(lambda: published(cluster) == set(range(1, 7)))
    cluster.apply(pod("beside", "two-chips"), pod("after", "four-chips"), named_chips("odd", [4, 6]))
    assert seen_by(cluster, "beside")[0] == [2, 3]
    said_of(cluster, "after", "cannot allocate all claims")
    cluster.apply(pod("odd", "odd"))
    assert "tpud.local/pair" in said_of(cluster, "odd", "a job cannot use those chips together")
    cluster.run("kubectl", "delete", "pods", "odd", "beside")
    job.stdin.close()
    assert job.wait() == 0
    assert seen_by(cluster, "after")[0] == [0, 1, 2, 3]
    cluster.as_admin("uncordon", "7")


@pytest.mark.parametrize("victim", ["driver", "tpud", "kubelet"])
def test_a_kill_in_the_middle_costs_no_pod_its_chips(cluster, victim):
    start = {"driver": cluster.start_driver, "tpud": cluster.start_daemon, "kubelet": cluster.start_kubelet}[victim]
    stays, leaves, comes = (f"{role}-{victim}" for role in ("stays", "leaves", "comes"))
    cluster.apply(pod(stays, "four-chips"), pod(leaves, "two-chips"))
    chips, variables = seen_by(cluster, stays)
    seen_by(cluster, leaves)
    cluster.kill(victim)
    cluster.run("kubectl", "delete", "pod", leaves, "--wait=false")
    cluster.apply(pod(comes, "two-chips"))
    eventually(lambda: cluster.get("pods")[comes]["spec"].get("nodeName"))
    start()

    new_chips, new_variables = seen_by(cluster, comes)
    assert not set(new_chips) & set(chips)
    eventually(lambda: {it["id"] for it in cluster.leases()} == {variables["TPUD_LEASE"], new_variables["TPUD_LEASE"]})
    assert cluster.get("pods")[stays]["status"]["containerStatuses"][0]["restartCount"] == 0
    eventually(lambda: published(cluster) == set(range(8)))


def test_a_lease_whose_claim_has_gone_is_released_without_the_kubelet(cluster):
    cluster.apply(pod("orphan", "one-chip"))
    seen_by(cluster, "orphan")
    cluster.kill("kubelet")
    cluster.kill("driver")
    cluster.run("kubectl", "delete", "pod", "orphan", "--force")
    eventually(lambda: not cluster.get("resourceclaims"))
    cluster.start_driver()
    eventually(lambda: not cluster.leases())
    cluster.start_kubelet()


def test_a_running_pod_gets_back_a_lease_that_has_been_lost(cluster):
    cluster.apply(pod("robbed", "two-chips"))
    chips, variables = seen_by(cluster, "robbed")
    cluster.kill("driver")
    cluster.as_admin("release", variables["TPUD_LEASE"])
    cluster.start_driver()
    [lease] = eventually(cluster.leases)
    assert sorted(chip["index"] for chip in lease["chips"]) == chips


def test_a_claim_for_the_whole_host_can_have_the_slices_environment(cluster):
    whole = manifest("example-pods.yaml")[3]
    whole["spec"]["spec"]["devices"]["requests"][0]["exactly"]["count"] = 8
    cluster.apply(template("whole", whole["spec"]["spec"]["devices"]), pod("whole", "whole"))
    chips, variables = seen_by(cluster, "whole")
    assert len(chips) == 8 and (variables["TPU_TOPOLOGY"], variables["TPU_WORKER_ID"]) == ("2x4", "0")


def test_root_on_the_socket_is_no_admin_and_the_driver_cannot_write_another_nodes_chips(cluster):
    assert "is for admins" in cluster.attempt("tpud", "cordon", "0", "--reason=mine").stderr
    [own] = cluster.get("resourceslices").values()
    forged = {**own, "metadata": {"name": "forged"}, "spec": {**own["spec"], "nodeName": "node-b"}}
    (cluster.folder / "forged.json").write_text(json.dumps(forged))
    refused = cluster.attempt("kubectl", f"--kubeconfig={cluster.driver_config}", "create", "--filename=forged.json")
    assert "only its own node's chips" in refused.stderr
