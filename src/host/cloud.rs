//! GCE's warnings that this VM is about to go or to be stopped.

use std::{thread, time::Duration};

use serde_json::Value;
use tokio::sync::watch;
use tpud_core::{lease::Warnings, text};

use super::metadata::Metadata;

/// Between requests, in case the server does not hold them, and after one has failed.
const PAUSE: Duration = Duration::from_secs(1);
const LONGEST_FIELD: usize = 64;

#[derive(Default)]
struct Said {
    preempted: String,
    event: String,
    upcoming: String,
}

/// A read that fails changes nothing.
pub fn watch(metadata: Option<Metadata>) -> watch::Receiver<Warnings> {
    let (warnings, receiver) = watch::channel(Warnings::default());
    let Some(metadata) = metadata else { return receiver };
    let said = std::sync::Arc::new(parking_lot::Mutex::new(Said::default()));
    type Field = fn(&mut Said) -> &mut String;
    let keys: [(_, Field); 3] = [
        ("preempted?", |said| &mut said.preempted),
        ("maintenance-event?", |said| &mut said.event),
        ("upcoming-maintenance?alt=json&", |said| &mut said.upcoming),
    ];
    for (key, field) in keys {
        let (metadata, warnings, said) = (metadata.clone(), warnings.clone(), said.clone());
        let follow = move || {
            let mut etag = "0".to_owned();
            while !warnings.is_closed() {
                if let Some(value) = metadata.next_value(key, &mut etag) {
                    let mut said = said.lock();
                    *field(&mut said) = value;
                    let now = said.warnings();
                    if warnings.send_if_modified(|old| std::mem::replace(old, now.clone()) != now) {
                        tracing::warn!(
                            now.is_preempted,
                            maintenance = now.maintenance.as_deref(),
                            "the cloud's warnings have changed"
                        );
                    }
                }
                thread::sleep(PAUSE);
            }
        };
        if let Err(error) = thread::Builder::new().name("tpud-cloud".to_owned()).spawn(follow) {
            tracing::warn!(%error, "cannot follow the cloud's warnings");
        }
    }
    receiver
}

impl Said {
    fn warnings(&self) -> Warnings {
        // Google's pages disagree on the names of these fields, and on how to say that nothing is planned.
        let upcoming: Value = serde_json::from_str(&self.upcoming).unwrap_or_default();
        let field = |names: &[&str]| {
            let found = names.iter().find_map(|name| upcoming.get(name)?.as_str());
            found.map(|value| text::printable(text::truncated(value, LONGEST_FIELD)))
        };
        let status = field(&["maintenance_status", "maintenanceStatus", "status"]);
        let start = field(&["window_start_time", "windowStartTime"]);
        let is_ongoing = status.as_ref().is_some_and(|status| status.eq_ignore_ascii_case("ONGOING"));
        let is_terminating = self.event.trim().starts_with("TERMINATE");
        let is_pending = status.is_some_and(|status| status.eq_ignore_ascii_case("PENDING"));
        let maintenance = if is_ongoing {
            Some("maintenance is under way".to_owned())
        } else if is_terminating {
            Some("the VM is about to be stopped for maintenance".to_owned())
        } else if let Some(start) = start {
            Some(format!("maintenance is planned from {start}"))
        } else if self.event.trim().starts_with("MIGRATE") {
            Some("the VM is about to be moved for maintenance".to_owned())
        } else {
            is_pending.then(|| "maintenance is planned".to_owned())
        };
        Warnings {
            is_preempted: self.preempted.trim().eq_ignore_ascii_case("TRUE"),
            maintenance: maintenance.map(Into::into),
            is_maintenance_due: is_ongoing || is_terminating,
        }
    }
}
