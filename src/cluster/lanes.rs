//! The connections on which calls are forwarded: one for each user and daemon.
//!
//! HTTP/2's streams and windows are shared by a connection, so no user can use up another's, or a session's.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tonic::{Status, transport::Channel};

use super::keys::Keys;
use crate::server::Payer;

/// A lane outlives its last call by this much, so that a hang-up is not mistaken for the loss of the connection.
const IDLE_LIFE: Duration = Duration::from_secs(60);

struct Lane {
    channel: Channel,
    last_call_ended: Mutex<Instant>,
}

/// Keeps its lane open.
pub struct Passage(Arc<Lane>);

impl Passage {
    pub fn channel(&self) -> Channel {
        self.0.channel.clone()
    }
}

impl Drop for Passage {
    fn drop(&mut self) {
        *self.0.last_call_ended.lock() = Instant::now();
    }
}

#[derive(Default)]
pub struct Lanes(Mutex<HashMap<(Payer, SocketAddr), Arc<Lane>>>);

impl Lanes {
    pub fn enter(&self, keys: &Keys, payer: Payer, address: SocketAddr) -> Result<Passage, Status> {
        let mut lanes = self.0.lock();
        let key = (payer, address);
        if let Some(lane) = lanes.get(&key) {
            return Ok(Passage(lane.clone()));
        }
        let endpoint = keys.endpoint(address).map_err(|cause| Status::internal(cause.to_string()))?;
        let lane = Arc::new(Lane { channel: endpoint.connect_lazy(), last_call_ended: Mutex::new(Instant::now()) });
        lanes.insert(key, lane.clone());
        Ok(Passage(lane))
    }

    /// Never returns.
    pub async fn close_idle(&self) {
        loop {
            tokio::time::sleep(IDLE_LIFE).await;
            self.0
                .lock()
                .retain(|_, lane| Arc::strong_count(lane) > 1 || lane.last_call_ended.lock().elapsed() < IDLE_LIFE);
        }
    }
}
