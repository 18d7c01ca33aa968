//! What a member's agent keeps in the state folder: its leases, in case etcd loses them, and the outcomes of ranks that
//! no leader has heard of yet.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use prost::Message;
use tokio::sync::{Mutex, Notify};
use tpud_core::lease::{Recollection, Status};

use super::{agent_task::AgentHandle, protocol};
use crate::{
    convert::peer::{decode_status, encode_status},
    durable_file,
    store::RecordCodec,
    wire::peer,
};

const FORMAT_VERSION: u32 = 1;
/// No grant waits for this file, and most leases that are shorter than this never reach it.
const WRITE_AFTER: Duration = Duration::from_millis(250);

pub struct Memory {
    path: PathBuf,
    codec: RecordCodec,
    /// Without the counters, which alone are not worth a write.
    written: Mutex<(Vec<peer::assignment::Duty>, Vec<peer::Status>)>,
    pub is_stale: Notify,
}

impl Memory {
    pub fn open(state_dir: &Path, codec: RecordCodec) -> anyhow::Result<(Self, Recollection)> {
        let path = state_dir.join("agent.binpb");
        let damaged = || format!("cannot use {}; once no job runs on these chips, remove it", path.display());
        let stored = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => peer::Memory::default(),
            read => peer::Memory::decode(&read.with_context(damaged)?[..]).with_context(damaged)?,
        };
        ensure!(stored.format <= FORMAT_VERSION, "{} is from a newer tpud. Upgrade tpud", path.display());
        let held = stored.held.unwrap_or_default();
        let written = Mutex::new((held.duties.clone(), stored.statuses.clone()));
        let held = protocol::decode_assignment(&codec, held).with_context(damaged)?;
        let outcomes = stored.statuses.into_iter().map(decode_status).filter_map(|(key, it)| Some((key, it.outcome?)));
        Ok((
            Self { path, codec, written, is_stale: Notify::new() },
            Recollection { held, outcomes: outcomes.collect() },
        ))
    }

    /// Returns once what the agent has is durable.
    pub async fn save(&self, agent: &AgentHandle) -> io::Result<()> {
        let mut written = self.written.lock().await;
        let Recollection { held, outcomes } = agent.ask(|agent| agent.logic.recollection()).await;
        let held = protocol::encode_assignment(&self.codec, &held);
        let status = |(key, outcome)| encode_status(&key, &Status { outcome: Some(outcome), ..Status::default() });
        let statuses: Vec<_> = outcomes.into_iter().map(status).collect();
        let now = (held.duties.clone(), statuses.clone());
        if now != *written {
            let path = self.path.clone();
            let stored = peer::Memory { format: FORMAT_VERSION, held: Some(held), statuses };
            tokio::task::spawn_blocking(move || durable_file::replace(&path, &stored.encode_to_vec())).await??;
            *written = now;
        }
        Ok(())
    }

    /// Never returns.
    pub async fn keep_up(&self, agent: &AgentHandle) {
        loop {
            self.is_stale.notified().await;
            tokio::time::sleep(WRITE_AFTER).await;
            self.save_or_warn(agent).await;
        }
    }

    pub async fn save_or_warn(&self, agent: &AgentHandle) {
        if let Err(error) = self.save(agent).await {
            tracing::warn!(%error, path = %self.path.display(), "cannot note this host's leases");
        }
    }
}
