//! A Slurm of one node.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use super::{Server, free_address, installed};
use crate::common::tools::repository;

pub struct Slurm(pub Server);

impl Slurm {
    /// `settings` is more lines for its `slurm.conf`. It returns once a job has run.
    pub fn start(settings: &str) -> Self {
        assert!(nix::unistd::geteuid().is_root(), "this suite needs root, for Slurm");
        let this = Self(Server::spawn(|address, folder| {
            let port = |address: &str| address.rsplit(':').next().unwrap().to_owned();
            let mut command = Command::new("unshare");
            command.args(["--mount-proc", "--pid", "--kill-child"]).arg(repository().join("tests/slurm.sh"));
            command.arg(installed("slurm")).arg(folder).args([
                port(address),
                port(&free_address()),
                format!("GresTypes=gpu\n{settings}"),
            ]);
            command.args([
                "Gres=gpu:tpu:4",
                "Name=gpu Type=tpu Flags=no_gpu_env File=/dev/null,/dev/zero,/dev/full,/dev/random",
            ]);
            command
        }));
        let started = Instant::now();
        while !this.command("srun --immediate=5 true").output().unwrap().status.success() {
            assert!(started.elapsed() < Duration::from_secs(60), "{}", this.0.log());
            std::thread::sleep(Duration::from_millis(100));
        }
        this
    }

    pub fn command(&self, line: &str) -> Command {
        let mut words = line.split(' ');
        let mut command = Command::new(installed("slurm/usr/bin").join(words.next().unwrap()));
        command.args(words).env("SLURM_CONF", self.0.folder.path().join("slurm.conf"));
        command.env("LD_LIBRARY_PATH", installed("slurm/usr/lib/x86_64-linux-gnu/slurm-wlm"));
        command
    }
}
