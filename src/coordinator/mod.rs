//! The one task that owns the leases.
//!
//! It takes whatever commands have queued up, applies them to the state machine, commits their records as one group,
//! publishes a snapshot, runs their effects and only then replies. Nobody else changes anything, and no caller can
//! cancel it halfway.

mod effects;
mod followers;
mod handle;
mod hosts;
mod local_host;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

pub use followers::{Follower, Standing};
pub use handle::{Coordinator, Snapshot};
pub use hosts::{Forwarder, Hosts};
pub use local_host::LocalHost;
use tokio::{
    sync::{broadcast, mpsc, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use self::{
    followers::{Followers, HangUp},
    handle::{Command, Outcome},
};
use crate::{
    error::{Error, Result},
    lease::{Effect, Ending, Event, Grid, Lease, Machine, Outbox, Policy, Record, Time},
    metrics::Metrics,
    platform::Platform,
    store::Store,
};

const LARGEST_GROUP: usize = 512;
const RETRY_COMMIT_AFTER: Duration = Duration::from_secs(1);
/// While any deadline is set the coordinator looks at the clock this often. Waking this much later than it meant to
/// shows that the daemon was paused.
const HEARTBEAT: Duration = Duration::from_secs(2);
/// Waiters hear their new places after this long, plus a little for each: a long queue must not take all our time.
const ANNOUNCE_AFTER: Duration = Duration::from_millis(20);
const ANNOUNCE_AFTER_EACH: Duration = Duration::from_micros(500);
const REVISIONS_KEPT: usize = 64;

pub fn new_machine(platform: &Platform, policy: Policy) -> Machine {
    // Counting from the clock keeps a poller from mistaking a restarted daemon's revision for one it knows.
    let first_revision = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
    let policy = Policy { hosts: platform.members.as_ref().map(|members| members.names.clone()), ..policy };
    Machine::new(Grid::new(&platform.topology), platform.reach(), policy, first_revision)
}

pub struct Task {
    machine: Machine,
    store: Store,
    platform: Arc<Platform>,
    hosts: Box<dyn Hosts>,
    metrics: Arc<Metrics>,
    handle: Coordinator,
    commands: mpsc::UnboundedReceiver<Command>,
    snapshots: watch::Sender<Snapshot>,
    followers: Followers,
    /// Facts whose commit failed. They go ahead of every later group, in order.
    deferred: Vec<Command>,
    /// Grants and ends, which are logged once their replies are on the way.
    unlogged: Vec<Effect>,
    retry_at: Option<Time>,
    announce_at: Option<Time>,
}

impl Task {
    pub fn new(
        machine: Machine,
        store: Store,
        platform: Arc<Platform>,
        hosts: Box<dyn Hosts>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let (sender, commands) = mpsc::unbounded_channel();
        let snapshots = watch::Sender::new(Arc::new(machine.clone()));
        let revisions = broadcast::Sender::new(REVISIONS_KEPT);
        let handle =
            Coordinator { commands: sender, snapshots: snapshots.subscribe(), revisions, started: Instant::now() };
        let (followers, deferred, unlogged, retry_at, announce_at) = Default::default();
        Self {
            machine,
            store,
            platform,
            hosts,
            metrics,
            handle,
            commands,
            snapshots,
            followers,
            deferred,
            unlogged,
            retry_at,
            announce_at,
        }
    }

    pub fn handle(&self) -> Coordinator {
        self.handle.clone()
    }

    pub async fn restore(&mut self, records: Vec<Record>, boot_id: &str) -> Result<()> {
        let (now, mut out) = (self.handle.now(), Outbox::default());
        for fact in self.hosts.look(&self.machine, false) {
            self.machine.apply(now, &fact, &mut out)?;
        }
        self.machine.restore(now, records, boot_id, &mut out);
        self.commit(&out.records).await?;
        self.conclude(Vec::new(), Vec::new(), out);
        Ok(())
    }

    pub async fn run(mut self, stop: CancellationToken) {
        let alarm = tokio::time::sleep(Duration::ZERO);
        let stopped = stop.cancelled();
        tokio::pin!(alarm, stopped);
        let mut is_alarm_set = true;
        loop {
            if !self.unlogged.is_empty() {
                tokio::task::yield_now().await;
                self.log_grants_and_ends();
            }
            // A lease that has just ended may have chips to look at.
            let mut group = self.look(false);
            tokio::select! {
                biased;
                () = &mut stopped => break,
                () = std::future::ready(()), if !group.is_empty() || self.store.is_lost() => {}
                () = &mut alarm, if is_alarm_set => {
                    is_alarm_set = false;
                    if alarm.deadline().elapsed() > HEARTBEAT {
                        group.push(Command::fact(Event::Resumed));
                    }
                    group.push(Command::fact(Event::Tick));
                }
                _ = self.commands.recv_many(&mut group, LARGEST_GROUP) => {}
                () = self.hosts.stirred() => {}
            }
            // Whatever has happened to the chips by now counts before any request does.
            let may_grant = group.iter().any(|command| !matches!(command.event, Event::Renew(_)));
            let facts = group.iter().take_while(|command| matches!(command.event, Event::Observed { .. })).count();
            group.splice(facts..facts, self.look(may_grant));
            // Whoever awaits a reply is then told to try again, and the next leader knows what has been stored.
            if self.store.is_lost() {
                break;
            }
            self.process(group).await;

            // An alarm that rings early is harmless, so it is only ever moved forward in time after it has rung.
            if let Some(due) = self.next_alarm().filter(|&due| !is_alarm_set || due < alarm.deadline()) {
                alarm.as_mut().reset(due);
                is_alarm_set = true;
            }
        }
        // The store is left as a crash would leave it, so there is just one way of coming back.
        let ends_with_us =
            |lease: &&Arc<Lease>| lease.request.hosted && lease.fence > 0 && !self.machine.spans_daemons();
        for lease in self.machine.holders().filter(ends_with_us) {
            self.followers.ended(lease, &Ending::daemon_stopped());
        }
    }

    fn look(&mut self, before_grant: bool) -> Vec<Command> {
        self.hosts.look(&self.machine, before_grant).into_iter().map(Command::fact).collect()
    }

    fn next_alarm(&self) -> Option<Instant> {
        let now = self.handle.time();
        let due = self.retry_at.or(self.machine.next_deadline()).into_iter().chain(self.announce_at).min()?;
        Some(self.handle.started + due.clamp(now, now + HEARTBEAT))
    }

    async fn process(&mut self, mut group: Vec<Command>) {
        group.iter().for_each(|command| self.log_strays(&command.event));
        group.splice(..0, self.deferred.drain(..));
        let (now, mut out) = (self.handle.now(), Outbox::default());
        let outcomes = group.iter().map(|command| self.machine.apply(now, &command.event, &mut out)).collect();
        match self.commit(&out.records).await {
            Ok(()) => {
                if self.retry_at.take().is_some() {
                    tracing::info!("state can be written again");
                }
                self.conclude(group, outcomes, out);
            }
            Err(error) if self.store.is_lost() => return tracing::warn!(%error, "a commit's outcome is not known"),
            Err(error) => self.salvage(group, &error),
        }
        if self.announce_at.take_if(|due| *due <= now.time).is_some() {
            self.followers.announce_positions(&self.machine);
        }
    }

    async fn commit(&mut self, records: &[Record]) -> Result<()> {
        if !records.is_empty() {
            let took = self.store.commit(records).await;
            self.metrics.committed(took.inspect_err(|_| _ = self.metrics.commit_failures.inc())?);
        }
        Ok(())
    }

    /// Goes back to the last commit. Requests that need no storing, renewals above all, are still served.
    fn salvage(&mut self, group: Vec<Command>, error: &Error) {
        let now = self.handle.now();
        if self.retry_at.replace(now.time + RETRY_COMMIT_AFTER).is_none() {
            tracing::error!(%error, "commit failed");
        }
        self.machine = Machine::clone(&self.snapshots.borrow());
        let (requests, mut facts): (Vec<_>, Vec<_>) = group.into_iter().partition(|command| command.reply.is_some());
        facts.dedup_by(|later, earlier| matches!((&later.event, &earlier.event), (Event::Tick, Event::Tick)));
        self.deferred = facts;

        let mut kept = Outbox::default();
        let outcomes = requests.iter().map(|command| {
            let (mut trial, mut out) = (self.machine.clone(), Outbox::default());
            let outcome = trial.apply(now, &command.event, &mut out);
            if !out.records.is_empty() {
                return Err(error.clone());
            }
            self.machine = trial;
            kept.effects.append(&mut out.effects);
            outcome
        });
        let outcomes = outcomes.collect();
        self.conclude(requests, outcomes, kept);
    }

    /// Lets everyone know: readers first, so that whoever has a reply finds its change in the snapshot.
    fn conclude(&mut self, group: Vec<Command>, outcomes: Vec<Result<Option<Arc<Lease>>>>, out: Outbox) {
        let snapshot = Arc::new(self.machine.clone());
        if self.snapshots.send_replace(snapshot.clone()).revision() != snapshot.revision() {
            let waiters = snapshot.waiters().len() as u32;
            if waiters > 0 && self.announce_at.is_none() {
                self.announce_at = Some(self.handle.time() + ANNOUNCE_AFTER + ANNOUNCE_AFTER_EACH * waiters);
            }
            // It fails only when nobody is watching.
            let _ = self.handle.revisions.send(snapshot);
        }

        // Followers attach before the effects run, or one would miss a grant or an end from later in its own group.
        let mut replies = Vec::new();
        for (Command { event, reply, forwarder }, outcome) in group.into_iter().zip(outcomes) {
            let attaches_as = match event {
                Event::Acquire { .. } => Some(None),
                Event::Join { rank, .. } => Some(Some(rank)),
                Event::Attach { rank, .. } => Some(rank),
                _ => None,
            };
            let outcome = outcome.map(|lease| {
                let follower = lease.as_ref().zip(attaches_as).map(|(lease, rank)| {
                    let hang_up = HangUp { commands: self.handle.commands.clone(), rank, forwarder };
                    self.followers.attach(&self.machine, lease, hang_up)
                });
                Outcome { lease, follower }
            });
            replies.extend(reply.map(|reply| (reply, outcome)));
        }
        out.effects.into_iter().for_each(|effect| self.run_effect(effect));
        for (reply, outcome) in replies {
            // If the caller has gone, this drops its follower, which reports the hang-up.
            let _ = reply.send(outcome);
        }
    }
}
