//! A daemon of a test's own.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf, sync::Arc};

use nix::sys::signal::Signal;
use tempfile::TempDir;
use tokio::process::Command;
use tonic::Status;
use tpud::{
    api::v1,
    client::{Address, Client, LeaseGuard},
};

use super::{Finished, Running, eventually, finish, tools, tpud, until, waiting};
use crate::common::sysroot;

/// How to start a daemon. Clones share a folder, and so the state in it.
#[derive(Clone)]
pub struct Launch {
    folder: Arc<TempDir>,
    arguments: Vec<String>,
    variables: Vec<(String, String)>,
}

impl Launch {
    /// `arguments` are split at spaces, and `$DIR` in them is the test's folder.
    pub fn new(arguments: &str) -> Self {
        let folder = Arc::new(TempDir::new().unwrap());
        fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o755)).unwrap();
        fs::create_dir(folder.path().join("root")).unwrap();
        (Self { folder, arguments: Vec::new(), variables: Vec::new() }.with(arguments))
            .env("TPUD_STATE_DIR", "$DIR/state")
            .env("TPUD_SOCKET", "$DIR/tpud.sock")
            .env("TPUD_SYSROOT", "$DIR/root")
            .env("TPUD_LISTEN", "127.0.0.1:0")
            .env("TPUD_LOG_FORMAT", "json")
            .env("STANDIN_LOG", "$DIR/standin.log")
            .env("TPUD_DRIVER_PATH", "$DIR/standin.log")
            // Tests run side by side, and there is only one /tmp/libtpu_lockfile.
            .env("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
    }

    pub fn standin(recipe: &str) -> Self {
        Self::new("--library").argument(&tools::standin(recipe))
    }

    pub fn cpu_plugin(devices: usize) -> Self {
        Self::new(&format!("--plugin-option cpu_device_count={devices} --library")).argument(&tools::cpu_plugin())
    }

    pub fn expand(&self, text: &str) -> String {
        text.replace("$DIR", self.folder.path().to_str().unwrap())
    }

    pub fn argument(mut self, argument: &str) -> Self {
        self.arguments.push(self.expand(argument));
        self
    }

    pub fn with(self, arguments: &str) -> Self {
        arguments.split_whitespace().fold(self, Self::argument)
    }

    /// The same folder, with other arguments.
    pub fn instead(&self, arguments: &str) -> Self {
        Self { arguments: Vec::new(), ..self.clone() }.with(arguments)
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.to_owned(), self.expand(value)));
        self
    }

    pub fn config(self, text: &str) -> Self {
        self.write("tpud.toml", text);
        self.with("--config $DIR/tpud.toml")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        sysroot::write(&self.path(name), text);
    }

    /// What the stand-in library has done since this was last called.
    pub fn take_standin_log(&self) -> Vec<String> {
        let log = fs::read_to_string(self.path("standin.log")).unwrap_or_default();
        self.write("standin.log", "");
        log.lines().map(str::to_owned).collect()
    }

    pub fn command(&self) -> Command {
        let mut command = tpud(["serve"]);
        command.args(&self.arguments).envs(self.variables.iter().cloned());
        command
    }

    /// A copy of the binary that any user can run.
    pub async fn public_binary(&self) -> PathBuf {
        // Copied by another process: a descriptor open for writing here could leak into a fork and block the exec.
        if !self.path("tpud").exists() {
            finish(Command::new("cp").arg(tools::binary()).arg(self.path("tpud"))).await.ok();
        }
        self.path("tpud")
    }

    pub async fn command_as(&self, uid: u32) -> Command {
        let mut command = Command::new(self.public_binary().await);
        command.arg("serve").args(&self.arguments).env_clear().envs(self.variables.iter().cloned()).uid(uid).gid(uid);
        command
    }

    /// The same command, run by a shell after `prelude`, in the new namespaces that `unshare` flags give.
    pub fn command_in(&self, namespaces: &str, prelude: &str) -> Command {
        let mut command = Command::new("unshare");
        command.args(namespaces.split(' ')).args([
            "sh",
            "-ec",
            &format!("{}\nexec \"$@\"", self.expand(prelude)),
            "sh",
            tools::binary(),
            "serve",
        ]);
        command.args(&self.arguments).envs(self.variables.iter().cloned());
        command
    }

    /// A script with a network, mounts and processes of its own, all of which end when it does.
    pub fn alone_in_namespaces(&self, script: &str) -> Command {
        let mut command = Command::new("unshare");
        command.args(["--net", "--pid", "--kill-child", "--mount-proc", "bash", "-ec", &self.expand(script)]);
        command.env_clear().env("PATH", tools::path_with_tpud()).env("HOME", self.path("home"));
        command
    }

    /// Why the daemon will not start.
    pub async fn refusal(&self) -> String {
        finish(&mut self.command()).await.failure()
    }

    pub async fn start(&self) -> Daemon {
        self.start_as(self.command()).await
    }

    pub async fn start_as(&self, mut command: Command) -> Daemon {
        let process = Running::start(&mut command);
        let serving: serde_json::Value = serde_json::from_str(&process.logs("\"serving\"").await).unwrap();
        let field = |name: &str| serving[name].as_str().unwrap_or_default().to_owned();
        let socket: Address = field("socket").parse().unwrap();
        let client = Client::connect(socket.clone(), None).await.unwrap();
        Daemon { process, launch: self.clone(), client, socket, tcp: field("listen"), metrics: field("metrics") }
    }
}

/// For a reader `rita`, a user `ursula` and an admin `ada`.
pub async fn with_credentials(launch: Launch) -> Launch {
    let folder = launch.path("credentials");
    finish(tpud(["credentials", "--user", "rita:reader,ursula", "--user", "ada:ADMIN"]).arg(&folder)).await.ok();
    launch.with("--credentials $DIR/credentials")
}

pub struct Daemon {
    pub process: Running,
    pub launch: Launch,
    /// On the Unix socket, and so an admin.
    pub client: Client,
    pub socket: Address,
    pub tcp: String,
    pub metrics: String,
}

impl Daemon {
    pub async fn simulate(slice: &str) -> Self {
        Launch::new(&format!("--simulate {slice}")).start().await
    }

    pub async fn stop(&mut self, signal: Signal) -> Finished {
        self.process.signal(signal);
        self.process.finish().await
    }

    /// Comes back at the same addresses.
    pub async fn start_again(&mut self) {
        *self = self.launch.clone().env("TPUD_LISTEN", &self.tcp).start().await;
    }

    pub async fn restart(&mut self, signal: Signal) {
        self.stop(signal).await;
        self.start_again().await;
    }

    pub async fn anonymous(&self) -> Client {
        Client::connect(self.tcp.parse().unwrap(), None).await.unwrap()
    }

    /// A client command, with its arguments split as a shell would.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = tpud(shlex::split(&self.launch.expand(arguments)).unwrap());
        command.env("TPUD_ADDRESS", self.socket.to_string()).env("XDG_STATE_HOME", self.launch.path("home"));
        command
    }

    /// The same, as another user.
    pub async fn command_as(&self, uid: u32, arguments: &str) -> Command {
        let mut command = Command::new(self.launch.public_binary().await);
        command.args(shlex::split(&self.launch.expand(arguments)).unwrap()).env_clear().env("PATH", "/usr/bin:/bin");
        command.env("TPUD_ADDRESS", self.socket.to_string()).uid(uid).gid(uid).current_dir("/");
        command
    }

    pub async fn run_as(&self, uid: u32, arguments: &str) -> Finished {
        finish(&mut self.command_as(uid, arguments).await).await
    }

    /// A line of its log with this in it.
    pub async fn logged(&self, wanted: &str) -> serde_json::Value {
        serde_json::from_str(&self.process.logs(wanted).await).unwrap()
    }

    /// Starts a shell script under `tpud run`, and returns once it has its chips. It ends when its input is closed.
    pub async fn job(&self, arguments: &str, script: &str) -> Running {
        let job = Running::start(&mut self.job_command(arguments, script));
        job.prints("started").await;
        job
    }

    pub fn job_command(&self, arguments: &str, script: &str) -> Command {
        let mut command = self.command(&format!("run {arguments} -- sh -c"));
        command.arg(format!("{}\necho started; read -r line; exit 0", self.launch.expand(script)));
        command.stdin(std::process::Stdio::piped());
        command
    }

    /// Starts it again as on a host that has rebooted. That needs root.
    pub async fn start_after_a_reboot(&mut self) {
        self.launch.write("boot", &format!("{:036}\n", fastrand::u64(..)));
        let command = self.launch.command_in("--mount", "mount --bind $DIR/boot /proc/sys/kernel/random/boot_id");
        *self = self.launch.start_as(command).await;
    }

    pub async fn run(&self, arguments: &str) -> Finished {
        finish(&mut self.command(arguments)).await
    }

    pub fn grpcurl(&self, method: &str, json: &str) -> Command {
        let mut command = tools::grpcurl();
        command.args(["-plaintext", "-d", json, &self.tcp, method]);
        command
    }

    pub async fn try_acquire(&self, request: v1::AcquireRequest) -> Result<v1::Lease, Status> {
        Ok(self.client.leases().acquire(request).await?.into_inner().lease.unwrap())
    }

    pub async fn acquire(&self, request: v1::AcquireRequest) -> v1::Lease {
        self.try_acquire(request).await.unwrap()
    }

    /// Returns once the daemon has queued or granted the request.
    pub async fn enqueue(&self, request: v1::AcquireRequest) -> LeaseGuard {
        let mut guard = self.client.hold(waiting(request));
        until(&mut guard, |_| true).await;
        guard
    }

    pub async fn release(&self, lease: &v1::Lease) {
        self.client.release(&lease.id, "").await.unwrap();
    }

    pub async fn lease(&self, id: &str) -> Result<v1::Lease, Status> {
        let request = v1::GetLeaseRequest { lease_id: id.to_owned(), ..Default::default() };
        Ok(self.client.leases().get_lease(request).await?.into_inner().lease.unwrap())
    }

    /// Waits until a lease is gone, and returns the reason given.
    pub async fn gone(&self, id: &str) -> String {
        eventually("the lease is gone", async || self.lease(id).await.err()).await.message().to_owned()
    }

    pub async fn leases(&self) -> Vec<v1::Lease> {
        self.client.list_leases(v1::ListLeasesRequest::default()).await.unwrap()
    }

    /// Latest first.
    pub async fn history(&self) -> Vec<v1::PastLease> {
        self.client.history(v1::ListHistoryRequest::default(), usize::MAX).await.unwrap()
    }

    /// What the history has of a lease, once that has gone.
    pub async fn past(&self, id: &str) -> v1::PastLease {
        self.gone(id).await;
        self.history().await.into_iter().find(|lease| lease.id == id).unwrap()
    }

    pub async fn topology(&self) -> v1::GetTopologyResponse {
        self.client.topology().get_topology(v1::GetTopologyRequest::default()).await.unwrap().into_inner()
    }

    pub async fn inventory(&self) -> v1::GetInventoryResponse {
        self.client.inventory().get_inventory(v1::GetInventoryRequest::default()).await.unwrap().into_inner()
    }

    pub async fn map(&self) -> String {
        map_of(&self.inventory().await)
    }

    /// Rides out a slice's change of leader.
    pub async fn until_map(&self, wanted: &str) {
        let is_wanted = async || {
            let inventory = self.client.inventory().get_inventory(v1::GetInventoryRequest::default()).await.ok()?;
            (!inventory.get_ref().stale && map_of(inventory.get_ref()) == wanted).then_some(())
        };
        eventually(&format!("the chips are {wanted}"), is_wanted).await;
    }
}

/// A character for each chip, as `tpud status` draws them.
fn map_of(inventory: &v1::GetInventoryResponse) -> String {
    let mark = |chip: &v1::ChipStatus| if chip.earmarked { '+' } else { char::from(b" .#~!x?"[chip.state as usize]) };
    inventory.chips.iter().map(mark).collect()
}
