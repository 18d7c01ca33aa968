//! What a TPU VM shows of itself, made up.

use std::{
    fs,
    os::{fd::OwnedFd, unix::fs::symlink},
    path::Path,
};

use rustix::pty::{self, OpenptFlags};

use super::Launch;
use crate::common::sysroot;

impl Launch {
    pub fn with_board(self, generation: &str, chips: usize) -> Self {
        sysroot::add_board(&self.path("root"), generation, chips);
        self
    }

    /// Makes the sysroot a GCE machine's, whose metadata server is this one.
    pub fn on_gce(self, metadata_address: &str) -> Self {
        self.write("root/sys/class/dmi/id/product_name", "Google Compute Engine\n");
        self.env("GCE_METADATA_IP", metadata_address)
    }

    /// Makes a node a character device, as real ones are, for as long as the answer is kept. It is a terminal's, so that
    /// nothing else here has its numbers.
    pub fn character_device(&self, node: &str) -> OwnedFd {
        let terminal = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        pty::unlockpt(&terminal).unwrap();
        self.replace_node(node, Path::new(pty::ptsname(&terminal, Vec::new()).unwrap().to_str().unwrap()));
        terminal
    }

    pub fn replace_node(&self, node: &str, target: &Path) {
        fs::remove_file(self.path(node)).unwrap();
        symlink(target, self.path(node)).unwrap();
    }
}
