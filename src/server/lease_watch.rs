//! The streams that follow leases without keeping them alive: `WatchLeases`, and the `Hold` of a guest.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::Stream;
use prost::Message;
use tonic::Status;
use tpud_api::v1::{self, lease_event::Kind};
use tpud_core::lease::{Cause, Ending, Lease};

use super::Shared;
use crate::{
    convert::lease as view,
    coordinator::{Happening, LeaseUpdate},
    outage,
};

/// A message ends with the event that takes it past this.
const MESSAGE_BYTES: usize = 1 << 20;
const MOST_EVENTS_A_MESSAGE: usize = 256;

/// An empty `owner` is anyone.
pub(super) fn is_wanted(lease: &Lease, owner: &str, labels: &BTreeMap<String, String>) -> bool {
    (owner.is_empty() || lease.request.owner.name() == owner.trim())
        && labels.iter().all(|(key, value)| lease.request.labels.get(key) == Some(value))
}

impl Shared {
    pub(super) fn watch_leases(
        self: Arc<Self>,
        asked: v1::WatchLeasesRequest,
    ) -> impl Stream<Item = Result<v1::WatchLeasesResponse, Status>> {
        let mut journal = self.coordinator.journal.subscribe();
        let term = self.coordinator.term;
        let token = move |number: u64| format!("{term}.{number}");
        let mut next = asked.resume_token.strip_prefix(&format!("{term}.")).and_then(|number| number.parse().ok());
        async_stream::try_stream! {
            let mut is_first = true;
            loop {
                let resumed = next.and_then(|number| {
                    let journal = journal.borrow_and_update();
                    let missed: Vec<_> = journal.since(number)?.take(MOST_EVENTS_A_MESSAGE).cloned().collect();
                    Some((number, missed))
                });
                // A caller who is new, or is further behind than the journal reaches, starts from a snapshot.
                let Some((mut number, missed)) = resumed else {
                    let (machine, number) = self.coordinator.begin_watching();
                    let leases = machine.holders().map(|lease| (lease, 0)).chain(machine.waiters().zip(1..));
                    let leases: Vec<_> = leases.filter(|(lease, _)| is_wanted(lease, &asked.owner, &asked.labels)).collect();
                    let mut message = v1::WatchLeasesResponse { snapshot: true, ..Default::default() };
                    let mut bytes = 0;
                    for (lease, position) in leases {
                        let lease = view::listed(&self.platform, &machine, lease, position, self.coordinator.time());
                        bytes += lease.encoded_len();
                        message.events.push(v1::LeaseEvent { kind: Kind::Present.into(), lease: Some(lease) });
                        if bytes > MESSAGE_BYTES {
                            bytes = 0;
                            yield std::mem::take(&mut message);
                        }
                    }
                    yield v1::WatchLeasesResponse { resume_token: token(number), ..message };
                    next = Some(number);
                    is_first = false;
                    continue;
                };

                let mut events = Vec::new();
                let mut bytes = 0;
                for (happening, lease) in &missed {
                    if bytes > MESSAGE_BYTES {
                        break;
                    }
                    number += 1;
                    if is_wanted(lease, &asked.owner, &asked.labels) {
                        bytes += events.push_mut(self.event(happening, lease)).encoded_len();
                    }
                }
                next = Some(number);
                // The first message tells the caller that it has resumed, even if nothing has happened.
                if std::mem::take(&mut is_first) || !events.is_empty() {
                    yield v1::WatchLeasesResponse { events, snapshot: false, resume_token: token(number) };
                }
                if missed.is_empty() {
                    let changed = self.stop.run_until_cancelled(journal.changed()).await;
                    changed.and_then(Result::ok).ok_or_else(outage::stopping)?;
                }
            }
        }
    }

    fn event(&self, happening: &Happening, lease: &Lease) -> v1::LeaseEvent {
        let listed = || view::listed(&self.platform, &self.coordinator.snapshot(), lease, 0, self.coordinator.time());
        let (kind, lease) = match happening {
            Happening::Granted => (Kind::Granted, listed()),
            Happening::Notice => (Kind::Notice, listed()),
            Happening::Ended(ending) => {
                (Kind::Ended, view::ended(&self.platform, lease, &Ending { private_message: None, ..ending.clone() }))
            }
        };
        v1::LeaseEvent { kind: kind.into(), lease: Some(lease) }
    }

    /// The lease as it is, then at each change of its notice, and at last its end.
    pub(super) fn follow_as_guest(
        self: Arc<Self>,
        mut lease: Arc<Lease>,
    ) -> impl Stream<Item = Result<LeaseUpdate, Status>> {
        let mut revisions = self.coordinator.revisions();
        async_stream::try_stream! {
            let mut told = None;
            loop {
                let machine = self.coordinator.snapshot();
                let Ok(latest) = machine.live_lease(lease.id) else {
                    let ending = machine.ending_of(lease.id).cloned().unwrap_or_else(|| Ending::new(Cause::Released, "released"));
                    yield LeaseUpdate { lease, queue_position: 0, ending: Some(ending) };
                    break;
                };
                lease = latest.clone();
                if told.replace(lease.notice()) != Some(lease.notice()) {
                    yield LeaseUpdate { lease: lease.clone(), queue_position: 0, ending: None };
                }
                let _changed_or_lagged = self.stop.run_until_cancelled(revisions.recv()).await.ok_or_else(outage::stopping)?;
            }
        }
    }
}
