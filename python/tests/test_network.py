"""A job in one network namespace, and a daemon with the real XLA CPU plugin in another."""

import os
import subprocess
import sys

import pytest
from conftest import CPU_PLUGIN, REPOSITORY, eventually, run

pytestmark = pytest.mark.root


class Network:
    def __init__(self):
        self.names = [f"tpud-{os.getpid()}-{side}" for side in ("daemon", "job")]
        self.daemon, self.job = (["ip", "netns", "exec", name] for name in self.names)
        self.processes = []
        for name in self.names:
            run("ip", "netns", "add", name)
        run(*self.daemon, "ip", "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", self.names[1])
        for side, address in [(self.daemon, "10.9.0.1/24"), (self.job, "10.9.0.2/24")]:
            run(*side, "ip", "address", "add", address, "dev", "wire")
            run(*side, "ip", "link", "set", "wire", "up")

    def set_wire(self, state):
        run(*self.daemon, "ip", "link", "set", "wire", state)

    def start_job(self, *arguments, identity):
        variables = {**os.environ, "TPUD_ADDRESS": "10.9.0.1", "TPUD_IDENTITY": str(identity)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.processes.append(subprocess.Popen([*self.job, sys.executable, *arguments], env=variables, **pipes))
        return self.processes[-1]

    def close(self):
        for process in self.processes:
            process.kill()
            process.communicate()
        for name in self.names:
            run("ip", "netns", "delete", name)


@pytest.fixture
def network():
    network = Network()
    yield network
    network.close()


@pytest.fixture
def daemon(serve, network, credentials):
    settings = ["--credentials", credentials, "--compute-users", "alice,bob", "--keepalive", "1s"]
    return serve(*CPU_PLUGIN, *settings, prefix=network.daemon, listen="10.9.0.1:8460")


EXAMPLE = REPOSITORY / "python/examples/train.py"


def test_the_example_trains_over_tls_and_matches_local_jax(network, daemon, credentials):
    printed, _ = network.start_job(EXAMPLE, identity=credentials / "users/alice").communicate()
    losses = [float(line.split("loss ")[1].split(",")[0]) for line in printed.splitlines()[:-1]]
    assert printed.endswith("The losses match.\n") and losses[-1] < losses[0] / 2
    assert (daemon.map(), daemon.drivers()) == ("....", [])


def test_killing_one_of_two_jobs_frees_its_device_after_its_linger_and_spares_the_other(network, daemon, credentials):
    jobs = []
    for chip, user in enumerate(["alice", "bob"]):
        jobs.append(
            network.start_job(EXAMPLE, "--steps=100000000", "--linger=3", identity=credentials / "users" / user)
        )
        assert jobs[-1].stdout.readline().startswith(f"chip {chip}, step 0")
    doomed_driver, other_driver = sorted(daemon.drivers(), key=int)

    jobs[0].kill()
    eventually(lambda: daemon.client.leases()[0].HasField("expires_in"))
    eventually(lambda: daemon.map() == ".#..")
    assert "did not come back in time" in (daemon.folder / "log").read_text()
    assert daemon.drivers() == [other_driver] and not os.path.exists(f"/proc/{doomed_driver}")
    assert jobs[1].poll() is None and "step 50" in jobs[1].stdout.readline()


def test_a_lease_and_a_donating_step_survive_a_cut_that_breaks_the_connection(network, daemon, credentials):
    script = """if True:
        import numpy, tpud
        with tpud.Client().acquire(1, hosted=True) as lease:
            step = lease.jit(lambda x: x + 1, donate_argnums=0)
            x = step(numpy.float32(0))
            print("ready", flush=True)
            input()
            print(float(step(x)))"""
    job = network.start_job("-c", script, identity=credentials / "users/alice")
    assert job.stdout.readline() == "ready\n"
    network.set_wire("down")
    job.stdin.write("\n")
    job.stdin.flush()
    eventually(lambda: daemon.client.leases()[0].HasField("expires_in"))
    network.set_wire("up")
    assert (job.communicate()[0], job.returncode) == ("2.0\n", 0)
