//! The coordinator's way to the agents: a call on a single host, and the members' sessions in a slice.

use std::sync::Arc;

use tpud_core::lease::{Assignment, Event};

use crate::agent::Agent;

#[tonic::async_trait]
pub trait Agents: Send + Sync {
    /// `assignment` is not asked for if nobody is there to hear it.
    fn assign(&mut self, host: usize, assignment: &dyn Fn() -> Assignment);

    /// Lets a session with a host of a slice begin.
    fn welcome(&mut self, _host: usize, _session: u64) {}

    /// The view of an agent that is called directly, if that is new. Those of a slice send theirs.
    fn look(&mut self, _before_grant: bool) -> Option<Event> {
        None
    }

    /// Waits until all that `look` has set going is done or overdue, and returns whether to look again. Nothing may be
    /// granted before then. It is safe to cancel and call again.
    async fn finish_looking(&mut self) -> bool {
        false
    }

    /// Returns when `look` may have something new to say.
    async fn changed(&mut self) {
        std::future::pending().await
    }
}

#[tonic::async_trait]
impl Agents for Agent {
    fn assign(&mut self, _: usize, assignment: &dyn Fn() -> Assignment) {
        Agent::assign(self, assignment());
    }

    fn look(&mut self, before_grant: bool) -> Option<Event> {
        self.work(before_grant).map(|view| Event::Viewed { host: self.host(), view })
    }

    async fn finish_looking(&mut self) -> bool {
        self.finish_trials().await
    }

    async fn changed(&mut self) {
        Agent::changed(self).await;
    }
}

/// The daemon that has forwarded a call.
#[tonic::async_trait]
pub trait Forwarder: Send + Sync {
    /// Asked when the call has been dropped. If the way from that daemon is whole, then it was the caller who hung up.
    async fn answers(self: Arc<Self>) -> bool;
}
