import math
import queue
import re
import signal
import threading

import pytest
from conftest import PATIENCE, REPOSITORY, eventually, python
from jax.experimental import mesh_utils

import tpud
from tpud import _environment
from tpud.v1 import lease_pb2
from tpud.v1.lease_pb2 import END_CAUSE_PREEMPTED


def test_a_lease_lasts_for_its_block_however_that_ends(serve):
    daemon = serve("--simulate", "v4-8")
    with pytest.raises(KeyError), tpud.Client(daemon.tcp).acquire(chips=2, name="job", labels={"a": "b"}) as lease:
        assert (daemon.map(), lease.env["TPU_VISIBLE_CHIPS"], lease.id) == ("##..", "0,1", "1")
        assert [it.name for it in daemon.client.leases(labels={"a": "b"})] == ["job"]
        raise KeyError
    assert daemon.map() == "...."
    with pytest.raises(tpud.LeaseLost, match="released"):
        lease.check()


def test_a_forked_child_that_leaves_the_block_does_not_end_the_lease(serve):
    daemon = serve("--simulate", "v4-8")
    script = f"""
import os, tpud
with tpud.Client({daemon.tcp!r}).acquire(chips=2) as lease:
    if not (child := os.fork()):
        lease.release()
        os._exit(0)
    os.waitpid(child, 0)
    print(len(tpud.Client({daemon.tcp!r}).leases()))
"""
    assert python(script) == "1\n"


def test_what_only_python_can_get_wrong_has_its_own_exception(serve, tmp_path):
    daemon = serve("--simulate", "v4-8")
    with pytest.raises(tpud.InvalidRequest):
        daemon.client.acquire(1, wait=-1)
    with pytest.raises(tpud.NotFound, match="simulator"):
        daemon.client.topology("cuda")
    # A client connects only when it is used, so it may have a wrong address.
    for attempt in [
        tpud.Client.inventory,
        lambda client: client.acquire(1, wait=math.inf),
        lambda it: next(it.watch()),
    ]:
        with pytest.raises(tpud.Unavailable):
            attempt(tpud.Client(f"unix:{tmp_path}/none"))


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_holder_a_waiter_and_a_watcher_ride_out_a_restart(serve, how):
    daemon = serve("--simulate", "v4-8")
    client, granted = tpud.Client(daemon.tcp), queue.SimpleQueue()
    changes = client.watch()
    assert next(changes).snapshot
    with client.acquire(4) as lease:
        assert [chip.lease_id for chip in next(changes).chips] == [lease.id] * 4
        threading.Thread(target=lambda: granted.put(client.acquire(1, wait=math.inf)), daemon=True).start()
        assert next(changes).summary.waiters == 1
        daemon.stop(how)
        daemon.start()
        assert next(change for change in changes if change.snapshot).summary.waiters == 1
        eventually(lambda: not any(it.HasField("expires_in") for it in client.leases()))
    with granted.get(timeout=PATIENCE) as second:
        assert second.fence > lease.fence


def test_preemption_is_reported_through_callbacks_and_then_raised(serve):
    daemon = serve("--simulate", "v4-8", "--notice", "1h")
    heard = queue.SimpleQueue()
    lease = daemon.client.acquire(4, preemptible=True, on_notice=heard.put, on_lost=heard.put)
    with pytest.raises(tpud.LeaseLost, match="enough"), lease:
        with pytest.raises(tpud.WaitTimedOut):
            daemon.client.acquire(1, wait=1)
        assert heard.get(timeout=PATIENCE).cause == END_CAUSE_PREEMPTED
        assert heard.get(timeout=PATIENCE) is None
        daemon.command("revoke", lease.id, "--grace=0", "--reason=enough")
        assert isinstance(heard.get(timeout=PATIENCE), tpud.LeaseLost)


def test_a_local_job_that_lives_on_gives_up_the_chips_of_a_lost_lease(serve):
    daemon, heard = serve("--simulate", "v4-8"), queue.SimpleQueue()
    with pytest.raises(tpud.LeaseLost), daemon.client.acquire(1, local=True, on_lost=heard.put) as lease:
        daemon.command("revoke", lease.id, "--grace=0")
        heard.get(timeout=PATIENCE)
        assert daemon.map() == "~..."
    assert daemon.map() == "...."


def test_env_applies_before_jax_starts_and_not_after(serve):
    script = """if True:
        import os, sys, jax, tpud
        with tpud.Client(sys.argv[1]).acquire(chip_ids=[2, 3]) as lease:
            lease.env.apply()
            print(os.environ["TPU_VISIBLE_CHIPS"])
            jax.devices()
            try:
                lease.env.apply()
            except tpud.TooLate as error:
                print(error)"""
    daemon = serve("--simulate", "v4-16")
    assert python(script, daemon.socket).startswith("2,3\nJAX has already chosen")
    with daemon.client.acquire(1, host_id=1) as lease, pytest.raises(tpud.InvalidRequest, match="another machine"):
        lease.env.apply()


def test_all_of_the_daemons_variables_are_taken_and_no_others(serve):
    with serve("--simulate", "v4-16").client.acquire(8, per_chip=True) as lease:
        sent = lease._holder.lease
        assert lease.ranks == [{**sent.env, **rank.env} for rank in sent.ranks]
        assert (len(lease.ranks), lease.ranks[7]["TPU_PROCESS_BOUNDS"]) == (8, "2,2,2")
    planted = {"PATH": "x", "LD_PRELOAD": "x", "TPU_LIBRARY_PATH": "x", "TPU_TOPOLOGY": "$(x)", "TPU_WORKER_ID": "0"}
    inherited = {"PATH": "/bin", "TPU_NAME": "pod"}
    sent = lease_pb2.Lease(id="$(x)", fence=7, env=planted, unset_env=inherited)
    environment = tpud.Environment(sent, lease_pb2.Rank(), lambda: None)
    assert environment == {"TPU_WORKER_ID": "0"}
    assert environment.over(inherited) == {"PATH": "/bin", "TPU_WORKER_ID": "0", "TPUD_FENCE": "7"}


def test_a_child_is_told_of_its_own_lease_and_not_of_an_earlier_one(serve):
    with serve("--simulate", "v4-8").client.acquire(1) as lease:
        child = lease.env.over({"TPUD_LEASE": "99", "TPUD_FENCE": "1", "TPUD_SECRET": "another's"})
        assert (child["TPUD_LEASE"], child["TPUD_FENCE"], child.get("TPUD_SECRET")) == (
            lease.id,
            str(lease.fence),
            None,
        )


def test_a_missing_identity_and_a_time_in_words_are_refused_by_name(serve, tmp_path):
    with pytest.raises(tpud.InvalidRequest, match=r"ca\.pem"):
        tpud.Client("127.0.0.1:1", identity=tmp_path)
    with pytest.raises(tpud.InvalidRequest, match="number of seconds"):
        serve("--simulate", "v4-8").client.acquire(1, wait="10m")


def test_python_and_rust_allow_the_same_variables():
    source = (REPOSITORY / "crates/api/src/grpc/variables.rs").read_text()
    listed = set(re.findall(r'^    "(\w+)",$', source, re.MULTILINE))
    assert listed == _environment._SETTABLE | _environment._ONLY_UNSET


def test_python_and_tpud_run_give_libtpu_the_same_log_folder(serve, monkeypatch):
    monkeypatch.delenv("TPU_LOG_DIR", raising=False)
    daemon = serve("--simulate", "v4-8")
    printed = daemon.command("run", "--chips=1", "--", "printenv", "TPU_LOG_DIR")
    with daemon.client.acquire(1) as lease:
        assert lease.env.over({})["TPU_LOG_DIR"] == printed.strip()


def test_tls_works_with_a_token_or_a_certificate(serve, credentials):
    daemon = serve("--simulate", "v4-8", "--credentials", credentials)
    alice = tpud.Identity.load(credentials / "users/alice")
    for identity in [tpud.Identity(alice.ca, token=alice.token), tpud.Identity(alice.ca, alice.certificate, alice.key)]:
        with tpud.Client(daemon.tcp, identity=identity).acquire(1):
            assert daemon.client.leases()[0].owner == "alice"
    assert alice.token not in repr(alice)
    with pytest.raises(tpud.Unauthenticated):
        tpud.Client(daemon.tcp, identity=tpud.Identity(alice.ca, token="wrong")).inventory()


def test_a_scheduler_polls_and_asks_what_fits(serve):
    client = serve("--simulate", "v5p-128").client
    revision = client.inventory().revision
    assert client.inventory(revision).unchanged
    with client.acquire(1):
        fit = client.fit(shape="4x4x4")
        assert (fit.fits, len(fit.blockers), client.inventory(revision).summary.free_chips) == (False, 1, 63)


@pytest.mark.parametrize(
    ("accelerator", "mesh"),
    [
        ("v3-8", (2, 4)),
        ("v4-128", (4, 16)),
        ("v5e-16", (4, 4)),
        ("v5p-256", (8, 16)),
        ("v6e-256", (16, 16)),
        ("tpu7x-128", (16, 8)),
    ],
)
def test_jax_arranges_our_devices_into_a_mesh(serve, accelerator, mesh):
    devices = serve("--simulate", accelerator).client.devices()
    arranged = mesh_utils.create_device_mesh(mesh, devices)
    assert (arranged.shape, sorted(device.id for device in arranged.flat)) == (mesh, [it.id for it in devices])
