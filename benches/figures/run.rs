//! `tpud run` beside Slurm's `srun`.

use std::process::{Child, Command, Stdio};

use crate::support::{
    Server, Slurm,
    measure::{brief, in_turns, time_command},
    table,
};

pub async fn run() {
    let (tpud, slurm) = (Server::simulate("v4-8"), Slurm::start(""));
    tpud.channel().await;
    let mut opening = tpud.command("run --chips 1 -- cat");
    opening.arg(tpud.folder.path().join("state/dev/accel0"));

    table(
        "Other processes | `tpud run --chips 1 -- true` | `srun --gres=gpu:tpu:1 true` | Ratio | A job that opens its chip",
    );
    for others in [0, 5000] {
        let sleeper = |_| Command::new("sleep").arg("600").stdout(Stdio::null()).spawn().unwrap();
        let sleepers: Vec<Child> = (0..others).map(sleeper).collect();
        let mut plain = tpud.command("run --chips 1 -- true");
        let [ours, theirs] = in_turns(101, async || {
            [time_command(&mut plain), time_command(&mut slurm.command("srun --gres=gpu:tpu:1 true"))]
        })
        .await;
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
