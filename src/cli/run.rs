//! `tpud run`.

use std::{
    ffi::OsString,
    os::unix::process::ExitStatusExt,
    path::Path,
    process::{Command, ExitCode, ExitStatus, Stdio},
    time::Duration,
};

use anyhow::bail;
use nix::sys::signal::Signal;
use tonic::{Code, Status};

use super::{
    arguments::{self, FOR_EVER, duration},
    output,
    progress::{self, Progress},
    session::{Options, runtime},
};
use crate::{
    api::{request::LONGEST_NAME, v1},
    client::{JobEnd, LeaseGuard, Update},
    job::{self, Front, Job},
    text::{self, Span},
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    request: arguments::Request,
    /// Exit with 75 if there is no room now
    #[arg(long)]
    no_wait: bool,
    /// Exit with 75 after this long in the queue [default: wait for ever]
    #[arg(long, value_name = "TIME", conflicts_with = "no_wait")]
    wait: Option<Span>,
    /// Join one lease with the same command on the slice's other hosts. Hosts that are not chosen exit with 0
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    gang: Option<String>,
    /// How long the chosen hosts have to join the gang [default: 60s]
    #[arg(long, value_name = "TIME", requires = "gang")]
    barrier: Option<Span>,
    /// Start the command once for each chip, linked as torch_xla needs, with RANK and the like set
    #[arg(long)]
    per_chip: bool,
    /// The time between TERM and KILL, for what is left when the command or the lease ends. A notice of revocation or
    /// preemption brings TERM at once, and KILL when it runs out
    #[arg(long, value_name = "TIME", default_value = "10s")]
    kill_after: Span,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub fn run(options: &Options, arguments: Arguments) -> anyhow::Result<ExitCode> {
    let keeper = |front| runtime()?.block_on(keep(options, &arguments, &front));
    Ok(job::end_like(job::fork_keeper(keeper)?.unwrap_or_else(Ok)?))
}

async fn keep(options: &Options, arguments: &Arguments, front: &Front) -> anyhow::Result<ExitStatus> {
    let client = options.connect().await?.client;
    let (mut progress, front_died) = (Progress::new(&client), front.died());
    tokio::pin!(front_died);
    let wait_for_chips = async {
        loop {
            let mut guard = client.hold(arguments.hold_request());
            let lease = progress.until_granted(&mut guard).await?;
            if !front.is_stopped() || arguments.gang.is_some() {
                return anyhow::Ok((guard, lease));
            }
            // Its turn has come while it is suspended, and the chips must not idle until `fg`.
            progress::let_go(guard.finish(JobEnd { is_gone: true, failure: None })).await;
            front.until_running().await?;
        }
    };
    let (mut guard, lease) = tokio::select! {
        biased;
        () = &mut front_died => bail!("killed while waiting"),
        error = front.stop_on_request() => return Err(error.into()),
        granted = wait_for_chips => match granted {
            Err(error) if error.downcast_ref().is_some_and(|it: &Status| it.code() == Code::AlreadyExists) => {
                output::report(&error);
                return Ok(ExitStatus::default());
            }
            granted => granted?,
        },
    };

    let (mut job, failure) = Job::start(front, arguments.commands(&lease))?;
    failure.inspect(|failure| output::note(&failure.to_string()));
    let grace = arguments.kill_after.0;
    let status = tokio::select! {
        status = supervise(&mut job, &mut guard, &mut progress, grace) => status,
        () = front_died => ExitStatus::from_raw(Signal::SIGKILL as i32),
    };

    // Unless the job is gone, its chips drain until this process exits. A daemon that is away finds out by itself when
    // that happens, but not that a gang must be ended.
    let end = JobEnd { is_gone: !job.has_processes(), failure: (!status.success()).then(|| status.to_string()) };
    let (fails_its_gang, is_connected) = (arguments.gang.is_some() && end.failure.is_some(), !progress.is_disconnected);
    let tell = async {
        if fails_its_gang {
            // The client keeps trying for as long as a restart may take.
            if guard.finish(end).await.is_err() {
                output::note("could not tell the daemon of this failure, so the gang's other ranks may run on");
            }
        } else if is_connected {
            progress::let_go(guard.finish(end)).await;
        }
    };
    tokio::join!(tell, clear_up(&mut job, grace));
    Ok(status)
}

async fn clear_up(job: &mut Job<'_>, grace: Duration) {
    if !job.is_terminating() {
        job.terminate(grace);
    }
    if tokio::time::timeout(Duration::from_secs(1), job.ended()).await.is_err() {
        output::note("waiting for what the job has left running to end (see --kill-after)");
        job.ended().await;
    }
}

/// Ends the job when its lease ends, or is about to.
async fn supervise(
    job: &mut Job<'_>,
    guard: &mut LeaseGuard,
    progress: &mut Progress<'_>,
    grace: Duration,
) -> ExitStatus {
    loop {
        let update = tokio::select! {
            status = job.outcome() => return status,
            update = guard.next() => update,
        };
        progress.tell(&update).await;
        match update {
            // The daemon ends the lease when the notice runs out. Our own deadline is for if it cannot tell us.
            Update::Lease(lease) => match lease.notice.and_then(|notice| notice.remaining?.try_into().ok()) {
                Some(remaining) => job.terminate(remaining),
                None => job.reprieve(),
            },
            Update::Disconnected => {}
            Update::Ended(status) => {
                output::note(&format!("the lease is over, so the job is being ended: {}", output::describe(&status)));
                job.terminate(grace);
                return job.outcome().await;
            }
        }
    }
}

impl Arguments {
    fn hold_request(&self) -> v1::HoldRequest {
        let mut request = v1::HoldRequest::from(v1::AcquireRequest::from(self.request.clone()));
        if self.request.name.is_none() {
            request.name = self.default_name();
        }
        let wait = duration((!self.no_wait).then(|| self.wait.unwrap_or(FOR_EVER)));
        let (gang, barrier) = (self.gang.clone().unwrap_or_default(), duration(self.barrier));
        v1::HoldRequest { wait, per_chip: self.per_chip, local_job: true, gang, barrier, ..request }
    }

    /// The program, with the script that it runs. Other arguments may be secrets.
    fn default_name(&self) -> String {
        let script = self.command[1..].iter().find(|argument| !argument.as_encoded_bytes().starts_with(b"-"));
        let script = script.filter(|argument| Path::new(argument).is_file());
        let names = self.command[..1].iter().chain(script).filter_map(|path| Path::new(path).file_name());
        let name = text::printable(&names.map(|name| name.to_string_lossy()).collect::<Vec<_>>().join(" "));
        name.char_indices().take_while(|(at, c)| at + c.len_utf8() <= LONGEST_NAME).map(|(_, c)| c).collect()
    }

    fn commands(&self, lease: &v1::Lease) -> Vec<Command> {
        let command = |(task, rank): (usize, &v1::Rank)| {
            let mut command = Command::new(&self.command[0]);
            command.args(&self.command[1..]).envs(&lease.env).envs(&rank.env);
            command.env("TPUD_LEASE", text::printable(&lease.id)).env("TPUD_FENCE", lease.fence.to_string());
            // It would be another lease's.
            command.env_remove("TPUD_SECRET");
            if self.per_chip || self.gang.is_some() {
                command.envs(torchrun_variables(lease, task));
            }
            if task > 0 {
                command.stdin(Stdio::null());
            }
            command
        };
        lease.ranks.iter().enumerate().map(command).collect()
    }
}

/// What `torchrun` would set, by which a job's processes find each other. The lease has only this host's ranks.
fn torchrun_variables(lease: &v1::Lease, local: usize) -> impl Iterator<Item = (&'static str, String)> {
    let task = lease.ranks[local].env.get("CLOUD_TPU_TASK_ID").and_then(|id| id.parse().ok());
    let tasks = lease.env.get("TPU_PROCESS_ADDRESSES").map(|addresses| addresses.split(',').count());
    let counts = [
        ("RANK", task.unwrap_or(local)),
        ("WORLD_SIZE", tasks.unwrap_or(lease.ranks.len())),
        ("LOCAL_RANK", local),
        ("LOCAL_WORLD_SIZE", lease.ranks.len()),
    ];
    let coordinator = lease.env.get("JAX_COORDINATOR_ADDRESS").and_then(|address| address.rsplit_once(':'));
    let master = coordinator.map(|(host, port)| [("MASTER_ADDR", host.to_owned()), ("MASTER_PORT", port.to_owned())]);
    counts.map(|(name, count)| (name, count.to_string())).into_iter().chain(master.into_iter().flatten())
}
