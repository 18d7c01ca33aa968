//! Keeps track of which chips are open, without making a grant wait for a scan of `/proc`.
//!
//! There are three kinds of evidence. inotify gives a hint the moment a node is opened or closed, which makes the chip
//! count as open until it has been looked at. A census of `/proc` looks, and names the holders. A trial open of a VFIO
//! node settles the matter by itself, since that refuses to open while held. Censuses and trials can block, so they run
//! on other threads.

mod chip;

use std::{future::pending, io, path::Path, sync::Arc, time::Duration};

use nix::sys::inotify::{AddWatchFlags as Mask, InitFlags, Inotify};
use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until, timeout_at},
};
use tpud_core::{lease::Observation, topology::Shape};

use self::chip::{Answer, Certainty, Chip, Trial};
use super::{
    holders::{self, Census, Depth},
    node::Node,
    readiness::Readiness,
};
use crate::blocking::Worker;

/// Where hints can be missed, the pause between routine looks doubles from the first of these up to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// On a crowded host it grows further, so that looking takes no more than this share of a core.
const CORE_SHARE: u32 = 500;
/// A census that takes longer than this has been waiting for something, and not working.
const LONGEST_REST: Duration = Duration::from_millis(500);

/// What there is to watch of one chip.
pub struct Subject {
    /// Or why it is unavailable.
    pub nodes: Result<Vec<Node>, String>,
    pub driver_index: usize,
    /// Its nodes as the host names them, whatever the sysroot.
    pub host_paths: Arc<[String]>,
    pub pair_shape: Option<Shape>,
}

/// What there is to watch now, if chips can come and go. It reads only what the kernel has in memory.
pub type LookAtTheBus = Box<dyn Fn() -> Option<Vec<Subject>> + Send + Sync>;

/// What comes back from another thread.
enum Finding {
    Census(Census),
    Trial { index: usize, answers: Vec<Answer> },
}

pub struct ChipWatch {
    /// By index.
    chips: Vec<Chip>,
    look_at_the_bus: LookAtTheBus,
    hints: Option<(Readiness, Inotify)>,
    census_taker: Worker,
    /// Only that thread locks it.
    census_memory: Arc<Mutex<holders::Memory>>,
    census_began: Option<Instant>,
    report: mpsc::UnboundedSender<Finding>,
    findings: mpsc::UnboundedReceiver<Finding>,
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
    pub async fn start(subjects: Vec<Subject>, look_at_the_bus: LookAtTheBus) -> Self {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).map_err(io::Error::from);
        let hints = inotify.and_then(|inotify| Ok((Readiness::of(&inotify)?, inotify)));
        let (report, findings) = mpsc::unbounded_channel();
        let mut this = Self {
            chips: subjects.into_iter().map(Chip::new).collect(),
            look_at_the_bus,
            hints: hints.inspect_err(|error| tracing::warn!(%error, "no inotify; chips will be polled")).ok(),
            census_taker: Worker::new("tpud-census"),
            census_memory: Arc::default(),
            census_began: None,
            report,
            findings,
            blind_spot: None,
            rest_until: Instant::now(),
            is_awaited: false,
            routine_at: None,
            pause: LONGEST_PAUSE,
        };
        this.attach();
        this.begin_census();
        if this.census_began.is_some()
            && let Some(finding) = this.findings.recv().await
        {
            this.take(finding);
        }
        this
    }

    /// Returns when `look` may have something new to say.
    pub async fn changed(&mut self) {
        let census_due = if self.wants_census() { Some(self.rest_until) } else { self.routine_at };
        let due = census_due.filter(|_| self.census_began.is_none()).into_iter().chain(self.trials_due()).min();
        let hinted = async {
            match &self.hints {
                Some((readiness, _)) => readiness.next().await,
                None => pending().await,
            }
        };
        tokio::select! {
            () = hinted => {}
            () = async { sleep_until(due.unwrap_or_else(Instant::now)).await }, if due.is_some() => {}
            Some(finding) = self.findings.recv() => self.take(finding),
        }
    }

    /// Brings the observations up to date. It never blocks, and it may begin trials: before a grant, of every idle chip.
    /// Grant nothing while it [is trying](Self::is_trying).
    pub fn look(&mut self, is_in_use: impl Fn(usize) -> bool, before_grant: bool) {
        self.gather();
        let now = Instant::now();
        let is_routine = self.routine_at.take_if(|due| *due <= now).is_some();
        if is_routine {
            self.attach();
        }

        for (index, chip) in self.chips.iter_mut().enumerate() {
            let is_given_back = std::mem::replace(&mut chip.is_in_use, is_in_use(index)) && !chip.is_in_use;
            if is_given_back && chip.can_change_unseen() {
                chip.doubt();
                self.pause = FIRST_PAUSE;
            }
            self.is_awaited |= is_given_back && chip.certainty == Certainty::Doubtful;
            if before_grant || is_routine {
                chip.want_trial();
            }
            if let Some(nodes) = chip.begin_trial(now) {
                let (report, count) = (self.report.clone(), nodes.len());
                let open = |node: &Node| node.refuses_to_open().map_err(|error| error.kind());
                let trial = move || report.send(Finding::Trial { index, answers: nodes.iter().map(open).collect() });
                if let Err(error) = chip.opener.run(trial) {
                    chip.end_trial(&vec![Err(error.kind()); count]);
                }
            }
        }

        let is_wanted = self.wants_census() && (self.is_awaited || self.rest_until <= now);
        if self.census_began.is_none() && (is_wanted || is_routine) {
            self.begin_census();
        }
    }

    pub fn nodes_of(&self, index: usize) -> impl Iterator<Item = &Path> {
        self.chips[index].nodes.iter().map(|it| &*it.node.path)
    }

    pub fn is_trying(&self) -> bool {
        self.trials_due().is_some()
    }

    /// Waits until each trial has ended or is overdue, and returns whether there was any. Safe to cancel and call again.
    pub async fn finish_trials(&mut self) -> bool {
        let was_trying = self.is_trying();
        while let Some(due) = self.trials_due() {
            if let Ok(Some(finding)) = timeout_at(due, self.findings.recv()).await {
                self.take(finding);
            }
            self.gather();
        }
        was_trying
    }

    /// By chip index, from the evidence that there is already.
    pub fn observations(&self) -> Vec<Observation> {
        let gaps: Vec<_> =
            self.chips.iter().filter(|chip| chip.has_left_a_gap()).map(|chip| chip.driver_index).collect();
        let observe = |(index, chip): (usize, &Chip)| {
            let driver_index = chip.driver_index - gaps.iter().filter(|&&gap| gap < chip.driver_index).count();
            Observation {
                driver_index: (driver_index != index).then_some(driver_index),
                nodes: chip.host_paths.clone(),
                pair_shape: chip.pair_shape,
                is_hidden: chip.is_hidden(),
                ..chip.observation(self.blind_spot)
            }
        };
        self.chips.iter().enumerate().map(observe).collect()
    }

    /// A trial that is under way may yet make one needless.
    fn wants_census(&self) -> bool {
        self.chips.iter().any(|chip| chip.certainty == Certainty::Doubtful && !matches!(chip.trial, Trial::Running(_)))
    }

    fn trials_due(&self) -> Option<Instant> {
        self.chips.iter().filter_map(|chip| if let Trial::Running(due) = chip.trial { Some(due) } else { None }).min()
    }

    /// Takes in whatever evidence has come.
    fn gather(&mut self) {
        while let Ok(finding) = self.findings.try_recv() {
            self.take(finding);
        }
        self.read_hints();
        for chip in &mut self.chips {
            if matches!(chip.trial, Trial::Running(due) if due <= Instant::now()) {
                chip.trial = Trial::Overdue;
            }
        }
    }

    fn take(&mut self, finding: Finding) {
        match finding {
            Finding::Census(census) => self.take_census(census),
            Finding::Trial { index, answers } => {
                // Those that the trial has made are there by now.
                self.read_hints();
                self.chips[index].end_trial(&answers);
            }
        }
    }

    /// Finds each node afresh, and asks for hints about it and about the folder that it may vanish from. Neither opens
    /// the node, and `/dev` is in memory.
    fn attach(&mut self) {
        let add = |path: &Path, mask| self.hints.as_ref()?.1.add_watch(path, mask).ok();
        for chip in &mut self.chips {
            let mut is_another = false;
            for it in &mut chip.nodes {
                it.node.path.parent().and_then(|folder| add(folder, Mask::IN_CREATE | Mask::IN_DELETE | Mask::IN_MOVE));
                it.hints = add(&it.node.path, Mask::IN_OPEN | Mask::IN_CLOSE | Mask::IN_ATTRIB);
                let identity = it.node.identity().map_err(|error| error.kind());
                it.was_found |= identity.is_ok();
                if std::mem::replace(&mut it.identity, identity) != identity {
                    it.was_opened = false;
                    is_another = true;
                }
            }
            if is_another {
                chip.is_busy = None;
                chip.doubt();
            }
        }
    }

    fn read_hints(&mut self) {
        let mut nodes_changed = false;
        while let Some(Ok(events)) = self.hints.as_ref().map(|(_, inotify)| inotify.read_events()) {
            for event in events {
                let is_lost = event.mask.contains(Mask::IN_Q_OVERFLOW);
                let is_use = event.mask.intersects(Mask::IN_OPEN | Mask::IN_CLOSE);
                nodes_changed |= !is_use;
                for chip in &mut self.chips {
                    for node in 0..chip.nodes.len() {
                        let is_about_it = is_lost || (is_use && chip.nodes[node].hints == Some(event.wd));
                        // A job that closes its chip is about to release it, and one census can serve for both.
                        if is_about_it && chip.is_in_use && chip.certainty != Certainty::Doubtful {
                            self.rest_until = self.rest_until.max(Instant::now() + FIRST_PAUSE);
                        }
                        if is_about_it && chip.take_hint(node, event.mask.contains(Mask::IN_OPEN)) {
                            self.pause = FIRST_PAUSE;
                        }
                    }
                }
            }
        }
        if nodes_changed {
            for (chip, subject) in self.chips.iter_mut().zip((self.look_at_the_bus)().unwrap_or_default()) {
                chip.take_up(subject);
            }
            self.attach();
        }
    }

    fn begin_census(&mut self) {
        let nodes =
            |chip: &Chip| chip.nodes.iter().filter(|_| !chip.is_known_closed()).map(|it| it.node.clone()).collect();
        let (chips, report): (Vec<_>, _) = (self.chips.iter().map(nodes).collect(), self.report.clone());
        let depth = if std::mem::take(&mut self.is_awaited) { Depth::Quick } else { Depth::Thorough };
        let memory = self.census_memory.clone();
        let take = move || report.send(Finding::Census(holders::census(&chips, depth, &mut memory.lock())));
        if let Err(error) = self.census_taker.run(take) {
            tracing::warn!(%error, "cannot look for the chips' holders");
            self.rest_until = Instant::now() + LONGEST_PAUSE;
            return;
        }
        self.census_began = Some(Instant::now());
        // One whose trial is under way may turn out to be busy, and so to need a census that looks for its holder.
        for chip in self.chips.iter_mut().filter(|chip| !matches!(chip.trial, Trial::Running(_))) {
            if chip.certainty == Certainty::Doubtful {
                chip.certainty = Certainty::InCensus;
            }
        }
    }

    fn take_census(&mut self, census: Census) {
        let took = self.census_began.take().map(|began| began.elapsed()).unwrap_or_default().min(LONGEST_REST);
        self.blind_spot = census.blind_spot;
        for ((chip, found), is_owned) in self.chips.iter_mut().zip(census.holders).zip(census.is_owned) {
            if chip.certainty == Certainty::InCensus {
                chip.certainty = Certainty::Settled;
            }
            chip.holders
                .retain(|known| census.unread.contains(&known.pid) && found.iter().all(|it| it.pid != known.pid));
            chip.holders.extend(found);
            chip.is_owned = is_owned;
            if chip.is_known_closed() {
                chip.holders.clear();
            }
        }
        self.rest_until = Instant::now() + took;
        let is_needed =
            self.chips.iter().any(|chip| chip.can_change_unseen() || chip.is_owned || !chip.holders.is_empty());
        self.routine_at = is_needed.then(|| self.rest_until + self.pause);
        self.pause = (self.pause * 2).min(LONGEST_PAUSE.max(took * CORE_SHARE));
    }
}
