//! Calls that are attached to a lease, and what they are told.

use std::{collections::HashMap, sync::Arc};

use tokio::sync::{mpsc, watch};
use tonic::Status;
use tpud_core::lease::{Ending, Event, Lease, LeaseId, Machine, Phase, Scope, Seat};

use super::{Forwarder, handle::Command};
use crate::{convert, outage};

const FRONT_OF_QUEUE: usize = 16;

#[derive(Clone)]
pub struct LeaseUpdate {
    pub lease: Arc<Lease>,
    pub queue_position: usize,
    /// Set in the last update. `lease` is then as it was just before.
    pub ending: Option<Ending>,
}

/// Dropping it is a hang-up.
pub struct Follower {
    id: LeaseId,
    updates: watch::Receiver<LeaseUpdate>,
    hang_up: Option<HangUp>,
}

pub(super) struct HangUp {
    pub commands: mpsc::UnboundedSender<Command>,
    pub seat: Option<Seat>,
    pub forwarder: Option<Arc<dyn Forwarder>>,
}

impl Follower {
    /// The first update at once, and after that each change. A slow reader skips to the latest.
    pub async fn next(&mut self) -> Result<LeaseUpdate, Status> {
        self.updates.changed().await.map_err(|_| outage::stopping())?;
        Ok(self.updates.borrow_and_update().clone())
    }

    pub async fn granted(&mut self) -> Result<Arc<Lease>, Status> {
        self.until(|lease| lease.phase == Phase::Active).await
    }

    pub async fn until(&mut self, is_wanted: impl Fn(&Lease) -> bool) -> Result<Arc<Lease>, Status> {
        loop {
            match self.next().await? {
                LeaseUpdate { ending: Some(ending), .. } => return Err(convert::lease::refusal(&ending).into()),
                LeaseUpdate { lease, .. } if is_wanted(&lease) => return Ok(lease),
                _ => {}
            }
        }
    }

    /// The caller has what it came for, and is not hanging up.
    pub fn finish(mut self) {
        self.hang_up = None;
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        let Some(HangUp { commands, seat, forwarder }) = self.hang_up.take() else { return };
        let (hung_up, stranded) = (Event::Detach(self.id, seat), Event::Stranded(self.id, seat));
        let is_over = self.updates.borrow().ending.is_some() || commands.is_closed();
        // A coordinator that has stopped must not hear of it: shutdown is not a hang-up.
        let tell = move |event| drop(commands.send(Command::fact(event)));
        match forwarder {
            _ if is_over => {}
            None => tell(hung_up),
            Some(forwarder) => {
                tokio::spawn(async move { tell(if forwarder.answers().await { hung_up } else { stranded }) });
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Followers {
    by_lease: HashMap<LeaseId, watch::Sender<LeaseUpdate>>,
}

/// `Acquire` stays attached only until its lease is granted.
fn has_more_to_hear(lease: &Lease) -> bool {
    lease.phase != Phase::Active || matches!(lease.request.scope, Scope::Stream { .. })
}

impl Followers {
    pub fn attach(&mut self, machine: &Machine, lease: &Arc<Lease>, hang_up: HangUp) -> Follower {
        let update = LeaseUpdate { lease: lease.clone(), queue_position: machine.queue_position(lease), ending: None };
        let mut updates = match self.by_lease.get(&lease.id) {
            Some(sender) => {
                // Those who follow it already have no news in this.
                sender.send_if_modified(|old| {
                    *old = update;
                    false
                });
                sender.subscribe()
            }
            None => {
                let (sender, updates) = watch::channel(update);
                self.by_lease.extend(has_more_to_hear(lease).then_some((lease.id, sender)));
                updates
            }
        };
        updates.mark_changed();
        Follower { id: lease.id, updates, hang_up: Some(hang_up) }
    }

    pub fn changed(&mut self, machine: &Machine, id: LeaseId) {
        if let Some(sender) = self.by_lease.get(&id)
            && let Ok(lease) = machine.live_lease(id)
        {
            sender.send_replace(LeaseUpdate {
                lease: lease.clone(),
                queue_position: machine.queue_position(lease),
                ending: None,
            });
            if !has_more_to_hear(lease) {
                self.by_lease.remove(&id);
            }
        }
    }

    pub fn ended(&mut self, lease: &Arc<Lease>, ending: &Ending) {
        if let Some(sender) = self.by_lease.remove(&lease.id) {
            sender.send_replace(LeaseUpdate { lease: lease.clone(), queue_position: 0, ending: Some(ending.clone()) });
        }
    }

    /// Those at the front hear of every change, since what is in their way may be new. The rest hear only when they
    /// have moved by a good part of their place, or a queue would cost the square of its length.
    pub fn announce_positions(&self, machine: &Machine) {
        for (waiter, position) in machine.waiters().zip(1..) {
            let Some(sender) = self.by_lease.get(&waiter.id) else { continue };
            sender.send_if_modified(|update| {
                let is_news = position <= FRONT_OF_QUEUE || position.abs_diff(update.queue_position) * 10 >= position;
                if is_news {
                    update.queue_position = position;
                }
                is_news
            });
        }
    }
}
