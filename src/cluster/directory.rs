//! A slice's keys in etcd, all under `/tpud/NAME/`, and the election that uses them.
//!
//! | Key | Value |
//! |---|---|
//! | `slice` | the format, the hardware, and the daemons' certificate |
//! | `measurement` | where each worker is, once probed |
//! | `leader` | who leads; it goes with the leader's etcd lease |
//! | `head` | the guard on every write |
//! | `state/...` | the records of the embedded store, and those of past gangs and skipped fences |

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tonic::Status;
use tpud_api::secret;

use super::{json, keys::Keys};
use crate::{
    discovery::SliceMeasurement,
    etcd::{
        Etcd, KEY_PREFIX,
        wire::{Compare, RequestOp, TxnRequest, TxnResponse},
    },
    store::Term,
};

/// Version 2 has records that 0.1.0 cannot read, and keeps its daemons from starting. Version 1 opens as it is.
const FORMAT_VERSION: u32 = 2;
/// How long after a leader's death another can be elected. etcd's own elections must fit within it.
const LEADER_TTL: Duration = Duration::from_secs(3);
const RENEW_EVERY: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
struct SliceRecord {
    format: u32,
    hardware: String,
    keys: Keys,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Leader {
    pub instance: String,
    pub address: SocketAddr,
    /// Of the protocol between daemons. 0.1.0 did not say.
    #[serde(default)]
    pub version: u32,
}

pub struct Election {
    pub leader: Option<Leader>,
    leader_at: i64,
    leader_lease: i64,
    pub measured_at: i64,
}

/// An election that has been won.
pub struct LeaderLease {
    lease: i64,
    valid_until: watch::Sender<Instant>,
}

#[derive(Clone)]
pub struct Directory {
    pub etcd: Etcd,
    pub name: String,
}

impl Directory {
    fn key(&self, name: &str) -> String {
        format!("{KEY_PREFIX}{}/{name}", self.name)
    }

    /// The first daemon says what the slice is. The inner error is for a daemon that does not belong in it.
    pub async fn register(&self, hardware: &str, host_name: &str) -> Result<anyhow::Result<Keys>, Status> {
        let keys = Keys::generate().map_err(|cause| Status::internal(cause.to_string()))?;
        let key = self.key("slice");
        let ours = SliceRecord { format: FORMAT_VERSION, hardware: hardware.to_owned(), keys };
        let put_unless_there = TxnRequest {
            compare: vec![Compare::revision(&key, 0)],
            success: vec![RequestOp::put(&key, json::encode(&ours), 0)],
            failure: vec![RequestOp::get(&key, false)],
        };
        let answer = self.etcd.txn(put_unless_there).await?;
        let Some(stored) = answer.found(0) else { return Ok(Ok(ours.keys)) };
        let theirs = self.check_record(&stored.value, hardware, host_name);
        if let Ok(older) = &theirs
            && older.format < FORMAT_VERSION
        {
            let raised = json::encode(&SliceRecord { keys: older.keys.clone(), ..ours });
            let compare = vec![Compare::revision(&key, stored.mod_revision)];
            self.etcd
                .txn(TxnRequest { compare, success: vec![RequestOp::put(&key, raised, 0)], failure: vec![] })
                .await?;
        }
        Ok(theirs.map(|theirs| theirs.keys))
    }

    /// Reads what the first daemon has stored, and refuses a host that does not match it.
    fn check_record(&self, stored: &[u8], hardware: &str, host_name: &str) -> anyhow::Result<SliceRecord> {
        let name = &self.name;
        let format = serde_json::from_slice::<serde_json::Value>(stored).ok().and_then(|it| it["format"].as_u64());
        ensure!(format <= Some(FORMAT_VERSION.into()), "the slice {name} is stored in a newer format; upgrade tpud");
        let theirs: SliceRecord =
            serde_json::from_slice(stored).with_context(|| format!("{} in etcd is damaged", self.key("slice")))?;
        ensure!(
            theirs.hardware == hardware,
            "{host_name} is refused: it is part of {hardware}, but the slice {name} is {}. Give another --slice or, \
             if that slice is gone, delete the keys under {} in etcd",
            theirs.hardware,
            self.key("")
        );
        Ok(theirs)
    }

    /// With the revision at which it was stored, which is 0 if there is none.
    pub async fn measurement(&self) -> Result<(Option<SliceMeasurement>, i64), Status> {
        let answer = self.run(vec![RequestOp::get(&self.key("measurement"), false)]).await?;
        Ok(answer.found(0).map_or((None, 0), |stored| (json::decode(&stored.value).ok(), stored.mod_revision)))
    }

    /// `None` withdraws it. Every daemon then takes up its topology afresh.
    pub async fn set_measurement(&self, replacing: i64, new: Option<&SliceMeasurement>) -> Result<(), Status> {
        let key = self.key("measurement");
        let change = new.map_or_else(|| RequestOp::delete(&key), |new| RequestOp::put(&key, json::encode(new), 0));
        let request =
            TxnRequest { compare: vec![Compare::revision(&key, replacing)], success: vec![change], failure: vec![] };
        self.etcd.txn(request).await.map(drop)
    }

    pub async fn election(&self) -> Result<Election, Status> {
        let reads = vec![RequestOp::get(&self.key("leader"), false), RequestOp::get(&self.key("measurement"), true)];
        let answer = self.run(reads).await?;
        let revision = |place| answer.found(place).map_or(0, |stored| stored.mod_revision);
        let leader = answer.found(0).map(|stored| json::decode(&stored.value)).transpose()?;
        let leader_lease = answer.found(0).map_or(0, |stored| stored.lease);
        Ok(Election { leader, leader_at: revision(0), leader_lease, measured_at: revision(1) })
    }

    /// Wins unless the leader's key has changed since it was `seen`.
    pub async fn campaign(&self, seen: &Election, us: &Leader) -> Result<Option<(Term, LeaderLease)>, Status> {
        let valid_until = watch::Sender::new(Instant::now() + LEADER_TTL);
        let lease = self.etcd.grant_lease(LEADER_TTL).await?.id;
        let term = Term {
            etcd: self.etcd.clone(),
            prefix: self.key("state/"),
            history_prefix: self.key(""),
            head_key: self.key("head"),
            name: secret::generate(),
            valid_until: valid_until.subscribe(),
        };
        let key = self.key("leader");
        let answer = self.etcd.txn(TxnRequest {
            compare: vec![Compare::revision(&key, seen.leader_at)],
            success: vec![
                RequestOp::put(&key, json::encode(us), lease),
                RequestOp::put(&term.head_key, term.head(0), 0),
            ],
            failure: vec![],
        });
        let has_won = answer.await?.succeeded;
        if has_won && seen.leader_lease != 0 {
            // A leader that we have deposed would otherwise find out only at its next write.
            let _it_may_have_lapsed =
                tokio::time::timeout(RENEW_EVERY, self.etcd.revoke_lease(seen.leader_lease)).await;
        }
        Ok(has_won.then_some((term, LeaderLease { lease, valid_until })))
    }

    /// Returns, with the reason, once it cannot be kept.
    pub async fn keep(&self, leader_lease: &LeaderLease, measured_at: i64) -> String {
        loop {
            tokio::time::sleep(RENEW_EVERY).await;
            let asked = Instant::now();
            let due = *leader_lease.valid_until.borrow();
            let both = async { tokio::try_join!(self.etcd.keep_alive(leader_lease.lease), self.election()) };
            match tokio::time::timeout_at(due.into(), both).await {
                Ok(Ok((_, election))) if election.measured_at != measured_at => {
                    return "there is a new measurement".into();
                }
                Ok(Ok((lease, _))) if lease.ttl > 0 => {
                    leader_lease.valid_until.send_replace(asked + LEADER_TTL);
                }
                Ok(Ok(_)) => return "its etcd lease has lapsed".into(),
                Ok(Err(status)) => return status.message().to_owned(),
                Err(_) => return "etcd has not answered in time".into(),
            }
        }
    }

    /// Saves the others from waiting for it to lapse, which it does if this fails.
    pub async fn resign(&self, leader_lease: LeaderLease) {
        let _ = tokio::time::timeout(RENEW_EVERY, self.etcd.revoke_lease(leader_lease.lease)).await;
    }

    async fn run(&self, success: Vec<RequestOp>) -> Result<TxnResponse, Status> {
        self.etcd.txn(TxnRequest { success, ..Default::default() }).await
    }
}
