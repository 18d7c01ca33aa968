//! Durable state.

mod compaction;
mod embedded;
mod history;
mod record;
mod shared;

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
pub use compaction::{Compactor, Uncompacted};
pub use history::{Entry, History, Query};
use parking_lot::Mutex;
pub use record::{Decoded, RecordCodec};
pub use shared::Term;
use tpud_api::error::{Result, error};
use tpud_core::{
    lease::{Counters, LeaseId, Record},
    text,
};

use self::{
    embedded::{Changes, CommitError, Embedded, OpenError, Rows},
    history::{Archive, Filing, MOST_MIB_IN_ETCD, Writer},
    shared::Shared,
};
use crate::{blocking::Worker, platform::Platform};

/// Handing a commit to another thread and back wakes two idle cores. While commits are this quick, that would be a
/// large part of their time, and making them in place delays nobody noticeably.
const QUICK_COMMIT: Duration = Duration::from_millis(1);

/// A commit of this many records has several callers, so others are likely to be waiting for the thread meanwhile.
const CROWDED_COMMIT: usize = 8;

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
    pub async fn load(mut self, platform: Arc<Platform>, history_mib: usize) -> anyhow::Result<(Store, Vec<Record>)> {
        let codec = RecordCodec::new(platform);
        let (records, obsolete) = decode(&codec, self.rows).context(self.described.clone())?;
        if !obsolete.is_empty() {
            self.embedded.commit(obsolete, &[]).context(self.described.clone())?;
        }
        let embedded = Arc::new(Mutex::new(self.embedded));
        let archive = Archive::Embedded(Arc::downgrade(&embedded));
        let backing = Backing::Embedded {
            embedded,
            typical_commit: QUICK_COMMIT,
            is_lost: false,
            writer: Worker::new("tpud-store"),
        };
        Ok((Store::new(codec, backing, archive, history_mib).await.context(self.described)?, records))
    }

    pub fn chip_addresses(&self) -> anyhow::Result<Option<Vec<u8>>> {
        Ok(self.embedded.chip_addresses()?)
    }

    pub fn keep_chip_addresses(&mut self, addresses: &[u8]) -> anyhow::Result<()> {
        Ok(self.embedded.keep_chip_addresses(addresses)?)
    }

    pub fn may_name_chips(&self) -> bool {
        self.rows.values().any(|bytes| record::may_name_chips(bytes))
    }

    /// For a daemon that is to lease through etcd: the last fence given here, unless a lease given here still binds.
    pub fn check_idle(&self) -> anyhow::Result<u64> {
        let binding: Vec<LeaseId> = self.rows.values().filter_map(|bytes| record::binding_lease(bytes)).collect();
        if !binding.is_empty() {
            let ids = text::ranges(binding.into_iter().map(|id| id as i64));
            bail!("{}: it has live leases ({ids}). Start tpud without --etcd, and release them first", self.described);
        }
        Ok(self.counters().last_fence)
    }

    /// Makes this folder's next fence follow those that were given elsewhere.
    pub fn raise_fence(&mut self, fence: u64) -> anyhow::Result<()> {
        let stored = self.counters();
        let (key, value) = record::encode_counters(Counters { last_fence: stored.last_fence.max(fence), ..stored });
        self.embedded.commit(Changes::from([(key, value)]), &[]).context(self.described.clone())
    }

    fn counters(&self) -> Counters {
        self.rows.values().find_map(|bytes| record::counters(bytes)).unwrap_or_default()
    }
}

/// The records, and the deletion of those that no longer mean anything.
fn decode(codec: &RecordCodec, rows: Rows) -> anyhow::Result<(Vec<Record>, Changes)> {
    let (mut records, mut obsolete, mut binding_misfits) = (Vec::new(), Changes::new(), Vec::new());
    for (key, bytes) in rows {
        match codec.decode(&bytes) {
            Some(Decoded::Record(record)) => records.push(record),
            Some(Decoded::Misfit { id, hardware, binding: true }) => binding_misfits.push((id, hardware)),
            Some(Decoded::Misfit { .. }) => _ = obsolete.insert(key, None),
            Some(Decoded::Dormant) => {}
            None => bail!(OpenError::Damaged(format!("its record {key} is unreadable"))),
        }
    }
    if let Some((_, hardware)) = binding_misfits.first() {
        bail!(
            "it has live leases ({}) made for {hardware}, but this is {}. Start tpud as it was and release them, or use \
             another --state-dir",
            text::ranges(binding_misfits.iter().map(|&(id, _)| id as i64)),
            codec.hardware,
        );
    }
    Ok((records, obsolete))
}

enum Backing {
    /// `typical_commit` is a moving average.
    Embedded {
        embedded: Arc<Mutex<Embedded>>,
        typical_commit: Duration,
        is_lost: bool,
        writer: Worker,
    },
    Shared(Shared),
}

enum Change {
    /// `None` deletes the key.
    Row(String, Option<Vec<u8>>),
    History(Filing),
}

pub struct Store {
    codec: Arc<RecordCodec>,
    backing: Backing,
    chronicle: Writer,
    pub history: Arc<History>,
}

impl Store {
    async fn new(codec: RecordCodec, backing: Backing, archive: Archive, history_mib: usize) -> Result<Self> {
        let (codec, chronicle) = (Arc::new(codec), Writer::open(&archive, history_mib).await?);
        Ok(Self { history: Arc::new(History::new(archive, codec.clone())), codec, backing, chronicle })
    }

    /// A slice's state, for the daemon that has just been elected. The inner error is for state that cannot be read.
    pub async fn of_slice(
        term: Term,
        compactor: Compactor,
        platform: Arc<Platform>,
        history_mib: usize,
    ) -> Result<anyhow::Result<(Self, Vec<Record>)>> {
        let (codec, (shared, rows)) = (RecordCodec::new(platform), Shared::open(term, compactor).await?);
        let (decoded, archive) = (decode(&codec, rows), shared.archive());
        let store = Self::new(codec, Backing::Shared(shared), archive, history_mib.min(MOST_MIB_IN_ETCD)).await?;
        Ok(decoded.map(|(records, _)| (store, records)))
    }

    /// Whether what is stored may differ from what this daemon knows, so that it must answer nothing more from it.
    pub fn is_lost(&self) -> bool {
        match &self.backing {
            Backing::Embedded { is_lost, .. } => *is_lost,
            Backing::Shared(shared) => shared.is_lost(),
        }
    }

    /// Whether a commit of these will hold up the thread that awaits it.
    pub fn commits_in_place(&self, records: &[Record]) -> bool {
        records.len() < CROWDED_COMMIT
            && matches!(self.backing, Backing::Embedded { typical_commit, .. } if typical_commit < QUICK_COMMIT)
    }

    /// Call it last, so that files which have been removed since the last commit are not lost with the daemon.
    pub fn close(self) {
        if let Backing::Embedded { embedded, is_lost: false, .. } = self.backing
            && let Err(error) = embedded.lock().keep_in_place()
        {
            tracing::error!(%error, "the state folder has been changed under the daemon");
        }
    }

    /// Returns how long it took. After an error nothing has been stored, unless the store [is lost](Self::is_lost).
    pub async fn commit(&mut self, records: &[Record]) -> Result<Duration> {
        let (started, is_in_place) = (Instant::now(), self.commits_in_place(records));
        // The counters go first, so that no stored lease is ever ahead of them.
        let is_counters = |record: &&Record| matches!(record, Record::Counters(_));
        let ordered = records.iter().rfind(is_counters).into_iter().chain(records.iter().filter(|it| !is_counters(it)));
        let (mut changes, mut chronicle) = (Vec::new(), None);
        for record in ordered {
            changes.extend(self.codec.encode(record).map(|(key, value)| Change::Row(key, value)));
            if let Record::History(lease) = record
                && let Some(entry) = self.codec.encode_entry(lease)
            {
                let filings = chronicle.get_or_insert_with(|| self.chronicle.clone()).append(&entry);
                changes.extend(filings.into_iter().map(Change::History));
            }
        }
        match &mut self.backing {
            Backing::Shared(shared) => shared.commit(changes).await?,
            Backing::Embedded { embedded, typical_commit, is_lost, writer } => {
                let (mut rows, mut filings) = (Changes::new(), Vec::new());
                for change in changes {
                    match change {
                        Change::Row(key, value) => _ = rows.insert(key, value),
                        Change::History(filing) => filings.push(filing),
                    }
                }
                let embedded = embedded.clone();
                let commit = move || {
                    let started = Instant::now();
                    embedded.lock().commit(rows, &filings).map(|()| started.elapsed())
                };
                let outcome = match is_in_place {
                    true => commit(),
                    false => {
                        let no_thread = |cause| error!(Reason::StoreFailed, "nothing was changed: {cause}");
                        writer.run(commit).map_err(no_thread)?.await.expect("a commit does not panic")
                    }
                };
                *is_lost = matches!(outcome, Err(CommitError::Unsynced(_) | CommitError::Displaced(_)));
                let took = outcome.map_err(|cause| match cause {
                    CommitError::Unwritten(_) => error!(
                        Reason::StoreFailed,
                        "the daemon cannot write its state ({cause}), so nothing was changed; check its disk"
                    ),
                    _ => error!(Reason::StoreFailed, "{cause}"),
                })?;
                *typical_commit = (*typical_commit * 15 + took) / 16;
            }
        }
        if let Some(chronicle) = chronicle {
            self.chronicle = chronicle;
        }
        Ok(started.elapsed())
    }
}
