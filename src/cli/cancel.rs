//! `tpud cancel`.

use std::{collections::HashMap, process::ExitCode};

use anyhow::{bail, ensure};
use futures_util::{StreamExt, stream};
use itertools::Itertools;
use tonic::Code;
use tpud_api::v1;
use tpud_core::text;

use super::{
    arguments::{Label, label_map},
    output,
    run::JOB_LABEL,
    session::Session,
};

/// The daemon commits as many as arrive together in one write.
const AT_ONCE: usize = 256;
const LONGEST_RANGE: u64 = 100_000;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true).multiple(true))]
pub struct Arguments {
    /// The ids that `tpud run --detach` or `tpud leases` gave, such as 7 or 43-72
    #[arg(group = "which", conflicts_with_all = ["name", "label", "owner"])]
    ids: Vec<String>,
    /// All your jobs with this name
    #[arg(long, group = "which")]
    name: Option<String>,
    /// All your jobs with this label. Repeatable
    #[arg(long, group = "which", value_name = "KEY=VALUE")]
    label: Vec<Label>,
    /// This owner's jobs, in place of your own (admins)
    #[arg(long, group = "which", value_name = "NAME")]
    owner: Option<String>,
}

struct Target<'a> {
    /// The id that its user has given, or would.
    job: &'a str,
    lease: &'a str,
    is_waiting: bool,
}

impl<'a> Target<'a> {
    fn of(lease: &'a v1::Lease) -> Self {
        Self { job: &lease.id, lease: &lease.id, is_waiting: lease.queue_position > 0 }
    }
}

pub async fn run(session: &Session, Arguments { ids, name, label, owner }: Arguments) -> anyhow::Result<ExitCode> {
    let ids = parse_ids(&ids)?;
    let owner = owner.map(|owner| owner.trim().to_owned()).filter(|owner| !owner.is_empty());
    if ids.is_empty() && name.is_none() && label.is_empty() && owner.is_none() {
        bail!("say which jobs, by their ids, --name or --label");
    }
    let mine = owner.is_none() && ids.is_empty();
    let request = v1::ListLeasesRequest {
        mine,
        owner: owner.unwrap_or_default(),
        labels: label_map(label),
        ..Default::default()
    };
    let mut leases = session.client.list_leases(request).await?;
    leases.retain(|lease| may_run_again(lease) && name.as_ref().is_none_or(|name| lease.name == name.trim()));

    let by_id: HashMap<_, _> = leases.iter().map(|lease| (&*lease.id, lease)).collect();
    let mut targets = Vec::new();
    for id in &ids {
        let current = match by_id.get(&**id) {
            Some(&lease) => Some(lease),
            None => successor(session, &leases, id).await?,
        };
        targets.push(match current {
            Some(lease) => Target { job: id, ..Target::of(lease) },
            None => Target { job: id, lease: id, is_waiting: false },
        });
    }
    if ids.is_empty() {
        ensure!(!leases.is_empty(), "no job that is running or waiting matches that");
        targets.extend(leases.iter().map(Target::of));
    }
    // Waiters go first, or they would start on the chips of the rest.
    let waiting = targets.extract_if(.., |target| target.is_waiting).collect_vec();
    let mut cancelled = Vec::new();
    let mut code = ExitCode::SUCCESS;
    for batch in [waiting, targets] {
        let cancel = async |Target { job, lease, .. }| {
            let request = v1::ReleaseRequest { lease_id: lease.to_owned(), cancel: true, ..Default::default() };
            (job.to_owned(), session.client.send_release(request).await)
        };
        for (id, outcome) in stream::iter(batch).map(cancel).buffered(AT_ONCE).collect::<Vec<_>>().await {
            match outcome {
                Ok(()) => cancelled.push(id.parse::<i64>()?),
                // It has ended by itself since the listing.
                Err(status) if status.code() == Code::NotFound && ids.is_empty() => {}
                Err(status) => code = output::report(&status.into()),
            }
        }
    }
    if !cancelled.is_empty() {
        let count = text::count(cancelled.len(), "job");
        _ = session.print(&v1::ReleaseResponse {}, |_| {
            format!("Cancelled {count}: {}.", text::ranges(cancelled.into_iter().sorted()))
        })?;
    }
    Ok(code)
}

fn may_run_again(lease: &v1::Lease) -> bool {
    lease.ending.as_ref().is_none_or(|ending| ending.cause() == v1::EndCause::Preempted)
}

/// "7", "7,9" or "43-72", with any spaces.
fn parse_ids(words: &[String]) -> anyhow::Result<Vec<String>> {
    let mut ids = Vec::new();
    let parts = words.iter().flat_map(|list| list.split(|c: char| c == ',' || c.is_whitespace()));
    for part in parts.filter(|part| !part.is_empty()) {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        match first.parse::<u64>().ok().zip(last.parse::<u64>().ok()) {
            Some((first, last)) if first <= last && last - first < LONGEST_RANGE => ids.extend(first..=last),
            Some(_) => bail!("{part} is not a rising range of at most {LONGEST_RANGE} ids"),
            None => bail!("{} is not an id; give a name with --name, or a label with --label", text::quoted(part)),
        }
    }
    Ok(ids.into_iter().unique().map(|id| id.to_string()).collect())
}

/// A job that has been requeued has a later lease than the one that it is known by.
async fn successor<'a>(session: &Session, leases: &'a [v1::Lease], id: &str) -> anyhow::Result<Option<&'a v1::Lease>> {
    let labelled = leases.iter().filter(|lease| lease.labels.get(JOB_LABEL).is_some_and(|job| job == id)).collect_vec();
    if labelled.is_empty() {
        return Ok(None);
    }
    // Anyone can write such a label, so it counts only on a lease of the same owner.
    let first =
        session.client.history(v1::ListHistoryRequest { lease_id: id.to_owned(), ..Default::default() }, 1).await?;
    Ok(labelled.into_iter().find(|lease| first.iter().any(|first| first.owner == lease.owner)))
}
