//! A chip's device node.

use std::{
    fs::{self, File, Metadata},
    io,
    os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use nix::libc;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Driver {
    Accel,
    /// Lets one process at a time open a node.
    Vfio,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub path: PathBuf,
    pub driver: Driver,
    /// Where an `accel` driver may say whether anyone has it.
    pub owned_flag: Option<PathBuf>,
}

/// What two paths have in common if opening either opens the same thing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Identity {
    /// A container may have a twin of the node, which is another file with the same numbers.
    Device(u64),
    File {
        device: u64,
        inode: u64,
    },
}

impl From<Metadata> for Identity {
    fn from(file: Metadata) -> Self {
        if file.file_type().is_char_device() {
            Self::Device(file.rdev())
        } else {
            Self::File { device: file.dev(), inode: file.ino() }
        }
    }
}

impl Node {
    /// An empty file that any user may open, in place of a simulated chip's node.
    pub fn stand_in(folder: &Path, index: usize) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let path = folder.join(format!("accel{index}"));
        if !path.exists() {
            File::create(&path)?.set_permissions(fs::Permissions::from_mode(0o666))?;
        }
        Ok(Self { path, driver: Driver::Accel, owned_flag: None })
    }

    pub fn identity(&self) -> io::Result<Identity> {
        fs::metadata(&self.path).map(Identity::from)
    }

    /// `None` if its driver does not say. It counts mappings and twins too, but no opens that are only for reading.
    pub fn is_owned(&self) -> Option<bool> {
        Some(fs::read_to_string(self.owned_flag.as_ref()?).ok()?.trim().parse::<i32>().ok()? != 0)
    }

    /// Opens a VFIO node for an instant, to see whether it is held. Never ask this of a chip that a job may be about
    /// to open: the job would find it busy. It blocks while the last holder's close is under way.
    pub fn refuses_to_open(&self) -> io::Result<bool> {
        match File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(&self.path) {
            Ok(_) => Ok(false),
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Ok(true),
            Err(error) => Err(error),
        }
    }
}
