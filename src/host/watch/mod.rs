//! Keeps track of which chips are open, without making a grant wait for a scan of `/proc`.
//!
//! There are three kinds of evidence. inotify gives a hint the moment a node is opened or closed, which makes the chip
//! count as open until it has been looked at. A census of `/proc`, taken on another thread, looks and names the
//! holders. A VFIO node settles the matter by itself, since it refuses to open while held.

mod chip;

use std::{future::pending, io, path::Path, sync::Arc, time::Duration};

use futures_util::FutureExt;
use nix::sys::inotify::{AddWatchFlags as Mask, InitFlags, Inotify};
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep_until},
};

use self::chip::{Chip, WatchedNode};
use super::{
    holders::{self, Census},
    node::Node,
    readiness::Readiness,
};
use crate::lease::Observation;

/// Where hints can be missed, the pause between routine looks doubles from the first of these up to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// On a crowded host it grows further, so that looking takes no more than this share of a core.
const CORE_SHARE: u32 = 500;

/// A chip's nodes, or why it is unavailable.
pub type Subject = Result<Vec<Node>, String>;

pub struct ChipWatch {
    /// By index.
    chips: Vec<Chip>,
    hints: Option<(Readiness, Inotify)>,
    census: Option<(Instant, JoinHandle<Census>)>,
    blind_spot: Option<&'static str>,
    /// A process that opens and closes a node in a loop must not keep a core busy.
    rest_until: Instant,
    /// A lease has ended and its chips wait for the next census, so there is no rest before it.
    is_awaited: bool,
    routine_at: Option<Instant>,
    pause: Duration,
}

impl ChipWatch {
    /// Returns after a first census, since no hint tells of a process that opened a chip earlier.
    pub async fn start(subjects: Vec<Subject>) -> Self {
        let watched =
            |node| WatchedNode { node, identity: Err(io::ErrorKind::NotFound), hints: None, was_opened: false };
        let chips = subjects.into_iter().map(|subject| match subject {
            Ok(nodes) => Chip { nodes: nodes.into_iter().map(watched).collect(), ..Chip::default() },
            Err(fault) => Chip { fault: Some(Arc::from(fault)), ..Chip::default() },
        });
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).map_err(io::Error::from);
        let hints = inotify.and_then(|inotify| Ok((Readiness::of(&inotify)?, inotify)));
        let mut this = Self {
            chips: chips.collect(),
            hints: hints.inspect_err(|error| tracing::warn!(%error, "no inotify; chips will be polled")).ok(),
            census: None,
            blind_spot: None,
            rest_until: Instant::now(),
            is_awaited: false,
            routine_at: None,
            pause: LONGEST_PAUSE,
        };
        this.attach();
        this.begin_census();
        this.finish_census().await;
        this
    }

    /// Returns when `look` may have something new to say.
    pub async fn stirred(&mut self) {
        let is_wanted = self.chips.iter().any(|chip| chip.needs_census);
        let due = if is_wanted { Some(self.rest_until) } else { self.routine_at };
        let (hints, census) = (&self.hints, &mut self.census);
        let hinted = async {
            match hints {
                Some((readiness, _)) => readiness.next().await,
                None => pending().await,
            }
        };
        let finished = tokio::select! {
            () = hinted => return,
            () = async { sleep_until(due.unwrap_or_else(Instant::now)).await }, if due.is_some() && census.is_none() => return,
            finished = async { match census { Some((_, running)) => running.await, None => pending().await } } => finished,
        };
        self.take_census(finished.expect("a census does not panic"));
    }

    /// What has changed, by chip index. It never blocks. `before_grant` leaves out no evidence that is quick to get.
    pub fn look(&mut self, is_in_use: impl Fn(usize) -> bool, before_grant: bool) -> Vec<(usize, Observation)> {
        self.finish_census().now_or_never();
        self.read_hints(&[]);
        let now = Instant::now();
        let is_routine = self.routine_at.take_if(|due| *due <= now).is_some();
        if is_routine {
            self.attach();
        }

        let mut opened_by_us = Vec::new();
        for (index, chip) in self.chips.iter_mut().enumerate() {
            let was_in_use = std::mem::replace(&mut chip.is_in_use, is_in_use(index));
            if was_in_use && !chip.is_in_use && chip.can_change_unseen() {
                (chip.needs_census, self.pause) = (true, FIRST_PAUSE);
            }
            if (before_grant || is_routine || chip.needs_census) && chip.try_opening() {
                opened_by_us.push(index);
            }
            self.is_awaited |= was_in_use && !chip.is_in_use && chip.needs_census;
        }
        if !opened_by_us.is_empty() {
            self.read_hints(&opened_by_us);
        }

        let is_wanted = self.chips.iter().any(|chip| chip.needs_census) && (self.is_awaited || self.rest_until <= now);
        if self.census.is_none() && (is_wanted || is_routine) {
            self.begin_census();
        }
        self.changes()
    }

    /// As `look`, from the evidence that there is already.
    pub fn changes(&mut self) -> Vec<(usize, Observation)> {
        let changed = self.chips.iter_mut().enumerate().filter_map(|(index, chip)| {
            let seen = chip.observation(self.blind_spot);
            (seen != chip.reported).then(|| {
                chip.reported = seen.clone();
                (index, seen)
            })
        });
        changed.collect()
    }

    /// All that `look` has said so far, by chip index.
    pub fn reported(&self) -> Vec<Observation> {
        self.chips.iter().map(|chip| chip.reported.clone()).collect()
    }

    /// Finds each node afresh, and asks for hints about it and about the folder that it may vanish from.
    fn attach(&mut self) {
        let add = |path: &Path, mask| self.hints.as_ref()?.1.add_watch(path, mask).ok();
        for chip in &mut self.chips {
            for it in &mut chip.nodes {
                it.node.path.parent().and_then(|folder| add(folder, Mask::IN_CREATE | Mask::IN_DELETE | Mask::IN_MOVE));
                it.hints = add(&it.node.path, Mask::IN_OPEN | Mask::IN_CLOSE | Mask::IN_ATTRIB);
                let identity = it.node.identity().map_err(|error| error.kind());
                if std::mem::replace(&mut it.identity, identity) != identity {
                    (it.was_opened, chip.needs_census, chip.is_busy) = (false, true, None);
                }
            }
        }
    }

    fn read_hints(&mut self, ignored_chips: &[usize]) {
        let mut nodes_changed = false;
        while let Some(Ok(events)) = self.hints.as_ref().map(|(_, inotify)| inotify.read_events()) {
            for event in events {
                let is_lost = event.mask.contains(Mask::IN_Q_OVERFLOW);
                let is_use = event.mask.intersects(Mask::IN_OPEN | Mask::IN_CLOSE);
                nodes_changed |= !is_use;
                let chips = self.chips.iter_mut().enumerate().filter(|(index, _)| !ignored_chips.contains(index));
                for (_, chip) in chips {
                    for node in chip.nodes.iter_mut().filter(|node| is_lost || (is_use && node.hints == Some(event.wd)))
                    {
                        node.was_opened = event.mask.contains(Mask::IN_OPEN);
                        // A job that closes its chip is about to release it, and one census can serve for both.
                        if chip.is_in_use && !chip.needs_census {
                            self.rest_until = self.rest_until.max(Instant::now() + FIRST_PAUSE);
                        }
                        (chip.needs_census, self.pause) = (true, FIRST_PAUSE);
                    }
                }
            }
        }
        if nodes_changed {
            self.attach();
        }
    }

    fn begin_census(&mut self) {
        self.is_awaited = false;
        let mut chips = Vec::new();
        for chip in &mut self.chips {
            chip.awaits_census = std::mem::take(&mut chip.needs_census);
            // One that VFIO has just shown to be closed has no holder to find.
            let is_closed = chip.is_busy == Some(Ok(false)) && !chip.is_in_use;
            chips.push(chip.nodes.iter().filter(|_| !is_closed).map(|it| it.node.clone()).collect());
        }
        self.census = Some((Instant::now(), tokio::task::spawn_blocking(move || holders::census(&chips))));
    }

    async fn finish_census(&mut self) {
        if let Some((_, running)) = &mut self.census {
            let census = running.await.expect("a census does not panic");
            self.take_census(census);
        }
    }

    fn take_census(&mut self, census: Census) {
        let took = self.census.take().map(|(began, _)| began.elapsed()).unwrap_or_default();
        self.blind_spot = census.blind_spot;
        for (chip, holders) in self.chips.iter_mut().zip(census.holders) {
            let is_closed = chip.is_busy == Some(Ok(false)) && !chip.is_in_use;
            (chip.awaits_census, chip.holders) = (false, if is_closed { Vec::new() } else { holders });
        }
        self.rest_until = Instant::now() + took;
        let is_needed = self.chips.iter().any(|chip| chip.can_change_unseen() || !chip.holders.is_empty());
        self.routine_at = is_needed.then(|| self.rest_until + self.pause);
        self.pause = (self.pause * 2).min(LONGEST_PAUSE.max(took * CORE_SHARE));
    }
}
