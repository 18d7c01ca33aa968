//! `tpud usage`.

use std::{
    collections::BTreeMap,
    process::ExitCode,
    time::{Duration, SystemTime},
};

use futures_util::future::join_all;
use itertools::Itertools;
use serde_json::json;
use tpud_api::v1::{self, get_usage_response::Owner};
use tpud_core::text;

use super::{arguments::Moment, output, render, session::Options};

#[derive(clap::Args)]
pub struct Arguments {
    /// From this long ago, or from a date such as 2027-01-04
    #[arg(long, value_name = "TIME", default_value = "7d")]
    since: Moment,
    /// Up to this long ago, or up to a date [default: now]
    #[arg(long, value_name = "TIME")]
    until: Option<Moment>,
}

pub async fn run(options: Options, Arguments { since, until }: Arguments) -> anyhow::Result<ExitCode> {
    let request = v1::GetUsageRequest { since: Some(since.0.into()), until: until.map(|until| until.0.into()) };
    let ask = async |daemon: &Options| {
        anyhow::Ok(daemon.connect().await?.client.leases().get_usage(request).await?.into_inner())
    };
    let daemons = options.each_daemon();
    let (mut replies, mut down) = (Vec::new(), Vec::new());
    for (daemon, answer) in daemons.iter().zip(join_all(daemons.iter().map(ask)).await) {
        match answer {
            Ok(reply) => replies.push(reply),
            Err(error) if daemons.len() == 1 => return Err(error),
            Err(error) => down.push((daemon.label(), output::explain(&error))),
        }
    }
    let code = if replies.is_empty() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
    let total = sum(replies);
    let text = if options.json {
        let mut reply = serde_json::to_value(output::as_json(&total)?)?;
        if !down.is_empty() {
            reply["down"] = down.iter().map(|(address, error)| json!({ "address": address, "error": error })).collect();
        }
        serde_json::to_string_pretty(&reply)?
    } else {
        let missing = down
            .iter()
            .map(|(address, error)| format!("{address} is DOWN, and not counted: {}\n", text::printable(error)));
        describe(&total) + &missing.collect::<String>()
    };
    output::print(&text)?;
    Ok(code)
}

/// Several hosts of one slice give the same answer, which counts once.
fn sum(replies: Vec<v1::GetUsageResponse>) -> v1::GetUsageResponse {
    let complete_since = replies.iter().filter_map(|reply| reply.complete_since).max_by_key(|time| time.seconds);
    let mut totals = BTreeMap::<String, Owner>::new();
    let distinct = replies.into_iter().unique_by(|reply| reply.source);
    for Owner { owner, chip_seconds, leases } in distinct.flat_map(|reply| reply.owners) {
        let total = totals.entry(owner.clone()).or_insert(Owner { owner, ..Owner::default() });
        total.chip_seconds += chip_seconds;
        total.leases += leases;
    }
    let owners = totals.into_values().sorted_by(|a, b| b.chip_seconds.total_cmp(&a.chip_seconds)).collect();
    v1::GetUsageResponse { owners, complete_since, source: 0 }
}

fn describe(usage: &v1::GetUsageResponse) -> String {
    if usage.owners.is_empty() {
        return "Nobody has had a chip in that time.\n".to_owned();
    }
    let all: f64 = usage.owners.iter().map(|it| it.chip_seconds).sum();
    let rows = usage.owners.iter().map(|Owner { owner, chip_seconds, leases }| {
        let hours = chip_seconds / Duration::from_hours(1).as_secs_f64();
        let share = if all > 0.0 { 100.0 * chip_seconds / all } else { 0.0 };
        let decimals = if hours < 1.0 { 4 } else { 1 };
        [owner.clone(), format!("{hours:.decimals$}"), format!("{share:.0}%"), leases.to_string()]
    });
    let cut =
        usage.complete_since.and_then(|time| SystemTime::try_from(time).ok()).map(humantime::format_rfc3339_seconds);
    let cut = cut.map(|time| format!("The history is complete only from {time}; see limits.history_mib.\n"));
    render::table(["OWNER", "CHIP-HOURS", "SHARE", "LEASES"], rows) + &cut.unwrap_or_default()
}
