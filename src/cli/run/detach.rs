//! `tpud run --detach`: the command returns with the job's id, and the job goes on without it.

use std::{
    env, fs,
    io::{self, PipeWriter, Write},
    ops::ControlFlow,
    os::fd::AsRawFd,
    process::ExitCode,
};

use anyhow::{Context, ensure};

use crate::{
    cli::{
        job_log::{self, JobLog},
        output,
    },
    host::jobs::KEEPER_VARIABLE,
    job::{self, Detached},
};

pub struct Background {
    log: JobLog,
    to_caller: PipeWriter,
}

/// The caller's own process breaks off, with how it is to exit.
pub fn start() -> anyhow::Result<ControlFlow<ExitCode, Background>> {
    ensure!(
        env::var_os(KEEPER_VARIABLE).is_none(),
        "a job that is started inside another `tpud run` job ends with that one, so it cannot be detached"
    );
    let (log, output) = JobLog::create()?;
    let code = match job::detach(output, Some(log.lock.as_raw_fd()))? {
        Detached::Background(to_caller) => return Ok(ControlFlow::Continue(Background { log, to_caller })),
        Detached::Told(id) => output::print(&id).map(|()| ExitCode::SUCCESS)?,
        Detached::Relayed(status) => job::end_like(status),
        Detached::Ended(status) => {
            io::copy(&mut fs::File::open(&log.draft)?, &mut io::stderr())?;
            fs::remove_file(&log.draft)?;
            job::end_like(status)
        }
    };
    Ok(ControlFlow::Break(code))
}

impl Background {
    /// The daemon has accepted a request. `first` is the job's id, if this is a later lease of it.
    pub fn accepted(&self, lease: u64, first: Option<u64>) -> anyhow::Result<()> {
        if let Some(first) = first {
            // Its user may have removed the log, which is no reason to stop.
            let _ = job_log::link(&job_log::path_of(first)?, lease);
        } else if self.log.draft.exists() {
            job_log::link(&self.log.draft, lease)?;
            fs::remove_file(&self.log.draft)?;
            writeln!(&self.to_caller, "{lease}").context("`tpud run` was interrupted before it had the job's id")?;
        }
        Ok(())
    }
}
