//! One member's session, as the leader sees it.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::protocol;
use crate::{
    coordinator::Forwarder,
    server::PeerConnection,
    wire::peer::{self, answer::Measured, join_response::Kind},
};

type Answer = Option<Measured>;

pub struct Session {
    pub id: u64,
    pub instance: String,
    pub machine_name: String,
    pub address: SocketAddr,
    pub closed: CancellationToken,
    /// Until then nothing is sent: the coordinator has yet to hear what this host holds.
    is_welcomed: AtomicBool,
    outbox: mpsc::UnboundedSender<Kind>,
    last_question: AtomicU64,
    questions: Mutex<HashMap<u64, oneshot::Sender<Answer>>>,
}

impl Session {
    pub fn new(
        hello: &peer::Hello,
        address: SocketAddr,
        closed: CancellationToken,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<Kind>) {
        let (outbox, orders) = mpsc::unbounded_channel();
        let session = Self {
            id: getrandom::u64().expect("Linux always has randomness once it has booted"),
            instance: hello.instance.clone(),
            machine_name: hello.machine_name.clone(),
            address,
            closed,
            is_welcomed: AtomicBool::new(false),
            outbox,
            last_question: AtomicU64::new(0),
            questions: Mutex::default(),
        };
        (Arc::new(session), orders)
    }

    pub fn welcome(&self) {
        self.is_welcomed.store(true, Relaxed);
        self.send(Kind::Welcome(peer::Welcome { version: protocol::VERSION, session: self.id }));
    }

    pub fn is_welcomed(&self) -> bool {
        self.is_welcomed.load(Relaxed)
    }

    pub fn send(&self, kind: Kind) {
        if self.is_welcomed() {
            // It fails only if the session has closed.
            let _ = self.outbox.send(kind);
        }
    }

    /// `None` if the session closes first.
    pub async fn ask(&self, measure: bool) -> Option<Answer> {
        let number = self.last_question.fetch_add(1, Relaxed);
        let (answer, answered) = oneshot::channel();
        self.questions.lock().insert(number, answer);
        self.send(Kind::Question(peer::Question { number, measure }));
        self.closed.run_until_cancelled(answered).await?.ok()
    }

    pub fn answered(&self, number: u64, answer: Answer) {
        if let Some(asker) = self.questions.lock().remove(&number) {
            // The asker may have given up.
            let _ = asker.send(answer);
        }
    }
}

/// The way by which a forwarded call has come.
pub struct Forwarded(pub Arc<Session>, pub PeerConnection);

#[tonic::async_trait]
impl Forwarder for Forwarded {
    async fn answers(self: Arc<Self>) -> bool {
        let Self(session, PeerConnection(closed)) = &*self;
        session.ask(false).await.is_some() && !closed.is_cancelled()
    }
}
