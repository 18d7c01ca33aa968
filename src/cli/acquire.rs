//! `tpud acquire`.

use std::{
    ffi::OsString,
    io::{self, IsTerminal},
    os::unix::process::ExitStatusExt,
    process::{ExitCode, ExitStatus},
    time::Duration,
};

use futures_util::future::select_all;
use nix::sys::signal::Signal;
use tokio::{signal::unix, time::timeout};
use tpud_api::{secret, v1};
use tpud_client::{Client, Update};
use tpud_core::text;

use super::{
    arguments::{self, FOR_EVER, duration},
    environment, output,
    progress::{self, Progress},
    render, session,
    session::{Options, Session},
};
use crate::{
    host::{environment::Changes, process},
    job,
    span::Span,
};

/// Ctrl-C must not wait long for a daemon that is not answering.
const UNDO_PATIENCE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    request: arguments::Request,
    /// How long the lease lasts unless renewed [default: 60s]
    #[arg(long, value_name = "TIME")]
    ttl: Option<Span>,
    /// Keep the lease for as long as this command runs, in place of a ttl
    #[arg(long, conflicts_with = "ttl")]
    hold: bool,
    /// Wait in the queue if there is no room, for this long or for ever
    #[arg(long, value_name = "TIME")]
    wait: Option<Option<Span>>,
    /// Have the daemon open the chips, for use over gRPC
    #[arg(long)]
    hosted: bool,
    /// Take chips of this host, and print their environment for a shell, as in: eval "$(tpud acquire --chips 1 --ttl 1h --env)"
    #[arg(long, conflicts_with_all = ["hold", "hosted", "json"])]
    env: bool,
    /// Acquire for someone else (admins)
    #[arg(long, value_name = "NAME")]
    owner: Option<String>,
    /// Makes the command safe to repeat: the same id gives the same lease while it lives
    #[arg(long, value_name = "ID")]
    request_id: Option<String>,
}

pub fn run(options: Options, arguments: Arguments) -> anyhow::Result<ExitCode> {
    let is_evaluated = arguments.env;
    let outcome = session::block_on(async {
        let mut stop = StopSignals::new()?;
        let session = tokio::select! {
            session = options.connect() => session?,
            signal = stop.next() => return Ok(Some(signal)),
        };
        acquire(&session, arguments, stop).await
    });
    let interrupted_by = outcome.flatten();
    if is_evaluated && !matches!(interrupted_by, Ok(None)) {
        stop_the_shell();
    }
    Ok(interrupted_by?.map_or(ExitCode::SUCCESS, |signal| job::end_like(ExitStatus::from_raw(signal as i32))))
}

/// Whether a shell may be about to `eval` what a command line that makes no sense prints.
pub fn may_be_evaluated(command_line: impl Iterator<Item = OsString>) -> bool {
    let words: Vec<_> = command_line.take_while(|word| word != "--").collect();
    let has = |wanted: &str| words.iter().any(|word| word == wanted);
    // One of the two words may be the one that is misspelt, so either will do unless the line points elsewhere.
    let seems_meant_for_eval =
        if has("--json") || has("run") { has("acquire") && has("--env") } else { has("acquire") || has("--env") };
    seems_meant_for_eval && !io::stdout().is_terminal()
}

/// `eval` of nothing succeeds, and the script would go on to open every chip.
pub fn stop_the_shell() {
    // If nobody is reading, there is no shell to stop.
    let _ = output::print("false;");
}

struct StopSignals(Vec<(Signal, unix::Signal)>);

impl StopSignals {
    fn new() -> io::Result<Self> {
        let hang_up = (!process::ignores(Signal::SIGHUP)).then_some(Signal::SIGHUP);
        let signals = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGQUIT].into_iter().chain(hang_up);
        let listen = |signal| Ok((signal, unix::signal(unix::SignalKind::from_raw(signal as i32))?));
        signals.map(listen).collect::<io::Result<_>>().map(Self)
    }

    async fn next(&mut self) -> Signal {
        let (_, which, _) = select_all(self.0.iter_mut().map(|(_, arrivals)| Box::pin(arrivals.recv()))).await;
        self.0[which].0
    }
}

/// Returns the signal that has called it off, if one has.
async fn acquire(session: &Session, arguments: Arguments, mut stop: StopSignals) -> anyhow::Result<Option<Signal>> {
    // With an id of the user's the lease may be an earlier one, and a repeat of the command finds it.
    let is_ours_to_undo = arguments.request_id.is_none();
    let request = v1::AcquireRequest {
        ttl: duration(arguments.ttl),
        wait: duration(arguments.wait.map(|span| span.unwrap_or(FOR_EVER))),
        hosted: arguments.hosted,
        on_this_host: arguments.env,
        owner: arguments.owner.unwrap_or_default(),
        request_id: arguments.request_id.unwrap_or_else(secret::generate),
        ..arguments.request.into()
    };
    if arguments.hold {
        return hold(session, request.into(), stop).await.map(|()| None);
    }
    let outcome = tokio::select! {
        reply = session.client.acquire(request.clone()) => {
            let reply = reply?;
            let shown = if arguments.env { for_a_shell(&reply) } else { Ok(describe(&reply)) };
            shown.and_then(|shown| session.print(&reply, |_| shown)).map(|_| None)
        }
        signal = stop.next() => Ok(Some(signal)),
    };
    if !matches!(outcome, Ok(None)) {
        let is_undone = is_ours_to_undo && timeout(UNDO_PATIENCE, undo(&session.client, request)).await == Ok(true);
        output::note(if is_undone { "there is no lease" } else { "there may be a lease; `tpud leases` will show it" });
    }
    outcome
}

/// Releases whatever a request has been granted, which only a repeat of it can show. Returns whether nothing is left.
async fn undo(client: &Client, request: v1::AcquireRequest) -> bool {
    match client.acquire(v1::AcquireRequest { wait: None, ..request }).await {
        Ok(reply) => client.release(&reply.lease.unwrap_or_default().id, &reply.secret).await.is_ok(),
        Err(status) => !tpud_api::is_outage(&status),
    }
}

/// Each line ends in a semicolon and none is a comment, so that it means the same after `eval` without quotes.
fn for_a_shell(reply: &v1::AcquireResponse) -> anyhow::Result<String> {
    let lease = reply.lease.clone().unwrap_or_default();
    let Changes { unset, mut set } = environment::of(&lease, None)?;
    output::note(&format!("lease {}: {}. {}", lease.id, render::place(&lease.chips), scope(&lease)));
    set.insert("TPUD_SECRET".to_owned(), reply.secret.clone());
    let export = |(name, value): (&String, &String)| {
        format!("export {name}={};\n", shlex::try_quote(&text::printable(value)).expect("NUL is not printable"))
    };
    Ok(unset.iter().map(|name| format!("unset {name};\n")).chain(set.iter().map(export)).collect())
}

fn scope(lease: &v1::Lease) -> String {
    let id = &lease.id;
    let limit =
        lease.time_left.map(|left| format!(" Its time limit ends it in {} in any case.", render::span(Some(left))));
    let scope = match lease.expires_in {
        None => "It lasts until this command ends.".to_owned(),
        expires_in => format!(
            "It expires in {} unless you `tpud renew {id}`. End it with `tpud release {id}`.",
            render::span(expires_in)
        ),
    };
    scope + &limit.unwrap_or_default()
}

fn describe(reply: &v1::AcquireResponse) -> String {
    let lease = reply.lease.clone().unwrap_or_default();
    let id = &lease.id;
    let simulated = if lease.simulated { "simulated " } else { "" };
    let lines = [
        format!("Lease {id}: {simulated}{}, fence {}.", render::place(&lease.chips), lease.fence),
        format!("Secret: {}", reply.secret),
        scope(&lease),
    ];
    lines.map(|line| text::printable(&line)).join("\n")
}

async fn hold(session: &Session, request: v1::HoldRequest, mut stop: StopSignals) -> anyhow::Result<()> {
    let mut guard = session.client.hold(request);
    let mut progress = Progress::new(session.client.clone());
    let follow = async {
        let lease = progress.until_granted(&mut guard).await?;
        _ = session.print(&v1::AcquireResponse { secret: guard.secret(), lease: Some(lease) }, describe)?;
        loop {
            match guard.next().await {
                Update::Ended(status) => return Err(status.into()),
                update => progress.tell(&update).await,
            }
        }
    };
    tokio::select! {
        lost = follow => return lost,
        _ = stop.next() => {}
    }
    progress::let_go(guard.release()).await;
    Ok(())
}
