//! The one task that owns the leases.
//!
//! It takes whatever commands have queued up, applies them to the state machine, commits their records as one group,
//! publishes a snapshot, runs their effects and only then replies. Nobody else changes anything, and no caller can
//! cancel it halfway. Renewals need no storing and grant nothing, so they go ahead of all the rest.
//!
//! Its thread may be the daemon's only one. Nothing on that thread may block but the store; see [`crate::blocking`].

mod agents;
mod effects;
mod followers;
mod handle;
mod journal;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

pub use agents::{Agents, Forwarder};
pub use followers::{Follower, LeaseUpdate};
pub use handle::{Coordinator, Snapshot};
pub use journal::{Happening, Journal};
use tokio::{
    sync::{broadcast, mpsc, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;
use tpud_api::error::{Error, Result};
use tpud_core::lease::{Effect, Ending, Event, Grid, Hosts, Lease, Machine, Outbox, Policy, Record, Seat, Time};

use self::{
    followers::{Followers, HangUp},
    handle::{Command, Outcome},
};
use crate::{metrics::Metrics, platform::Platform, store::Store};

const LARGEST_GROUP: usize = 512;
const RETRY_COMMIT_AFTER: Duration = Duration::from_secs(1);
/// While any deadline is set the coordinator looks at the clock this often. Waking this much later than it meant to
/// shows that the daemon was paused.
const HEARTBEAT: Duration = Duration::from_secs(2);
/// Waiters hear their new places after this long, plus a little for each: a long queue must not take all our time.
const ANNOUNCE_AFTER: Duration = Duration::from_millis(20);
const ANNOUNCE_AFTER_EACH: Duration = Duration::from_micros(500);
/// A commit that takes longer than this is not counted against holders' time.
const SLOW_COMMIT: Duration = Duration::from_millis(20);
/// A busy daemon logs its grants and ends in batches, which costs far less than waking the log's thread for each.
const LOG_EVERY: Duration = Duration::from_millis(5);
const REVISIONS_KEPT: usize = 64;

pub fn new_machine(platform: &Platform, policy: Policy) -> Machine {
    // Counting from the clock keeps a poller from mistaking a restarted daemon's revision for one it knows.
    let first_revision = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
    let hosts = match &platform.members {
        Some(members) => Hosts::Slice(members.names.clone()),
        None => Hosts::Alone(platform.rank_of(platform.topology.local_host())),
    };
    Machine::new(Grid::new(&platform.topology), platform.reach(), hosts, policy, first_revision)
}

pub struct Task {
    machine: Machine,
    store: Store,
    platform: Arc<Platform>,
    agents: Box<dyn Agents>,
    metrics: Arc<Metrics>,
    handle: Coordinator,
    commands: mpsc::UnboundedReceiver<Command>,
    snapshots: watch::Sender<Snapshot>,
    followers: Followers,
    /// Facts whose commit failed. They go ahead of every later group, in order.
    deferred: Vec<Command>,
    /// Grants and ends, which are logged once their replies are on the way.
    unlogged: Vec<Effect>,
    log_at: Time,
    retry_at: Option<Time>,
    announce_at: Option<Time>,
}

impl Task {
    pub fn new(
        machine: Machine,
        store: Store,
        platform: Arc<Platform>,
        agents: Box<dyn Agents>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let (sender, commands) = mpsc::unbounded_channel();
        let snapshots = watch::Sender::new(Arc::new(machine.clone()));
        let revisions = broadcast::Sender::new(REVISIONS_KEPT);
        let handle = Coordinator {
            commands: sender,
            snapshots: snapshots.subscribe(),
            revisions,
            started: Instant::now(),
            history: Some(store.history.clone()),
            journal: Default::default(),
            term: machine.revision(),
        };
        Self {
            machine,
            store,
            platform,
            agents,
            metrics,
            handle,
            commands,
            snapshots,
            followers: Followers::default(),
            deferred: Vec::new(),
            unlogged: Vec::new(),
            log_at: Time::ZERO,
            retry_at: None,
            announce_at: None,
        }
    }

    pub fn handle(&self) -> Coordinator {
        self.handle.clone()
    }

    /// `first_view` is that of an agent that is called directly.
    pub async fn restore(&mut self, records: Vec<Record>, boot_id: &str, first_view: Option<Event>) -> Result<()> {
        let (now, mut out) = (self.handle.now(), Outbox::default());
        first_view.map(|view| self.machine.apply(now, &view, &mut out)).transpose()?;
        self.machine.restore(now, records, boot_id, &mut out);
        self.commit(&out.records).await?;
        self.conclude(Vec::new(), Vec::new(), out);
        // So that nobody is shown a hosted lease that has gone with the last daemon.
        let facts = self.look(false);
        self.process(facts).await;
        Ok(())
    }

    pub async fn run(mut self, stop: CancellationToken) {
        let alarm = tokio::time::sleep(Duration::ZERO);
        let stopped = stop.cancelled();
        tokio::pin!(alarm, stopped);
        let mut is_alarm_set = true;
        let mut has_only_renewed = false;
        loop {
            if !self.unlogged.is_empty() && self.log_at <= self.handle.time() {
                tokio::task::yield_now().await;
                self.log_grants_and_ends();
                self.log_at = self.handle.time() + LOG_EVERY;
            }
            // A lease that has just ended may have chips to look at. A renewal changes nothing for the agent.
            let facts = if has_only_renewed { Vec::new() } else { self.look(false) };
            let mut commands = Vec::new();
            tokio::select! {
                biased;
                () = &mut stopped => break,
                () = std::future::ready(()), if !facts.is_empty() || self.store.is_lost() => {}
                () = &mut alarm, if is_alarm_set => {
                    is_alarm_set = false;
                    // Whoever has spoken in time is heard before any deadline counts.
                    commands.extend(std::iter::from_fn(|| self.commands.try_recv().ok()));
                    if alarm.deadline().elapsed() > HEARTBEAT {
                        commands.insert(0, Command::fact(Event::Resumed));
                    }
                    commands.push(Command::fact(Event::Tick));
                }
                _ = self.commands.recv_many(&mut commands, LARGEST_GROUP) => {}
                () = self.agents.changed() => {}
            }
            has_only_renewed = !commands.is_empty() && commands.iter().all(|it| matches!(it.event, Event::Renew(_)));
            self.serve_renewals(&mut commands);
            if !facts.is_empty() || !commands.is_empty() {
                let group = self.after_a_look(facts, commands).await;
                // Whoever awaits a reply is then told to try again, and the next leader knows what has been stored.
                if !self.store.is_lost() {
                    self.process(group).await;
                }
            }
            if self.store.is_lost() {
                break;
            }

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
        self.log_grants_and_ends();
        self.store.close();
    }

    /// Takes the renewals out of these commands, and answers them.
    fn serve_renewals(&mut self, commands: &mut Vec<Command>) {
        let renewals: Vec<_> = commands.extract_if(.., |command| matches!(command.event, Event::Renew(_))).collect();
        if !renewals.is_empty() && !self.store.is_lost() {
            let (now, mut out) = (self.handle.now(), Outbox::default());
            let outcomes = renewals.iter().map(|renewal| self.machine.apply(now, &renewal.event, &mut out)).collect();
            self.conclude(renewals, outcomes, out);
        }
    }

    /// The group to apply: whatever has happened to the chips by now counts before any request does.
    async fn after_a_look(&mut self, mut facts: Vec<Command>, mut commands: Vec<Command>) -> Vec<Command> {
        facts.extend(self.look(true));
        loop {
            let mut later = Vec::new();
            tokio::select! {
                biased;
                must_look = self.agents.finish_looking() => match must_look {
                    true => facts.extend(self.look(false)),
                    false => break,
                },
                _ = self.commands.recv_many(&mut later, LARGEST_GROUP) => self.serve_renewals(&mut later),
            }
            commands.append(&mut later);
        }
        facts.append(&mut commands);
        facts
    }

    fn look(&mut self, before_grant: bool) -> Vec<Command> {
        self.agents.look(before_grant).into_iter().map(Command::fact).collect()
    }

    fn next_alarm(&self) -> Option<Instant> {
        let now = self.handle.time();
        let log_at = (!self.unlogged.is_empty()).then_some(self.log_at);
        let due =
            [self.retry_at.or(self.machine.next_deadline()), self.announce_at, log_at].into_iter().flatten().min()?;
        Some(self.handle.started + due.clamp(now, now + HEARTBEAT))
    }

    async fn process(&mut self, mut group: Vec<Command>) {
        group.iter().for_each(|command| self.log_strays(&command.event));
        group.splice(..0, self.deferred.drain(..));
        let (now, mut out) = (self.handle.now(), Outbox::default());
        let outcomes = group.iter().map(|command| self.machine.apply(now, &command.event, &mut out)).collect();
        let is_in_place = self.store.commits_in_place(&out.records);
        match self.commit(&out.records).await {
            Ok(took) => {
                if took > SLOW_COMMIT {
                    self.excuse(took, is_in_place, &out.effects);
                }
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

    /// Returns how long it took.
    async fn commit(&mut self, records: &[Record]) -> Result<Duration> {
        if records.is_empty() {
            return Ok(Duration::ZERO);
        }
        let took = self.store.commit(records).await.inspect_err(|_| _ = self.metrics.commit_failures.inc())?;
        self.metrics.committed(took);
        Ok(took)
    }

    /// Gives back the time that a slow commit has cost: to all if it held up the thread that reads their renewals, and
    /// otherwise to those who have yet to hear of their grants.
    fn excuse(&mut self, took: Duration, has_held_up_everyone: bool, effects: &[Effect]) {
        let renewal = |effect: &Effect| match effect {
            Effect::Granted { lease, .. } => Some(Event::Renew(lease.id)),
            _ => None,
        };
        let events = match has_held_up_everyone {
            true => vec![Event::Stalled(took)],
            false => effects.iter().filter_map(renewal).collect(),
        };
        for event in events {
            // A lease from Hold refuses a renewal, and needs none.
            let _ = self.machine.apply(self.handle.now(), &event, &mut Outbox::default());
        }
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
            kept.reassigned.append(&mut out.reassigned);
            outcome
        });
        let outcomes = outcomes.collect();
        self.conclude(requests, outcomes, kept);
    }

    /// Lets everyone know: readers first, so that whoever has a reply finds its change in the snapshot.
    fn conclude(&mut self, group: Vec<Command>, outcomes: Vec<Result<Option<Arc<Lease>>>>, out: Outbox) {
        let snapshot = Arc::new(self.machine.clone());
        for effect in &out.effects {
            if let &Effect::Welcome { host, session } = effect {
                self.agents.welcome(host, session);
            }
        }
        // Before anyone can hear of a grant, since a guarded chip is opened to its holder here.
        for host in out.reassigned {
            self.agents.assign(host, &|| self.machine.assignment(host));
        }
        let mut is_new_revision = false;
        self.handle.journal.send_if_modified(|journal| {
            is_new_revision = self.snapshots.send_replace(snapshot.clone()).revision() != snapshot.revision();
            journal.record(&snapshot, &out.effects)
        });
        if is_new_revision {
            let waiters = snapshot.waiter_count() as u32;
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
                Event::Join { host, rank, .. } => Some(Some(Seat { host, job: rank.job })),
                Event::Attach { rank, .. } => Some(rank.map(|(host, rank)| Seat { host, job: rank.job })),
                _ => None,
            };
            let outcome = outcome.map(|lease| {
                let follower = lease.as_ref().zip(attaches_as).map(|(lease, seat)| {
                    let hang_up = HangUp { commands: self.handle.commands.clone(), seat, forwarder };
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
