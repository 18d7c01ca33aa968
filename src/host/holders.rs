//! Finds the processes that have chips open, by reading every descriptor in `/proc`. That is slow on a busy host.

use std::{
    ffi::OsString,
    fs, io, iter,
    os::unix::{ffi::OsStringExt, fs::MetadataExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use itertools::Itertools;
use rustix::{
    fs::{Dir, FileType, readlinkat},
    io::Errno,
};

use super::{
    node::{Identity, Node},
    process, user_name,
};
use crate::{lease::Holder, text};

const LONGEST_COMMAND: usize = 160;
const MOST_HOLDERS_A_CHIP: usize = 16;
const MOST_ANCESTORS: usize = 64;
/// The kernel's `PROC_PID_INIT_INO`.
const OUTERMOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

#[derive(Default)]
pub struct Census {
    /// By chip.
    pub holders: Vec<Vec<Holder>>,
    /// Why a holder could have been missed.
    pub blind_spot: Option<&'static str>,
}

struct Sought {
    chip: usize,
    identity: Identity,
    real_path: PathBuf,
}

/// `chips` has the nodes of each. This process is left out.
pub fn census(chips: &[Vec<Node>]) -> Census {
    let nodes = chips.iter().enumerate().flat_map(|(chip, nodes)| nodes.iter().map(move |node| (chip, node)));
    let sought = nodes.filter_map(|(chip, node)| {
        Some(Sought { chip, identity: node.identity().ok()?, real_path: node.path.canonicalize().ok()? })
    });
    let sought = sought.collect_vec();
    let mut census = Census { holders: vec![Vec::new(); chips.len()], blind_spot: None };
    if sought.is_empty() {
        return census;
    }

    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    // Mounted with `hidepid`, /proc does not list what it will not show.
    let mut is_partial = !Path::new("/proc/1").exists();
    for pid in pids.filter(|&pid| pid != std::process::id()) {
        match chips_open_in(pid, &sought) {
            Ok(open) => {
                for chip in open.into_iter().unique() {
                    let holders = &mut census.holders[chip];
                    holders.extend((holders.len() < MOST_HOLDERS_A_CHIP).then(|| describe(pid)).flatten());
                }
            }
            Err(error) => is_partial |= error.kind() == io::ErrorKind::PermissionDenied,
        }
    }

    let is_contained = fs::metadata("/proc/self/ns/pid").is_ok_and(|ours| ours.ino() != OUTERMOST_PID_NAMESPACE);
    if is_partial {
        census.blind_spot = Some("other users' processes are hidden");
    } else if is_contained && sought.iter().any(|node| matches!(node.identity, Identity::Device(_))) {
        census.blind_spot = Some("processes outside this container are hidden");
    }
    census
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
        // Only these are worth a stat, which on a dead network filesystem would never return.
        let is_named_alike = sought.iter().any(|node| node.real_path.file_name() == target.file_name());
        if (is_named_alike || target.starts_with("/dev"))
            && let Ok(identity) =
                fs::metadata(format!("/proc/{pid}/fd/{}", number.to_string_lossy())).map(Identity::from)
        {
            open.extend(sought.iter().filter(|node| node.identity == identity).map(|node| node.chip));
        }
    }
    Ok(open)
}

/// `None` if it has exited meanwhile.
fn describe(pid: u32) -> Option<Holder> {
    let (found, stat) = (procfs::process::Process::new(pid as i32).ok()?, process::stat(pid)?);
    let arguments = found.cmdline().unwrap_or_default().join(" ");
    let command = if arguments.is_empty() { &stat.comm } else { &arguments };
    let since_boot = Duration::from_millis(stat.starttime * 1000 / procfs::ticks_per_second());
    Some(Holder {
        pid,
        user: user_name(found.status().ok()?.ruid),
        command: text::printable(&command.chars().take(LONGEST_COMMAND).collect::<String>()),
        started: SystemTime::UNIX_EPOCH + Duration::from_secs(procfs::boot_time_secs().ok()?) + since_boot,
        lineage: iter::successors(Some(stat), |stat| process::stat(stat.ppid as u32))
            .take(MOST_ANCESTORS)
            .map(|stat| (&stat).into())
            .collect(),
    })
}
