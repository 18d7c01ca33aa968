//! `tpud run --gang`, started on every host.

use futures_util::future::join_all;
use itertools::Itertools;
use nix::sys::signal::Signal;
use tpud::{api::v1, client::JobEnd};

use crate::support::{slice::*, *};

const SHOW: &str = "sh -c 'echo $TPUD_LEASE $RANK/$WORLD_SIZE $TPU_WORKER_ID $TPU_HOST_BOUNDS'";

async fn on_all(daemons: &[Daemon], arguments: &str) -> Vec<Finished> {
    join_all(daemons.iter().map(|daemon| daemon.run(arguments))).await
}

#[tokio::test]
async fn chosen_hosts_start_together_the_others_exit_and_a_retry_is_another_gang() {
    let Pod { daemons, .. } = &Pod::v4_32().await;
    for lease in 1..=3 {
        let (chosen, others): (Vec<_>, Vec<_>) = on_all(daemons, &format!("run --gang a --shape 2x2x2 -- {SHOW}"))
            .await
            .into_iter()
            .partition(|it| !it.stdout.is_empty());
        let printed = chosen.into_iter().map(Finished::ok).collect_vec();
        assert_eq!(printed, [format!("{lease} 0/2 0 1,1,2\n"), format!("{lease} 1/2 1 1,1,2\n")]);
        for other in others {
            assert_says(&other.stderr, "this one is not needed");
            other.ok();
        }
        daemons[0].until_map("................").await;
    }
}

#[tokio::test]
async fn a_rank_that_has_finished_is_not_forgotten_with_the_leader() {
    let Pod { daemons, .. } = &mut Pod::v4_32().await;
    let request =
        v1::HoldRequest { gang: "a".into(), local_job: true, ..chip_ids(&[8, 9, 10, 11, 12, 13, 14, 15]).into() };
    let [mut first, mut second] = [2, 3].map(|host| daemons[host].client.hold(request.clone()));
    soon(async { tokio::try_join!(first.granted(), second.granted()) }).await.unwrap();
    first.finish(JobEnd { is_gone: true, failure: None }).await.unwrap();
    daemons[0].restart(Signal::SIGKILL).await;
    second.finish(JobEnd { is_gone: true, failure: None }).await.unwrap();
    daemons[1].until_map("................").await;
}

#[tokio::test]
async fn a_host_that_was_not_chosen_may_come_after_the_gang_has_finished() {
    let Pod { daemons, .. } = &Pod::v4_32().await;
    let command = format!("run --gang a --chip-ids 0-7 -- {SHOW}");
    assert!(on_all(&daemons[..2], &command).await.into_iter().all(|it| !it.ok().is_empty()));
    assert!(on_all(&daemons[2..], &command).await.into_iter().all(|it| it.ok().is_empty()));
}

#[tokio::test]
async fn latecomers_start_no_second_copy_whenever_the_leader_restarts() {
    let Pod { daemons, .. } = &mut Pod::v4_32().await;
    let arguments = "--gang a --chips 8 --barrier 1h";
    let mut running = join_all(daemons[..2].iter().map(|daemon| daemon.job(arguments, ""))).await;
    assert_says(&running[1].logs("starts").await, "rank 0 on host-0, rank 1 on host-1 (this host)");
    for late in [2, 3] {
        daemons[0].restart(Signal::SIGKILL).await;
        let finished = finish(&mut daemons[late].job_command(arguments, "")).await;
        assert_says(&finished.stderr, "not needed");
        assert_eq!(finished.ok(), "");
        join_all(running.drain(..).map(async |mut rank| rank.finish().await.ok())).await;
        daemons[0].until_map("................").await;
    }
}

#[tokio::test]
async fn a_rank_that_succeeds_and_leaves_a_helper_ends_no_other() {
    let Pod { daemons, .. } = &Pod::v4_32().await;
    let mut ranks = join_all(daemons.iter().map(|daemon| daemon.job("--gang a --chips 16", "sleep 1000 &"))).await;
    ranks[0].finish().await.ok();
    assert_says(&daemons[1].run("leases 1").await.ok(), "host-0: rank 0, succeeded\nhost-1: rank 1, running");
    join_all(ranks[1..].iter_mut().map(async |rank| rank.finish().await.ok())).await;
    daemons[0].until_map("................").await;
}

#[tokio::test]
async fn two_commands_under_one_name_are_two_gangs() {
    let Pod { daemons, .. } = &Pod::v4_32().await;
    let start = |host: usize, word| {
        Running::start(&mut daemons[host].command(&format!("run --gang a --chip-ids 0-7 -- echo {word}")))
    };
    let first = start(0, "one");
    daemons[0].until_map("########........").await;
    let second = start(1, "two");
    second.logs("in the queue").await;
    let finished =
        join_all([first, start(1, "one"), start(0, "two"), second].map(async |mut it| it.finish().await.ok())).await;
    assert_eq!(finished, ["one\n", "one\n", "two\n", "two\n"]);
}

#[tokio::test]
async fn a_gang_runs_where_it_was_started_and_is_not_taken_for_an_earlier_one() {
    let Pod { daemons, .. } = &Pod::v4_32().await;
    assert_eq!(daemons[0].run("run --gang t --chips 4 -- false").await.status.code(), Some(1));
    assert_eq!(daemons[1].run("run --gang t --chips 4 -- echo ran").await.ok(), "ran\n");
    assert!(
        on_all(&daemons[2..], "run --gang t --chips 8 -- echo again").await.into_iter().all(|it| it.ok() == "again\n")
    );
}

#[tokio::test]
async fn a_failure_among_the_processes_of_each_chip_names_that_process() {
    let Pod { daemons, .. } = &Pod::v4_32().await;
    let command = "run --gang a --chip-ids 0-7 --per-chip -- sh -c '[ $RANK = 6 ] && exit 3; exec sleep 1000'";
    for rank in on_all(&daemons[..2], command).await {
        assert_says(&rank.stderr, "rank 1 on host-1 failed: exit status: 3, in its process with RANK=6");
    }
}

#[tokio::test]
async fn a_launch_id_tells_launches_apart_exactly() {
    let Pod { daemons, .. } = &mut Pod::v4_32().await;
    let launch = |id: &str| format!("run --gang t --chips 4 --launch {id} -- echo ran");
    assert_eq!(daemons[0].run(&launch("1")).await.ok(), "ran\n");
    assert_eq!(daemons[1].run(&launch("2")).await.ok(), "ran\n");
    daemons[0].restart(Signal::SIGKILL).await;
    assert_eq!(daemons[1].run(&launch("1")).await.ok(), "");
    assert_says(&daemons[0].run(&launch("1")).await.failure(), "has joined the launch 1 already");

    let never_started = "run --gang t --chips 16 --launch 3 --barrier 0.2 -- true";
    for host in [0, 1] {
        assert_says(&daemons[host].run(never_started).await.failure(), "by host-1, host-2, host-3");
    }
}

#[tokio::test]
async fn a_rank_that_is_ended_with_its_gang_does_not_exit_with_0() {
    let Pod { daemons, .. } = &Pod::v4_32().await;
    let script = "trap 'exit 0' TERM; echo started; [ $RANK = 0 ] && { read -r line; exit 3; }; sleep 1000 & wait";
    let mut ranks = join_all(daemons[..2].iter().map(|daemon| daemon.job("--gang a --chip-ids 0-7", script))).await;
    assert_eq!([ranks[0].finish().await.status.code(), ranks[1].finish().await.status.code()], [Some(3), Some(1)]);
}

#[tokio::test]
async fn a_host_that_was_not_chosen_fails_too_if_the_gang_never_starts() {
    let Pod { daemons, .. } = &Pod::v4_32().await;
    let finished = daemons[3].run("run --gang a --chip-ids 0-7 --barrier 0.2 -- true").await;
    assert_says(&finished.failure(), "not joined within 200ms by host-0, host-1");

    let alone = Running::start(&mut daemons[3].command("run --gang a --chip-ids 0-7 --barrier 1h -- true"));
    daemons[0].until_map("########........").await;
    alone.signal(Signal::SIGINT);
    daemons[0].until_map("................").await;
}

#[tokio::test]
async fn the_barrier_names_who_is_missing_and_nothing_starts() {
    let Pod { daemons, .. } = &Pod::v4_32().await;
    let mut first = Running::start(&mut daemons[0].command("run --gang a --chips 16 --barrier 1h -- echo ran"));
    daemons[0].until_map("################").await;
    assert_says(&daemons[1].run("run --gang a --chips 8 -- echo ran").await.failure(), "must ask for the same");
    first.signal(Signal::SIGINT);
    first.finish().await;
    daemons[0].until_map("................").await;

    let finished = daemons[2].run("run --gang a --chips 16 --barrier 0.2 -- echo ran").await;
    assert_eq!(finished.stdout, "");
    assert_says(&finished.failure(), "not joined within 200ms by host-0, host-1, host-3");
    assert!(on_all(daemons, "run --gang a --chips 16 -- echo ran").await.into_iter().all(|it| it.ok() == "ran\n"));
}

#[tokio::test]
async fn when_one_rank_fails_the_rest_are_ended_and_told_which() {
    let Pod { daemons, .. } = &Pod::v4_32().await;
    let finished = on_all(daemons, "run --gang a --chips 16 -- sh -c '[ $RANK = 2 ] && exit 3; exec sleep 1000'").await;
    assert_eq!(finished[2].status.code(), Some(3));
    for rank in finished {
        assert!(!rank.status.success());
        assert_says(&rank.stderr, "rank 2 on host-2 failed: exit status: 3");
    }
    daemons[0].until_map("................").await;

    let mut jobs =
        join_all(daemons.iter().map(|daemon| daemon.job("--gang b --chips 16 --kill-after 1h", "trap '' TERM"))).await;
    jobs[0].finish().await.ok();
    assert_eq!(daemons[0].map().await, "################", "a rank that succeeds ends nothing");
    finish(&mut shell(&format!("kill -KILL {}", jobs[1].children().iter().join(" ")))).await.ok();
    jobs[2].logs("rank 1 on host-1 was lost").await;
    daemons[0].until_map("........~~~~~~~~").await;
    jobs[3].finish().await;
    daemons[0].until_map("........~~~~....").await;
}

#[tokio::test]
async fn a_gang_waits_its_turn_and_rides_out_the_loss_of_its_leader() {
    let Pod { daemons, .. } = &mut Pod::v4_32().await;
    let mut running = join_all(daemons.iter().map(|daemon| daemon.job("--gang a --chips 16", ""))).await;
    let mut waiting =
        daemons.iter().map(|it| Running::start(&mut it.command("run --gang b --chips 16 -- echo ran"))).collect_vec();
    join_all(waiting.iter().map(|rank| rank.logs("number 1 in the queue"))).await;
    daemons[0].restart(Signal::SIGKILL).await;
    join_all(running.iter().map(|rank| rank.logs("re-attached"))).await;
    for it in join_all(running.iter_mut().map(Running::finish)).await {
        it.ok();
    }
    assert!(join_all(waiting.iter_mut().map(Running::finish)).await.into_iter().all(|it| it.ok() == "ran\n"));
}

#[tokio::test]
#[ignore = "needs root"]
async fn another_users_gang_of_the_same_name_is_another_gang() {
    let Pod { daemons, .. } = &Pod::v4_32().await;
    let _ours = Running::start(&mut daemons[0].command("run --gang a --chip-ids 0-7 -- true"));
    daemons[0].until_map("########........").await;
    let mut theirs = tokio::process::Command::new(daemons[1].launch.public_binary().await);
    theirs.args(format!("--address {} run --gang a --chip-ids 0-7 --no-wait -- true", daemons[1].socket).split(' '));
    assert_says(&finish(theirs.uid(65534)).await.failure(), "no room");
}

#[tokio::test]
#[ignore = "needs root"]
async fn jax_processes_form_one_job_from_a_gangs_environment() {
    let network = Network::new(3).await;
    let etcd = EtcdCluster::at(vec![Network::address(2)]).await;
    let _etcd_process = Running::start(&mut network.machines[2].enter(&etcd.command(0)));
    let script = "import os, socket, jax
from jax.experimental import multihost_utils
jax.distributed.initialize(os.environ['TPUD_RENDEZVOUS'], int(os.environ['WORLD_SIZE']), int(os.environ['RANK']))
print('gathered', multihost_utils.process_allgather(jax.numpy.array(10 + jax.process_index())).tolist())";
    let rank = async |host: usize| {
        let launch = etcd.member("v4-16", host);
        let machine = &network.machines[host];
        let daemon = launch.start_as(machine.enter(&launch.command())).await;
        daemon.until_map("........").await;
        // Gloo tells its peers the address that the host's name has.
        let mut run =
            daemon.command("run --gang a --shape 2x2x2 -- unshare --uts sh -ec 'hostname $IP; exec \"$@\"' sh");
        run.env("IP", Network::address(host));
        run.arg(tools::installed("venv/bin/python")).args(["-c", script]).env("JAX_PLATFORMS", "cpu");
        (finish(&mut machine.enter(&run)).await.ok(), daemon)
    };
    for (printed, _) in join_all([0, 1].map(rank)).await {
        assert_says(&printed, "gathered [10, 11]");
    }
}

#[tokio::test]
async fn a_rank_that_dies_of_a_notice_does_not_cut_short_one_that_saves() {
    let Pod { daemons, .. } = &Pod::v4_32().await;
    let script = "if [ $RANK = 0 ]; then trap '' TERM; fi";
    let mut ranks =
        join_all(daemons[..2].iter().map(|daemon| daemon.job("--gang a --chip-ids 0-7 --kill-after 0", script))).await;
    daemons[2].run("revoke 1 --grace 1h").await.ok();
    assert_says(&ranks[0].logs("the lease is over").await, "rank 1 on host-1 failed: signal: 15");
    assert_eq!(ranks[0].finish().await.status.code(), Some(1));
}

#[tokio::test]
async fn a_launch_id_outlasts_the_barrier() {
    let Pod { daemons, .. } = &Pod::v4_32().await;
    let command = "run --gang a --launch one --chips 4 --barrier 1ms -- echo ran";
    assert_eq!(daemons[0].run(command).await.ok(), "ran\n");
    assert_eq!(daemons[3].run(command).await.ok(), "");
}
