//! `tpud cancel`.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    process::ExitCode,
    time::Duration,
};

use anyhow::{bail, ensure};
use futures_util::{StreamExt, stream};
use itertools::Itertools;
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};
use tpud_api::v1;
use tpud_client::Client;
use tpud_core::text;

use super::{
    arguments::{Label, label_map},
    output,
    requeue::{self, Job},
    session::Session,
};

/// The daemon commits as many as arrive together in one write.
const AT_ONCE: usize = 256;
const LONGEST_RANGE: u64 = 100_000;
/// A job that has been preempted asks again at once, or within a second of the daemon's return.
const REQUEUE_PATIENCE: Duration = Duration::from_secs(3);
const LOOK_EVERY: Duration = Duration::from_millis(50);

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

struct Target {
    /// The id that its user has given, or would.
    job: u64,
    lease_id: String,
    is_waiting: bool,
}

impl Target {
    fn new(job: u64, lease: &v1::Lease) -> Self {
        Self { job, lease_id: lease.id.clone(), is_waiting: lease.queue_position > 0 }
    }
}

/// By the job's id.
#[derive(Default)]
struct Outcomes {
    cancelled: BTreeSet<u64>,
    refused: BTreeMap<u64, Status>,
}

pub async fn run(session: &Session, Arguments { ids, name, label, owner }: Arguments) -> anyhow::Result<ExitCode> {
    let (client, ids, labels) = (&session.client, parse_ids(&ids)?, label_map(label));
    let [owner, name] = [owner, name].map(|text| text.unwrap_or_default().trim().to_owned());
    if ids.is_empty() && name.is_empty() && labels.is_empty() && owner.is_empty() {
        bail!("say which jobs, by their ids, --name or --label");
    }
    let mine = owner.is_empty() && ids.is_empty();
    let listed = v1::ListLeasesRequest { mine, owner: owner.clone(), labels: labels.clone(), ..Default::default() };
    let mut leases = client.list_leases(listed).await?;
    leases.retain(|lease| may_run_again(lease) && (name.is_empty() || lease.name == name));

    let found = if ids.is_empty() { all_of(&leases)? } else { named_by(&ids, &leases, client).await? };
    let mut requeued: HashMap<_, _> = found.iter().filter_map(|&(id, lease)| Some((Job::of(lease?)?, id))).collect();
    let target = |&(job, lease): &Found| match lease {
        Some(lease) => Target::new(job, lease),
        // The daemon says what has become of it.
        None => Target { job, lease_id: job.to_string(), is_waiting: false },
    };
    let mut outcomes = Outcomes::default();
    outcomes.cancel(client, found.iter().map(target).collect()).await;

    if ids.is_empty() || !outcomes.refused.is_empty() {
        let among = v1::ListHistoryRequest { mine, owner, labels, name, ..Default::default() };
        for lease in requeue::lately_preempted(client, among).await? {
            let Some(job) = Job::of_past(&lease) else { continue };
            let known_as = [job.first_lease, lease.id.parse()?];
            if let Some(id) = known_as.into_iter().find(|id| ids.is_empty() || ids.contains(id)) {
                requeued.entry(job).or_insert(id);
            }
        }
    }
    outcomes.cancel_later_leases(client, requeued).await?;

    let Outcomes { cancelled, mut refused } = outcomes;
    // One that was not named may have ended by itself since the listing.
    refused.retain(|id, status| !cancelled.contains(id) && (ids.contains(id) || status.code() != Code::NotFound));
    ensure!(!(cancelled.is_empty() && refused.is_empty()), "no job that is running or waiting matches that");
    let mut code = ExitCode::SUCCESS;
    for status in refused.into_values() {
        code = output::report(&status.into());
    }
    if !cancelled.is_empty() {
        let (count, ids) = (text::count(cancelled.len(), "job"), text::ranges(cancelled.iter().map(|&id| id as i64)));
        _ = session.print(&v1::ReleaseResponse {}, |_| format!("Cancelled {count}: {ids}."))?;
    }
    Ok(code)
}

impl Outcomes {
    async fn cancel(&mut self, client: &Client, mut targets: Vec<Target>) {
        let cancel = async |Target { job, lease_id, .. }| {
            (job, client.send_release(v1::ReleaseRequest { lease_id, cancel: true, ..Default::default() }).await)
        };
        // Waiters go first, or they would start on the chips of the rest.
        let waiting = targets.extract_if(.., |target| target.is_waiting).collect_vec();
        for batch in [waiting, targets] {
            for (job, outcome) in stream::iter(batch).map(cancel).buffered(AT_ONCE).collect::<Vec<_>>().await {
                match outcome {
                    Ok(()) => _ = self.cancelled.insert(job),
                    Err(status) => _ = self.refused.insert(job, status),
                }
            }
        }
    }

    /// For jobs that may be going back into the queue just now. `jobs` has the id that each is known by.
    async fn cancel_later_leases(&mut self, client: &Client, mut jobs: HashMap<Job, u64>) -> Result<(), Status> {
        let started = Instant::now();
        loop {
            jobs.retain(|_, id| self.refused.get(id).is_none_or(|status| status.code() != Code::PermissionDenied));
            if jobs.is_empty() || started.elapsed() > REQUEUE_PATIENCE {
                return Ok(());
            }
            let listed = v1::ListLeasesRequest { labels: requeue::marked(BTreeMap::new()), ..Default::default() };
            let leases = client.list_leases(listed).await?;
            let target = |lease| Some(Target::new(*jobs.get(&Job::of(lease)?)?, lease));
            let targets = leases.iter().filter(|lease| may_run_again(lease)).filter_map(target).collect_vec();
            if !targets.is_empty() {
                self.cancel(client, targets).await;
                continue;
            }
            let preempted = requeue::lately_preempted(client, v1::ListHistoryRequest::default()).await?;
            let between_leases: HashSet<_> = preempted.iter().filter_map(Job::of_past).collect();
            jobs.retain(|job, _| between_leases.contains(job));
            if !jobs.is_empty() {
                sleep(LOOK_EVERY).await;
            }
        }
    }
}

/// A job's id, and the lease that it has now.
type Found<'a> = (u64, Option<&'a v1::Lease>);

fn all_of(leases: &[v1::Lease]) -> anyhow::Result<Vec<Found<'_>>> {
    let id_of = |lease: &v1::Lease| Job::of(lease).map_or_else(|| lease.id.parse(), |job| Ok(job.first_lease));
    leases.iter().map(|lease| Ok((id_of(lease)?, Some(lease)))).collect()
}

async fn named_by<'a>(ids: &BTreeSet<u64>, leases: &'a [v1::Lease], client: &Client) -> Result<Vec<Found<'a>>, Status> {
    let by_id: HashMap<_, _> = leases.iter().map(|lease| (&*lease.id, lease)).collect();
    let requeued: HashSet<_> = leases.iter().filter_map(Job::of).map(|job| job.first_lease).collect();
    let mut found = Vec::new();
    for &id in ids {
        let current = match by_id.get(&*id.to_string()) {
            Some(&lease) => Some(lease),
            None if requeued.contains(&id) => successor(client, leases, id).await?,
            None => None,
        };
        found.push((id, current));
    }
    Ok(found)
}

/// A job that has been requeued has a later lease than the one that it is known by.
async fn successor<'a>(client: &Client, leases: &'a [v1::Lease], id: u64) -> Result<Option<&'a v1::Lease>, Status> {
    let first = client.history(v1::ListHistoryRequest { lease_id: id.to_string(), ..Default::default() }, 1).await?;
    let Some(job) = first.first().and_then(Job::of_past) else { return Ok(None) };
    Ok(leases.iter().find(|lease| Job::of(lease).as_ref() == Some(&job)))
}

fn may_run_again(lease: &v1::Lease) -> bool {
    lease.ending.as_ref().is_none_or(|ending| ending.cause() == v1::EndCause::Preempted)
}

/// "7", "7,9" or "43-72", with any spaces.
fn parse_ids(words: &[String]) -> anyhow::Result<BTreeSet<u64>> {
    let mut ids = BTreeSet::new();
    let parts = words.iter().flat_map(|list| list.split(|c: char| c == ',' || c.is_whitespace()));
    for part in parts.filter(|part| !part.is_empty()) {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        match first.parse::<u64>().ok().zip(last.parse::<u64>().ok()) {
            Some((first, last)) if first <= last && last - first < LONGEST_RANGE => ids.extend(first..=last),
            Some(_) => bail!("{part} is not a rising range of at most {LONGEST_RANGE} ids"),
            None => bail!("{} is not an id; give a name with --name, or a label with --label", text::quoted(part)),
        }
    }
    Ok(ids)
}
