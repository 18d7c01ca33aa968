//! A member's agent, which works on whether or not there is a session.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot, watch};
use tpud_core::lease::View;

use crate::agent::Agent;

type Errand = Box<dyn FnOnce(&mut Agent) + Send>;

/// The task ends when the last of these is dropped.
#[derive(Clone)]
pub struct AgentHandle {
    errands: mpsc::UnboundedSender<Errand>,
    pub views: watch::Receiver<Arc<View>>,
}

impl AgentHandle {
    pub fn spawn(mut agent: Agent) -> Self {
        let (errands, mut inbox) = mpsc::unbounded_channel::<Errand>();
        let (publish, views) = watch::channel(agent.view());
        tokio::spawn(async move {
            loop {
                agent.work(false);
                let view = agent.view();
                let is_new = !Arc::ptr_eq(&publish.borrow(), &view);
                if is_new {
                    publish.send_replace(view);
                }
                tokio::select! {
                    errand = inbox.recv() => match errand {
                        Some(errand) => errand(&mut agent),
                        None => break,
                    },
                    () = agent.changed() => {}
                }
            }
        });
        Self { errands, views }
    }

    /// Errands are run in order.
    pub fn tell(&self, errand: impl FnOnce(&mut Agent) + Send + 'static) {
        // It fails only if the runtime is shutting down.
        let _ = self.errands.send(Box::new(errand));
    }

    /// If the agent has gone this never returns, and the watchdog sees to that.
    pub async fn ask<T: Send + 'static>(&self, question: impl FnOnce(&mut Agent) -> T + Send + 'static) -> T {
        let (answer, answered) = oneshot::channel();
        self.tell(|agent| drop(answer.send(question(agent))));
        match answered.await {
            Ok(answer) => answer,
            Err(_) => std::future::pending().await,
        }
    }
}
