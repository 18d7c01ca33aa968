//! `tpud logs`.

use std::{fs::File, io, io::Write, thread, time::Duration};

use anyhow::Context;

use super::job_log;

const LOOK_EVERY: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Arguments {
    /// The id that `tpud run --detach` printed
    id: u64,
    /// Go on printing until the job has ended
    #[arg(long, short)]
    follow: bool,
}

pub fn run(Arguments { id, follow }: Arguments) -> anyhow::Result<()> {
    let path = job_log::path_of(id)?;
    let mut log = File::open(&path).with_context(|| {
        format!(
            "job {id} has no output here, which is kept only for your own `tpud run --detach` jobs on this host: {}",
            path.display()
        )
    })?;
    loop {
        // Asked first, so that the job's last words are not missed.
        let is_over = !follow || log.try_lock_shared().is_ok();
        io::copy(&mut log, &mut io::stdout())?;
        io::stdout().flush()?;
        if is_over {
            return Ok(());
        }
        thread::sleep(LOOK_EVERY);
    }
}
