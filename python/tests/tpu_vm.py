"""A made-up slice of TPU VMs, in namespaces of its own, where real frameworks find chips and a strict libtpu."""

import json
import math
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from conftest import BINARY, CPU_LIBRARY, PATIENCE, REPOSITORY, TOOLS, eventually, run

LAUNCHERS = Path(__file__).with_name("launchers")
PCI_DEVICES = {"v4": 0x5E, "v5litepod": 0x63, "v6e": 0x6F, "tpu7x": 0x76}
DEVICE_KINDS = {"v4": "TPU v4", "v5litepod": "TPU v5 lite", "v6e": "TPU v6 lite", "tpu7x": "TPU7x"}
# Each type's chips, and those of each of its hosts.
SHAPES = {
    "v4-8": ([2, 2, 1], [2, 2, 1]),
    "v4-32": ([2, 2, 4], [2, 2, 1]),
    "v5litepod-4": ([2, 2], [2, 2, 1]),
    "v5litepod-16": ([4, 4], [2, 2, 1]),
    "v6e-4": ([2, 2], [2, 2, 1]),
    "v6e-8": ([2, 4], [2, 4, 1]),
    "v6e-16": ([4, 4], [2, 2, 1]),
    "tpu7x-8": ([2, 2, 1], [2, 2, 1]),
    "tpu7x-32": ([2, 2, 4], [2, 2, 1]),
}


class Slice:
    def __init__(self, folder, libraries, kind, **more_metadata):
        self.folder = folder
        self.libraries = libraries
        self.generation = kind.split("-")[0]
        self.processes = []
        shape, tile = SHAPES[kind]
        self.shape = [*shape, 1][:3]
        self.cores = 2 if self.generation == "tpu7x" else 1
        self.chips_per_host = math.prod(tile)
        self.addresses = [f"127.0.0.{host + 1}" for host in range(math.prod(shape) // self.chips_per_host)]
        described = {
            "ACCELERATOR_TYPE": kind,
            "TOPOLOGY": "x".join(map(str, shape)),
            "TPU_CHIPS_PER_PROCESS_BOUNDS": ",".join(map(str, tile)),
            "CHIPS_PER_HOST_BOUNDS": ",".join(map(str, tile)),
            "TPU_PROCESS_BOUNDS": ",".join(str(side // part) for side, part in zip(self.shape, tile, strict=True)),
            **more_metadata,
        }
        self.nodes = [self._make_host(host, described) for host in range(len(self.addresses))]
        attributes = {
            "tpu-env": (folder / "0/etc/tpu/tpu-env").read_text(),
            "accelerator-type": kind,
            "agent-worker-number": "0",
            "instance-id": "made-up",
            "worker-network-endpoints": ",".join(f"unknown:unknown:{address}" for address in self.addresses),
        }
        (folder / "attributes.json").write_text(json.dumps(attributes))
        machine = ["unshare", "--net", "--mount", sys.executable, LAUNCHERS / "machine.py", folder]
        self.machine = self._spawn(machine, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.machine.stdout.readline() == "ready\n"

    def _make_host(self, host, described):
        def write(name, text=""):
            path = self.folder / str(host) / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            return path

        write("etc/tpu/tpu-env", "".join(f"{key}: '{it}'\n" for key, it in {**described, "WORKER_ID": host}.items()))
        nodes = []
        for device in range(self.chips_per_host * self.cores):
            function = f"sys/bus/pci/devices/0000:00:{4 + device // self.cores:02x}.{device % self.cores}"
            write(f"{function}/device", f"{PCI_DEVICES[self.generation]:#06x}\n")
            write(f"{function}/subsystem_device", "0x0000\n")
            write(f"{function}/class", "0xff0000\n")
            group = write(f"{function}/vendor", "0x1ae0\n").with_name("iommu_group")
            if self.generation != "v4":
                group.symlink_to(f"../../../kernel/iommu_groups/{device}")
                members = write(f"sys/kernel/iommu_groups/{device}/type").with_name("devices")
                members.mkdir()
                (members / group.parent.name).symlink_to(group.parent)
                write("dev/vfio/vfio")
            nodes.append(write(f"dev/accel{device}" if self.generation == "v4" else f"dev/vfio/{device}"))
        return nodes

    def _spawn(self, command, **options):
        self.processes.append(subprocess.Popen(command, text=True, start_new_session=True, **options))
        return self.processes[-1]

    def _inside(self, *command):
        return ["nsenter", f"--target={self.machine.pid}", "--net", "--mount", f"--wdns={LAUNCHERS}", *command]

    def serve(self):
        variables = {"PATH": os.environ["PATH"]}
        etcd = "http://127.0.0.1:2379"
        if len(self.addresses) > 1:
            flags = ["--log-level=error", "--data-dir", self.folder / "etcd", "--unsafe-no-fsync"]
            self._spawn(self._inside(TOOLS / "debian/usr/bin/etcd", *flags), env=variables)
        for host, address in enumerate(self.addresses):
            root = self.folder / str(host)
            flags = ["--sysroot", root, "--state-dir", root / "state", "--socket", root / "socket", "--listen=off"]
            if len(self.addresses) > 1:
                flags += ["--etcd", etcd, "--slice=made-up", f"--peer-listen={address}:8461"]
                flags += ["--library", self.libraries / "pjrt.so"]
                variables |= {"STANDIN_SLICE": ",".join(map(str, self.shape)), "STANDIN_HOST": str(host)}
                variables |= {"STANDIN_KIND": DEVICE_KINDS[self.generation], "STANDIN_CORES": str(self.cores)}
            self._spawn(self._inside(BINARY, "serve", *flags), env=variables)

        def is_ready():
            status = subprocess.run([BINARY, "--address", self.socket(0), "status"], capture_output=True, text=True)
            is_measured = len(self.addresses) == 1 or "layout assumed" not in status.stdout
            return is_measured and f"{self.chips_per_host * len(self.addresses)} free" in status.stdout

        eventually(is_ready)
        return self

    def socket(self, host):
        return f"unix:{self.folder}/{host}/socket"

    def start(self, line, processes=1, host=0, **more):
        """Types a line at a shell of that host. Its jobs stay until that many processes have opened chips."""
        tools = TOOLS / ("venv" if "train_jax" in line else "launchers")
        variables = {
            "PATH": f"{BINARY.parent}:{tools}/bin:/usr/bin:/bin",
            "LD_LIBRARY_PATH": TOOLS / "launchers/lib",
            "PYTHONPATH": f"{LAUNCHERS}:{os.environ['PYTHONPATH']}",
            "PYTHONPYCACHEPREFIX": TOOLS / "pycache",
            "TPUD_ADDRESS": self.socket(host),
            "TPU_LIBRARY_PATH": f"{self.libraries}/libtpu.so",
            "RAY_TMPDIR": "/dev/shm",
            "RAY_USAGE_STATS_ENABLED": 0,
            "STANDIN_CPU_PLUGIN": CPU_LIBRARY,
            "STANDIN_NODES": ",".join(map(str, self.nodes[host])),
            "STANDIN_CORES": self.cores,
            "STANDIN_LOG": self.folder / "opened",
            "EXPECTED_PROCESSES": processes,
            **more,
        }
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return self._spawn(
            self._inside("sh", "-c", line), env={name: str(it) for name, it in variables.items()}, **pipes
        )

    def opened(self):
        """What each process has opened since this was last asked: its host, devices, tile, grid, task and port."""
        log = self.folder / "opened"
        lines = [json.loads(line) for line in log.read_text().splitlines()]
        log.unlink()
        first_nodes = [str(nodes[0]) for nodes in self.nodes]
        return sorted((first_nodes.index(line.pop("nodes")), *line.values()) for line in lines)

    def end(self):
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def typed(line, script):
    """A line of the manual's, for this script."""
    manual = (REPOSITORY / "docs/frameworks.md").read_text()
    assert line in re.findall(r"^(tpud run .*?) *(?:#.*)?$", manual, re.MULTILINE)
    return line.replace("train.py", script)


def output(job):
    printed, said = job.communicate(timeout=PATIENCE * 2)
    assert job.returncode == 0, printed + said
    return sorted(printed.splitlines())


def failure(job):
    printed, said = job.communicate(timeout=PATIENCE * 2)
    assert job.returncode != 0, printed + said
    return said


def build_libraries(folder):
    """The first is for jobs. With the second, the daemons of a slice measure it."""
    for name in ["libtpu", "pjrt"]:
        source, headers = REPOSITORY / f"tests/standins/{name}.c", CPU_LIBRARY.parent / "include"
        run("cc", "-Wall", "-Werror", "-shared", "-fPIC", "-I", headers, source, "-o", folder / f"{name}.so")
    return folder
