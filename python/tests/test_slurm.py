"""Jobs on a real Slurm, which is set up with the lines that tpud prints."""

import re
import shutil
import tempfile
from pathlib import Path

import pytest
from conftest import BINARY, REPOSITORY, TOOLS, eventually
from node import Node

pytestmark = pytest.mark.root

SLURM = TOOLS / "slurm"
# It runs until its file is removed.
JOB = 'echo "$TPU_VISIBLE_CHIPS" >> {0}; while [ -e {0} ]; do sleep 0.05; done'


@pytest.fixture(scope="module")
def booted():
    # Where other users can reach it.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        node = Node(Path(folder))
        try:
            boot(node)
            yield node
        finally:
            node.close()


def boot(node):
    hook = node.folder / "hook"
    shutil.copy(BINARY, node.folder)
    hook.write_text((REPOSITORY / "deploy/slurm-hook").read_text().replace("/usr/bin/tpud", f"{node.folder}/tpud"))
    hook.chmod(0o755)
    node.serve()
    printed = node.run("tpud", "slurm-hook", "--script", hook, "--sysroot", node.folder / "root")
    settings, resources = printed.split("\n\n")
    gres = re.search(r"Gres=\S+", settings)[0]
    ports = ["6817", "6818"]
    node.start("slurm", REPOSITORY / "tests/slurm.sh", SLURM, node.folder, *ports, settings, gres, resources)
    node.variables["SLURM_CONF"] = f"{node.folder}/slurm.conf"
    node.variables["LD_LIBRARY_PATH"] = f"{SLURM}/usr/lib/x86_64-linux-gnu/slurm-wlm"
    node.variables["PATH"] += f":{SLURM}/usr/bin"
    eventually(lambda: "slurmd started" in node.log("slurm") or node.running["slurm"].poll() is not None)
    assert node.attempt("srun", "--immediate=20", "true").returncode == 0, node.log("slurm")


@pytest.fixture
def node(booted):
    yield booted
    eventually(lambda: not booted.leases() and not booted.run("squeue", "--noheader"))
    assert booted.run("sinfo", "--noheader", "--format=%T").strip() == "idle"


def submit(node, name, chips):
    flags = ["--parsable", f"--gres=gpu:tpu:{chips}", f"--output={name}.out"]
    return node.run("sbatch", *flags, "--wrap", JOB.format(name)).strip()


def chips_of(node, name, runs=1):
    path = node.folder / name
    lines = eventually(lambda: path.exists() and len(found := path.read_text().splitlines()) >= runs and found)
    return [int(chip) for chip in lines[-1].split(",")]


def finish(node, *names):
    for name in names:
        (node.folder / name).unlink()


def test_jobs_of_mixed_sizes_get_chips_of_their_own_that_libtpu_can_open(node):
    # Slurm itself picks 1 and 2 for the second.
    for name, size in {"a": 1, "b": 2, "c": 1}.items():
        submit(node, name, size)
    a, b, c = (chips_of(node, name) for name in "abc")
    assert sorted(a + b + c) == [0, 1, 2, 3] and b in ([0, 1], [2, 3])
    finish(node, *"abc")


def test_a_job_that_fits_only_by_count_waits_for_a_valid_set_and_can_be_cancelled_meanwhile(node):
    others = [node.ask("acquire", f"--chip-ids={chip}", "--ttl=1h")["lease"]["id"] for chip in (0, 3)]
    cancelled = submit(node, "d", 2)
    submit(node, "e", 2)
    eventually(lambda: sum("queuePosition" in it for it in node.leases()) == 2)
    node.run("scancel", cancelled)
    eventually(lambda: sum("queuePosition" in it for it in node.leases()) == 1)
    node.kill("tpud")
    node.serve()
    assert not (node.folder / "e").exists()
    node.run("tpud", "release", others[1])
    assert chips_of(node, "e") == [2, 3] and not (node.folder / "d").exists()
    assert "waiting for 2 chips" in (node.folder / "e.out").read_text()
    node.run("tpud", "release", others[0])
    finish(node, "e")


def test_a_count_that_can_never_work_fails_the_job_and_spares_the_node(node):
    failed = node.attempt("srun", "--gres=gpu:tpu:3", "echo", "started")
    assert failed.returncode != 0 and "started" not in failed.stdout
    assert "a job cannot use 3 chips" in failed.stdout


def test_another_users_job_is_that_users_lease_which_they_cannot_release(node):
    script = f"{node.folder}/tpud leases; {node.folder}/tpud release $TPUD_LEASE; echo $TPU_VISIBLE_CHIPS"
    ran = node.attempt("srun", "--uid=nobody", "--gres=gpu:tpu:2", "sh", "-c", script)
    assert re.search(r"active +nobody +Slurm job", ran.stdout) and ran.stdout.endswith("0,1\n"), ran
    assert "is for admins" in ran.stderr


def test_a_requeued_job_gets_a_new_lease_and_one_that_ends_while_the_daemon_is_away_leaves_none(node):
    job = submit(node, "f", 1)
    chips_of(node, "f")
    [first] = node.leases()
    node.run("scontrol", "requeue", job)
    eventually(lambda: node.run("squeue", "--noheader", "--format=%T").strip() == "PENDING" and not node.leases())
    # Slurm refuses a start in the very second that the last run was revoked.
    node.run("scontrol", "update", f"job={job}", "StartTime=now+2")
    chips_of(node, "f", runs=2)
    assert [it["id"] != first["id"] for it in node.leases()] == [True]

    node.kill("tpud")
    node.run("scancel", job)
    eventually(lambda: not node.run("squeue", "--noheader"))
    node.serve()


def test_a_step_has_all_of_its_jobs_chips_or_none(node):
    script = "srun --gres=none sh -c 'echo none:$TPU_VISIBLE_CHIPS'; srun --gres=gpu:tpu:1 echo started"
    node.run("sbatch", "--gres=gpu:tpu:2", "--output=steps", "--wrap", f"{script}; echo done")
    printed = eventually(lambda: "done" in (text := node.attempt("cat", "steps").stdout) and text)
    assert "none:\n" in printed and "none can have just 1" in printed and "started" not in printed
