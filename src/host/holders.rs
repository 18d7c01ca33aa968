//! Finds the processes that have chips open, by reading every descriptor in `/proc`. That is slow on a busy host.
//!
//! A mapping keeps a chip open after its descriptor is closed, so where no driver rules that out the mappings are read
//! too. A process that cannot be read in time is left out, and one that cannot be described goes without its name.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ffi::{OsStr, OsString},
    fs, io, iter,
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::MetadataExt,
    },
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use itertools::Itertools;
use rustix::{
    fs::{Dir, FileType, readlinkat},
    io::Errno,
};
use tpud_core::lease::Holder;

use super::{
    command,
    node::{Driver, Identity, Node},
    process,
    sleepers::{self, Sleepers},
    users,
};
use crate::blocking;

const MOST_HOLDERS_A_CHIP: usize = 16;
const MOST_ANCESTORS: usize = 64;
/// The kernel's `PROC_PID_INIT_INO`.
const OUTERMOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
/// For one process. It may rightly have a million descriptors, but a name takes no time.
const SCAN_PATIENCE: Duration = Duration::from_secs(2);
const NAME_PATIENCE: Duration = Duration::from_millis(250);
/// A process can also be given a descriptor by another that shares its table, so now and then all are read afresh.
const FORGET_AFTER: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Census {
    /// By chip.
    pub holders: Vec<Vec<Holder>>,
    /// By chip: its driver says that someone has it.
    pub is_owned: Vec<bool>,
    /// Processes that could not be read in time.
    pub unread: BTreeSet<u32>,
    /// Why a holder could have been missed.
    pub blind_spot: Option<&'static str>,
}

#[derive(Clone)]
struct Sought {
    chip: usize,
    identity: Identity,
    real_path: PathBuf,
    /// Its driver says that nobody has it.
    is_disowned: bool,
    /// Only a look at every mapping can tell that there is none.
    may_be_mapped: bool,
}

struct Scan {
    everyone: Vec<u32>,
    cpu_times: HashMap<u32, Duration>,
    sought: Vec<Sought>,
}

/// Gives the chips that one process has.
type Search = fn(u32, &[Sought]) -> io::Result<Vec<usize>>;

/// What one census leaves for the next.
#[derive(Default)]
pub struct Memory {
    /// What the sleepers are known not to have.
    nodes: Vec<Identity>,
    since: Option<Instant>,
    without_descriptors: Sleepers,
    without_mappings: Sleepers,
}

/// Whether a census believes a driver that says that nobody has a chip.
#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// It looks all the same, and so finds those who have opened one only for reading.
    Thorough,
    /// It does, since someone is waiting.
    Quick,
}

/// `chips` has the nodes of each. This process is left out.
pub fn census(chips: &[Vec<Node>], depth: Depth, memory: &mut Memory) -> Census {
    let (began, mut census, mut sought) = (Instant::now(), Census::default(), Vec::new());
    for (chip, nodes) in chips.iter().enumerate() {
        let is_owned = nodes.iter().filter_map(Node::is_owned).max();
        census.is_owned.push(is_owned == Some(true));
        sought.extend(nodes.iter().filter_map(|node| {
            Some(Sought {
                chip,
                identity: node.identity().ok()?,
                real_path: node.path.canonicalize().ok()?,
                is_disowned: is_owned == Some(false),
                may_be_mapped: node.driver == Driver::Accel && is_owned != Some(false),
            })
        }));
    }
    census.blind_spot = blind_spot(&sought);
    let nodes = sought.iter().map(|node| node.identity).collect_vec();
    if nodes != memory.nodes || memory.since.is_none_or(|since| since.elapsed() > FORGET_AFTER) {
        *memory = Memory { nodes, since: Some(began), ..Memory::default() };
    }

    let mut pids = vec![Vec::new(); chips.len()];
    if sought.iter().any(|node| depth == Depth::Thorough || !node.is_disowned) {
        let everyone = process::all_pids().into_iter().filter(|&pid| pid != std::process::id()).collect_vec();
        let scan = Scan { cpu_times: sleepers::cpu_times(&everyone, began), everyone, sought };
        for (pid, chip) in census.search(&scan, "descriptors", chips_open_in, &mut memory.without_descriptors) {
            pids[chip].push(pid);
        }
        let unsettled = scan.sought.iter().filter(|node| node.may_be_mapped && pids[node.chip].is_empty());
        let unsettled = unsettled.map(|node| node.chip).collect_vec();
        if !unsettled.is_empty() {
            let mapped = census.search(&scan, "mappings", chips_mapped_in, &mut memory.without_mappings);
            mapped
                .into_iter()
                .filter(|(_, chip)| unsettled.contains(chip))
                .for_each(|(pid, chip)| pids[chip].push(pid));
        }
    }
    pids.iter_mut().for_each(|pids| pids.truncate(MOST_HOLDERS_A_CHIP));

    let described = describe(pids.iter().flatten().copied().collect());
    let holders = |pids: Vec<u32>| pids.iter().filter_map(|pid| described.get(pid).cloned()).collect();
    Census { holders: pids.into_iter().map(holders).collect(), ..census }
}

const OTHER_USERS: &str = "other users' processes are hidden";

fn blind_spot(sought: &[Sought]) -> Option<&'static str> {
    let is_contained = fs::metadata("/proc/self/ns/pid").is_ok_and(|ours| ours.ino() != OUTERMOST_PID_NAMESPACE);
    // Mounted with `hidepid`, /proc does not list what it will not show.
    if !sought.is_empty() && !Path::new("/proc/1").exists() {
        Some(OTHER_USERS)
    } else if is_contained && sought.iter().any(|node| matches!(node.identity, Identity::Device(_))) {
        Some("processes outside this container are hidden")
    } else {
        None
    }
}

impl Census {
    /// Returns each process that has a chip, with that chip.
    fn search(
        &mut self,
        scan: &Scan,
        kind: &'static str,
        search: Search,
        sleepers: &mut Sleepers,
    ) -> Vec<(u32, usize)> {
        sleepers.wake(&scan.cpu_times);
        let pids = scan.everyone.iter().copied().filter(|&pid| !sleepers.contains(pid)).collect_vec();
        let (sought, mut found) = (scan.sought.clone(), Vec::new());
        let mut answers = blocking::each(kind, pids.clone(), SCAN_PATIENCE, move |pid| search(pid, &sought));
        for pid in pids {
            match answers.remove(&pid) {
                Some(Ok(chips)) if chips.is_empty() => sleepers.add(pid, &scan.cpu_times),
                Some(Ok(chips)) => found.extend(chips.into_iter().unique().map(|chip| (pid, chip))),
                Some(Err(error)) if error.kind() == io::ErrorKind::PermissionDenied => {
                    self.blind_spot = Some(OTHER_USERS)
                }
                Some(Err(_)) => {}
                None => {
                    self.unread.insert(pid);
                    self.blind_spot.get_or_insert("processes that are stuck are hidden");
                }
            }
        }
        found
    }
}

fn is_named_alike(path: &Path, sought: &[Sought]) -> bool {
    sought.iter().any(|node| node.real_path.file_name() == path.file_name())
}

/// Call it only for likely paths: on a dead network filesystem it would never return.
fn chips_at(path: impl AsRef<Path>, sought: &[Sought]) -> impl Iterator<Item = usize> {
    let identity = fs::metadata(path).map(Identity::from).ok();
    sought.iter().filter(move |node| Some(node.identity) == identity).map(|node| node.chip)
}

fn chips_open_in(pid: u32, sought: &[Sought]) -> io::Result<Vec<usize>> {
    let mut open = Vec::new();
    let mut descriptors = Dir::new(fs::File::open(format!("/proc/{pid}/fd"))?)?;
    while let Some(entry) = descriptors.read().transpose()? {
        let number = entry.file_name();
        if entry.file_type() == FileType::Directory {
            continue;
        }
        // Looking up the whole path again for each would take longer than all the rest.
        let target = match readlinkat(descriptors.fd()?, number, Vec::new()) {
            Err(Errno::NOENT) => continue,
            target => PathBuf::from(OsString::from_vec(target?.into_bytes())),
        };
        if is_named_alike(&target, sought) || target.starts_with("/dev") {
            open.extend(chips_at(format!("/proc/{pid}/fd/{}", number.to_string_lossy()), sought));
        }
    }
    Ok(open)
}

fn chips_mapped_in(pid: u32, sought: &[Sought]) -> io::Result<Vec<usize>> {
    let maps = process::read(pid, "maps")?;
    // The path is the last field, and no other has a slash.
    let paths =
        maps.split(|&byte| byte == b'\n').filter_map(|line| Some(&line[line.iter().position(|&it| it == b'/')?..]));
    let paths = paths.dedup().map(|path| Path::new(OsStr::from_bytes(path)));
    let likely = paths.filter(|path| is_named_alike(path, sought) || path.parent() == Some(Path::new("/dev")));
    Ok(likely.flat_map(|path| chips_at(as_seen_by(pid, path), sought)).collect())
}

fn as_seen_by(pid: u32, path: &Path) -> PathBuf {
    match path.strip_prefix("/") {
        Ok(from_root) => Path::new(&format!("/proc/{pid}/root")).join(from_root),
        Err(_) => Path::new(&format!("/proc/{pid}/cwd")).join(path),
    }
}

/// Leaves out those that have exited meanwhile.
fn describe(pids: BTreeSet<u32>) -> BTreeMap<u32, Holder> {
    let mut outlines = blocking::each("outline", pids.clone(), NAME_PATIENCE, outline);
    let mut commands = blocking::each("command", pids.clone(), NAME_PATIENCE, command_of);
    let uids = outlines.values().flatten().map(|(uid, _)| *uid).unique().collect_vec();
    blocking::each("user", uids, NAME_PATIENCE, users::look_up);

    let holder = |pid| {
        let (user, holder) = match outlines.remove(&pid) {
            Some(found) => found.map(|(uid, holder)| (users::name(uid), holder))?,
            None => (Arc::from("someone"), unknown(pid)),
        };
        let command = commands.remove(&pid).flatten().unwrap_or(holder.command);
        Some((pid, Holder { user: user.to_string(), command, ..holder }))
    };
    pids.into_iter().filter_map(holder).collect()
}

fn unknown(pid: u32) -> Holder {
    Holder { pid, user: String::new(), command: String::new(), started: SystemTime::UNIX_EPOCH, lineage: Vec::new() }
}

/// Its uid, and all that can be had without reading its memory.
fn outline(pid: u32) -> Option<(u32, Holder)> {
    let ([uid, _], stat) = (process::users(pid)?, process::stat(pid)?);
    let since_boot = Duration::from_millis(stat.starttime * 1000 / procfs::ticks_per_second());
    let command = command::public_name(&[&stat.comm], |_| false);
    let started = SystemTime::UNIX_EPOCH + Duration::from_secs(procfs::boot_time_secs().ok()?) + since_boot;
    let ancestry = iter::successors(Some(stat), |stat| process::stat(stat.ppid as u32));
    let lineage = ancestry.take(MOST_ANCESTORS).map(|stat| process::described_by(&stat)).collect();
    Some((uid, Holder { command, started, lineage, ..unknown(pid) }))
}

fn command_of(pid: u32) -> Option<String> {
    let line = process::read(pid, "cmdline").ok()?;
    let arguments = line.split(|&byte| byte == 0).map(OsStr::from_bytes).collect_vec();
    Some(command::public_name(&arguments, |path| as_seen_by(pid, path).is_file())).filter(|name| !name.is_empty())
}
