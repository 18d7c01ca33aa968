//! `tpud run`.

mod container;
mod detach;
mod launcher;
mod nested;
mod outcome;
mod rank;
mod supervise;
mod torch_adapter;
mod wait;

use std::{
    env,
    ffi::OsString,
    ops::ControlFlow,
    path::{Path, PathBuf},
    process::{Command, ExitCode, Stdio},
};

use tpud_api::v1;
use tpud_client::Client;

use self::{container::Container, detach::Background, supervise::Outcome, torch_adapter::TorchAdapter, wait::Turn};
use super::{
    arguments::{self, FOR_EVER, duration},
    environment,
    output::note_without_blocking,
    requeue,
    session::{self, Options},
};
use crate::{
    credentials::Digest,
    host::command,
    job::{self, EarlierLeases, Front, Rerun, Role},
    span::Span,
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    request: arguments::Request,
    /// Run in this lease, which someone has taken for you. It is neither renewed nor released
    #[arg(long, value_name = "ID", group = "what", conflicts_with_all = ["host", "name", "label", "preemptible", "time", "priority", "wait", "gang", "requeue"])]
    lease: Option<String>,
    /// Print the job's id and return. The job outlives the terminal, and `tpud logs ID` shows its output
    #[arg(long, short)]
    detach: bool,
    /// If the job is preempted, wait for chips again and start the command afresh
    #[arg(long, conflicts_with = "launch")]
    requeue: bool,
    /// Exit with 75 if there is no room now
    #[arg(long)]
    no_wait: bool,
    /// Exit with 75 after this long in the queue [default: wait for ever]
    #[arg(long, value_name = "TIME", conflicts_with = "no_wait")]
    wait: Option<Span>,
    /// Join one lease with the same command on the slice's other hosts. Hosts that are not chosen exit with 0
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    gang: Option<String>,
    /// Tells launches of one command apart exactly: give each launch its own id, and the same on every host
    #[arg(long, value_name = "ID", requires = "gang", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    launch: Option<String>,
    /// How long the chosen hosts have to join the gang [default: 60s]
    #[arg(long, value_name = "TIME", requires = "gang")]
    barrier: Option<Span>,
    /// Start the command once for each chip, or each device of a TPU7x, linked and with RANK and the like set
    #[arg(long)]
    per_chip: bool,
    /// Describe the lease to container runtimes by a CDI file in this folder, such as /var/run/cdi. The device's name
    /// is in TPUD_CDI_DEVICE
    #[arg(long, value_name = "DIR", conflicts_with = "per_chip")]
    cdi: Option<PathBuf>,
    /// The time between TERM and KILL, for what is left when the command or the lease ends. A notice of revocation or
    /// preemption brings the command TERM at once, and KILL when it runs out
    #[arg(long, value_name = "TIME", default_value = "10s")]
    kill_after: Span,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// What a job has besides its arguments.
struct Circumstances {
    background: Option<Background>,
    rerun: Option<Rerun>,
    /// Set once it has been requeued.
    earlier: Option<EarlierLeases>,
}

pub fn run(options: &Options, arguments: Arguments) -> anyhow::Result<ExitCode> {
    let mut circumstances = Circumstances { background: None, rerun: None, earlier: None };
    if arguments.detach {
        match detach::start()? {
            ControlFlow::Break(code) => return Ok(code),
            ControlFlow::Continue(background) => circumstances.background = Some(background),
        }
    }
    if arguments.requeue {
        circumstances.rerun = Some(Rerun::new()?);
    }
    let status = loop {
        let status = match job::fork_keeper()? {
            Role::Ancestor(status) => status,
            Role::Keeper(front) => {
                let outcome = session::block_on(keep(options, arguments, circumstances, &front))??;
                if let Some(untold) = outcome.untold {
                    front.dismiss(outcome.status)?;
                    session::block_on(outcome::deliver(options, &untold))??;
                }
                break outcome.status;
            }
        };
        let Some(rerun) = &circumstances.rerun else { break status };
        circumstances.earlier = rerun.prepare_if_asked()?;
        if circumstances.earlier.is_none() {
            break status;
        }
    };
    Ok(job::end_like(status))
}

async fn keep(
    options: &Options,
    arguments: Arguments,
    circumstances: Circumstances,
    front: &Front,
) -> anyhow::Result<Outcome> {
    let held = match wait::for_chips(options, &arguments, &circumstances, front).await? {
        Turn::Granted(held) => *held,
        Turn::Over(status) => return Ok(Outcome { status, ..Outcome::default() }),
    };
    let id = held.lease.id.clone();
    let outcome = supervise::run_job(held, options, &arguments, front).await?;
    if outcome.untold.is_some() {
        let news = "the daemon is away, so a process stays in the background to tell it how the job has ended";
        note_without_blocking(news.to_owned()).await;
    }
    if outcome.was_preempted
        && let Some(rerun) = &circumstances.rerun
    {
        note_without_blocking("the job was preempted, and goes back into the queue".to_owned()).await;
        let last = id.parse()?;
        rerun.ask(EarlierLeases { first: circumstances.earlier.map_or(last, |earlier| earlier.first), last })?;
    }
    Ok(outcome)
}

impl Arguments {
    fn hold_request(&self) -> v1::HoldRequest {
        let mut request = v1::HoldRequest::from(v1::AcquireRequest::from(self.request.clone()));
        if self.request.name.is_none() {
            request.name = command::public_name(&self.command, Path::is_file);
        }
        if self.requeue {
            request.labels = requeue::marked(request.labels);
        }
        if let Some(gang) = &self.gang {
            request.gang = gang.clone();
            let words: Vec<_> = self.command.iter().map(|word| word.as_encoded_bytes()).collect();
            // No argument can have a NUL in it.
            request.command_digest = Digest::of(&words.join(&0)).hex();
            request.launch = self.launch.clone().unwrap_or_default();
        }
        if let Some(lease) = &self.lease {
            request.lease_id = lease.clone();
            request.guest = true;
            let is_in_another_leases_shell = env::var("TPUD_LEASE").is_ok_and(|own| own != lease.trim());
            if !is_in_another_leases_shell {
                request.secret = env::var("TPUD_SECRET").unwrap_or_default();
            }
        }
        v1::HoldRequest {
            wait: if self.no_wait { None } else { duration(Some(self.wait.unwrap_or(FOR_EVER))) },
            barrier: duration(self.barrier),
            per_chip: self.per_chip,
            local_job: true,
            supervised: true,
            ..request
        }
    }

    async fn commands(&self, client: &Client, lease: &v1::Lease, secret: String) -> anyhow::Result<Prepared> {
        environment::check(lease)?;
        let adapter = TorchAdapter::prepare(client, self, lease, secret).await?;
        let container = Container::prepare(&self.command, lease, self.cdi.as_deref())?;
        let words = container.as_ref().map_or(&self.command, |container| &container.command);
        let command = |(task, rank): (usize, &v1::Rank)| {
            let mut command = Command::new(&words[0]);
            environment::of(lease, Some(rank))?.apply(command.args(&words[1..]));
            // It would be another lease's.
            command.env_remove("TPUD_SECRET");
            if let Some(adapter) = &adapter {
                adapter.apply(&mut command);
            }
            if let Some(container) = &container {
                container.apply(&mut command);
            }
            if task > 0 {
                command.stdin(Stdio::null());
            }
            anyhow::Ok(command)
        };
        let commands = lease.ranks.iter().enumerate().map(command).collect::<anyhow::Result<_>>()?;
        Ok(Prepared { commands, container, _adapter: adapter })
    }
}

/// A job's commands, and what must last as long as they do.
struct Prepared {
    commands: Vec<Command>,
    container: Option<Container>,
    _adapter: Option<TorchAdapter>,
}
