//! `tpud cancel`.

use std::process::ExitCode;

use anyhow::bail;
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

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true).multiple(true))]
pub struct Arguments {
    /// The ids that `tpud run --detach` or `tpud leases` gave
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

pub async fn run(session: &Session, Arguments { ids, name, label, owner }: Arguments) -> anyhow::Result<ExitCode> {
    let ids = ids
        .iter()
        .flat_map(|list| list.split([',', ' ', '\n', '\r', '\t']))
        .filter(|id| !id.is_empty())
        .unique()
        .collect_vec();
    if let Some(other) = ids.iter().find(|id| id.parse::<u64>().is_err()) {
        bail!("{} is not an id; give a name with --name, or a label with --label", text::quoted(other));
    }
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
    leases.retain(|lease| lease.ending.is_none() && name.as_ref().is_none_or(|name| lease.name == name.trim()));

    let mut targets = match &ids[..] {
        [] if leases.is_empty() => bail!("no job that is running or waiting matches that"),
        [] => leases.iter().map(|lease| (lease.id.clone(), lease.queue_position > 0)).collect_vec(),
        ids => {
            let mut targets = Vec::new();
            for id in ids {
                let current = current_lease(session, &leases, id).await?;
                targets.push(
                    current.map_or(((*id).to_owned(), false), |lease| (lease.id.clone(), lease.queue_position > 0)),
                );
            }
            targets
        }
    };
    // Waiters go first, or they would start on the chips of the rest.
    let waiting = targets.extract_if(.., |(_, is_waiting)| *is_waiting).collect_vec();
    let (mut cancelled, mut code) = (Vec::new(), ExitCode::SUCCESS);
    for batch in [waiting, targets] {
        let cancel = async |(lease_id, _): (String, bool)| {
            let request = v1::ReleaseRequest { lease_id: lease_id.clone(), cancel: true, ..Default::default() };
            (lease_id, session.client.send_release(request).await)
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

/// A job that has been requeued has a later lease than the one that it is known by.
async fn current_lease<'a>(
    session: &Session,
    leases: &'a [v1::Lease],
    id: &str,
) -> anyhow::Result<Option<&'a v1::Lease>> {
    if let Some(lease) = leases.iter().find(|lease| lease.id == id) {
        return Ok(Some(lease));
    }
    // Anyone can write such a label, so it counts only on a lease of the same owner.
    let first =
        session.client.history(v1::ListHistoryRequest { lease_id: id.to_owned(), ..Default::default() }, 1).await?;
    let is_successor = |lease: &&v1::Lease| {
        lease.labels.get(JOB_LABEL).is_some_and(|job| job == id) && first.iter().any(|first| first.owner == lease.owner)
    };
    Ok(leases.iter().find(is_successor))
}
