//! The files that keep the output of detached jobs. They are their user's own, and the daemon never sees them.

use std::{
    env,
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::Context;

/// Hosts may share a home folder, and each daemon counts its ids from 1.
fn folder() -> anyhow::Result<PathBuf> {
    let state = env::var_os("XDG_STATE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let state = state.or_else(|| Some(env::home_dir()?.join(".local/state")));
    let state = state.context("there is no home folder to keep a job's output in; set XDG_STATE_HOME")?;
    Ok(std::path::absolute(state)?.join("tpud-logs").join(nix::unistd::gethostname()?))
}

pub fn path_of(id: u64) -> anyhow::Result<PathBuf> {
    Ok(folder()?.join(format!("{id}.log")))
}

/// It is locked until its job has gone for good, which is how `tpud logs --follow` knows when to stop.
pub struct JobLog {
    /// Where it is until its job has an id.
    pub draft: PathBuf,
    pub lock: File,
}

impl JobLog {
    /// With the file to write to.
    pub fn create() -> anyhow::Result<(Self, File)> {
        let folder = folder()?;
        let create = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
            let (output, draft) = tempfile::Builder::new().append(true).tempfile_in(&folder)?.keep()?;
            // Opened afresh, so that the job's processes do not inherit the lock with their output.
            let lock = File::options().read(true).write(true).open(&draft)?;
            lock.lock()?;
            io::Result::Ok((Self { draft, lock }, output))
        };
        create().with_context(|| format!("cannot keep the job's output in {}", folder.display()))
    }
}

/// Gives a log one more name. A log that has that name already, from a daemon that has lost its state, is kept beside it.
pub fn link(log: &Path, id: u64) -> anyhow::Result<()> {
    let path = path_of(id)?;
    if path.exists() {
        let stamp = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        fs::rename(&path, path.with_extension(format!("before-{stamp}.log")))?;
    }
    fs::hard_link(log, &path).with_context(|| format!("cannot make {}", path.display()))
}
