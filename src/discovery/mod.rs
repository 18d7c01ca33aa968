//! Works out what hardware there is, and makes platforms of it.
//!
//! Loading libtpu opens every chip. So on a host with TPU chips the daemon goes by the PCI bus and what it has been
//! told, until a probe has measured them. Elsewhere the libraries are simply asked at start-up.

pub mod assumed;
mod measurement;
mod numbering;
mod pairs;
mod probe;
mod slice;
mod subjects;

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, bail};
use itertools::Itertools;
use parking_lot::Mutex;
pub use probe::{Prober, under_lease};
pub use slice::SliceMeasurement;
use tokio::sync::{Notify, watch};
use tpud_core::{
    lease::Warnings,
    topology::{Shape, Slice},
};

use self::measurement::{Cache, Measurement};
use crate::{
    backend::{self, LibrarySource, Source, Survey},
    host::{
        self, Facilities, cloud,
        description::Description,
        environment::{Changes, Variables},
        guard::{self, Guard},
        metadata::Metadata,
        pci::Board,
        watch::ChipWatch,
    },
    platform::{Failure, Platform, Registry, search},
    store::Folder,
    takeover,
};

const TPU: &str = "tpu";

pub struct Settings {
    pub libraries: Vec<LibrarySource>,
    /// The libraries are only places where libtpu may be.
    pub searching: bool,
    pub simulate: Option<Slice>,
    pub simulates_lite_device: bool,
    pub simulated_host: Option<usize>,
    pub platform: Option<String>,
    pub pair_shape: Option<Shape>,
    pub library_timeout: Duration,
    pub sysroot: PathBuf,
    pub state_dir: PathBuf,
    /// Whether only its holder may open a chip.
    pub enforce: bool,
}

/// The TPU chips that this daemon, and no other, manages.
struct Claimed {
    board: Board,
    told: Description,
    cache: Cache,
    _locks: Vec<File>,
}

pub struct Discovery {
    pub settings: Settings,
    claimed: Option<Claimed>,
    measurement: Mutex<Measurement>,
    remeasured: Notify,
    warnings: OnceLock<watch::Receiver<Warnings>>,
}

impl Claimed {
    async fn new(
        mut board: Board,
        settings: &Settings,
        folder: &mut Folder,
        is_in_slice: bool,
    ) -> anyhow::Result<Self> {
        // Any user can lock these folders, and none can remove or replace them.
        let lock = |folder| {
            let lock = File::open(folder)?;
            takeover::lock(&lock)
                .context("another tpud already manages this host's chips; `tpud status` will show it")?;
            anyhow::Ok(lock)
        };
        let _locks = board.functions().map(lock).try_collect()?;
        numbering::keep(&mut board, folder, is_in_slice)?;
        let sysroot = settings.sysroot.clone();
        let told = tokio::task::spawn_blocking(move || Description::read(&sysroot)).await?;

        let modified = |library: &LibrarySource| fs::metadata(library.path.as_ref()?).ok()?.modified().ok();
        let libraries = settings.libraries.iter().map(|library| (library, modified(library))).collect_vec();
        // A VM can come back from a reboot on other hardware.
        let circumstances = format!("{:?}", (env!("CARGO_PKG_VERSION"), host::boot_id()?, &board, &told, libraries));
        Ok(Self { board, told, cache: Cache { path: settings.state_dir.join("topology.json"), circumstances }, _locks })
    }
}

impl Discovery {
    pub async fn new(settings: Settings, folder: &mut Folder, is_in_slice: bool) -> anyhow::Result<Self> {
        let wants_tpu = settings.platform.as_ref().is_none_or(|name| name.trim().eq_ignore_ascii_case(TPU));
        let board = Board::find(&settings.sysroot).filter(|_| wants_tpu && !settings.libraries.is_empty());
        let claimed = match board {
            Some(board) => Some(Claimed::new(board, &settings, folder, is_in_slice).await?),
            None => None,
        };
        let cached = claimed.as_ref().and_then(|claimed| claimed.cache.read()).unwrap_or_default();
        let this = Self {
            settings,
            claimed,
            measurement: Mutex::new(cached),
            remeasured: Notify::new(),
            warnings: OnceLock::new(),
        };
        if this.claimed.is_none() {
            *this.measurement.lock() = this.take_measurement(this.settings.library_timeout).await;
        }
        Ok(this)
    }

    pub fn manages_tpu_chips(&self) -> bool {
        self.claimed.is_some()
    }

    pub fn is_assumed(&self) -> bool {
        self.claimed.is_some() && !self.measurement.lock().has_platform(TPU)
    }

    /// Returns once a probe has found something new, so that [`Self::platforms`] would give another answer.
    pub async fn remeasured(&self) {
        self.remeasured.notified().await;
    }

    pub fn announce_remeasured(&self) {
        self.remeasured.notify_one();
    }

    async fn take_measurement(&self, deadline: Duration) -> Measurement {
        let mut variables = Changes::default();
        if self.claimed.is_none() {
            // Where there is no TPU, libtpu would keep asking a metadata server that may not be there.
            variables.set.insert("TPU_SKIP_MDS_QUERY".to_owned(), "1".to_owned());
        }
        let Settings { libraries, searching, .. } = &self.settings;
        let mut measurement = Measurement::take(libraries, *searching, &variables, deadline).await;
        let of_tpu = measurement.surveys.iter_mut().find(|(_, survey)| survey.name.eq_ignore_ascii_case(TPU));
        if let Some(claimed) = &self.claimed
            && let Some((library, survey)) = of_tpu
        {
            numbering::reorder(&claimed.board, &mut survey.layout.local_devices);
            if let Ok(platform) = Platform::new(Source::Library(library.clone()), survey.clone())
                && self.settings.pair_shape.is_none()
            {
                measurement.pairs = pairs::measure(&platform, &claimed.board, deadline).await;
            }
        }
        measurement
    }

    /// Returns whether the answer is new, or why there is none. A failure does not displace an earlier success.
    pub async fn measure(&self, platform: &str, deadline: Duration) -> Result<bool, String> {
        let new = self.take_measurement(deadline).await;
        let mut known = self.measurement.lock();
        if !new.has_platform(platform) {
            let why = new.why_no(platform);
            if !known.has_platform(platform) {
                *known = new;
            }
            return Err(why);
        }
        if let Some(claimed) = &self.claimed {
            claimed.cache.write(&new);
        }
        let earlier = std::mem::replace(&mut *known, new);
        Ok((&earlier.surveys, &earlier.pairs) != (&known.surveys, &known.pairs))
    }

    /// What a library has said of the chips that this daemon manages, or else what is assumed of them.
    fn tpu_survey(&self) -> (LibrarySource, Survey) {
        let surveys = &self.measurement.lock().surveys;
        if let Some(measured) = surveys.iter().find(|(_, survey)| survey.name.eq_ignore_ascii_case(TPU)) {
            return measured.clone();
        }
        let Claimed { board, told, .. } = self.claimed.as_ref().expect("only asked where there are chips");
        let is_unheard = |library: &&LibrarySource| surveys.iter().all(|(heard, _)| heard != *library);
        let is_missing = |library: &&LibrarySource| !library.path.as_ref().is_some_and(|path| path.exists());
        // A hosted lease may yet be able to load it.
        let library = match self.settings.libraries.iter().filter(is_unheard).min_by_key(is_missing) {
            Some(likeliest) => likeliest.clone(),
            None => LibrarySource { path: Some(search::FILE_NAME.into()), abi: None, options: Vec::new() },
        };
        let layout = assumed::layout(board, told);
        (library, Survey { name: TPU.to_owned(), version: String::new(), abi: None, layout })
    }

    fn links(&self) -> Variables {
        self.claimed.as_ref().map(|claimed| claimed.told.links.clone()).unwrap_or_default()
    }

    fn is_lite_device(&self) -> bool {
        match &self.claimed {
            Some(claimed) => claimed.told.accelerator_type.as_deref().is_some_and(Slice::names_lite_device),
            None => self.settings.simulates_lite_device,
        }
    }

    /// Every platform that is known, and the one to lease.
    pub fn platforms(&self) -> anyhow::Result<(Registry, Arc<Platform>)> {
        let settings = &self.settings;
        let Measurement { mut surveys, failures, .. } = self.measurement.lock().clone();
        if self.is_assumed() {
            surveys.insert(0, self.tpu_survey());
        }

        let mut registry = Registry { failures, ..Registry::default() };
        for (library, survey) in surveys {
            let platform = Platform::new(Source::Library(library.clone()), survey)?;
            let platform = Platform { links: self.links(), is_lite_device: self.is_lite_device(), ..platform };
            if let Err(error) = registry.register(platform) {
                registry.failures.push(Failure { library: library.to_string(), reason: error.message });
            }
        }
        if let Some(slice) = settings.simulate {
            let source = Source::Simulator { slice, host_id: settings.simulated_host.unwrap_or(0) };
            let platform = Platform::new(source.clone(), backend::load(&source)?.survey()?)?;
            registry.register(Platform {
                plays_every_host: settings.simulated_host.is_none(),
                is_lite_device: settings.simulates_lite_device,
                ..platform
            })?;
        }

        if registry.platforms.is_empty() {
            let tried = registry.failures.iter().map(|it| format!("\n  {}: {}", it.library, it.reason)).join("");
            let places = if settings.searching { format!("\nLooked at {}.", search::PLACES) } else { String::new() };
            bail!(
                "no usable platform: there is no TPU on the PCI bus, and no library answered. Tried:{tried}{places}\n\
                 To try tpud without a TPU: tpud serve --simulate v4-8"
            );
        }
        let leased = match &settings.platform {
            Some(name) => registry.named(name),
            None if self.claimed.is_some() => registry.named(TPU),
            None => registry.default_platform(),
        };
        let leased = leased.context("cannot tell which platform to lease (--platform)")?.clone();
        Ok((registry, leased))
    }

    /// Starts to watch this host's chips.
    pub async fn watch(&self, platform: &Arc<Platform>) -> anyhow::Result<Facilities> {
        let stand_ins = self.settings.state_dir.join("dev");
        let board = self.claimed.as_ref().map(|claimed| &claimed.board).filter(|_| !platform.is_simulated());
        let pairs = match self.settings.pair_shape {
            Some(shape) => vec![Some(shape); platform.topology.chips_per_host()],
            None => self.measurement.lock().pairs.clone(),
        };
        let subjects = subjects::of(platform, board, &stand_ins, &pairs)?;
        let nodes = subjects.iter().flat_map(|subject| subject.nodes.iter().flatten());
        let nodes = nodes.map(|node| node.path.clone()).collect_vec();
        let guard = if self.settings.enforce {
            Some(Guard::start(&nodes, &self.settings.state_dir)?)
        } else {
            guard::restore(&nodes, &self.settings.state_dir)?;
            None
        };
        // A simulator has no business with the VM that it happens to run on.
        let is_in_a_cloud = !platform.is_simulated() || self.settings.sysroot != Path::new("/");
        let metadata = Metadata::if_allowed(&self.settings.sysroot).filter(|_| is_in_a_cloud);
        let warnings = self.warnings.get_or_init(|| cloud::watch(metadata)).clone();
        let numbering = board.map(|board| board.numbering().clone());
        let sysroot = self.settings.sysroot.clone();
        let platform = platform.clone();
        let look_at_the_bus = move || {
            let numbering = numbering.clone()?;
            let mut board = Board::find(&sysroot)?;
            board.keep_numbering(numbering);
            subjects::of(&platform, Some(&board), &stand_ins, &pairs).ok()
        };
        Ok(Facilities { chips: ChipWatch::start(subjects, Box::new(look_at_the_bus)).await, guard, warnings })
    }
}
