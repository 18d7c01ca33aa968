//! `tpud unguard`, and the service's step as root that goes with `--enforce`.

use std::{
    fs::File,
    os::unix::fs::{MetadataExt, chown},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use nix::unistd::User;
use tpud_core::text;

use super::output;
use crate::{
    daemon::Config,
    discovery::assumed,
    host::{guard, pci::Board},
    takeover,
};

/// Whom `deploy/tpud.service` runs as.
const SERVICE_USER: &str = "tpud";

#[derive(clap::Args)]
pub struct Arguments {
    /// The daemon's state folder, which has the nodes' earlier permissions. Without them they get mode 0666
    #[arg(long, env = "TPUD_STATE_DIR", value_name = "DIR", default_value = "/var/lib/tpud")]
    state_dir: PathBuf,
    /// Where /sys and /dev are read from
    #[arg(long, env = "TPUD_SYSROOT", value_name = "DIR", default_value = "/")]
    sysroot: PathBuf,
}

fn nodes(sysroot: &Path) -> Vec<PathBuf> {
    let Some(board) = Board::find(sysroot) else { return Vec::new() };
    let nodes = (0..assumed::host_shape(board.chip_count()).volume()).flat_map(|index| board.nodes(index)).flatten();
    nodes.map(|node| node.path).filter(|path| path.exists()).collect()
}

fn unguard(sysroot: &Path, state_dir: &Path) -> anyhow::Result<usize> {
    let nodes = nodes(sysroot);
    let is_in_use = File::open(state_dir).is_ok_and(|folder| takeover::lock(&folder).is_err());
    ensure!(
        !(is_in_use && nodes.iter().any(|node| guard::is_guarded(node))),
        "the daemon is running, and would guard the chips again; restart it without `enforce` instead"
    );
    let restored = guard::restore(&nodes, state_dir)?;
    guard::forget(state_dir)?;
    let service_user = User::from_name(SERVICE_USER)?.map(|user| user.uid.as_raw());
    for node in nodes.iter().filter(|node| node.metadata().is_ok_and(|it| Some(it.uid()) == service_user)) {
        chown(node, Some(0), None).with_context(|| format!("cannot give {} back to root", node.display()))?;
    }
    Ok(restored)
}

pub fn run(Arguments { state_dir, sysroot }: Arguments) -> anyhow::Result<()> {
    let said = match unguard(&sysroot, &state_dir)? {
        0 => "No node is guarded.".to_owned(),
        count => {
            format!("Restored {}.", text::count(count, "node"))
        }
    };
    Ok(output::print(&said)?)
}

/// As their owner the daemon can guard the nodes with no further privilege.
pub fn prepare(config: Config) -> anyhow::Result<()> {
    let settings = config.complete()?.discovery()?;
    if !settings.enforce {
        return unguard(&settings.sysroot, &settings.state_dir).map(drop);
    }
    let user = User::from_name(SERVICE_USER)?.with_context(|| format!("there is no user {SERVICE_USER}"))?;
    for node in nodes(&settings.sysroot) {
        chown(&node, Some(user.uid.as_raw()), None)
            .with_context(|| format!("cannot give {} to {SERVICE_USER}", node.display()))?;
    }
    Ok(())
}
