//! Durable keys and values in etcd, for the daemon that leads a slice.
//!
//! Every write is guarded by the *head*, a key that names the leader's term and counts its writes. So a deposed leader
//! can write nothing, a write that arrives late changes nothing, and one that timed out can be told from one that was
//! lost by looking at the head.

use std::time::Instant;

use tokio::sync::watch;
use tonic::Status;

use super::{
    Change, Compactor,
    embedded::{Changes, Rows},
    history::{Archive, Filing, Shelf},
};
use crate::etcd::{
    Etcd,
    wire::{Compare, RequestOp, TxnRequest},
};

/// etcd allows 128 operations and 1.5 MiB. The rest are for the head, and for a lease's entry in the history, which must
/// go with its deletion. No record comes near the remaining half MiB.
const MOST_CHANGES: usize = 120;
const MOST_BYTES: usize = 1 << 20;

/// The right to write a slice's state, as won in an election.
pub struct Term {
    pub etcd: Etcd,
    pub prefix: String,
    pub history_prefix: String,
    pub head_key: String,
    /// Unique to this term.
    pub name: String,
    /// Until when no other daemon can have been elected.
    pub valid_until: watch::Receiver<Instant>,
}

impl Term {
    pub fn head(&self, writes: u64) -> String {
        format!("{} {writes}", self.name)
    }
}

pub(super) fn history_key(prefix: &str, shelf: Shelf, key: u64) -> String {
    format!("{prefix}{}/{key:016x}", shelf.name())
}

/// What goes into one transaction.
#[derive(Default)]
struct Part {
    changes: Changes,
    filings: Vec<Filing>,
    bytes: usize,
}

pub struct Shared {
    term: Term,
    writes: u64,
    has_failed: bool,
    compactor: Compactor,
}

impl Shared {
    pub async fn open(term: Term, compactor: Compactor) -> Result<(Self, Rows), Status> {
        let stored = term.etcd.list(&term.prefix).await?.into_iter();
        let rows = stored.map(|row| (row.key[term.prefix.len()..].to_owned(), row.value)).collect();
        Ok((Self { term, writes: 0, has_failed: false, compactor }, rows))
    }

    pub(super) fn archive(&self) -> Archive {
        Archive::Shared { etcd: self.term.etcd.clone(), prefix: self.term.history_prefix.clone() }
    }

    pub fn is_lost(&self) -> bool {
        self.has_failed || *self.term.valid_until.borrow() < Instant::now()
    }

    /// Too many changes for one transaction are split, in order, so that what is stored is always a state that the
    /// machine has passed through. After an error the outcome is unknown, and the next term finds out.
    pub(super) async fn commit(&mut self, changes: Vec<Change>) -> Result<(), Status> {
        self.has_failed = true;
        let mut part = Part::default();
        for change in changes {
            match change {
                Change::History(filing) => {
                    part.bytes += if let Filing::Put(_, _, value) = &filing { value.len() } else { 0 };
                    part.filings.push(filing);
                }
                Change::Row(key, value) => {
                    if part.changes.len() + part.filings.len() >= MOST_CHANGES || part.bytes > MOST_BYTES {
                        self.write(std::mem::take(&mut part)).await?;
                    }
                    let size = |value: &Option<Vec<u8>>| {
                        self.term.prefix.len() + key.len() + value.as_ref().map_or(0, Vec::len)
                    };
                    part.bytes = part.bytes + size(&value) - part.changes.get(&key).map_or(0, size);
                    part.changes.insert(key, value);
                }
            }
        }
        self.write(part).await?;
        self.has_failed = false;
        Ok(())
    }

    async fn write(&mut self, Part { changes, filings, bytes }: Part) -> Result<(), Status> {
        let Term { etcd, prefix, history_prefix, head_key, .. } = &self.term;
        let (before, after) = (self.term.head(self.writes), self.term.head(self.writes + 1));
        let rows = changes.into_iter().map(|(key, value)| match value {
            Some(value) => RequestOp::put(&format!("{prefix}{key}"), value, 0),
            None => RequestOp::delete(&format!("{prefix}{key}")),
        });
        let key_of = |shelf, key| history_key(history_prefix, shelf, key);
        let operations = rows.chain(filings.into_iter().map(|filing| match filing {
            Filing::Put(shelf, key, value) => RequestOp::put(&key_of(shelf, key), value, 0),
            Filing::DropBelow(shelf, key) => RequestOp::delete_range(key_of(shelf, 0), key_of(shelf, key)),
        }));
        let answer = etcd.txn(TxnRequest {
            compare: vec![Compare::holds(head_key, before.as_bytes())],
            success: operations.chain([RequestOp::put(head_key, after.clone(), 0)]).collect(),
            failure: vec![RequestOp::get(head_key, false)],
        });
        let answer = answer.await?;
        // An earlier attempt may have got through.
        if !answer.succeeded && answer.found(0).is_none_or(|head| head.value != after.as_bytes()) {
            return Err(Status::aborted("another daemon has been elected"));
        }
        self.writes += 1;
        self.compactor.wrote(answer.header.revision, bytes);
        Ok(())
    }
}
