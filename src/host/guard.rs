//! Lets only its holder's user open a chip, by an access control list on its device nodes.
//!
//! The list stays as it is while the daemon is away, so holders go on and free chips stay shut.

use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use itertools::Itertools;
use rustix::{
    fs::{XattrFlags, getxattr, removexattr, setxattr},
    io::Errno,
};
use serde::{Deserialize, Serialize};

use crate::durable_file;

const FILE: &str = "guarded-nodes.json";
const FORMAT_VERSION: u32 = 1;
const ATTRIBUTE: &str = "system.posix_acl_access";
/// What Google's images give the nodes.
const USUAL_MODE: u32 = 0o666;

// The kernel's form of a list, from `linux/posix_acl_xattr.h`.
const ACL_VERSION: u32 = 2;
const OWNER: u16 = 0x01;
const USER: u16 = 0x02;
const GROUP: u16 = 0x04;
const MASK: u16 = 0x10;
const OTHERS: u16 = 0x20;
const READ_WRITE: u16 = 0o6;
const NO_ID: u32 = u32::MAX;

fn entry(tag: u16, permissions: u16, id: u32) -> Vec<u8> {
    [&tag.to_le_bytes()[..], &permissions.to_le_bytes(), &id.to_le_bytes()].concat()
}

/// Root needs no entry, so one for it marks a list as ours.
fn list_for(holder: Option<u32>) -> Vec<u8> {
    let users = [0].into_iter().chain(holder).dedup().map(|uid| entry(USER, READ_WRITE, uid));
    let rest = [entry(GROUP, 0, NO_ID), entry(MASK, READ_WRITE, NO_ID), entry(OTHERS, 0, NO_ID)];
    [ACL_VERSION.to_le_bytes().to_vec(), entry(OWNER, READ_WRITE, NO_ID)].into_iter().chain(users).chain(rest).concat()
}

fn list_of(node: &Path) -> io::Result<Option<Vec<u8>>> {
    let mut list = [0; 1024];
    match getxattr(node, ATTRIBUTE, &mut list) {
        Ok(length) => Ok(Some(list[..length].to_vec())),
        Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

pub fn is_guarded(node: &Path) -> bool {
    let is_ours = |list: Vec<u8>| list[4..].chunks(8).any(|it| it == entry(USER, READ_WRITE, 0));
    list_of(node).ok().flatten().is_some_and(is_ours)
}

#[derive(Clone, Serialize, Deserialize)]
struct Permissions {
    mode: u32,
    list: Option<Vec<u8>>,
}

/// What each node had before it was guarded.
#[derive(Default, Serialize, Deserialize)]
struct Originals {
    version: u32,
    nodes: BTreeMap<PathBuf, Permissions>,
}

impl Originals {
    fn read(state_dir: &Path) -> anyhow::Result<Self> {
        let path = state_dir.join(FILE);
        let unusable = || format!("cannot use {}; without it, the chips' nodes go back to mode 0666", path.display());
        let this: Self = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Self::default(),
            read => serde_json::from_slice(&read.with_context(unusable)?).with_context(unusable)?,
        };
        ensure!(this.version <= FORMAT_VERSION, "{} is from a newer tpud. Upgrade tpud", path.display());
        Ok(this)
    }
}

/// Gives the nodes that are guarded their earlier permissions, and returns how many there were.
pub fn restore(nodes: &[PathBuf], state_dir: &Path) -> anyhow::Result<usize> {
    let guarded = nodes.iter().filter(|node| is_guarded(node)).collect_vec();
    for node in &guarded {
        let original = Originals::read(state_dir)?.nodes.remove(*node);
        let Permissions { mode, list } = original.unwrap_or(Permissions { mode: USUAL_MODE, list: None });
        let restore = || {
            removexattr(*node, ATTRIBUTE)?;
            fs::set_permissions(node, fs::Permissions::from_mode(mode & 0o777))?;
            if let Some(list) = list {
                setxattr(*node, ATTRIBUTE, &list, XattrFlags::empty())?;
            }
            io::Result::Ok(())
        };
        restore().with_context(|| format!("{} is still guarded; run `sudo tpud unguard`", node.display()))?;
    }
    Ok(guarded.len())
}

/// For when every node has been restored. The udev rule gives nodes to the daemon for as long as this file is there.
pub fn forget(state_dir: &Path) -> io::Result<()> {
    let path = state_dir.join(FILE);
    if path.exists() { fs::remove_file(path) } else { Ok(()) }
}

/// Proof that the nodes can be guarded, and put back.
pub struct Guard(());

impl Guard {
    /// It leaves the nodes that are guarded already as they are, and shuts none.
    pub fn start(nodes: &[PathBuf], state_dir: &Path) -> anyhow::Result<Self> {
        let mut originals = Originals { version: FORMAT_VERSION, ..Originals::read(state_dir)? };
        for node in nodes.iter().filter(|node| node.exists()) {
            let mode = fs::metadata(node)?.permissions().mode();
            let rewrite = || {
                let list = list_of(node)?;
                // Only whoever may set a list may do this, and it changes nothing.
                fs::set_permissions(node, fs::Permissions::from_mode(mode))?;
                io::Result::Ok(list)
            };
            let list = rewrite().with_context(|| {
                format!(
                    "--enforce needs a daemon that is root or owns {}, on a mount that is not read-only",
                    node.display()
                )
            })?;
            if !is_guarded(node) {
                originals.nodes.insert(node.clone(), Permissions { mode, list });
            }
        }
        durable_file::replace(&state_dir.join(FILE), &serde_json::to_vec(&originals)?)?;
        Ok(Self(()))
    }

    /// It writes only what differs, since each write wakes the watch on the chips, which leads here again.
    pub fn admit(&self, node: &Path, holder: Option<u32>) -> io::Result<()> {
        let wanted = list_for(holder);
        if list_of(node)?.as_ref() != Some(&wanted) {
            setxattr(node, ATTRIBUTE, &wanted, XattrFlags::empty())?;
        }
        Ok(())
    }
}
