//! What the doctor finds out for itself.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use itertools::Itertools;
use rustix::fs::{Access, access, major, minor};
use tpud_core::{text, topology::Generation};

use super::{Report, Verdict};
use crate::{
    backend::{LOCK_FILE, LibrarySource, Source},
    cli::render::overview,
    convert::inventory,
    discovery::assumed,
    driver,
    host::{
        self,
        node::{Driver, Node},
        pci::Board,
    },
    platform::search,
};

const LIBRARY_PATIENCE: Duration = Duration::from_secs(30);

pub(super) fn chips(report: &mut Report, sysroot: &Path, has_daemon: bool) -> Option<Board> {
    let board = Board::find(sysroot);
    match &board {
        Some(board) => {
            let generation = board.generation.map_or("TPU", |generation| generation.facts().name);
            report.ok(
                "chips",
                format!("{} on the PCI bus", text::count(board.chip_count(), &format!("{generation} chip"))),
            );
        }
        None => report.add(
            if has_daemon { Verdict::Note } else { Verdict::Problem },
            "chips",
            "no TPU on the PCI bus",
            "in a container, mount the host's /sys and /dev; without a TPU, try `tpud serve --simulate v4-8`",
        ),
    }
    board
}

pub(super) async fn library(report: &mut Report, given: &[PathBuf], has_tpu: bool) {
    let mut failures = Vec::new();
    for path in search::paths(given) {
        let library = LibrarySource { path, abi: None, options: Vec::new() };
        match driver::inspect(&Source::Library(library.clone()), LIBRARY_PATIENCE).await {
            Ok(()) => return report.ok("library", format!("{library} loads")),
            Err(error) => failures.push(format!("{library}: {error}")),
        }
    }
    let verdict = if has_tpu || !given.is_empty() { Verdict::Problem } else { Verdict::Note };
    let remedy = "pip install libtpu, activate the environment that has it, or set TPU_LIBRARY_PATH";
    report.add(verdict, "library", failures.join("; "), remedy);
}

/// The runtime version with which a TPU VM gets its driver.
fn runtime_version(generation: Option<Generation>) -> &'static str {
    match generation {
        Some(Generation::V2 | Generation::V3 | Generation::V4) => "tpu-ubuntu2204-base",
        Some(Generation::V5e) => "v2-alpha-tpuv5-lite",
        Some(Generation::V5p) => "v2-alpha-tpuv5",
        Some(Generation::V6e) => "v2-alpha-tpuv6e",
        Some(Generation::Tpu7x) | None => "that Google lists for this type",
    }
}

/// Returns each chip's nodes, or nothing at all if no chip has a driver.
pub(super) fn nodes(report: &mut Report, board: &Board, sysroot: &Path) -> Vec<Vec<Node>> {
    let before = report.0.len();
    let expected = assumed::host_shape(board.chip_count()).volume();
    let has_node = |index| board.nodes(index).is_ok_and(|nodes| nodes.iter().any(|node| node.path.exists()));
    if !(0..expected).any(has_node) {
        let version = runtime_version(board.generation);
        let remedy = format!("create the VM with the runtime version {version}; in a container, pass the devices in");
        report.add(Verdict::Problem, "nodes", "no chip has a device node, so no driver is bound to them", remedy);
        return Vec::new();
    }
    let mut of_chip = |index| {
        board.nodes(index).unwrap_or_else(|why| {
            report.add(Verdict::Problem, "nodes", format!("chip {index}: {why}"), "see `dmesg`; it may need a new VM");
            Vec::new()
        })
    };
    let nodes = (0..expected).map(&mut of_chip).collect_vec();

    let vfio_container = (board.driver() == Driver::Vfio).then(|| sysroot.join("dev/vfio/vfio"));
    let (mut missing, mut forbidden) = (Vec::new(), Vec::new());
    for path in nodes.iter().flatten().map(|node| node.path.clone()).chain(vfio_container) {
        match access(&path, Access::READ_OK | Access::WRITE_OK) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::NotFound => missing.push(path),
            Err(_) => forbidden.push(path),
        }
    }
    if !missing.is_empty() {
        let remedy = "see `dmesg` for the kernel driver; in a container, pass these devices in";
        report.add(Verdict::Problem, "nodes", format!("missing: {}", list(&missing)), remedy);
    } else if report.0.len() == before {
        report.ok("nodes", "every chip has its device node");
    }
    permissions(report, forbidden);
    nodes
}

fn list(paths: &[PathBuf]) -> String {
    paths.iter().map(|path| path.display()).join(" ")
}

/// `forbidden` are the nodes that this user may not open.
fn permissions(report: &mut Report, forbidden: Vec<PathBuf>) {
    let (guarded, unguarded): (Vec<_>, Vec<_>) = forbidden.into_iter().partition(|path| host::guard::is_guarded(path));
    match list(&unguarded).as_str() {
        "" if !guarded.is_empty() => report.add(
            Verdict::Note,
            "permissions",
            "tpud guards the chips, so each opens only to the user who holds its lease",
            "start jobs with `tpud run`; if the daemon has gone for good, `sudo tpud unguard` opens the chips to all",
        ),
        "" => report.ok("permissions", "you may open the nodes that are there"),
        paths => report.add(
            Verdict::Problem,
            "permissions",
            format!("you may not open {paths}"),
            format!("join the group that owns them, or: sudo chmod a+rw {paths}"),
        ),
    }
}

pub(super) fn lock_file(report: &mut Report, sysroot: &Path) {
    let path = sysroot.join(LOCK_FILE.trim_start_matches('/'));
    let Ok(file) = fs::symlink_metadata(&path) else { return report.ok("lock file", "there is none") };
    // Read from /proc, since only its owner may open it.
    let is_on_it = |lock: &procfs::Lock| {
        (lock.inode, lock.devmaj, lock.devmin) == (file.ino(), major(file.dev()), minor(file.dev()))
    };
    let path = path.display();
    let owner = host::users::look_up(file.uid());
    match procfs::locks().unwrap_or_default().into_iter().find(is_on_it) {
        Some(lock) => report.add(
            Verdict::Note,
            "lock file",
            format!("{path} is held by pid {}, of {owner}", lock.pid.unwrap_or_default()),
            "leave it; jobs under `tpud run` do not take it",
        ),
        None => report.add(
            Verdict::Problem,
            "lock file",
            format!("{path} is stale: a job of {owner} left it, and it stops other users' jobs outside `tpud run`"),
            format!("sudo rm {path}"),
        ),
    }
}

/// For when there is no daemon to ask.
pub(super) fn holders(report: &mut Report, nodes: &[Vec<Node>]) {
    let census = host::holders::census(nodes, host::holders::Depth::Thorough, &mut Default::default());
    for (index, holders) in census.holders.iter().enumerate() {
        for holder in holders {
            let found = format!("chip {index}: {}", overview::holder(&inventory::holder(holder), ""));
            report.add(Verdict::Problem, "holders", found, "wait for it, or ask its owner to end it");
        }
    }
    match census.blind_spot {
        Some(cause) => report.add(Verdict::Note, "holders", format!("unverified: {cause}"), "sudo tpud doctor"),
        None if census.holders.iter().all(Vec::is_empty) => report.ok("holders", "no chip is open"),
        None => {}
    }
}
