//! The picture that `status` and `top` show.

use anstyle::{AnsiColor, Style};
use itertools::Itertools;
use tpud_api::v1::{self, ChipState};
use tpud_core::text;

use super::{age, constant, grid::Chips, headline, table};

/// Up to this many chips are drawn with their ids.
const ROOMY_CHIPS: usize = 64;
const MOST_ROWS: usize = 20;

/// Each state has its own mark, so that the map reads without colour.
fn look(chip: &v1::ChipStatus) -> (char, &'static str, Style) {
    let (mark, name, colour) = match chip.state() {
        ChipState::Free if chip.earmarked => ('+', "earmarked", AnsiColor::Cyan),
        ChipState::Free => ('.', "free", AnsiColor::Green),
        ChipState::Leased => ('#', "leased", AnsiColor::Blue),
        ChipState::Draining => ('~', "draining", AnsiColor::Yellow),
        ChipState::Foreign => ('!', "foreign", AnsiColor::Red),
        ChipState::Cordoned => ('x', "cordoned", AnsiColor::Magenta),
        ChipState::Unavailable | ChipState::Unspecified => ('?', "unavailable", AnsiColor::BrightBlack),
    };
    (mark, name, colour.on_default())
}

pub struct Overview {
    headline: String,
    chips: Chips,
}

impl Overview {
    pub fn new(topology: &v1::GetTopologyResponse) -> Self {
        let assumed = topology.assumed.iter().any(|what| what == tpud_core::topology::LAYOUT);
        Self {
            headline: headline(topology) + if assumed { " (layout assumed)" } else { "" },
            chips: Chips::of(topology),
        }
    }

    pub fn draw(&self, inventory: &v1::GetInventoryResponse, leases: &[v1::Lease]) -> String {
        let roomy = self.chips.count() <= ROOMY_CHIPS;
        let map = self.chips.draw(roomy, |id| {
            let (mark, _, style) = inventory.chips.get(id).map(look).unwrap_or_default();
            (if roomy { format!("{mark}{id}") } else { mark.to_string() }, style)
        });
        let looks = inventory.chips.iter().sorted_by_key(|chip| (chip.state, chip.earmarked)).map(look);
        let legend = looks
            .dedup_with_count()
            .map(|(count, (mark, name, style))| format!("{style}{mark}{style:#} {count} {name}"))
            .join("   ");
        let shapes = inventory.summary.iter().flat_map(|summary| &summary.largest_free_shapes).join(", ");
        let shapes = if shapes.is_empty() { "none".to_owned() } else { text::printable(&shapes) };

        let stale =
            if inventory.stale { "STALE: the slice has no leader, so this is the last that was heard.\n" } else { "" };
        let warnings = inventory.summary.iter().flat_map(|summary| &summary.warnings);
        let warnings: String = warnings.map(|warning| format!("WARNING: {}.\n", text::printable(warning))).collect();
        let mut sections =
            vec![format!("{}\n{stale}{warnings}", self.headline), map, format!("{legend}\nLargest free: {shapes}\n")];
        if !leases.is_empty() {
            sections.push(shorten(super::leases(leases), "see `tpud leases`"));
        }
        let is_notable = |chip: &&v1::ChipStatus| reason(chip).is_some() || !chip.holders.is_empty();
        if inventory.chips.iter().any(|chip| is_notable(&chip)) {
            sections.push(chip_groups(inventory.chips.iter().filter(is_notable)));
        }
        let unverified = inventory.chips.iter().filter(|chip| chip.unverified && reason(chip).is_none());
        for (why, chips) in &unverified.chunk_by(|chip| &chip.reason) {
            let ids = text::ranges(chips.map(v1::ChipStatus::id));
            sections.push(format!("Unverified ({ids}): {}.", text::printable(why)));
        }
        sections.join("\n")
    }
}

/// Why it is cordoned or unavailable, or drains with no holder.
fn reason(chip: &v1::ChipStatus) -> Option<&str> {
    let drains_unheld = chip.state() == ChipState::Draining && chip.holders.is_empty() && !chip.reason.is_empty();
    (chip.cordoned || chip.state() == ChipState::Unavailable || drains_unheld).then_some(&chip.reason)
}

/// A row for each set of chips that are in the same state for the same reason.
pub fn chip_groups<'a>(chips: impl Iterator<Item = &'a v1::ChipStatus>) -> String {
    let describe = |chip: &v1::ChipStatus| {
        let state =
            if chip.earmarked { "earmarked".to_owned() } else { constant(chip.state().as_str_name(), "CHIP_STATE_") };
        let also = if chip.cordoned && chip.state() != ChipState::Cordoned { ", cordoned" } else { "" };
        let details = [
            (!chip.lease_id.is_empty()).then(|| format!("lease {} of {}", chip.lease_id, chip.owner)),
            reason(chip).map(str::to_owned),
        ];
        let holders = chip.holders.iter().map(|it| holder(it, &chip.lease_id));
        (state + also, details.into_iter().flatten().chain(holders).join("; "))
    };
    let groups =
        chips.map(|chip| (describe(chip), chip.id())).into_group_map().into_iter().sorted_by_key(|(_, ids)| ids[0]);
    shorten(
        table(["CHIPS", "STATE", ""], groups.map(|((state, details), ids)| [text::ranges(ids), state, details])),
        "see --json",
    )
}

pub fn holder(holder: &v1::Holder, chips_lease: &str) -> String {
    let strayed = match holder.lease_id.as_str() {
        own if own.is_empty() || own == chips_lease => String::new(),
        own => format!(", outside its lease {own}"),
    };
    format!("open in pid {} of {} for {}{strayed}: {}", holder.pid, holder.user, age(holder.started), holder.command)
}

fn shorten(table: String, way_to_the_rest: &str) -> String {
    match table.lines().count().saturating_sub(1 + MOST_ROWS) {
        0 => table,
        more => format!("{}\nand {more} more; {way_to_the_rest}\n", table.lines().take(1 + MOST_ROWS).join("\n")),
    }
}
