"""JAX, torch_xla and Ray, whose own code divides a lease. Each line that is typed here is in the manual."""

import os

import pytest
from tpu_vm import Slice, build_libraries, failure, output, typed

pytestmark = pytest.mark.root

HOSTS = ["v4-8", "v5litepod-4", "v6e-4", "tpu7x-8"]
SLICES = ["v4-32", "v5litepod-16", "v6e-16", "tpu7x-32"]


def on(kinds, *usual):
    """torch_xla takes seconds to start, so it meets every kind only in a long run."""
    return pytest.mark.parametrize("kind", kinds if "TPUD_EVERY_GENERATION" in os.environ else usual)


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    return build_libraries(tmp_path_factory.mktemp("libraries"))


@pytest.fixture
def vm(tmp_path_factory, libraries):
    made = []

    def start(kind, **metadata):
        made.append(Slice(tmp_path_factory.mktemp("vm"), libraries, kind, **metadata))
        return made[-1].serve()

    yield start
    for each in made:
        each.end()


def occupy(host, chips):
    job = host.start(f"tpud run --chip-ids {chips} -- sh -c 'echo held; cat'")
    assert job.stdout.readline() == "held\n"


def pair_shape(kind):
    return "2,1,1" if kind == "v5litepod-4" else "1,2,1"


def sums(ranks):
    return [f"rank {rank} sums to 3.0" for rank in range(ranks)]


def assert_one_on_each(opened, devices, hosts=(0,)):
    """The stand-in has seen to it that the tasks fit their grid, and that no port is used twice."""
    assert [line[:3] for line in opened] == [(host, [device], "1,1,1") for host in hosts for device in devices]
    assert sorted(line[4] for line in opened) == list(range(len(opened)))
    assert len({line[3] for line in opened}) == 1


def test_the_stand_in_refuses_what_libtpu_does(vm):
    host = vm("v4-8")
    jax = "python -c 'import jax; print(jax.devices()[0].id, flush=True); input()' # train_jax"
    linked = {"TPU_PROCESS_ADDRESSES": "localhost:9000", "TPU_PROCESS_PORT": 9000}
    assert host.start(jax, TPU_VISIBLE_CHIPS=0, **linked).stdout.readline() == "0\n"
    assert "device 0 is busy" in failure(host.start(jax))
    assert "port 9000 of localhost is in use" in failure(host.start(jax, TPU_VISIBLE_CHIPS=1, **linked))
    assert "does not fit" in failure(host.start(jax, TPU_VISIBLE_CHIPS=1, TPU_CHIPS_PER_HOST_BOUNDS="2,2,1"))


@pytest.mark.parametrize("kind", HOSTS)
def test_jax_on_a_whole_host_and_on_parts_of_it_side_by_side(vm, kind):
    host = vm(kind)
    cores = host.cores
    job = host.start(typed("tpud run --chips 4 -- python train.py", "train_jax.py"))
    assert output(job) == [f"process 0 of 1 has {4 * cores}"]
    assert host.opened() == [(0, list(range(4 * cores)), "", "", 0, None)]

    jobs = [host.start(f"tpud run --chip-ids {chips} -- python train_jax.py", 3) for chips in ["0", "1", "2,3"]]
    assert [output(job) for job in jobs] == [[f"process 0 of 1 has {chips * cores}"] for chips in [1, 1, 2]]
    assert [line[1:5] for line in host.opened()] == [
        (list(range(cores)), "1,1,1", "1,1,1", 0),
        (list(range(cores, 2 * cores)), "1,1,1", "1,1,1", 0),
        (list(range(2 * cores, 4 * cores)), pair_shape(kind), "1,1,1", 0),
    ]


@on(HOSTS, "v6e-4", "tpu7x-8")
def test_jax_with_a_process_for_each_chip(vm, kind):
    host = vm(kind)
    count = 2 * host.cores
    occupy(host, "0,1")
    job = host.start(typed("tpud run --chips 2 --per-chip -- python train.py", "train_jax.py"), count)
    assert output(job) == [f"process {rank} of {count} has 1" for rank in range(count)]
    assert_one_on_each(host.opened(), range(count, 2 * count))


def test_jax_on_part_of_a_multislice_waits_for_no_other_slice(vm):
    multislice = {"MEGASCALE_NUM_SLICES": 2, "MEGASCALE_SLICE_ID": 1, "MEGASCALE_COORDINATOR_ADDRESS": "127.0.0.9"}
    host = vm("v6e-4", **multislice)
    for inherited in [{}, multislice]:
        assert output(host.start("tpud run --chips 1 -- python train_jax.py", **inherited)) == ["process 0 of 1 has 1"]


@pytest.mark.parametrize("kind", ["v6e-8", "tpu7x-32"])
def test_the_whole_slice_sees_what_it_would_without_tpud(vm, kind):
    pod = vm(kind)
    inherited = {"MEGASCALE_NUM_SLICES": 2, "TPU_TOPOLOGY_ALT": "twisted", "TPU_WORKER_HOSTNAMES": "a,b"}
    hosts = range(len(pod.addresses))
    is_gang = len(hosts) > 1
    line = f"tpud run {'--gang all --chips 16' if is_gang else '--chips 8'} -- env"
    jobs = [pod.start(line, host=host, **inherited) for host in hosts]
    printed = [output(job) for job in jobs]
    within = set(printed[0])
    without = set(output(pod.start("env", **inherited)))
    assert without <= within
    added = {line.split("=")[0] for line in within - without if not line.startswith("TPUD_")}
    if is_gang:
        added -= {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}
    assert added == {"ALLOW_MULTIPLE_LIBTPU_LOAD", "TPU_LOG_DIR", "TPU_RUNTIME_METRICS_PORTS"}


def start_gang(pod, line, processes):
    jobs = [pod.start(line, processes, host) for host in range(len(pod.addresses))]
    printed = sorted(line for job in jobs for line in output(job))
    opened = pod.opened()
    return printed, opened, sorted({line[0] for line in opened})


@on(SLICES, "v5litepod-16", "tpu7x-32")
def test_jax_in_a_gang_on_half_a_slice(vm, kind):
    pod = vm(kind)
    printed, opened, _ = start_gang(pod, typed("tpud run --gang train --chips 8 -- python train.py", "train_jax.py"), 2)
    assert printed == [f"process {rank} of 2 has {4 * pod.cores}" for rank in range(2)]
    assert sorted((len(devices), tile, task) for _, devices, tile, _, task, _ in opened) == [
        (4 * pod.cores, "2,2,1", task) for task in range(2)
    ]
    assert {"".join(sorted(line[3])) for line in opened} == {",,112"}


@pytest.mark.parametrize(
    ("kind", "line", "script"),
    [
        (kind, line, script)
        for usual, line, script in [
            ("v4-8", "tpud run --chips 4 --per-chip -- python train.py", "train_launch.py"),
            (None, "tpud run --chips 4 --per-chip -- python train.py", "train_torchrun.py"),
            ("v5litepod-4", "tpud run --chips 4 -- python train.py", "train_spawn.py"),
            ("v6e-4", "tpud run --chips 4 -- torchrun --nproc-per-node 4 train.py", "train_torchrun.py"),
            ("tpu7x-8", "tpud run --chips 4 -- python train.py", "train_launch.py"),
        ]
        for kind in HOSTS
        if kind == usual or "TPUD_EVERY_GENERATION" in os.environ
    ],
)
def test_torch_xla_on_a_whole_host(vm, kind, line, script):
    host = vm(kind)
    count = 4 * host.cores
    line = typed(line, script).replace("--nproc-per-node 4", f"--nproc-per-node {count}")
    assert output(host.start(line, count)) == sums(count)
    opened = host.opened()
    assert_one_on_each(opened, range(count))
    assert opened[0][3] == ("2,2,1,2" if kind == "tpu7x-8" else "2,2,1")


@on(HOSTS, "v5litepod-4")
@pytest.mark.parametrize("script", ["train_launch.py", "train_spawn.py"])
def test_torch_xla_on_part_of_a_host(vm, kind, script):
    host = vm(kind)
    count = 2 * host.cores
    occupy(host, "0,1")
    assert output(host.start(typed("tpud run --chips 2 -- python train.py", script), count)) == sums(count)
    assert_one_on_each(host.opened(), range(count, 2 * count))


def test_torch_xla_on_one_chip_beside_another(vm):
    host = vm("v4-8")
    jobs = [host.start(f"tpud run --chip-ids {chip} -- python train_launch.py", 2) for chip in [1, 2]]
    assert [output(job) for job in jobs] == [sums(1)] * 2
    assert [line[1:5] for line in host.opened()] == [([chip], "1,1,1", "1,1,1", 0) for chip in [1, 2]]


@on(SLICES, "v4-32")
def test_torch_xla_in_a_gang_on_half_a_slice(vm, kind):
    line = typed("tpud run --gang train --chips 8 -- python train.py", "train_launch.py")
    pod = vm(kind)
    printed, opened, hosts = start_gang(pod, line, 8 * pod.cores)
    assert printed == sorted(sums(8 * pod.cores))
    assert_one_on_each(opened, range(4 * pod.cores), hosts)


def test_launchers_that_would_leave_their_lease_are_refused_before_they_start(vm):
    host = vm("v4-8")
    assert "--per-chip -- python" in failure(host.start("tpud run --chips 2 -- torchrun --nproc_per_node=2 train.py"))
    assert "leave it out" in failure(host.start("tpud run --chips 4 --per-chip torchrun --nproc-per-node 4 train.py"))
    assert "--per-chip -- python" in failure(host.start("tpud run --chips 1 -- torchrun --nproc 2 train.py"))
    assert "whole host" in failure(host.start("tpud run --chips 2 -- vllm serve MODEL --pipeline-parallel-size 2"))


def test_torch_xla_divides_part_of_a_host_only_when_its_launcher_is_called_from_wherever(vm, tmp_path):
    host, script = vm("v4-8"), tmp_path / "train.py"
    occupy(host, "0,1")
    script.write_text("print('once')\nif False:\n    torch_xla.launch(train)\n")
    assert output(host.start(f"tpud run --chips 2 -- python {script}")) == ["once"]
    indirect = "import torch_xla as xla, train_launch as it; getattr(xla, 'launch')(it.train)"
    assert output(host.start(f'tpud run --chips 2 -- python -c "{indirect}"', 2)) == sums(2)
    assert_one_on_each(host.opened(), range(2, 4))


def test_vllm_is_kept_from_counting_from_chip_0_on_part_of_a_host(vm, tmp_path):
    host = vm("v6e-4")
    (tmp_path / "vllm").write_text('#!/bin/sh\necho "$TPU_VISIBLE_CHIPS $TPU_MULTIPROCESS_DP"')
    (tmp_path / "vllm").chmod(0o755)
    occupy(host, "0,1")
    for mode in ["tensor", "data"]:
        line = typed(f"tpud run --chips 2 -- vllm serve MODEL --{mode}-parallel-size 2", "")
        assert output(host.start(f"PATH=$PATH:{tmp_path}; {line}")) == ["2,3 0"]


@on(HOSTS, "v4-8", "tpu7x-8")
def test_ray_divides_part_of_a_host_among_its_actors(vm, kind):
    host = vm(kind)
    cores = host.cores
    occupy(host, "0,1")
    assert "Ray has 2" in output(host.start(typed("tpud run --chips 2 -- python train.py", "ray_actors.py"), 2))
    assert [line[1:] for line in host.opened()] == [
        (list(range(chip * cores, (chip + 1) * cores)), "1,1,1", "1,1,1", 0, None) for chip in [2, 3]
    ]


@on(HOSTS[:3], "v5litepod-4")
def test_ray_divides_a_whole_host_among_its_actors(vm, kind):
    host = vm(kind)
    assert "Ray has 4" in output(host.start("tpud run --chips 4 -- python ray_actors.py", 4))
    assert [line[1:3] for line in host.opened()] == [([chip], "1,1,1") for chip in range(4)]


@on(HOSTS, "v6e-4")
def test_ray_actors_take_leases_of_their_own(vm, kind):
    host = vm(kind)
    cores = host.cores
    occupy(host, "0,1")
    output(host.start("python ray_actors.py own", 2))
    assert [line[1:5] for line in host.opened()] == [
        (list(range(chip * cores, (chip + 1) * cores)), "1,1,1", "1,1,1", 0) for chip in [2, 3]
    ]


def test_a_job_that_opens_a_chip_outside_its_lease_is_told_at_once(vm):
    host = vm("v4-8")
    job = host.start(f"tpud run --chip-ids 3 -- sh -c 'exec 7< {host.nodes[0][1]}; cat'")
    assert "chip 1" in job.stderr.readline()
