//! Starts, watches and ends one driver process.

use std::{
    env, io,
    net::Shutdown,
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::ExitStatusExt},
    },
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use tempfile::TempDir;
use tokio::{
    net::unix::pipe,
    process::{Child, Command},
    time::timeout,
};
use tpud_api::{
    HEADER_BYTES,
    error::{Error, Result, error},
    variables::{NARROWING_VARIABLES, is_device_variable},
};
use tpud_core::text;

use super::{Link, SUBCOMMAND, Sandbox, lane::Lane, output::Output};
use crate::{
    backend::{Source, Survey},
    blocking::Worker,
    host::environment::{Changes, is_under_a_lease},
    wire::driver::{Open, call::Kind, open},
};

/// How long a driver process has to free its devices before it is killed.
const STOP_DEADLINE: Duration = Duration::from_secs(3);

/// Where libraries keep logs, caches and temporary files.
const SCRATCH_VARIABLES: [&str; 4] = ["TMPDIR", "HOME", "XDG_CACHE_HOME", "TPU_LOG_DIR"];

pub struct DriverProcess {
    child: Child,
    group: Option<Pid>,
    pub control: Arc<UnixStream>,
    output: Output,
    /// What a confined process has instead of `/tmp`.
    scratch: Option<TempDir>,
}

/// Why a call to a driver process failed.
pub enum Fault {
    /// The library's own error.
    Refused(Error),
    Died,
    Hung(Duration),
}

/// Whether a library loads, and is a device library. It is not started, so no chip is touched.
pub async fn inspect(source: &Source, deadline: Duration) -> Result<()> {
    ask_once(Kind::InspectJson(to_json(source)?), &Changes::default(), deadline).await.map(drop)
}

pub async fn survey(source: &Source, variables: &Changes, deadline: Duration) -> Result<Survey> {
    let json = ask_once(Kind::SurveyJson(to_json(source)?), variables, deadline).await?;
    serde_json::from_slice(&json).map_err(|cause| error!(INTERNAL, "unreadable survey: {cause}"))
}

/// The process is gone again when this returns.
async fn ask_once(kind: Kind, variables: &Changes, deadline: Duration) -> Result<Bytes> {
    let process = DriverProcess::start(variables.clone(), None).await?;
    match process.call(kind, deadline).await {
        Ok(reply) => {
            process.stop().await;
            Ok(reply)
        }
        Err(fault) => Err(process.explain(fault).await),
    }
}

/// Opens the devices that a job with these variables sees, and makes the calls of `work` on them.
pub async fn work_directly<T>(
    source: &Source,
    variables: &Changes,
    deadline: Duration,
    work: impl AsyncFnOnce(Arc<Link>, usize) -> Result<T>,
) -> Result<T> {
    let count = survey(source, variables, deadline).await?.layout.local_devices.len();
    let devices = (0..count as u32).map(|ordinal| open::Device { id: ordinal as i32, host_ordinal: ordinal }).collect();
    let source_json = to_json(source)?;
    let request = Open { source_json, lease_id: 0, devices, devices_on_host: count as u32, host_memory_bytes: 1 << 30 };
    let process = DriverProcess::start(variables.clone(), None).await?;
    if let Err(fault) = process.call(Kind::Open(request), deadline).await {
        return Err(process.explain(fault).await);
    }
    let outcome = work(Link::new(process.control.clone()), count).await;
    process.stop().await;
    outcome
}

pub fn to_json(source: &Source) -> Result<Vec<u8>> {
    serde_json::to_vec(source).map_err(|cause| error!(INVALID_ARGUMENT, "{cause}"))
}

fn is_the_daemons_own(variable: &str) -> bool {
    ["TPUD_", "WATCHDOG_", "NOTIFY_SOCKET", "CREDENTIALS_DIRECTORY"].iter().any(|start| variable.starts_with(start))
        || NARROWING_VARIABLES.contains(&variable)
        || (is_under_a_lease() && is_device_variable(variable, ""))
}

impl DriverProcess {
    pub async fn start(variables: Changes, sandbox: Option<Sandbox>) -> Result<Self> {
        /// Starting a program waits for its disk. And a driver process dies with the thread that started it.
        static PARENT: Worker = Worker::new("tpud-parent");
        let runtime = tokio::runtime::Handle::current();
        let spawn = move || {
            let _within = runtime.enter();
            Self::spawn(&variables, sandbox)
        };
        let started = async { PARENT.run(spawn)?.await.map_err(io::Error::other)? };
        started.await.map_err(|cause| error!(RESOURCE_EXHAUSTED, "cannot start a driver process: {cause}"))
    }

    fn spawn(variables: &Changes, sandbox: Option<Sandbox>) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let (output, printing) = io::pipe()?;
        // This link still works after an upgrade has replaced the file, so both ends are always the same build.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("tpud").arg(SUBCOMMAND);
        for (name, _) in env::vars_os() {
            if name.to_str().is_some_and(is_the_daemons_own) {
                command.env_remove(name);
            }
        }
        variables.apply(command.as_std_mut());
        let scratch = sandbox.as_ref().map(|_| TempDir::with_prefix("tpud-driver-")).transpose()?;
        if let (Some(sandbox), Some(scratch)) = (sandbox, &scratch) {
            command.arg(serde_json::to_string(&sandbox)?).envs(SCRATCH_VARIABLES.map(|name| (name, scratch.path())));
        }
        let child = command
            .stdin(OwnedFd::from(theirs))
            .stdout(printing.try_clone()?)
            .stderr(printing)
            // Ctrl-C at the daemon's terminal is for the daemon, which then ends its drivers in order.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()?;
        let output = Output::follow(pipe::Receiver::from_owned_fd(output.into())?, child.id());
        let group = child.id().map(|pid| Pid::from_raw(pid as i32));
        Ok(Self { child, group, control: Arc::new(socket), output, scratch })
    }

    pub async fn call(&self, kind: Kind, deadline: Duration) -> Result<Bytes, Fault> {
        let exchange = async {
            let mut lane = Lane::open(&self.control)?;
            lane.send(kind).await?;
            lane.receive().await
        };
        match timeout(deadline, exchange).await {
            Ok(Ok(reply)) => reply.map(|frame| frame.slice(HEADER_BYTES..)).map_err(Fault::Refused),
            Ok(Err(_)) => Err(Fault::Died),
            Err(_) => Err(Fault::Hung(deadline)),
        }
    }

    pub async fn exited(&mut self) {
        // `explain` asks again, and reports any error.
        let _ = self.child.wait().await;
    }

    /// Returns once the process is gone, and with it its hold on any chip.
    pub async fn stop(mut self) {
        self.end(STOP_DEADLINE).await;
    }

    async fn end(&mut self, patience: Duration) {
        // Either fails only if the process has already gone.
        let _ = self.control.shutdown(Shutdown::Both);
        if timeout(patience, self.child.wait()).await.is_err() {
            let _ = self.child.kill().await;
        }
        // Its children may have the chips open too. While one is left, no other group can have this id.
        if let Some(group) = self.group.take() {
            _ = killpg(group, Signal::SIGKILL);
        }
        if let Some(folder) = self.scratch.take() {
            tokio::task::spawn_blocking(|| drop(folder));
        }
    }

    /// Ends the process and says what went wrong.
    pub async fn explain(mut self, fault: Fault) -> Error {
        self.end(if matches!(fault, Fault::Hung(_)) { Duration::ZERO } else { STOP_DEADLINE }).await;
        match fault {
            Fault::Refused(error) => error,
            Fault::Hung(deadline) => error!(
                DEADLINE_EXCEEDED,
                "the library did not answer within {} (see --library-timeout){}",
                text::span(deadline),
                self.output.last_words().await
            ),
            Fault::Died => {
                let how = match self.child.wait().await {
                    Ok(status) => match status.signal().map(Signal::try_from) {
                        Some(Ok(signal)) => format!("was killed by {signal}"),
                        _ => format!("ended with {status}"),
                    },
                    Err(cause) => format!("was lost ({cause})"),
                };
                error!(ABORTED, "the driver process {how}{}", self.output.last_words().await)
            }
        }
    }
}
