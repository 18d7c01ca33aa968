//! `tpud history`.

use std::{process::ExitCode, time::SystemTime};

use itertools::Itertools;
use tpud_api::v1;
use tpud_core::text;

use super::{
    arguments::{Label, Moment, Numbers, label_map},
    render,
    requeue::JOB_LABEL,
    session::Session,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Only this job, with each time that it was requeued
    id: Option<String>,
    /// Only this owner's
    #[arg(long, visible_alias = "user", value_name = "NAME")]
    owner: Option<String>,
    /// Only those with this name
    #[arg(long)]
    name: Option<String>,
    /// Only those with this label. Repeatable
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<Label>,
    /// Only those that had any of these chips, such as 3 or 0-3
    #[arg(long, visible_alias = "chip", value_name = "IDS")]
    chip_ids: Option<Numbers>,
    /// Only those that have ended within this span, such as 7d, or since this date
    #[arg(long, value_name = "TIME")]
    since: Option<Moment>,
    /// Only jobs that failed or were lost
    #[arg(long)]
    failed: bool,
    /// Show at most this many of the latest
    #[arg(long, short = 'n', value_name = "N", default_value = "100", value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
}

pub async fn run(session: &Session, arguments: Arguments) -> anyhow::Result<ExitCode> {
    let request = v1::ListHistoryRequest {
        lease_id: arguments.id.clone().unwrap_or_default(),
        owner: arguments.owner.unwrap_or_default(),
        name: arguments.name.unwrap_or_default(),
        labels: label_map(arguments.label),
        chip_ids: arguments.chip_ids.unwrap_or_default().0,
        since: arguments.since.map(|Moment(time)| time.into()),
        failed: arguments.failed,
        ..Default::default()
    };
    let most = arguments.limit as usize;
    let mut leases = session.client.history(request.clone(), most).await?;
    if arguments.id.is_some()
        && let Some(first) = leases.first()
        && first.preemptible
    {
        let labels = [(JOB_LABEL.to_owned(), first.id.clone())].into();
        let requeued = v1::ListHistoryRequest {
            lease_id: String::new(),
            owner: first.owner.clone(),
            since: first.ended,
            labels,
            ..request
        };
        leases.splice(..0, session.client.history(requeued, most).await?);
    }
    session.print(&v1::ListHistoryResponse { leases, ..Default::default() }, |reply| match &reply.leases[..] {
        [] => "Nothing in the history matches. `tpud leases` lists the leases that have not ended.".to_owned(),
        leases if leases.len() >= most => format!("{}These are the latest {most}; --limit shows more.", table(leases)),
        leases => table(leases),
    })
}

fn outcome(lease: &v1::PastLease) -> String {
    let ending = lease.ending.clone().unwrap_or_default();
    match ending.cause() {
        v1::EndCause::Released if lease.exit_status == Some(0) => "succeeded".to_owned(),
        _ => ending.message,
    }
}

fn table(leases: &[v1::PastLease]) -> String {
    let rows = leases.iter().map(|lease| {
        let ended = lease.ended.and_then(|time| SystemTime::try_from(time).ok()).map(humantime::format_rfc3339_seconds);
        let chips = text::ranges(lease.chips.iter().map(v1::Chip::id));
        let overstay =
            lease.overstayed.filter(|it| it.seconds > 0).map(|it| format!("overstayed by {}", render::span(Some(it))));
        let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".to_owned());
        [
            lease.id.clone(),
            lease.owner.clone(),
            lease.name.clone(),
            if chips.is_empty() { format!("({})", lease.demand) } else { chips },
            or_dash(ended.map(|time| time.to_string())),
            render::span(lease.waited),
            or_dash(lease.ran.map(|ran| render::span(Some(ran)))),
            or_dash(lease.peak_memory_bytes.map(|bytes| render::gibibytes(bytes) + " GiB")),
            or_dash(lease.mean_duty_cycle.map(|percent| format!("{percent:.0}%"))),
            or_dash(lease.exit_status.map(|status| status.to_string())),
            [outcome(lease)].into_iter().chain(overstay).join(", "),
        ]
    });
    render::table(["LEASE", "OWNER", "NAME", "CHIPS", "ENDED", "WAITED", "RAN", "PEAK", "BUSY", "EXIT", ""], rows)
}
