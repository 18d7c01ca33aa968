"""Places jobs on several daemons. It keeps no state of its own, so it can be killed and started again at any time.

    python scheduler.py jobs.json unix:/run/a.sock unix:/run/b.sock unix:/run/c.sock

`jobs.json` is like {"eval": {"chips": 2, "command": ["python", "eval.py"]}}, and a name is run once. It must be
an admin. For daemons on other machines, start `work` there, such as by ssh.
"""

import asyncio
import fcntl
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import tpud
import tpud.aio

OURS = {"scheduler": "example"}


def work(address: str, lease_id: str, *command: str) -> None:
    """Runs a job in its lease, and then releases that. It outlives the scheduler, and a second one does nothing."""
    client = tpud.Client(address)
    with Path(tempfile.gettempdir(), f"scheduler-{client.lease(lease_id).fence}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if any(lease.id == lease_id for lease in client.leases(labels=OURS)):
            status = subprocess.call(["tpud", "--address", address, "run", "--lease", lease_id, "--", *command])
            client.release(lease_id, exit_status=status if status >= 0 else 128 - status)
        Path(lock.name).unlink(missing_ok=True)


class Scheduler:
    def __init__(self, jobs_file: str, addresses: list[str]) -> None:
        self.jobs = json.loads(Path(jobs_file).read_text())
        self.daemons = [tpud.aio.Client(address) for address in addresses]
        self.unplaced = dict.fromkeys(self.jobs)
        self.started: set[tuple[str, str]] = set()
        self.changed = asyncio.Event()

    async def watch(self, daemon: tpud.aio.Client) -> None:
        # Anyone's lease that ends may make room.
        async for _ in daemon.watch_leases():
            self.changed.set()

    async def take_stock(self, daemon: tpud.aio.Client) -> int:
        """Takes up this daemon's leases, whichever run of the scheduler took them, and returns how many there are."""
        # In this order, so that a lease which ends meanwhile is in one list or the other.
        leases = [it for it in await daemon.leases(labels=OURS) if it.until_released and it.name in self.jobs]
        for past in await daemon.history(labels=OURS, limit=100_000):
            self.unplaced.pop(past.name, None)
        for lease in leases:
            self.unplaced.pop(lease.name, None)
            if (daemon.address, lease.id) not in self.started:
                self.started.add((daemon.address, lease.id))
                worker = [sys.executable, __file__, "work", daemon.address, lease.id, *self.jobs[lease.name]["command"]]
                await asyncio.create_subprocess_exec(*worker, start_new_session=True)
        return len(leases)

    async def place(self, name: str) -> None:
        """On the daemon that has the fewest chips to spare, which keeps room for large jobs."""
        free = [(await daemon.inventory()).summary.free_chips for daemon in self.daemons]
        for _, daemon in sorted(zip(free, self.daemons, strict=True), key=lambda pair: pair[0]):
            try:
                await daemon.reserve(self.jobs[name]["chips"], name=name, labels=OURS, until_released=True)
            except tpud.NoRoom:
                continue
            except tpud.InvalidRequest as error:
                print(f"{name} cannot run: {error}", flush=True)
                del self.unplaced[name]
                self.changed.set()
                return
            print(f"{name} goes to {daemon.address}", flush=True)
            return

    async def run(self) -> None:
        watchers = [asyncio.create_task(self.watch(daemon)) for daemon in self.daemons]
        while sum([await self.take_stock(daemon) for daemon in self.daemons]) or self.unplaced:
            for name in list(self.unplaced):
                await self.place(name)
            await self.changed.wait()
            self.changed.clear()
        for watcher in watchers:
            watcher.cancel()


if __name__ == "__main__":
    if sys.argv[1] == "work":
        work(*sys.argv[2:])
    else:
        asyncio.run(Scheduler(sys.argv[1], sys.argv[2:]).run())
