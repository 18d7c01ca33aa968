//! Wording shared by messages, logs and the command line.

use std::{fmt::Display, time::Duration};

use itertools::Itertools;
use tpud_api::error::{Result, fail};

/// In bytes, for the names of leases, users and gangs.
pub const LONGEST_NAME: usize = 128;

/// "1 chip", "2 chips".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// "a, b or c".
pub fn alternatives(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items = items.into_iter().map(|item| item.to_string()).collect_vec();
    match items.pop() {
        Some(last) if !items.is_empty() => format!("{} or {last}", items.join(", ")),
        last => last.unwrap_or_default(),
    }
}

/// Ascending numbers as "0-3,8", cut short where the list would fill a screen.
pub fn ranges(numbers: impl IntoIterator<Item = impl Into<i64>>) -> String {
    const MOST_RUNS: usize = 12;
    let mut runs = numbers
        .into_iter()
        .map(|number| [number.into(); 2])
        .coalesce(|a, b| if a[1] + 1 == b[0] { Ok([a[0], b[1]]) } else { Err((a, b)) })
        .map(|[first, last]| if first == last { first.to_string() } else { format!("{first}-{last}") });
    let shown = runs.by_ref().take(MOST_RUNS).join(",");
    if runs.next().is_some() { shown + ",..." } else { shown }
}

/// A span of time to the precision that people read: "250ms", "59s", "3h 5m".
pub fn span(duration: Duration) -> String {
    let rounded = match duration.as_millis() {
        millis @ 0..1000 => Duration::from_millis(millis as u64),
        _ => Duration::from_secs(duration.saturating_add(Duration::from_millis(500)).as_secs()),
    };
    // It writes the units from days upward as words, with no space before them.
    let written = humantime::format_duration(rounded).to_string().replace("days", "d").replace("day", "d");
    written.split(' ').take(2).join(" ")
}

/// A span of time as people type it: "90s", "1h 30m", "1.5H", "1:30:00", or a bare number of seconds.
pub fn parse_span(written: &str) -> Result<Duration, String> {
    // In lower case, since to humantime "5M" is five months.
    let lower = written.trim().to_lowercase();
    let parsed = match lower.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&lower).ok().or_else(|| parse_clock_span(&lower)),
    };
    parsed.ok_or_else(|| format!("{} is not a span of time; write one like 90s, 5m or 2h", quoted(written)))
}

/// Slurm's "HOURS:MINUTES:SECONDS", with any "DAYS-" before it. Two parts could mean either hours or minutes.
fn parse_clock_span(written: &str) -> Option<Duration> {
    let (days, clock) = written.split_once('-').unwrap_or(("0", written));
    let (hours, minutes, seconds) = clock.split(':').collect_tuple()?;
    humantime::parse_duration(&format!("{days}d {hours}h {minutes}m {seconds}s")).ok()
}

/// Characters that move the cursor, start an escape sequence or reorder the text around them.
fn is_steering(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Makes someone else's text safe to put on one line of a terminal or log.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_steering(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Checks text that a caller supplies and others will read.
pub fn check(field: &str, text: &str, most_bytes: usize) -> Result<()> {
    if text.len() > most_bytes {
        fail!(INVALID_ARGUMENT, "{field} is {} bytes long; the limit is {most_bytes}", text.len());
    }
    if let Some(c) = text.chars().find(|&c| is_steering(c)) {
        fail!(INVALID_ARGUMENT, "{field} contains the control character {}; remove it", c.escape_default());
    }
    Ok(())
}

/// The start of a text, up to a whole character within so many bytes.
pub fn truncated(text: &str, most_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(most_bytes)]
}

/// Quotes a caller's text in an error, which travels in a header of limited size.
pub fn quoted(text: &str) -> String {
    const MOST_CHARS: usize = 64;
    match text.char_indices().nth(MOST_CHARS) {
        Some((cut, _)) => format!("{:?}...", &text[..cut]),
        None => format!("{text:?}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_join_neighbours_and_stay_short() {
        assert_eq!(ranges([0, 1, 2, 3, 8, 10, 11]), "0-3,8,10-11");
        assert!(ranges((0..1000).map(|n| n * 2)).ends_with("20,22,..."));
    }

    #[test]
    fn a_span_may_be_written_as_for_slurm_where_that_is_clear() {
        assert_eq!(parse_span("1-02:03:04"), parse_span("26h 3m 4s"));
        assert!(parse_span("1:30").is_err());
    }

    #[test]
    fn spans_keep_two_units() {
        assert_eq!(span(Duration::from_micros(250_400)), "250ms");
        assert_eq!(span(Duration::from_millis(59_990)), "1m");
        assert_eq!(span(Duration::from_secs(3 * 3600 + 5 * 60 + 7)), "3h 5m");
        assert_eq!(span(Duration::from_hours(26)), "1d 2h");
    }

    #[test]
    fn escapes_and_direction_marks_are_defused_but_other_scripts_are_kept() {
        assert_eq!(printable("a\x1b[2J\n\u{202e}é名"), "a\\u{1b}[2J\\n\\u{202e}é名");
        assert!(check("name", "é名", 8).is_ok());
        assert!(check("name", "a\tb", 8).unwrap_err().message.contains("\\t"));
    }
}
