//! A sweep of detached jobs, beside Slurm's `sbatch`.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use tpud::api::v1;

use crate::support::{
    Server, Slurm, chips,
    measure::{brief, time_command},
    table,
};

const JOBS: usize = 1000;

/// From the first submission to the last one, and to the end of the last job.
fn sweep(submit: &mut Command, mut is_drained: impl FnMut() -> bool) -> [Duration; 2] {
    let started = Instant::now();
    (0..JOBS).for_each(|_| _ = time_command(submit));
    let submitted = started.elapsed();
    while !is_drained() {
        std::thread::sleep(Duration::from_millis(100));
    }
    [submitted, started.elapsed()]
}

/// The anonymous memory of every process that has this in its environment, with shared pages divided among them.
fn private_kib(mark: &str) -> u64 {
    let is_marked =
        |process: &procfs::process::Process| process.environ().is_ok_and(|all| all.values().any(|it| it == mark));
    let processes = procfs::process::all_processes().unwrap().flatten().filter(is_marked);
    let rollups = processes.flat_map(|process| process.smaps_rollup().unwrap().memory_map_rollup);
    rollups.map(|rollup| rollup.extension.map["Pss_Anon"] / 1024).sum()
}

pub async fn run() {
    let daemon = Server::simulate("v4-8");
    let client = daemon.client().await;
    let mut submit = daemon.command("run --chips 1 --detach -- true");
    submit.env("XDG_STATE_HOME", daemon.folder.path());
    let is_drained = || daemon.command("leases").output().unwrap().stdout.starts_with(b"No leases");
    let ours = sweep(&mut submit, is_drained);

    // Now behind a lease, so that all of them wait.
    let held = client.acquire(chips(4)).await.unwrap();
    let [queued, _] = sweep(&mut submit, || true);
    let each = private_kib(daemon.folder.path().to_str().unwrap()) / JOBS as u64;
    let released = Instant::now();
    client.release(&held.lease.unwrap().id, &held.secret).await.unwrap();
    while client
        .inventory()
        .get_inventory(v1::GetInventoryRequest::default())
        .await
        .unwrap()
        .into_inner()
        .summary
        .unwrap()
        .waiters
        > 0
    {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let drained = released.elapsed();

    let slurm = Slurm::start("");
    let is_drained = || slurm.command("squeue --noheader").output().unwrap().stdout.is_empty();
    let theirs = sweep(&mut slurm.command("sbatch --gres=gpu:tpu:1 --output=/dev/null --wrap=true"), is_drained);

    table("1,000 jobs on 4 chips | tpud | Slurm | Ratio");
    for (what, ours, theirs) in [("Submitted", ours[0], theirs[0]), ("Submitted and drained", ours[1], theirs[1])] {
        println!("| {what} | {} | {} | {:.1}x |", brief(ours), brief(theirs), theirs.div_duration_f64(ours));
    }
    println!(
        "\nBehind a lease: queued in {}, drained in {}, and {each} KiB for each waiter.",
        brief(queued),
        brief(drained)
    );
}
