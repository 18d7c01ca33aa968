//! A server under test, in a process of its own.

use std::{
    fs::File,
    net::TcpListener,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use procfs::process::Process;
use tempfile::TempDir;
use tonic::transport::{Channel, Endpoint};
use tpud::client::Client;

use super::{CPU_PLUGIN, bare, installed};
use crate::common::{sysroot, tools};

/// Killed when dropped.
pub struct Server {
    command: Command,
    child: Child,
    pub address: String,
    pub folder: TempDir,
}

pub fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

impl Server {
    /// `command` is given the address to listen on, and a new folder on the disk that the build is on.
    pub fn spawn(command: impl FnOnce(&str, PathBuf) -> Command) -> Self {
        let (address, folder) = (free_address(), TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        let log = File::create(folder.path().join("log")).unwrap();
        let mut command = command(&address, folder.path().to_owned());
        let spawned = command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn();
        Self { child: spawned.unwrap_or_else(|error| panic!("{command:?}: {error}")), command, address, folder }
    }

    pub fn stop(&mut self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
        self.child.wait().unwrap();
    }

    pub fn start_again(&mut self) {
        self.child = self.command.spawn().unwrap();
    }

    /// A client command for this daemon.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tpud"));
        command.args(arguments.split(' ')).env("TPUD_ADDRESS", self.socket());
        command
    }

    /// With default settings, apart from where it listens and keeps its state.
    pub fn tpud(arguments: &str) -> Self {
        Self::spawn(|address, folder| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_tpud"));
            command.arg("serve").args(arguments.split_whitespace()).args(["--listen", address]);
            command.arg("--state-dir").arg(folder.join("state")).arg("--socket").arg(folder.join("socket"));
            command
        })
    }

    pub fn simulate(slice: &str) -> Self {
        Self::tpud(&format!("--simulate {slice}"))
    }

    /// The board is added to this sysroot, and measured by the stand-in library.
    pub fn made_up_v4_8(root: &Path) -> Self {
        sysroot::add_board(root, "v4", 4);
        Self::tpud(&format!("--sysroot {} --library {}", root.display(), tools::standin("pjrt.c")))
    }

    pub fn bare() -> Self {
        Self::bare_with(None)
    }

    /// With a daemon's credentials, it has TLS and that daemon's settings for bulk data.
    pub fn bare_with(credentials: Option<&Path>) -> Self {
        Self::spawn(|address, folder| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args([bare::ROLE, address]).arg(folder.join("socket")).args(credentials);
            command
        })
    }

    /// A new connection, once the server accepts one.
    pub async fn channel(&self) -> Channel {
        self.connect(format!("http://{}", self.address)).await
    }

    pub async fn unix_channel(&self) -> Channel {
        self.connect(self.socket()).await
    }

    async fn connect(&self, address: String) -> Channel {
        let (endpoint, started) = (Endpoint::from_shared(address).unwrap(), Instant::now());
        loop {
            if let Ok(channel) = endpoint.connect().await {
                return channel;
            }
            assert!(started.elapsed() < Duration::from_secs(60), "no server:\n{}", self.log());
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    pub async fn client(&self) -> Client {
        self.channel().await;
        Client::connect(self.address.parse().unwrap(), None).await.unwrap()
    }

    pub fn socket(&self) -> String {
        format!("unix:{}", self.folder.path().join("socket").display())
    }

    /// A daemon with the real XLA CPU plugin.
    pub fn cpu_plugin() -> Self {
        Self::tpud(&format!("--plugin-option cpu_device_count=2 --library {}", installed(CPU_PLUGIN).display()))
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    pub fn process(&self) -> Process {
        Process::new(self.child.id() as i32).unwrap()
    }

    /// Spent so far by its live threads.
    pub fn cpu(&self) -> Duration {
        let threads = self.process().tasks().unwrap().filter_map(|task| task.ok()?.schedstat().ok());
        Duration::from_nanos(threads.map(|spent| spent.sum_exec_runtime).sum())
    }

    pub fn resident_mib(&self) -> f64 {
        self.process().status().unwrap().vmrss.unwrap() as f64 / 1024.0
    }

    /// What is resident and no file's pages, which the kernel can drop and share.
    pub fn private_mib(&self) -> f64 {
        self.process().status().unwrap().rssanon.unwrap() as f64 / 1024.0
    }

    pub fn peak_mib(&self) -> f64 {
        self.process().status().unwrap().vmhwm.unwrap() as f64 / 1024.0
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}
