"""What becomes of a JAX job on a laptop when things go wrong."""

import contextlib
import os
import random
import signal
import socket
import threading
from pathlib import Path

import pytest
from conftest import CPU_PLUGIN, eventually


@pytest.fixture
def daemon(serve, credentials):
    return serve(*CPU_PLUGIN, "--credentials", credentials, "--compute-users", "alice")


@pytest.fixture
def over_tls(daemon, credentials):
    return {"TPUD_ADDRESS": daemon.tcp, "TPUD_IDENTITY": credentials / "users/alice"}


class Relay:
    """Forwards TCP, and breaks each connection after a seeded number of bytes."""

    def __init__(self, target, most_bytes):
        host, port = target.split(":")
        self.target = (host, int(port))
        self.most_bytes = most_bytes
        self.random = random.Random(0)
        self.cuts = 0
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = self.listener.accept()[0], socket.create_connection(self.target)
                for source, sink in (ends, ends[::-1]):
                    allowed = self.random.randrange(10_000, self.most_bytes)
                    threading.Thread(target=self.forward, args=(source, sink, allowed), daemon=True).start()

    def forward(self, source, sink, allowed):
        with contextlib.suppress(OSError):
            while allowed and (data := source.recv(min(allowed, 1 << 16))):
                sink.sendall(data)
                allowed -= len(data)
        if allowed == 0:
            self.cuts += 1
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def test_cuts_at_any_byte_lose_nothing_and_run_nothing_twice(daemon, jax_job, over_tls):
    relay = Relay(daemon.tcp, 6_000_000)
    script = """
        add = jax.jit(jnp.add, donate_argnums=0)
        total, expected, random = jnp.zeros(200_000, int), 0, np.random.default_rng(0)
        for step in range(100):
            batch = random.integers(0, 100, 200_000, np.int32)
            total, expected = add(total, batch), expected + batch
            if step % 2:
                np.testing.assert_array_equal(total, expected)"""
    jax_job(daemon, script, **{**over_tls, "TPUD_ADDRESS": relay.address}).output()
    relay.listener.close()
    assert relay.cuts > 15


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"TPUD_CHIPS": "four"}, "TPUD_CHIPS"),
        ({"TPUD_CHIPS": 5}, "5 chips"),
        ({"JAX_DEFAULT_DEVICE": "cpu"}, "JAX_DEFAULT_DEVICE"),
        ({"TPUD_HELD_BY": 1 << 30, "TPUD_WAIT": 0}, "4 chips"),
        ({"TPUD_WAIT": "soon"}, "TPUD_WAIT"),
        ({"TPUD_WAIT": 0}, "4 chips"),
        ({"TPUD_WAIT": "100MS"}, "100ms"),
        ({"TPUD_ADDRESS": "127.0.0.1:1"}, "cannot reach"),
        ({"TPUD_IDENTITY": "~/nowhere"}, f"{Path.home()}/nowhere/ca.pem"),
        ({"TPUD_IDENTITY": None}, "TPUD_IDENTITY"),
        ({"TPUD_IDENTITY": "bob"}, "--compute-users"),
    ],
)
def test_without_its_chips_a_script_raises_and_never_uses_the_cpu(daemon, jax_job, over_tls, settings, cause):
    if settings.get("TPUD_IDENTITY") == "bob":
        settings = {"TPUD_IDENTITY": over_tls["TPUD_IDENTITY"].with_name("bob")}
    script = """
        try:
            jnp.ones(1)
        except RuntimeError:
            jnp.ones(1)"""
    with daemon.client.acquire(1):
        assert cause in jax_job(daemon, script, **{**over_tls, **settings}).failure()


def test_a_waiter_shows_its_place_and_ctrl_c_takes_it_out_of_the_queue(daemon, jax_job, over_tls):
    with daemon.client.acquire(1):
        first = jax_job(daemon, "jax.devices()", **over_tls)
        first.hears("waiting for 4 chips, number 1 in the queue")
        second = jax_job(daemon, "print(jnp.arange(3).sum())", **over_tls)
        second.hears("number 2 in the queue")
        first.process.send_signal(signal.SIGINT)
        first.hears("KeyboardInterrupt")
        second.hears("number 1 in the queue")
    assert second.output() == "3\n"


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("pass", 0),
        ("exit(3)", 3),
        ("1 / 0", 1),
        ("raise KeyboardInterrupt", -2),
        ("os.kill(os.getpid(), 15); input()", -15),
        ("os.execlp('true', 'true')", 0),
    ],
)
def test_any_exit_frees_the_chips_without_a_linger(daemon, jax_job, over_tls, ending, status):
    script = f"""
        import atexit, os
        atexit.register(lambda: print(x.sum()))
        x = jnp.ones(3) + 1
        {ending}"""
    job = jax_job(daemon, script, **over_tls)
    assert job.process.wait() == status
    assert daemon.map() == "...."
    assert job.process.stdout.read() == ("" if "os." in ending else "6.0\n")


LOOP = """
    x = jnp.ones((200, 200))
    print(float(x[0, 0]))
    while True:
        x = jnp.tanh(x @ x)"""


def test_a_lost_lease_or_a_dead_driver_or_daemon_is_an_exception_with_the_cause(daemon, jax_job):
    for fault, cause in [
        (lambda: daemon.command("revoke", daemon.client.leases()[0].id, "--grace=0", "--reason=lunch"), "lunch"),
        (lambda: os.kill(int(daemon.drivers()[0]), signal.SIGKILL), "killed by SIGKILL"),
        (lambda: (daemon.stop(), daemon.start()), "has ended"),
    ]:
        job = jax_job(daemon, LOOP)
        assert job.line() == "1.0"
        fault()
        assert cause in job.failure()


def test_ctrl_c_works_while_the_daemon_is_away(daemon, jax_job):
    job = jax_job(daemon, LOOP)
    assert job.line() == "1.0"
    daemon.stop()
    job.hears("cannot be reached")
    job.process.send_signal(signal.SIGINT)
    job.hears("KeyboardInterrupt")


def test_ctrl_c_works_far_ahead_of_a_step_that_never_ends(daemon, jax_job, over_tls):
    script = """
        import signal
        spin = jax.jit(lambda x: jax.lax.while_loop(lambda x: x > 0, jnp.cos, x))
        x = spin(jnp.float32(1))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(1)
        while True:
            x = spin(x)"""
    job = jax_job(daemon, script, **over_tls)
    job.hears("KeyboardInterrupt")
    assert job.process.wait() == -signal.SIGINT
    # The chips drain until the driver process, which is still in that step, has been killed.
    assert all(lease.ending.message == "released" for lease in daemon.client.leases())
    eventually(lambda: not daemon.client.leases())


def test_a_notice_is_printed_and_leaves_time_to_save(daemon, jax_job):
    script = """
        import queue, tpud_jax
        notices = queue.Queue()
        tpud_jax.on_notice(notices.put)
        x = jnp.arange(3)
        print("training")
        notice = notices.get()
        print(notice.cause, 0 < notice.remaining <= 30, tpud_jax.notice() is notice, x + 1)"""
    job = jax_job(daemon, script, TPUD_PREEMPTIBLE="True")
    assert job.line() == "training"
    with daemon.client.acquire(1, wait=90):
        job.hears("; ends in")
    assert job.output() == "preempted True True [1 2 3]\n"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_data_loader_takes_no_lease_and_does_no_harm(daemon, jax_job, tmp_path, method):
    (tmp_path / "train.py").write_text(f"""
import concurrent.futures, multiprocessing, os, sys, jax, jax.numpy as jnp

def load(number):
    try:
        return int(jnp.arange(number).sum())
    except Exception as error:
        return "forked" in str(error)

if __name__ == "__main__":
    context = multiprocessing.get_context("{method}")
    with context.Pool(1) as early:
        print(early.map(load, [3]))
    with concurrent.futures.ProcessPoolExecutor(1, context) as early:
        assert early.submit(load, 3).result() == 3
    x = jnp.arange(4)
    with context.Pool(1) as late:
        print(late.map(load, [3]), flush=True)
    if not os.fork():
        del x
        sys.exit()
    os.wait()
    print(x + 1)
""")
    late = True if method == "fork" else 3
    assert jax_job(daemon, tmp_path / "train.py", TPUD_CHIPS=1).output() == f"[3]\n[{late}]\n[1 2 3 4]\n"
    with daemon.client.acquire(1) as lease:
        assert lease.id == "2"


def test_a_forked_worker_does_not_keep_the_lease_of_a_killed_job(daemon, jax_job):
    job = jax_job(daemon, "import os; jax.devices(); os.fork() or print('working'); input()")
    assert job.line() == "working"
    job.process.kill()
    eventually(lambda: daemon.map() == "....")


def peak_mib(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) >> 10


def test_memory_is_bounded_everywhere_when_the_client_runs_far_ahead(serve, jax_job, tmp_path):
    (tmp_path / "config").write_text("limits.hosted_mib_per_chip = 128")
    daemon = serve(*CPU_PLUGIN, "--config", tmp_path / "config")
    script = """
        step = jax.jit(lambda x, batch: jax.lax.fori_loop(0, 20, lambda _, x: jnp.tanh(x @ x), x) + batch[0])
        x, batch = jnp.ones((300, 300)), np.zeros(4 << 20, np.float32)
        for steps in (1, 80):
            for _ in range(steps):
                x = step(x, batch)
            print(float(x[0, 0]))
            input()"""
    job, peaks = jax_job(daemon, script, TPUD_CHIPS=1), []
    for _ in range(2):
        assert job.line() == "1.0"
        peaks.append([peak_mib(pid) for pid in (job.process.pid, daemon.process.pid, *daemon.drivers())])
        job.go_on()
    # Of 1,280 MiB that were sent.
    assert all(after - before < 150 for before, after in zip(*peaks, strict=True)), peaks


def test_the_clients_paths_touch_nothing_on_the_server(serve, jax_job, tmp_path):
    daemon = serve(*CPU_PLUGIN, "--no-confinement")
    script = f"""
        dumping = {{"xla_dump_to": "{tmp_path}/b"}}
        print(jax.jit(lambda x: x + 1)(1), jax.jit(lambda x: x * 3, compiler_options=dumping)(1))"""
    assert jax_job(daemon, script, XLA_FLAGS=f"--xla_dump_to={tmp_path}/a").output() == "2 3\n"
    assert not [path for path in tmp_path.rglob("*") if "optimizations" in path.name]
    eventually(lambda: not daemon.drivers())
