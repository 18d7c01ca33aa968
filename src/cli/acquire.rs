//! `tpud acquire`.

use std::process::ExitCode;

use tokio::signal::unix::{SignalKind, signal};

use super::{
    arguments::{self, FOR_EVER, duration},
    output,
    progress::{self, Progress},
    render,
    session::{Options, Session},
};
use crate::{
    api::v1,
    client::Update,
    text::{self, Span},
};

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
    /// Print the lease's environment for a shell, as in: eval "$(tpud acquire --chips 1 --ttl 1h --env)"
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
    let is_for_a_shell = arguments.env;
    let outcome = options.run(async |session| acquire(session, arguments).await);
    if is_for_a_shell && outcome.is_err() {
        // `eval` of nothing succeeds, and the script would go on to open every chip.
        output::print("false;")?;
    }
    outcome
}

async fn acquire(session: &Session, arguments: Arguments) -> anyhow::Result<ExitCode> {
    let request = v1::AcquireRequest {
        ttl: duration(arguments.ttl),
        wait: duration(arguments.wait.map(|span| span.unwrap_or(FOR_EVER))),
        hosted: arguments.hosted,
        owner: arguments.owner.unwrap_or_default(),
        request_id: arguments.request_id.unwrap_or_default(),
        ..arguments.request.into()
    };
    if arguments.hold {
        return hold(session, request.into()).await;
    }
    session.print(&session.client.acquire(request).await?, if arguments.env { for_a_shell } else { describe })
}

/// Each line ends in a semicolon and none is a comment, so that it means the same after `eval` without quotes.
fn for_a_shell(reply: &v1::AcquireResponse) -> String {
    let lease = reply.lease.clone().unwrap_or_default();
    let whose = match lease.ranks.len() {
        1 => String::new(),
        _ => format!(" The environment is its first host's; `tpud leases {} --json` has the others'.", lease.id),
    };
    output::note(&format!("lease {}: {}. {}{whose}", lease.id, render::place(&lease.chips), scope(&lease)));
    let variables = lease.env.iter().chain(lease.ranks.first().into_iter().flat_map(|rank| &rank.env));
    let variables = variables.map(|(name, value)| (name.as_str(), value));
    let export = |(name, value): (&str, &String)| {
        format!("export {name}={};\n", shlex::try_quote(&text::printable(value)).expect("NUL is not printable"))
    };
    let fence = lease.fence.to_string();
    variables
        .chain([("TPUD_LEASE", &lease.id), ("TPUD_FENCE", &fence), ("TPUD_SECRET", &reply.secret)])
        .map(export)
        .collect()
}

fn scope(lease: &v1::Lease) -> String {
    let id = &lease.id;
    match lease.expires_in {
        None => "It lasts until this command ends.".to_owned(),
        expires_in => format!(
            "It expires in {} unless you `tpud renew {id}`. End it with `tpud release {id}`.",
            render::span(expires_in)
        ),
    }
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

async fn hold(session: &Session, request: v1::HoldRequest) -> anyhow::Result<ExitCode> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let (mut guard, mut progress) = (session.client.hold(request), Progress::new(&session.client));
    let mut is_announced = false;
    loop {
        let update = tokio::select! {
            update = guard.next() => update,
            _ = interrupt.recv() => break,
            _ = terminate.recv() => break,
        };
        progress.tell(&update).await;
        match update {
            Update::Ended(status) => return Err(status.into()),
            Update::Lease(lease) if lease.state() == v1::LeaseState::Active && !is_announced => {
                is_announced = true;
                session.print(&v1::AcquireResponse { secret: guard.secret(), lease: Some(*lease) }, describe)?;
            }
            _ => {}
        }
    }
    progress::let_go(guard.release()).await;
    Ok(ExitCode::SUCCESS)
}
