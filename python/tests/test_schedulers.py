"""What a scheduler of one's own needs: leases that outlive it, a watch that resumes, and asyncio."""

import asyncio
import datetime
import json
import math
import os
import subprocess
import sys

import pytest
from conftest import BINARY, REPOSITORY, eventually, run

import tpud
import tpud.aio
from tpud.v1.lease_pb2 import END_CAUSE_CANCELLED, END_CAUSE_REVOKED, LEASE_STATE_WAITING, LeaseEvent


@pytest.fixture
def daemon(serve):
    return serve("--simulate", "v4-8")


def test_a_timed_lease_is_renewed_revoked_and_found_in_the_history(daemon):
    client = daemon.client
    assert client.cordon([3], reason="faulty") == [3]
    reply = client.reserve(2, ttl=100, owner="alice", time_limit=500, labels={"team": "a"})
    assert client.renew(reply.lease.id, ttl=200).expires_in.seconds in (199, 200)
    assert client.revoke(reply.lease.id, "demo", grace=60).notice.cause == END_CAUSE_REVOKED
    client.release(reply.lease.id, reply.secret, exit_status=3)
    with pytest.raises(tpud.NotFound):
        client.release(reply.lease.id)
    assert client.uncordon([3]) == [3] and daemon.map() == "...."
    client.cancel(client.reserve(1).lease.id)

    [past] = client.history(labels={"team": "a"}, since=datetime.timedelta(hours=1))
    assert (past.owner, past.exit_status, past.ending.cause) == ("alice", 3, END_CAUSE_REVOKED)
    assert client.history(limit=1)[0].ending.cause == END_CAUSE_CANCELLED
    assert {it.owner: it.chip_seconds for it in client.usage().owners}["alice"] == pytest.approx(past.chip_seconds)


def test_a_watch_goes_on_from_its_token_and_after_a_restart_from_a_snapshot(daemon):
    client = daemon.client
    first = client.reserve(1, until_released=True, labels={"mine": "yes"}).lease.id
    snapshot = next(client.watch_leases(labels={"mine": "yes"}))
    assert snapshot.snapshot and [it.lease.id for it in snapshot.events] == [first]
    client.reserve(1)
    second = client.reserve(1, until_released=True, labels={"mine": "yes"}).lease.id
    client.revoke(first, grace=600)
    client.release(first)

    watch = client.watch_leases(labels={"mine": "yes"}, resume_token=snapshot.resume_token)
    missed = [(it.kind, it.lease.id) for it in next(watch).events]
    assert missed == [
        (LeaseEvent.KIND_GRANTED, second),
        (LeaseEvent.KIND_NOTICE, first),
        (LeaseEvent.KIND_ENDED, first),
    ]
    daemon.stop()
    daemon.start()
    afresh = next(watch)
    assert afresh.snapshot and [it.lease.id for it in afresh.events] == [second]


def test_a_request_can_wait_with_no_call_open_even_across_a_restart(daemon):
    holder = daemon.client.reserve(4, ttl=600).lease.id
    waiter = daemon.client.reserve(4, until_released=True, unattended=True, wait=math.inf).lease
    assert waiter.state == LEASE_STATE_WAITING
    daemon.stop()
    daemon.start()
    daemon.client.release(holder)
    assert daemon.client.lease(waiter.id).fence > 0


def test_asyncio_waits_side_by_side_and_a_cancelled_wait_leaves_nothing(daemon):
    async def scenario():
        async with tpud.aio.Client(daemon.socket) as client:
            async with await client.acquire(4) as lease:
                ways = [client.acquire, client.reserve] * 20
                waits = [asyncio.create_task(way(1, wait=math.inf)) for way in ways]
                watch = asyncio.ensure_future(anext(it async for it in client.watch_leases() if not it.snapshot))
                while len(await client.leases()) < 41:
                    await asyncio.sleep(0.01)
                for task in waits[1:]:
                    task.cancel()
                await asyncio.wait(waits[1:])
                assert (await watch).events[0].kind == LeaseEvent.KIND_ENDED
                assert all(task.cancelled() for task in waits[1:]) and len(lease.chips) == 4
            await (await waits[0]).release()

    asyncio.run(scenario())
    eventually(lambda: not daemon.client.leases())


def test_status_and_usage_take_several_daemons_and_show_one_that_is_down(serve):
    daemons = [serve("--simulate", "v4-8") for _ in range(3)]
    for daemon in daemons:
        daemon.client.reserve(1, owner="alice")
    daemons[2].stop()
    addresses = ",".join(it.socket for it in daemons)
    shown = run(BINARY, "--address", addresses, "status")
    assert shown.count("1 leased") == 2 and f"== {daemons[2].socket}\nDOWN" in shown
    usage = json.loads(run(BINARY, "--address", f"{addresses},{daemons[0].tcp}", "usage", "--json"))
    assert usage["owners"][0]["leases"] == "2" and usage["down"][0]["address"] == daemons[2].socket


def test_the_example_scheduler_runs_each_job_once_across_its_own_restart(serve, tmp_path):
    example = REPOSITORY / "python/examples/scheduler.py"
    assert len(example.read_text().splitlines()) < 100
    daemons = [serve("--simulate", "v4-8") for _ in range(3)]
    script = f"echo $0 >> {tmp_path}/runs; until [ -e {tmp_path}/go ]; do sleep 0.05; done"
    jobs = {f"job-{n}": {"chips": [4, 2, 2][n % 3], "command": ["sh", "-c", script, f"job-{n}"]} for n in range(9)}
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    (tmp_path / "runs").touch()
    command = [sys.executable, example, tmp_path / "jobs.json", *(it.socket for it in daemons)]
    variables = {**os.environ, "PATH": f"{BINARY.parent}:{os.environ['PATH']}"}

    first = subprocess.Popen(command, env=variables)
    eventually(lambda: all(it.map() == "####" for it in daemons) and (tmp_path / "runs").read_text())
    first.kill()
    first.wait()
    second = subprocess.Popen(command, env=variables)
    (tmp_path / "go").touch()
    assert second.wait(timeout=120) == 0
    assert sorted((tmp_path / "runs").read_text().split()) == sorted(jobs)
    assert [it.map() for it in daemons] == ["...."] * 3
