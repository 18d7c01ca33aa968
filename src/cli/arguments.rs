//! Arguments that several commands share.

use std::{
    collections::BTreeMap,
    str::FromStr,
    time::{Duration, SystemTime},
};

use tpud_api::v1;
use tpud_core::text;

use crate::span::Span;

/// Numbers as people list them: "0,1", "0-3 8".
#[derive(Clone, Default)]
pub struct Numbers(pub Vec<i32>);

impl FromStr for Numbers {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(first.parse::<u16>().ok()?..=last.parse::<u16>().ok()?).filter(|range| !range.is_empty())
        };
        let parts = written.split(|c: char| c == ',' || c == ';' || c.is_whitespace()).filter(|part| !part.is_empty());
        let ranges = parts.map(range).collect::<Option<Vec<_>>>().filter(|ranges| !ranges.is_empty());
        let ranges = ranges.ok_or_else(|| format!("{} is not a list like 0,1 or 0-3", text::quoted(written)))?;
        Ok(Self(ranges.into_iter().flatten().map(i32::from).collect()))
    }
}

#[derive(Clone)]
pub struct Label(pub String, pub String);

impl FromStr for Label {
    type Err = &'static str;

    fn from_str(written: &str) -> Result<Self, Self::Err> {
        let (key, value) = written.split_once('=').ok_or("write KEY=VALUE")?;
        Ok(Self(key.trim().to_owned(), value.trim().to_owned()))
    }
}

/// A point in the past: a span such as "7d", or a date or time in UTC such as "2027-01-04".
#[derive(Clone, Copy)]
pub struct Moment(pub SystemTime);

impl FromStr for Moment {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        if let Ok(span) = text::parse_span(written) {
            let ago = SystemTime::now().checked_sub(span).unwrap_or(SystemTime::UNIX_EPOCH);
            return Ok(Self(ago.max(SystemTime::UNIX_EPOCH)));
        }
        // The seconds, or the whole time of day, may have been left out.
        let upper = written.trim().to_uppercase();
        let completed = ["", ":00", " 00:00:00"].map(|rest| format!("{upper}{rest}"));
        let date = completed.iter().find_map(|date| humantime::parse_rfc3339_weak(date).ok());
        date.map(Self)
            .ok_or_else(|| format!("{} is neither a span like 7d nor a date like 2027-01-04", text::quoted(written)))
    }
}

pub fn label_map(labels: Vec<Label>) -> BTreeMap<String, String> {
    labels.into_iter().map(|Label(key, value)| (key, value)).collect()
}

pub fn duration(span: Option<Span>) -> Option<prost_types::Duration> {
    span.map(|Span(duration)| tpud_api::duration(duration))
}

/// Elsewhere a bare number is seconds, but Slurm's users write minutes here.
fn time_limit(written: &str) -> Result<Span, String> {
    match written.trim().parse::<u64>() {
        Ok(number @ 1..) => Err(format!("give it a unit, as in {number}m for minutes or {number}s for seconds")),
        _ => written.parse(),
    }
}

/// For as long as the API can say.
pub const FOR_EVER: Span = Span(Duration::MAX);

#[derive(Clone, clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("what").required(true))]
pub struct Demand {
    /// How many chips: 1, 2, 4 or 8 of one host, or whole hosts
    #[arg(long, group = "what", value_name = "N")]
    chips: Option<i32>,
    /// A box of chips, such as 2x2x1
    #[arg(long, group = "what", value_name = "XxYxZ")]
    shape: Option<String>,
    /// Exactly these chips, such as 0,1 or 0-3
    #[arg(long, group = "what", value_name = "IDS")]
    chip_ids: Option<Numbers>,
    /// The chips of these devices of the daemon's host
    #[arg(long, group = "what", value_name = "ORDINALS")]
    ordinals: Option<Numbers>,
    /// Only on this host
    #[arg(long, value_name = "ID", conflicts_with_all = ["chip_ids", "ordinals"])]
    host: Option<i32>,
}

impl From<Demand> for v1::CheckFitRequest {
    fn from(demand: Demand) -> Self {
        Self {
            chips: demand.chips,
            shape: demand.shape.unwrap_or_default(),
            chip_ids: demand.chip_ids.unwrap_or_default().0,
            ordinals: demand.ordinals.unwrap_or_default().0,
            host_id: demand.host,
        }
    }
}

// What `acquire` and `run` both ask for. clap would take a doc comment for their description.
#[derive(Clone, clap::Args)]
pub struct Request {
    #[command(flatten)]
    demand: Demand,
    /// A name to show in listings
    #[arg(long)]
    pub name: Option<String>,
    /// A label to show in listings. Repeatable
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<Label>,
    /// Yield, after a notice, to a waiter that is not preemptible
    #[arg(long)]
    preemptible: bool,
    /// A notice ends the lease after this long. A job that is sure to end soon may start ahead of its turn
    #[arg(long, value_name = "TIME", value_parser = time_limit)]
    time: Option<Span>,
    /// Higher goes first, among your own waiters. An admin's orders everyone's
    #[arg(long, value_name = "N", default_value = "0", allow_negative_numbers = true)]
    priority: i32,
}

impl From<Request> for v1::AcquireRequest {
    fn from(request: Request) -> Self {
        let v1::CheckFitRequest { chips, shape, chip_ids, ordinals, host_id } = request.demand.into();
        Self {
            chips,
            shape,
            chip_ids,
            ordinals,
            host_id,
            name: request.name.unwrap_or_default(),
            labels: label_map(request.label),
            preemptible: request.preemptible,
            time_limit: duration(request.time),
            priority: request.priority,
            ..Self::default()
        }
    }
}

#[derive(clap::Args)]
pub struct Held {
    /// The lease's id
    #[arg(env = "TPUD_LEASE")]
    pub lease: String,
    /// Its secret. The owner and admins need none, except on loopback TCP without credentials
    #[arg(long, env = "TPUD_SECRET", hide_env_values = true, default_value = "", hide_default_value = true)]
    pub secret: String,
}
