//! Restarts, and state that cannot be used or written.

use std::{fs, os::unix::fs::PermissionsExt};

use nix::sys::signal::Signal;
use tonic::Code;
use tpud::{api::v1, client::Update};

use crate::support::*;

#[tokio::test]
async fn leases_fences_revocations_and_cordons_survive_both_ways_of_stopping() {
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let mut daemon = Daemon::simulate("v4-32").await;
        let labels = [("team".to_owned(), "é".to_owned())].into();
        daemon
            .acquire(v1::AcquireRequest {
                name: "job".into(),
                labels,
                preemptible: true,
                owner: "bob".into(),
                ..chips(8)
            })
            .await;
        daemon.acquire(v1::AcquireRequest { ttl: seconds(20.0), ..chip_ids(&[12]) }).await;
        let last = daemon.acquire(chips(1)).await;
        daemon.release(&last).await;
        daemon.run("revoke 1 --grace 1h --reason soon").await.ok();
        daemon.run("cordon 15 --reason bad").await.ok();
        let timeless = |leases: Vec<v1::Lease>| -> Vec<_> {
            let notice = |notice: Option<v1::Notice>| notice.map(|notice| v1::Notice { remaining: None, ..notice });
            leases
                .into_iter()
                .map(|lease| v1::Lease { expires_in: None, notice: notice(lease.notice), ..lease })
                .collect()
        };
        let leases = timeless(daemon.leases().await);
        let chips_before = daemon.inventory().await.chips;

        daemon.restart(signal).await;
        assert_eq!((timeless(daemon.leases().await), daemon.inventory().await.chips), (leases, chips_before));
        assert!(
            daemon.lease("2").await.unwrap().expires_in.unwrap().seconds > 20,
            "every holder gets 30 s to come back"
        );
        let next = daemon.acquire(chips(1)).await;
        assert!(next.id == "4" && next.fence > last.fence);
        assert_eq!(fs::metadata(daemon.launch.path("state/state.db")).unwrap().permissions().mode() & 0o077, 0);
    }
}

#[tokio::test]
async fn our_clients_re_attach_and_regain_their_places_by_themselves() {
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let mut daemon = Daemon::simulate("v4-8").await;
        let mut holder = daemon.enqueue(chips(4)).await;
        // The first waiter will be the last to come back.
        let mut first = Running::start(&mut daemon.command("acquire --chips 4 --wait --json"));
        eventually("it waits", async || daemon.lease("2").await.ok()).await;
        let mut second = daemon.enqueue(chips(4)).await;
        first.signal(Signal::SIGSTOP);

        daemon.stop(signal).await;
        while !matches!(soon(holder.next()).await, Update::Disconnected) {}
        daemon.start_again().await;
        for id in ["1", "3"] {
            eventually("it re-attaches", async || daemon.lease(id).await.unwrap().expires_in.is_none().then_some(()))
                .await;
        }
        holder.release().await.unwrap();
        assert_eq!(daemon.map().await, "++++", "an absent waiter is not granted, and not overtaken");

        first.signal(Signal::SIGCONT);
        assert_eq!(first.finish().await.json()["lease"]["id"], "2");
        daemon.run("release 2").await.ok();
        assert_eq!(soon(second.granted()).await.unwrap().id, "3");
    }
}

#[tokio::test]
async fn a_request_id_gives_the_same_caller_the_same_lease() {
    let mut daemon = Daemon::simulate("v4-8").await;
    let request = v1::AcquireRequest { request_id: "0123456789abcdef".into(), ..chips(1) };
    let identify = |reply: v1::AcquireResponse| (reply.lease.unwrap().id, reply.secret);
    let first = identify(daemon.client.acquire(request.clone()).await.unwrap());
    daemon.restart(Signal::SIGKILL).await;
    assert_eq!(identify(daemon.client.acquire(request.clone()).await.unwrap()), first);
    assert_refused(
        daemon.try_acquire(v1::AcquireRequest { chips: Some(2), ..request.clone() }).await,
        Code::InvalidArgument,
        "other arguments",
    );
    assert_eq!(identify(daemon.anonymous().await.acquire(request).await.unwrap()).0, "2");
}

#[tokio::test]
async fn a_daemon_that_was_paused_does_not_charge_its_holders() {
    let daemon = Daemon::simulate("v4-8").await;
    let lease = daemon.acquire(v1::AcquireRequest { ttl: seconds(4.0), ..chips(1) }).await;
    daemon.process.signal(Signal::SIGSTOP);
    // The pause is what is being tested: it must outlast the ttl.
    tokio::time::sleep(std::time::Duration::from_secs(5)).await;
    daemon.process.signal(Signal::SIGCONT);
    let extended = async || daemon.lease(&lease.id).await.unwrap().expires_in.filter(|left| left.seconds > 4);
    eventually("the holder has its time again", extended).await;
}

fn remove(launch: &Launch, names: &[&str]) {
    for name in names {
        fs::remove_file(launch.path("state").join(name)).unwrap();
    }
}

#[tokio::test]
async fn no_fence_repeats_after_a_total_loss_or_a_return_to_an_old_copy() {
    let mut daemon = Daemon::simulate("v4-8").await;
    let mut fence = daemon.acquire(chips(1)).await.fence;
    for change in ["cp -r state copy", "rm -r state", "rm -r state; mv copy state"] {
        daemon.stop(Signal::SIGKILL).await;
        finish(shell(change).current_dir(daemon.launch.path(""))).await.ok();
        daemon.start_again().await;
        assert!(std::mem::replace(&mut fence, daemon.acquire(chips(1)).await.fence) < fence, "{change}");
    }
}

#[tokio::test]
async fn state_that_is_removed_under_the_daemon_is_written_again_before_anything_is_acknowledged() {
    // Real chips, since the simulator keeps its own in the state folder.
    let launch = Launch::new("").with_board("v4", 4);
    let mut daemon = launch.start().await;
    for (change, map) in [
        ("rm state/state.*", "#..."),
        ("rm state/state.db-wal", "##.."),
        ("rm -r state", "###."),
        ("mv state old", "####"),
    ] {
        finish(shell(change).current_dir(launch.path(""))).await.ok();
        daemon.acquire(chips(1)).await;
        daemon.restart(Signal::SIGKILL).await;
        assert_eq!(daemon.map().await, map, "{change}");
    }
    remove(&launch, &["state.db", "state.db-wal", "state.last-commit"]);
    daemon.restart(Signal::SIGTERM).await;
    assert_eq!(daemon.map().await, "####");

    // What someone has put there is theirs.
    finish(shell("cp old/state.db new; mv new state/state.db").current_dir(launch.path(""))).await.ok();
    assert_says(&daemon.run("cordon 0 --reason test").await.failure(), "daemon");
    assert_says(&daemon.process.finish().await.failure(), "state.db has been replaced");
}

#[tokio::test]
async fn a_daemon_starts_while_the_one_before_it_is_still_dying() {
    let socket = format!("@tpud-test-{}", fastrand::u64(..));
    let mut daemon = Launch::new("").with_board("v4", 4).env("TPUD_SOCKET", &socket).start().await;
    daemon.acquire(chips(1)).await;
    let launch = daemon.launch.clone().env("TPUD_LISTEN", &daemon.tcp);
    // Stopped, it holds all that a dying one does, for as long as we like.
    daemon.process.signal(Signal::SIGSTOP);
    let next = Running::start(&mut launch.command());
    let has_tried = || next.open_files().contains(&launch.path("state")) || !is_alive(next.pid);
    eventually("it wants the state folder", async || has_tried().then_some(())).await;
    daemon.stop(Signal::SIGKILL).await;
    next.logs("\"serving\"").await;
    daemon.until_map("#...").await;
}

#[tokio::test]
async fn state_that_cannot_be_trusted_stops_start_up_and_is_left_as_found() {
    type Damage = fn(&Launch);
    fn sql(launch: &Launch, statement: &str) {
        rusqlite::Connection::open(launch.path("state/state.db")).unwrap().execute_batch(statement).unwrap();
    }
    fn edit(launch: &Launch, name: &str, change: fn(&mut Vec<u8>)) {
        let mut bytes = fs::read(launch.path(name)).unwrap();
        change(&mut bytes);
        fs::write(launch.path(name), bytes).unwrap();
    }
    let damages: [(Damage, &str); 11] = [
        (|launch| remove(launch, &["state.last-commit", "state.db"]), "state.db and state.last-commit are missing"),
        (|launch| remove(launch, &["state.last-commit", "state.db-wal"]), "-wal and state.last-commit are missing"),
        (|launch| remove(launch, &["state.last-commit"]), "state.last-commit is missing"),
        (|launch| remove(launch, &["state.db"]), "state.db is missing or empty"),
        (|launch| edit(launch, "state/state.db", Vec::clear), "state.db is missing or empty"),
        (|launch| edit(launch, "state/state.db", |bytes| bytes.fill(7)), "damaged"),
        (|launch| remove(launch, &["state.db-wal"]), "but 2 were acknowledged"),
        (|launch| edit(launch, "state/state.db-wal", |bytes| *bytes.last_mut().unwrap() ^= 1), "ends at commit 1"),
        (|launch| sql(launch, "DELETE FROM records WHERE key LIKE 'lease/%1'"), "do not match their checksum"),
        (|launch| sql(launch, "UPDATE records SET value = x'0a00' WHERE key = 'next'"), "do not match their checksum"),
        (|launch| sql(launch, "PRAGMA user_version = 2"), "format 2, from a newer tpud"),
    ];
    for (damage, saying) in damages {
        let mut daemon = Daemon::simulate("v4-8").await;
        daemon.acquire(chips(1)).await;
        daemon.acquire(chips(1)).await;
        daemon.stop(Signal::SIGKILL).await;
        damage(&daemon.launch);
        for _attempt in 0..2 {
            assert_says(&daemon.launch.refusal().await, saying);
        }
    }
}

#[tokio::test]
async fn a_folder_serves_one_daemon_and_live_leases_one_topology() {
    let mut daemon = Daemon::simulate("v4-8").await;
    assert_says(&daemon.launch.refusal().await, "another tpud is using it");
    assert_says(&daemon.launch.clone().env("TPUD_STATE_DIR", "$DIR/other").refusal().await, "--socket chooses another");
    let first = daemon.acquire(chips(1)).await;
    daemon.stop(Signal::SIGTERM).await.ok();

    let other = daemon.launch.instead("--simulate v4-16");
    assert_says(&other.refusal().await, "live leases (1) made for simulated v4:2x2x1, but this is simulated v4:2x2x2");
    daemon.start_again().await;
    daemon.run("release 1").await.ok();
    daemon.stop(Signal::SIGTERM).await.ok();
    let next = other.start().await.acquire(chips(8)).await;
    assert!(next.id == "2" && next.fence > first.fence);
}

#[tokio::test]
async fn a_lease_keeps_its_chip_when_a_new_measurement_changes_the_ids() {
    let launch = Launch::standin("pjrt.c").env("STANDIN_SLICE", "2,2,2");
    let mut daemon = launch.start().await;
    daemon.acquire(chip_ids(&[1])).await;
    daemon.stop(Signal::SIGTERM).await.ok();
    let daemon = launch.env("STANDIN_HOST", "1").env("STANDIN_WIRING", "2,3,0,1").start().await;
    let chip = daemon.lease("1").await.unwrap().chips.remove(0);
    assert_eq!((chip.index(), chip.id()), (1, 7));
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_full_disk_fails_the_call_and_loses_nothing() {
    let launch = Launch::new("--simulate v4-8");
    let mut daemon = launch
        .start_as(launch.command_in("--mount", "mkdir $DIR/state; mount -t tmpfs -o size=1m tmpfs $DIR/state"))
        .await;
    let inside = |name: &str| format!("/proc/{}/root{}", daemon.process.pid, launch.path(name).display());
    let kept = daemon.acquire(chips(1)).await;
    let holder = Running::start(&mut daemon.command("acquire --chips 1 --hold"));
    holder.prints("Lease 2").await;
    fs::write(inside("state/filler"), vec![1; 1 << 20]).unwrap_err();
    // The log's last block may have room for one more commit.
    daemon.run("revoke 1 --grace 1h").await;

    assert_refused(daemon.client.acquire(chips(1)).await, Code::Unavailable, "disk is full");
    assert_refused(daemon.client.release(&kept.id, "").await, Code::Unavailable, "nothing was changed");
    drop(holder);
    daemon.run("renew 1").await.ok();
    assert_eq!(daemon.map().await, "##..");

    // The hang-up that could not be stored has not been forgotten.
    fs::remove_file(inside("state/filler")).unwrap();
    daemon.until_map("#...").await;
    assert_eq!(daemon.acquire(chips(2)).await.fence, kept.fence + 2);
    for name in ["state.db", "state.db-wal", "state.last-commit"] {
        fs::copy(inside(&format!("state/{name}")), launch.path("state").join(name)).unwrap();
    }
    daemon.restart(Signal::SIGKILL).await;
    assert_eq!(daemon.map().await, "#.##");
}

#[tokio::test]
async fn a_change_that_the_disk_fails_to_sync_is_not_acknowledged_and_stops_the_daemon() {
    let launch =
        Launch::new("--simulate v4-8").env("LD_PRELOAD", &tools::standin("sync.c")).env("STANDIN_BAD_DISK", "$DIR/bad");
    let mut daemon = launch.start().await;
    let kept = daemon.acquire(chips(1)).await;
    launch.write("bad", "");
    daemon.try_acquire(chips(1)).await.unwrap_err();
    assert_says(&daemon.process.finish().await.stderr, "the disk failed to sync");
    assert_says(&launch.refusal().await, "Input/output error");

    fs::remove_file(launch.path("bad")).unwrap();
    assert_eq!(launch.start().await.lease("1").await.unwrap().fence, kept.fence);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_reboot_ends_the_leases_of_this_hosts_processes() {
    let mut daemon = Daemon::simulate("v4-8").await;
    let lease = daemon.acquire(chips(1)).await;
    daemon.run("cordon 3 --reason stays").await.ok();
    daemon.stop(Signal::SIGKILL).await;
    let rebooted = daemon
        .launch
        .command_in("--mount", "echo other > $DIR/boot; mount --bind $DIR/boot /proc/sys/kernel/random/boot_id");
    let daemon = daemon.launch.start_as(rebooted).await;
    assert_refused(daemon.lease(&lease.id).await, Code::NotFound, "rebooted");
    assert_eq!(daemon.map().await, "...x");
}

#[tokio::test]
async fn steps_of_the_wall_clock_expire_nothing() {
    let launch =
        Launch::new("--simulate v4-8").env("LD_PRELOAD", &tools::standin("clock.c")).env("STANDIN_CLOCK", "$DIR/clock");
    let mut daemon = launch.start().await;
    daemon.acquire(chips(1)).await;
    for (step, restart) in [(400_000_000, false), (-400_000_000, false), (800_000_000, true)] {
        launch.write("clock", &step.to_string());
        if restart {
            daemon.restart(Signal::SIGKILL).await;
        }
        // Its expiry shows that the daemon has looked at its deadlines since the step.
        let brief = daemon.acquire(v1::AcquireRequest { ttl: seconds(0.01), ..chips(1) }).await;
        let shift = brief.since.unwrap().seconds - prost_types::Timestamp::from(std::time::SystemTime::now()).seconds;
        assert!((shift - step).abs() < 1000, "the step must have reached the daemon");
        daemon.gone(&brief.id).await;
        assert_eq!(daemon.map().await, "#...");
    }
}
