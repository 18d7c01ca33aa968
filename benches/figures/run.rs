//! `tpud run` beside Slurm's `srun`.

use std::{
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use crate::support::{
    Server, free_address, installed,
    measure::{brief, in_turns, time_command},
    table,
};

fn slurm() -> Server {
    Server::spawn(|address, folder| {
        let port = |address: &str| address.rsplit(':').next().unwrap().to_owned();
        let mut command = Command::new("unshare");
        command.args([
            "--mount-proc",
            "--pid",
            "--kill-child",
            concat!(env!("CARGO_MANIFEST_DIR"), "/benches/figures/slurm.sh"),
        ]);
        command.arg(installed("slurm")).arg(folder).args([port(address), port(&free_address())]);
        command
    })
}

fn srun(slurm: &Server) -> Command {
    let mut command = Command::new(installed("slurm/usr/bin/srun"));
    command.args(["--gres=tpu:1", "true"]).env("SLURM_CONF", slurm.folder.path().join("slurm.conf"));
    command.env("LD_LIBRARY_PATH", installed("slurm/usr/lib/x86_64-linux-gnu/slurm-wlm"));
    command
}

pub async fn run() {
    assert!(nix::unistd::geteuid().is_root(), "this suite needs root, for Slurm");
    let (tpud, slurm, started) = (Server::simulate("v4-8"), slurm(), Instant::now());
    tpud.channel().await;
    while !srun(&slurm).arg("--immediate=5").output().unwrap().status.success() {
        assert!(started.elapsed() < Duration::from_secs(60), "{}", slurm.log());
        std::thread::sleep(Duration::from_millis(100));
    }
    let mut opening = tpud.command("run --chips 1 -- cat");
    opening.arg(tpud.folder.path().join("state/dev/accel0"));

    table(
        "Other processes | `tpud run --chips 1 -- true` | `srun --gres=tpu:1 true` | Ratio | A job that opens its chip",
    );
    for others in [0, 5000] {
        let sleeper = |_| Command::new("sleep").arg("600").stdout(Stdio::null()).spawn().unwrap();
        let sleepers: Vec<Child> = (0..others).map(sleeper).collect();
        let mut plain = tpud.command("run --chips 1 -- true");
        let [ours, theirs] = in_turns(101, async || [time_command(&mut plain), time_command(&mut srun(&slurm))]).await;
        let [opened] = in_turns(21, async || [time_command(&mut opening)]).await;
        println!(
            "| {others} | {} | {} | {:.1}x | {} |",
            brief(ours),
            brief(theirs),
            theirs.div_duration_f64(ours),
            brief(opened)
        );
        for mut sleeper in sleepers {
            sleeper.kill().and_then(|()| sleeper.wait()).unwrap();
        }
    }
}
