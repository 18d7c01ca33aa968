//! Daemons that share a real etcd.

use std::{path::PathBuf, process::Stdio};

use futures_util::future::join_all;
use itertools::Itertools;
use tempfile::TempDir;
use tokio::process::Command;

use super::{Daemon, Launch, Running, finish};
use crate::common::etcd::{self, Etcd};

/// A network namespace, which goes when this is dropped.
pub struct Namespace(Running);

impl Namespace {
    async fn new() -> Self {
        let mut holder = Command::new("unshare");
        let holder = Running::start(
            holder.args(["--net", "sh", "-c", "ip link set lo up; echo up; exec cat"]).stdin(Stdio::piped()),
        );
        holder.prints("up").await;
        Self(holder)
    }

    /// The same command, run in here.
    pub fn enter(&self, command: &Command) -> Command {
        let inner = command.as_std();
        let mut outer = Command::new("nsenter");
        outer.arg(format!("--net=/proc/{}/ns/net", self.0.pid)).arg(inner.get_program()).args(inner.get_args());
        outer.env_clear().envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?)))).stdin(Stdio::null());
        outer
    }

    async fn ip(&self, lines: &str) {
        let mut script =
            super::shell(&format!("set -e; {}", lines.split(';').map(|line| format!("ip {line}")).join(";")));
        finish(&mut self.enter(script.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin"))).await.ok();
    }
}

/// Machines on one switch. Number N has the address 10.7.0.(N + 1).
pub struct Network {
    switch: Namespace,
    pub machines: Vec<Namespace>,
}

impl Network {
    pub async fn new(count: usize) -> Self {
        let switch = Namespace::new().await;
        let machines = join_all((0..count).map(|_| Namespace::new())).await;
        switch.ip("link add switch type bridge; link set switch up").await;
        for (number, machine) in machines.iter().enumerate() {
            let port = format!("link add port{number} type veth peer name wire netns {}", machine.0.pid);
            switch.ip(&format!("{port}; link set port{number} master switch up")).await;
            machine.ip(&format!("address add {}/24 dev wire; link set wire up", Self::address(number))).await;
        }
        Self { switch, machines }
    }

    pub fn address(number: usize) -> String {
        format!("10.7.0.{}", number + 1)
    }

    /// Packets vanish, with no error on either side.
    pub async fn set_connected(&self, number: usize, is_connected: bool) {
        self.switch
            .ip(&format!("link set port{number} {}", if is_connected { "master switch" } else { "nomaster" }))
            .await;
    }
}

pub struct EtcdCluster {
    folder: TempDir,
    addresses: Vec<String>,
    scheme: &'static str,
    /// The daemons' folder, if it has TLS.
    pub identity: Option<String>,
    pub flags: Vec<String>,
}

impl EtcdCluster {
    fn plain(addresses: Vec<String>) -> Self {
        Self { folder: TempDir::new().unwrap(), addresses, scheme: "http", identity: None, flags: Vec::new() }
    }

    /// With TLS, set up as `tpud credentials` says.
    pub async fn at(addresses: Vec<String>) -> Self {
        let mut this = Self { scheme: "https", ..Self::plain(addresses) };
        let mut credentials = super::tpud(["credentials", "--etcd", &this.addresses.join(",")]);
        let advice = finish(credentials.arg(this.folder.path())).await.ok();
        let flags = advice.lines().filter(|line| line.starts_with(' ')).flat_map(str::split_whitespace);
        this.flags = flags.map(str::to_owned).collect();
        this.identity = advice.split([' ', ',']).find(|word| word.ends_with("/client")).map(str::to_owned);
        this
    }

    /// One member, at a loopback address of its own.
    pub fn on_loopback() -> Self {
        Self::plain(vec![format!("127.{}.{}.{}", fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255))])
    }

    /// Where a member has its data.
    pub fn data(&self, number: usize) -> PathBuf {
        self.folder.path().join(number.to_string())
    }

    pub fn address(&self) -> &str {
        &self.addresses[0]
    }

    pub fn urls(&self) -> String {
        self.addresses.iter().map(|address| format!("{}://{address}:23790", self.scheme)).join(",")
    }

    pub fn command(&self, number: usize) -> Command {
        let client_url = format!("{}://{}:23790", self.scheme, self.addresses[number]);
        let peer_urls = self.addresses.iter().map(|address| format!("{}://{address}:23800", self.scheme)).collect_vec();
        let mut command = Command::from(etcd::member_command(number, &client_url, &peer_urls, &self.data(number)));
        command.args(["--log-level", "error"]).args(&self.flags);
        command
    }

    pub fn client(&self) -> Etcd {
        Etcd::new(&[self.urls()], None).unwrap()
    }

    pub fn member(&self, slice: &str, host: usize) -> Launch {
        let identity = self.identity.as_ref().map(|folder| format!(" --etcd-identity {folder}")).unwrap_or_default();
        Launch::new(&format!("--simulate {slice} --host {host} --etcd {} --slice pod{identity}", self.urls()))
    }
}

/// Its place among them. Log lines begin with their time, so the greatest is the latest.
pub fn last_to_lead(daemons: &[Daemon]) -> usize {
    let last_led =
        |daemon: &Daemon| daemon.process.log().lines().rfind(|it| it.contains("\"leading\"")).map(str::to_owned);
    daemons.iter().map(last_led).position_max().unwrap()
}

/// A slice on loopback. Its first daemon leads.
pub struct Pod {
    pub daemons: Vec<Daemon>,
    pub etcd: EtcdCluster,
    pub etcd_process: Running,
}

impl Pod {
    pub async fn start(hosts: usize, launch: impl Fn(&EtcdCluster, usize) -> Launch) -> Self {
        let etcd = EtcdCluster::on_loopback();
        let etcd_process = Running::start(&mut etcd.command(0));
        let mut daemons = Vec::new();
        for host in 0..hosts {
            daemons.push(launch(&etcd, host).start().await);
        }
        Self { daemons, etcd, etcd_process }
    }

    pub async fn v4_32() -> Self {
        let pod = Self::start(4, |etcd, host| etcd.member("v4-32", host)).await;
        pod.daemons[0].until_map(&".".repeat(16)).await;
        pod
    }
}
