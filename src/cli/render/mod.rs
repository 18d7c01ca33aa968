//! The daemon's replies, as text for people. Whatever comes from the daemon is made printable on the way.

pub mod grid;
pub mod overview;

use std::{
    io::Write,
    time::{Duration, SystemTime},
};

use itertools::Itertools;
use tabwriter::TabWriter;
use tpud_api::v1;
use tpud_core::text;

pub fn table<const COLUMNS: usize>(
    headings: [&str; COLUMNS],
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) -> String {
    let rows = rows.into_iter().map(|row| row.iter().map(|cell| text::printable(cell)).join("\t"));
    let mut aligned = TabWriter::new(Vec::new());
    let written = aligned.write_all([headings.join("\t")].into_iter().chain(rows).join("\n").as_bytes());
    let bytes = written.ok().and_then(|()| aligned.into_inner().ok()).expect("a vector takes any write");
    String::from_utf8_lossy(&bytes).lines().map(|line| format!("{}\n", line.trim_end())).collect()
}

/// `CHIP_STATE_FREE` as `free`.
pub fn constant(name: &str, prefix: &str) -> String {
    name.trim_start_matches(prefix).to_lowercase()
}

pub fn span(duration: Option<prost_types::Duration>) -> String {
    text::span(duration.and_then(|duration| duration.try_into().ok()).unwrap_or_default())
}

pub fn age(since: Option<prost_types::Timestamp>) -> String {
    let elapsed = since.and_then(|since| SystemTime::try_from(since).ok()?.elapsed().ok());
    text::span(Duration::from_secs(elapsed.unwrap_or_default().as_secs()))
}

fn size(bounds: Option<v1::Coordinates>) -> String {
    let bounds = bounds.unwrap_or_default();
    format!("{}x{}x{}", bounds.x(), bounds.y(), bounds.z())
}

pub fn headline(topology: &v1::GetTopologyResponse) -> String {
    let name = if topology.accelerator_type.is_empty() { &topology.platform } else { &topology.accelerator_type };
    let simulated = if topology.simulated() { " (simulated)" } else { "" };
    let chips = if topology.flat {
        text::count(topology.devices.len(), "device")
    } else {
        format!("{} chips", size(topology.chip_bounds))
    };
    let hosts = text::count(topology.host_count() as usize, "host");
    format!("{}{simulated}: {chips} on {hosts}", text::printable(name))
}

/// "chips 0-1 of host 0".
pub fn place(chips: &[v1::Chip]) -> String {
    let hosts = chips.iter().map(v1::Chip::host_id).sorted_unstable().dedup().collect_vec();
    let plural = |count: usize| if count == 1 { "" } else { "s" };
    let ids = text::ranges(chips.iter().map(v1::Chip::id));
    format!("chip{} {ids} of host{} {}", plural(chips.len()), plural(hosts.len()), text::ranges(hosts))
}

pub fn notice(notice: &v1::Notice) -> String {
    let message = text::printable(&notice.message);
    if notice.remaining.is_some() { format!("{message}; ends in {}", span(notice.remaining)) } else { message }
}

/// One daemon's part of a picture of several.
pub fn section(address: &str, picture: Result<&String, &anyhow::Error>) -> String {
    match picture {
        Ok(picture) => format!("== {address}\n{}\n", picture.trim_end()),
        Err(error) => format!("== {address}\nDOWN: {}\n", text::printable(&super::output::explain(error))),
    }
}

pub fn gibibytes(bytes: u64) -> String {
    format!("{:.1}", bytes as f64 / f64::from(1 << 30))
}

/// "93% busy, 12.5/16.0 GiB".
fn load(load: &v1::Load) -> String {
    let work = match load.idle_for {
        Some(idle_for) => Some(format!("idle for {}", whole_span(idle_for))),
        None => load.duty_cycle.map(|percent| format!("{percent:.0}% busy")),
    };
    let memory = load.memory_used_bytes.map(|used| match load.memory_total_bytes {
        Some(total) => format!("{}/{} GiB", gibibytes(used), gibibytes(total)),
        None => format!("{} GiB", gibibytes(used)),
    });
    work.into_iter().chain(memory).join(", ")
}

fn whole_span(duration: prost_types::Duration) -> String {
    span(Some(prost_types::Duration { nanos: 0, ..duration }))
}

pub fn expected_wait(lease: &v1::Lease) -> Option<String> {
    lease.expected_wait.map(|wait| {
        if wait.seconds > 0 {
            format!("should start within {}", span(Some(wait)))
        } else {
            "should start soon".to_owned()
        }
    })
}

pub fn devices(devices: &[v1::Device]) -> String {
    let rows = devices.iter().map(|device| {
        let at = device.chip.unwrap_or_default();
        [
            device.ordinal().to_string(),
            device.id().to_string(),
            device.host_id().to_string(),
            device.chip_id().to_string(),
            format!("{},{},{}", at.x(), at.y(), at.z()),
            device.core_index().to_string(),
            if device.unusable_reason.is_empty() {
                String::new()
            } else {
                format!("unusable: {}", device.unusable_reason)
            },
        ]
    });
    table(["ORDINAL", "DEVICE", "HOST", "CHIP", "AT", "CORE", ""], rows)
}

pub fn leases(leases: &[v1::Lease]) -> String {
    let rows = leases.iter().sorted_by_key(|lease| lease.queue_position).map(|lease| {
        let notes = [
            (!lease.gang.is_empty()).then(|| format!("gang {}", lease.gang)),
            lease.hosted.then(|| "hosted".to_owned()),
            lease.preemptible.then(|| "preemptible".to_owned()),
            lease.until_released.then(|| "until released".to_owned()),
            (lease.priority != 0).then(|| format!("priority {}", lease.priority)),
            lease.load.as_ref().map(load),
            lease.time_left.map(|left| format!("{} left", span(Some(left)))),
            expected_wait(lease),
            lease.expires_in.map(|left| format!("expires in {}", span(Some(left)))),
            lease.notice.as_ref().map(notice),
            lease.ending.as_ref().map(|ending| ending.message.clone()),
            lease.overstayed.filter(|it| it.seconds > 0).map(|it| format!("overstayed by {}", whole_span(it))),
        ];
        let (state, chips) = match lease.queue_position {
            0 => (
                constant(lease.state().as_str_name(), "LEASE_STATE_"),
                text::ranges(lease.chips.iter().map(v1::Chip::id)),
            ),
            place => (format!("waiting #{place}"), format!("({})", lease.demand)),
        };
        [
            lease.id.clone(),
            state,
            lease.owner.clone(),
            lease.name.clone(),
            chips,
            age(lease.since),
            notes.iter().flatten().join(", "),
        ]
    });
    table(["LEASE", "STATE", "OWNER", "NAME", "CHIPS", "AGE", ""], rows)
}
