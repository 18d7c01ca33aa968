"""A machine of its own, with a network, mounts and processes that all end with it, and chips that are real devices."""

import json
import os
import re
import subprocess

from conftest import BINARY, PATIENCE, eventually, run

# The kernel has no driver with this number, so nothing else has the chips open.
CHIP_MAJOR = 240
# It leads nowhere. Kubernetes and Slurm want an address besides loopback.
ADDRESS = "192.0.2.1"
SET_UP = """
ip link add wire type veth peer name other; ip address add "$2/32" dev wire
for link in lo wire other; do ip link set $link up; done
for folder in /run /var/lib /var/log; do mount -t tmpfs -o mode=755 none $folder; done
cd "$1/root/dev"; cp -a /dev/{null,zero,full,random,urandom,kmsg,tty,ptmx,fd,stdin,stdout,stderr} .; mkdir pts shm
mount --bind /dev/pts pts; mount --rbind . /dev; mount -t tmpfs none /dev/shm
mount --make-rshared /
echo ready; cat; exit  # The shell stays, to reap orphans.
"""


class Node:
    """Its chips are a v4's, unless there are eight: then they are a v6e's."""

    def __init__(self, folder, chips=4):
        self.folder = folder
        self.running = {}
        self.variables = {"PATH": f"{BINARY.parent}:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": str(folder)}
        for index in range(chips):
            function = folder / f"root/sys/bus/pci/devices/0000:00:{4 + index:02x}.0"
            function.mkdir(parents=True)
            ids = {"vendor": 0x1AE0, "device": 0x5E if chips == 4 else 0x6F, "subsystem_device": 0}
            for name, value in ids.items():
                (function / name).write_text(f"{value:#06x}\n")
            node = folder / (f"root/dev/accel{index}" if chips == 4 else f"root/dev/vfio/{index}")
            node.parent.mkdir(parents=True, exist_ok=True)
            run("mknod", "--mode=666", node, "c", str(CHIP_MAJOR), str(index))
            if chips == 8:
                (function / "iommu_group").symlink_to(f"../../../kernel/iommu_groups/{index}")
        if chips == 8:
            run("mknod", "--mode=666", folder / "root/dev/vfio/vfio", "c", str(CHIP_MAJOR), "255")
        namespaces = ["unshare", "--net", "--mount-proc", "--pid", "--kill-child"]
        shell = ["bash", "-ec", SET_UP, "", folder, ADDRESS]
        self.holder = subprocess.Popen([*namespaces, *shell], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self.holder.stdout.readline() == "ready\n"
        self.first_process = run("pgrep", "-P", str(self.holder.pid)).strip()

    def inside(self, *command):
        namespaces = ["--net", "--mount", "--pid"]
        return ["nsenter", f"--target={self.first_process}", *namespaces, f"--wdns={self.folder}", *command]

    def run(self, *command, **options):
        return run(*self.inside(*command), env=self.variables, timeout=PATIENCE, **options)

    def attempt(self, *command):
        return subprocess.run(
            self.inside(*command), env=self.variables, capture_output=True, text=True, timeout=PATIENCE
        )

    def start(self, name, *command, **variables):
        """Its output is in `log(name)`."""
        with (self.folder / f"{name}.log").open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            self.running[name] = subprocess.Popen(self.inside(*command), env={**self.variables, **variables}, **pipes)
        return self.running[name]

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def pid(self, name):
        return int(run("pgrep", "-P", str(self.running[name].pid)))

    def kill(self, name):
        os.kill(self.pid(name), 9)
        self.running.pop(name).wait()

    def serve(self, *arguments):
        self.start("tpud", "tpud", "serve", *arguments, "--sysroot", self.folder / "root")
        eventually(lambda: "serving" in self.log("tpud") or self.running["tpud"].poll() is not None)
        assert self.running["tpud"].poll() is None, self.log("tpud")

    def ask(self, *arguments):
        return json.loads(self.run("tpud", "--json", *arguments))

    def leases(self):
        return self.ask("leases").get("leases", [])

    def close(self):
        self.holder.kill()
        for process in [self.holder, *self.running.values()]:
            process.wait()


def variables_in(text):
    return dict(re.findall(r"^(?:\d+: )?(\w+)=(.*)$", text, re.MULTILINE))
