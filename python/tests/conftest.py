"""Real daemons, from the binary that `cargo build` made."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import tpud

REPOSITORY = Path(__file__).parents[2]
TOOLS = Path(os.environ.get("TPUD_TOOLS", REPOSITORY / ".tools"))
BUILT = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target")) / "debug/tpud"
BINARY = Path(os.environ.get("TPUD_BINARY", BUILT))
CPU_LIBRARY = TOOLS / "plugin/xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so"
CPU_PLUGIN = ["--library", CPU_LIBRARY, "--plugin-option=cpu_device_count=4"]
PATIENCE = 90

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["PYTHONPATH"] = str(REPOSITORY / "python/src")


def eventually(check):
    deadline = time.monotonic() + PATIENCE
    while not (found := check()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return found


def run(*command, timeout=300, **options):
    finished = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def python(script, *arguments):
    return run(sys.executable, "-c", script, *arguments)


class Daemon:
    def __init__(self, folder, arguments, prefix, listen):
        self.folder = folder
        self.arguments = arguments
        self.prefix = prefix
        self.tcp = listen
        self.socket = f"unix:{folder}/socket"
        self.start()
        self.client = tpud.Client(self.socket)

    def start(self):
        places = ["--state-dir", self.folder / "state", "--socket", self.folder / "socket", "--sysroot", self.folder]
        log = self.folder / "log"
        with log.open("w") as output:
            command = [
                *self.prefix,
                BINARY,
                "serve",
                *self.arguments,
                *places,
                "--listen",
                self.tcp,
                "--log-format=json",
            ]
            self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=output)

        def serving():
            assert self.process.poll() is None, log.read_text()
            return next((line for line in log.read_text().split("\n")[:-1] if '"serving"' in line), None)

        self.tcp = json.loads(eventually(serving)).get("listen", "off")

    def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        self.process.wait()

    def command(self, *arguments):
        return run(BINARY, "--address", self.socket, *arguments)

    def map(self):
        return "".join(" .#~!x?"[chip.state] for chip in self.client.inventory().chips)

    def drivers(self):
        return subprocess.run(["pgrep", "-P", str(self.process.pid)], capture_output=True, text=True).stdout.split()


@pytest.fixture
def serve(tmp_path_factory):
    daemons = []

    def start(*arguments, prefix=(), listen="127.0.0.1:0"):
        daemons.append(Daemon(tmp_path_factory.mktemp("d"), arguments, prefix, listen))
        return daemons[-1]

    yield start
    for daemon in daemons:
        daemon.client.close()
        daemon.stop()


@pytest.fixture
def credentials(tmp_path):
    run(BINARY, "credentials", tmp_path / "credentials", "--host", "10.9.0.1", "--user", "alice,bob")
    return tmp_path / "credentials"


@pytest.fixture(scope="session")
def posing_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("library") / "tpu.so"
    source = REPOSITORY / "tests/standins/tpu.c"
    run("cc", "-Wall", "-Werror", "-shared", "-fPIC", "-I", CPU_LIBRARY.parent / "include", source, "-o", library)
    return library


@pytest.fixture
def serve_tpu(serve, posing_library):
    """A daemon whose CPU poses as a TPU, in a network of its own."""

    def start(*arguments, **variables):
        settings = [f"{name}={value}" for name, value in {"STANDIN_CPU_PLUGIN": CPU_LIBRARY, **variables}.items()]
        library = ["--library", posing_library, "--plugin-option=cpu_device_count=4", "--driver-path", CPU_LIBRARY]
        return serve(*library, *arguments, prefix=["unshare", "--net", "env", *settings], listen="off")

    return start


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Of tpud-jax."""
    folder = tmp_path_factory.mktemp("wheel")
    maturin = [Path(sys.executable).with_name("maturin"), "build", "--locked", "--strip", "--out", folder]
    run(*maturin, "--interpreter", sys.executable, cwd=REPOSITORY / "crates/plugin", timeout=1800)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def plugin_path(wheel, tmp_path_factory):
    """A PYTHONPATH with the plugin installed."""
    folder = tmp_path_factory.mktemp("plugin")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, wheel)
    return f"{folder}:{os.environ['PYTHONPATH']}"


class Job:
    """A Python process that has the plugin, and is told what to do by lines."""

    def __init__(self, command, variables):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self.process = subprocess.Popen(command, env=variables, text=True, start_new_session=True, **pipes)

    def line(self):
        return self.process.stdout.readline().strip() or pytest.fail(self.process.stderr.read())

    def hears(self, words):
        assert any(words in line for line in self.process.stderr), f"it never said {words!r}"

    def go_on(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()

    def output(self):
        printed, said = self.process.communicate(timeout=600)
        assert self.process.returncode == 0, printed + said
        return printed

    def failure(self):
        """The exception that ended it, without its traceback."""
        printed, said = self.process.communicate(timeout=PATIENCE)
        assert self.process.returncode == 1, printed + said
        return next(line for line in said.splitlines()[::-1] if "Error: " in line)


@pytest.fixture
def jax_job(plugin_path):
    jobs = []

    def start(daemon, script, *arguments, python=(sys.executable,), **variables):
        """`script` is a file, or a text for which `jax`, `jnp` and `np` are imported."""
        if isinstance(script, str):
            program = ["-uc", "import jax, jax.numpy as jnp, numpy as np\n" + textwrap.dedent(script)]
        else:
            program = [script]
        variables = {"PYTHONPATH": plugin_path, "TPUD_CHIPS": 4, "TPUD_ADDRESS": daemon.socket, **variables}
        variables = {name: str(value) for name, value in {**os.environ, **variables}.items() if value is not None}
        jobs.append(Job([*python, *program, *arguments], variables))
        return jobs[-1]

    yield start
    for job in jobs:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.process.pid, signal.SIGKILL)
        job.process.wait()
