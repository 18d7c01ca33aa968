//! Durable state.

mod embedded;
mod record;

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use parking_lot::Mutex;

use self::{
    embedded::{Changes, Embedded, OpenError, Rows},
    record::{Decoded, RecordCodec},
};
use crate::{
    error::{Result, error},
    lease::Record,
    platform::Platform,
    text,
};

/// Handing a commit to another thread and back costs some tens of microseconds. While commits are this quick, that
/// would be a large part of their time, and making them in place delays nobody noticeably.
const QUICK_COMMIT: Duration = Duration::from_micros(300);

/// A state folder that this daemon has locked and checked.
pub struct Folder {
    described: String,
    embedded: Embedded,
    rows: Rows,
}

impl Folder {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let described = format!("cannot use the state in {}", path.display());
        let (embedded, rows) = Embedded::open(path).context(described.clone())?;
        Ok(Self { described, embedded, rows })
    }

    /// Reads the state as being about this platform's chips.
    pub fn load(mut self, platform: Arc<Platform>) -> anyhow::Result<(Store, Vec<Record>)> {
        let codec = RecordCodec::new(platform);
        let (mut records, mut obsolete, mut binding_misfits) = (Vec::new(), Changes::new(), Vec::new());
        for (key, bytes) in self.rows {
            match codec.decode(&bytes) {
                Some(Decoded::Record(record)) => records.push(record),
                Some(Decoded::Misfit { id, hardware, binding: true }) => binding_misfits.push((id, hardware)),
                Some(Decoded::Misfit { .. }) => _ = obsolete.insert(key, None),
                Some(Decoded::Dormant) => {}
                None => {
                    return Err(OpenError::Damaged(format!("its record {key} is unreadable"))).context(self.described);
                }
            }
        }
        if let Some((_, hardware)) = binding_misfits.first() {
            bail!(
                "{}: it has live leases ({}) made for {hardware}, but this is {}. Start tpud as it was and release \
                 them, or use another --state-dir",
                self.described,
                text::ranges(binding_misfits.iter().map(|&(id, _)| id as i64)),
                codec.hardware,
            );
        }
        if !obsolete.is_empty() {
            self.embedded.commit(obsolete).context(self.described)?;
        }
        Ok((Store { embedded: Arc::new(Mutex::new(self.embedded)), codec, typical_commit: QUICK_COMMIT }, records))
    }
}

pub struct Store {
    embedded: Arc<Mutex<Embedded>>,
    codec: RecordCodec,
    /// A moving average.
    typical_commit: Duration,
}

impl Store {
    /// Stores all the records or none, and returns how long that took.
    pub async fn commit(&mut self, records: &[Record]) -> Result<Duration> {
        let changes: Changes = records.iter().map(|record| self.codec.encode(record)).collect();
        let embedded = self.embedded.clone();
        let commit = move || {
            let started = Instant::now();
            embedded.lock().commit(changes).map(|()| started.elapsed())
        };
        let outcome = match self.typical_commit < QUICK_COMMIT {
            true => commit(),
            false => tokio::task::spawn_blocking(commit).await.expect("a commit does not panic"),
        };
        let took = outcome.map_err(|cause| {
            error!(UNAVAILABLE, "the daemon cannot write its state ({cause}), so nothing was changed; check its disk")
        })?;
        self.typical_commit = (self.typical_commit * 15 + took) / 16;
        Ok(took)
    }
}
