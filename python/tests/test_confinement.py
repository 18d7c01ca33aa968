"""What native code in a driver process can reach."""

import os
import signal
from pathlib import Path

import pytest
from conftest import BINARY, CPU_PLUGIN, eventually, run

import tpud

pytestmark = pytest.mark.root


@pytest.fixture
def intrude(serve_tpu, credentials, tmp_path):
    def attempt(*arguments):
        # The folder around the credentials is opened to drivers on purpose.
        settings = ["--credentials", credentials, "--driver-path", tmp_path, *arguments]
        daemon = serve_tpu(*settings)
        daemon.stop()
        secrets = [next((daemon.folder / "state").glob("*.db")), next(credentials.glob("*.key"))]
        daemon.prefix += [f"STANDIN_SECRETS={secrets[0]}:{secrets[1]}", f"STANDIN_SOCKET={daemon.folder}/socket"]
        daemon.prefix += [f"TMPDIR={tmp_path}"]
        daemon.start()
        with daemon.client.acquire(4, hosted=True) as lease, pytest.raises(tpud.Error, match="worked:") as caught:
            lease.compile("anything", [])
        worked, child = str(caught.value).split("worked: ")[1].split("; child ")
        return worked, Path(f"/proc/{child}")

    return attempt


def is_running(process):
    return process.exists() and "State:\tZ" not in (process / "status").read_text()


def test_a_program_reaches_no_state_credentials_or_daemon_and_ends_with_its_lease(intrude, tmp_path):
    worked, child = intrude()
    assert worked == "scratch"
    eventually(lambda: not is_running(child) and not list(tmp_path.glob("tpud-driver-*")))


def test_unconfined_it_would_reach_them_all(intrude):
    worked, child = intrude("--no-confinement")
    assert worked == "read write chmod read write chmod fchmod connect signal limit scratch"
    if is_running(child):
        os.kill(int(child.name), signal.SIGKILL)


def test_on_a_kernel_without_landlock_only_admins_compute_and_the_doctor_says_why(serve, credentials, tmp_path):
    run("cc", "-Wall", "-Werror", Path(__file__).parents[2] / "tests/standins/no_landlock.c", "-o", tmp_path / "old")
    daemon = serve(*CPU_PLUGIN, "--credentials", credentials, "--compute-users", "alice", prefix=[tmp_path / "old"])
    with daemon.client.acquire(1, hosted=True) as lease:
        assert float(lease.jit(lambda x: x + 1)(1.0)) == 2
    alice = tpud.Client(daemon.tcp, identity=credentials / "users/alice")
    with alice.acquire(1, hosted=True) as lease, pytest.raises(tpud.PermissionDenied, match=r"only admins.*Landlock"):
        lease.put([1.0])
    report = run("sh", "-c", '"$0" --address "$1" doctor || true', BINARY, daemon.socket)
    assert "Landlock is not available" in " ".join(report.split())
