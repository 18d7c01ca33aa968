//! Nothing waits for ever, and whatever is stuck holds up no renewal.

use std::{process::Stdio, time::Duration};

use futures_util::future::join_all;
use nix::{
    sys::{signal::Signal, stat::Mode},
    unistd::{Pid, mkfifo},
};
use tokio::io::{AsyncBufReadExt, BufReader};
use tpud::{api::v1, client::Client};

use crate::support::*;

async fn renew(client: &Client, lease: &v1::Lease) -> Result<(), tonic::Status> {
    client.leases().renew(v1::RenewRequest { lease_id: lease.id.clone(), ..Default::default() }).await.map(drop)
}

#[tokio::test]
async fn a_log_that_nobody_reads_costs_only_its_lines() {
    let launch = Launch::new("--simulate v4-32 --metrics-listen 127.0.0.1:0");
    let mut daemon = launch.command().stdout(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut log = BufReader::new(daemon.stderr.take().unwrap()).lines();
    let serving: serde_json::Value = serde_json::from_str(&log.next_line().await.unwrap().unwrap()).unwrap();
    let client = Client::connect(serving["socket"].as_str().unwrap().parse().unwrap(), None).await.unwrap();
    let fill_the_log = async || {
        let cycles = async |_| {
            for _ in 0..160 {
                let lease = client.acquire(chips(1)).await.unwrap().lease.unwrap();
                client.release(&lease.id, "").await.unwrap();
            }
        };
        join_all((0..16).map(cycles)).await;
    };

    fill_the_log().await;
    let metrics = scrape_at(serving["metrics"].as_str().unwrap()).await;
    let dropped = metrics.lines().find_map(|line| line.strip_prefix("tpud_log_lines_dropped_total "));
    assert!(dropped.is_some_and(|count| count != "0"), "{metrics}");
    while !soon(log.next_line()).await.unwrap().unwrap().contains("log lines were dropped") {}

    fill_the_log().await;
    nix::sys::signal::kill(Pid::from_raw(daemon.id().unwrap() as i32), Signal::SIGTERM).unwrap();
    assert!(soon(daemon.wait()).await.unwrap().success());
}

#[tokio::test]
async fn commands_give_up_on_a_daemon_that_is_stopped_and_its_jobs_run_on() {
    let daemon = Daemon::simulate("v4-8").await;
    let mut job = daemon.job("--chips 4", "").await;
    let mut patient = Running::start(&mut daemon.command("run --chips 1 -- echo ran"));
    patient.logs("in the queue").await;
    let mut queued = Running::start(&mut daemon.command("run --chips 1 --wait 5s -- true"));
    queued.logs("in the queue").await;

    daemon.process.signal(Signal::SIGSTOP);
    let commands = [
        "run --chips 1 --no-wait -- true",
        "run --chips 1 --wait 2s -- true",
        "status",
        "acquire --chips 1",
        "release 9",
        "probe",
    ];
    let everywhere = itertools::iproduct!([daemon.socket.to_string(), daemon.tcp.clone()], commands);
    let attempts =
        everywhere.map(async |(address, command)| daemon.run(&format!("--address {address} {command}")).await);
    for finished in join_all(attempts).await.into_iter().chain([queued.finish().await]) {
        assert_says(&finished.failure(), "it may be stopped");
    }

    daemon.process.signal(Signal::SIGCONT);
    assert_eq!(job.finish().await.ok(), "started\n");
    assert_eq!(patient.finish().await.ok(), "ran\n");
    daemon.until_map("....").await;
}

#[tokio::test]
async fn a_trial_open_that_hangs_means_busy_and_holds_up_nothing_else() {
    let launch = Launch::new("").with_board("v5e", 4).with_stalls();
    let _devices = [8, 9, 10, 11].map(|group| launch.character_device(&format!("root/dev/vfio/{group}")));
    let daemon = launch.start().await;
    let lease = daemon.acquire(chip_ids(&[3])).await;

    launch.stall("open", "$DIR/root/dev/vfio/8");
    let (granted, ()) = tokio::join!(soon(daemon.acquire(chips(1))), async {
        launch.until_hanging().await;
        renew(&daemon.client, &lease).await.unwrap();
    });
    assert_ne!(ids_of(&granted), [0]);
    assert_says(&until_chip(&daemon, 0, |chip| chip.unverified).await.reason, "has not answered");

    let mut waiter = daemon.enqueue(chip_ids(&[0])).await;
    assert_eq!(waiter.lease().queue_position, 1);
    launch.end_stall("open");
    soon(waiter.granted()).await.unwrap();
}

#[tokio::test]
async fn a_user_database_that_hangs_stops_no_census_and_no_renewal() {
    let launch = Launch::new("--simulate v4-8").with_stalls();
    let daemon = launch.start().await;
    let lease = daemon.acquire(chip_ids(&[3])).await;
    launch.stall("users", "");
    for _ in 0..2 {
        let mut foreign = holding(&launch, "state/dev/accel0").await;
        until_chip(&daemon, 0, |chip| !chip.holders.is_empty()).await;
        daemon.run(&format!("renew {}", lease.id)).await.ok();
        foreign.finish().await.ok();
        daemon.until_map("...#").await;
    }
    launch.until_hanging().await;
    daemon.run("run --chips 1 -- true").await.ok();
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_process_that_cannot_be_read_stops_no_census_and_no_renewal() {
    for file in ["cmdline", "maps", "stat", "environ"] {
        let launch = Launch::new("--simulate v4-8");
        let daemon = launch.start_as(launch.command_in("--mount", "")).await;
        let lease = daemon.acquire(chip_ids(&[3])).await;
        let script = launch.expand("echo up; read -r line; exec 7<$DIR/state/dev/accel0; read -r line; exit 0");
        let mut stuck = Running::start(shell(&script).stdin(Stdio::piped()));
        stuck.prints("up").await;
        // For the daemon alone, it is a pipe that nobody writes to.
        mkfifo(&launch.path("silent"), Mode::S_IRWXU).unwrap();
        let mount = format!(
            "nsenter --target {} --mount mount --bind $DIR/silent /proc/{}/{file}",
            daemon.process.pid, stuck.pid
        );
        finish(&mut shell(&launch.expand(&mount))).await.ok();
        stuck.say("open").await;

        assert_eq!(until_chip(&daemon, 0, |chip| !chip.holders.is_empty()).await.holders[0].pid as u32, stuck.pid);
        renew(&daemon.client, &lease).await.unwrap();
        let job = daemon.job("--chip-ids 1", "exec 7<$DIR/state/dev/accel1").await;
        job.signal(Signal::SIGKILL);
        daemon.until_map("!..#").await;
        stuck.finish().await.ok();
        daemon.until_map("...#").await;
    }
}

#[tokio::test]
async fn a_lease_that_is_renewed_during_a_slow_commit_lives() {
    const TTL: Duration = Duration::from_secs(3);
    let launch = Launch::new("--simulate v4-8").with_stalls();
    let daemon = launch.start().await;
    // After quick commits the next is made on the coordinator's thread, and after a slow one on another.
    for _ in 0..20 {
        daemon.release(&daemon.acquire(chips(1)).await).await;
    }
    for chip in [2, 3] {
        let lease = daemon.acquire(v1::AcquireRequest { ttl: seconds(TTL.as_secs_f64()), ..chips(1) }).await;
        launch.stall("sync", "");
        let mut cordon = Running::start(&mut daemon.command(&format!("cordon {chip} --reason slow")));
        launch.until_hanging().await;
        let (renewed, ()) = tokio::join!(renew(&daemon.client, &lease), async {
            // The delay is what is being tested: it must outlast the ttl.
            tokio::time::sleep(TTL + Duration::from_millis(200)).await;
            launch.end_stall("sync");
        });
        renewed.unwrap();
        cordon.finish().await.ok();
        daemon.release(&lease).await;
    }
}
