//! The leader's list of who is there, and the coordinator's way to their agents.

use std::sync::Arc;

use tokio::sync::watch;
use tpud_core::lease::Assignment;

use super::{protocol, session::Session};
use crate::{coordinator::Agents, store::RecordCodec, wire::peer::join_response::Kind};

/// By host. In a slice on etcd, a host's id is its rank of position.
pub type Roster = watch::Sender<Vec<Option<Arc<Session>>>>;

pub struct RemoteAgents {
    pub roster: Roster,
    pub codec: RecordCodec,
}

impl Agents for RemoteAgents {
    fn assign(&mut self, host: usize, assignment: &dyn Fn() -> Assignment) {
        if let Some(session) = &self.roster.borrow()[host] {
            session.send(Kind::Assignment(protocol::encode_assignment(&self.codec, &assignment())));
        }
    }

    fn welcome(&mut self, host: usize, session: u64) {
        if let Some(current) = &self.roster.borrow()[host]
            && current.id == session
        {
            current.welcome();
        }
    }
}
