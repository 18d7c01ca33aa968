"""Jobs' memory and duty cycle, in a network of the daemon's own, since the ports are fixed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import BINARY, eventually, run

pytestmark = pytest.mark.root

GIB = 1 << 30
METRICS_JOB = [sys.executable, Path(__file__).with_name("metrics_job.py")]
TPU_INFO = """
import json, sys
from tpu_info import device, metrics
print(json.dumps([list(row[1:]) for row in metrics.get_chip_usage(device.TpuChip.V4, "localhost:" + sys.argv[1])]))
"""
# One port never speaks, and the other never stops.
HOSTILE = r"""
import os, socket, threading
def serve(port, reply):
    kept = []
    with socket.create_server(("127.0.0.1", port)) as listener:
        while True:
            kept.append(listener.accept()[0])
            try:
                while reply: kept[-1].sendall(reply)
            except OSError: print("hung up", flush=True)
threading.Thread(target=serve, args=(8433, b""), daemon=True).start()
serve(8434, b"\0\0\0\4\0\0\0\0\0" * 1000)
"""


class Host:
    def __init__(self, daemon):
        self.daemon = daemon
        self.processes = []
        self.inside = ["nsenter", f"--net=/proc/{daemon.process.pid}/ns/net"]
        run(*self.inside, "ip", "link", "set", "lo", "up")

    def start(self, *command, **variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 1, "text": True}
        self.processes.append(subprocess.Popen([*self.inside, *command], env={**os.environ, **variables}, **pipes))
        return self.processes[-1]

    def job(self, chip_ids, *command):
        return self.start(BINARY, "--address", self.daemon.socket, "run", "--chip-ids", chip_ids, "--", *command)

    def load(self, lease_id):
        lease = self.daemon.client.lease(lease_id)
        return lease.load if lease.HasField("load") else None


@pytest.fixture
def host(serve):
    settings = ["--simulate", "v4-8", "--idle-limit", "1s", "--metrics-listen", "0.0.0.0:8461"]
    made = Host(serve(*settings, prefix=["unshare", "--net"], listen="off"))
    yield made
    for process in made.processes:
        process.kill()
        process.wait()


def test_tpud_shows_the_figures_that_tpu_info_reads(host):
    job = host.job("2,3", *METRICS_JOB, "80", "2")
    port = job.stdout.readline().strip()
    used, total, duty_cycles = zip(*json.loads(run(*host.inside, sys.executable, "-c", TPU_INFO, port)), strict=True)
    load = eventually(lambda: host.load("1"))
    assert (load.memory_used_bytes, load.memory_total_bytes) == (sum(used), sum(total)) == (7 * GIB, 64 * GIB)
    assert load.duty_cycle == sum(duty_cycles) / 2 == 60
    assert "60% busy, 7.0/64.0 GiB" in host.daemon.command("status")
    scrape = "import urllib.request as r; print(r.build_opener(r.ProxyHandler({})).open(URL).read().decode())"
    scraped = run(*host.inside, sys.executable, "-c", scrape.replace("URL", "'http://127.0.0.1:8461/metrics'"))
    assert 'tpud_lease_duty_cycle_percent{lease="1"} 60' in scraped

    job.stdin.close()
    job.wait()
    [past] = host.daemon.client.history()
    assert (past.peak_memory_bytes, round(past.mean_duty_cycle)) == (7 * GIB, 60)


def test_an_idle_job_is_ended_only_for_a_waiter(host):
    busy = host.job("0", *METRICS_JOB, "50", "1")
    busy.stdout.readline()
    idle = host.job("1", *METRICS_JOB, "0", "1")
    idle.stdout.readline()
    eventually(lambda: (load := host.load("2")) and load.idle_for.seconds >= 2)
    assert "idle for" in host.daemon.command("status") and idle.poll() is None

    behind_busy = host.job("0", "true")
    assert host.job("1", "true").wait() == 0
    assert idle.wait() == -15 and busy.poll() is None and behind_busy.poll() is None
    assert "idle for over 1s while lease" in host.daemon.command("history", "2")


def test_a_port_that_is_silent_hostile_or_a_strangers_gives_no_figures(host):
    client = host.daemon.client
    leases = [client.reserve(chip_ids=[chip], ttl=600).lease.id for chip in (0, 2, 3)]
    stranger = host.start(*METRICS_JOB, "0", "1", TPU_RUNTIME_METRICS_PORTS="8431", AS_USER="1002")
    stranger.stdout.readline()
    hostile = host.start(sys.executable, "-c", HOSTILE)
    honest = host.job("1", *METRICS_JOB, "10", "1")
    honest.stdout.readline()
    assert hostile.stdout.readline() == "hung up\n"
    # Each reading is of all leases together.
    honest.stdin.write("20\n")
    eventually(lambda: (load := host.load("4")) and load.duty_cycle == 20)
    assert [host.load(lease) for lease in leases] == [None] * 3
