//! `tpud run` beside Slurm's `srun`.

use std::{
    fs::File,
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Duration,
};

use crate::common::sysroot;
use crate::support::{
    Server, Slurm,
    measure::{brief, in_turns, time_command},
    table,
};

/// A made-up v4-8, whose driver's flags say that nobody has its chips.
fn with_a_driver_that_says(root: &Path) -> Server {
    for index in 0..4 {
        sysroot::write(&root.join(format!("sys/class/accel/accel{index}/is_device_owned")), "0\n");
    }
    Server::made_up_v4_8(root)
}

pub async fn run() {
    let (tpud, slurm) = (Server::simulate("v4-8"), Slurm::start(""));
    tpud.channel().await;
    let root = tempfile::tempdir().unwrap();
    let informed = with_a_driver_that_says(root.path());
    informed.channel().await;
    let opening = |daemon: &Server, node: PathBuf| {
        let mut command = daemon.command("run --chip-ids 0 -- cat");
        command.arg(node);
        command
    };
    let mut openers = [
        opening(&tpud, tpud.folder.path().join("state/dev/accel0")),
        opening(&informed, root.path().join("dev/accel0")),
    ];

    table(
        "Other processes | `tpud run --chips 1 -- true` | `srun --gres=gpu:tpu:1 true` | Ratio | A job that opens its chip | \
 The same, where the driver says who has it",
    );
    for others in [0, 5000] {
        let sleeper = |_| Command::new("sleep").arg("600").stdout(Stdio::null()).spawn().unwrap();
        let sleepers: Vec<Child> = (0..others).map(sleeper).collect();
        let mut plain = tpud.command("run --chips 1 -- true");
        let [ours, theirs] = in_turns(101, async || {
            [time_command(&mut plain), time_command(&mut slurm.command("srun --gres=gpu:tpu:1 true"))]
        })
        .await;
        let [by_scan, by_driver] = in_turns(21, async || openers.each_mut().map(time_command)).await;
        println!(
            "| {others} | {} | {} | {:.1}x | {} | {} |",
            brief(ours),
            brief(theirs),
            theirs.div_duration_f64(ours),
            brief(by_scan),
            brief(by_driver)
        );
        for mut sleeper in sleepers {
            sleeper.kill().and_then(|()| sleeper.wait()).unwrap();
        }
    }
}

/// What `tpud slurm-hook` adds to `srun`.
pub async fn hook() {
    let tpud = Server::simulate("v4-8");
    tpud.channel().await;
    let script = tpud.folder.path().join("hook");
    let text = format!("#!/bin/sh\nexec {} --address {} slurm-hook\n", env!("CARGO_BIN_EXE_tpud"), tpud.socket());
    File::options().write(true).create_new(true).mode(0o755).open(&script).unwrap().write_all(text.as_bytes()).unwrap();
    let with_scripts = |script: &str| Slurm::start(&format!("Prolog={script}\nTaskProlog={script}\nEpilog={script}"));
    let slurms = [Slurm::start(""), with_scripts("/bin/true"), with_scripts(script.to_str().unwrap())];
    let time = |slurm: &Slurm| {
        // The Epilog of one job is not to hold up the next.
        std::thread::sleep(Duration::from_millis(50));
        time_command(&mut slurm.command("srun --gres=gpu:tpu:1 true"))
    };
    let [plain, empty, hooked] = in_turns(51, async || slurms.each_ref().map(time)).await;
    assert!(tpud.log().matches("lease granted").count() >= 51);
    table("`srun --gres=gpu:tpu:1 true` | With `/bin/true` as its three scripts | With the hook");
    println!("| {} | {} | {} |", brief(plain), brief(empty), brief(hooked));
}
