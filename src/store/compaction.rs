//! Discards etcd's history, which it would otherwise keep until its quota stopped all writes.
//!
//! A compaction is of the whole of etcd, and other software may need its old revisions. So it is done only where
//! every key is tpud's.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::watch;
use tonic::Code;

use crate::etcd::{Etcd, KEY_PREFIX};

/// History is kept for one to two of these, or of these bytes.
const HISTORY_TIME: Duration = Duration::from_secs(300);
const HISTORY_BYTES: usize = 64 << 20;
/// etcd's own cost for each revision is a few hundred bytes.
const REVISION_BYTES: usize = 512;

/// Why etcd's history is left to grow.
#[derive(Clone, PartialEq)]
pub enum Uncompacted {
    Shared,
    /// With what etcd said.
    Refused(Arc<str>),
}

impl Uncompacted {
    pub fn finding(&self) -> String {
        match self {
            Self::Shared => "etcd has other software's keys, so tpud does not compact its history".to_owned(),
            Self::Refused(why) => {
                format!("tpud cannot compact etcd's history, and a full etcd stops all grants: {why}")
            }
        }
    }

    pub fn remedy(&self) -> &'static str {
        match self {
            Self::Shared => "see that etcd runs with --auto-compaction-retention=1h, or give tpud an etcd of its own",
            Self::Refused(_) => {
                "give tpud's etcd user the role root (etcdctl user grant-role NAME root), or run etcd with \
                 --auto-compaction-retention=1h"
            }
        }
    }
}

pub struct Compactor {
    etcd: Etcd,
    trouble: watch::Sender<Option<Uncompacted>>,
    mark: Option<Mark>,
}

/// The revision to compact to next.
struct Mark {
    revision: i64,
    made: Instant,
    bytes_since: usize,
}

impl Compactor {
    pub fn new(etcd: Etcd, trouble: watch::Sender<Option<Uncompacted>>) -> Self {
        Self { etcd, trouble, mark: None }
    }

    pub(super) fn wrote(&mut self, revision: i64, bytes: usize) {
        let compact_to = match &mut self.mark {
            // This discards nothing, and shows at once whether we may.
            None => 1,
            Some(mark) => {
                mark.bytes_since += bytes + REVISION_BYTES;
                if mark.made.elapsed() < HISTORY_TIME && mark.bytes_since < HISTORY_BYTES {
                    return;
                }
                mark.revision
            }
        };
        self.mark = Some(Mark { revision, made: Instant::now(), bytes_since: 0 });
        tokio::spawn(compact(self.etcd.clone(), compact_to, self.trouble.clone()));
    }
}

async fn compact(etcd: Etcd, revision: i64, trouble: watch::Sender<Option<Uncompacted>>) {
    let attempt = async {
        match etcd.has_keys_outside(KEY_PREFIX).await? {
            true => Ok(Some(Uncompacted::Shared)),
            false => etcd.compact(revision).await.map(|()| None),
        }
    };
    let found = match attempt.await {
        Ok(found) => found,
        // Someone has compacted further.
        Err(status) if status.code() == Code::OutOfRange => None,
        // The next one makes up for it.
        Err(status) if status.code() == Code::Unavailable => return,
        Err(status) => Some(Uncompacted::Refused(status.message().into())),
    };
    if let Some(found) = &found {
        tracing::warn!(remedy = found.remedy(), "{}", found.finding());
    }
    trouble.send_replace(found);
}
