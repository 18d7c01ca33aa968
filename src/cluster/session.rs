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

use super::protocol::{self, Hello, Order};
use crate::{coordinator::Forwarder, discovery::WorkerMeasurement, wire::peer::join_response::Kind};

type Answer = Option<Result<WorkerMeasurement, String>>;

pub struct Session {
    pub id: u64,
    pub instance: String,
    pub machine_name: String,
    pub address: SocketAddr,
    pub closed: CancellationToken,
    /// Until then orders are dropped, since the welcome repeats those that still matter.
    pub is_welcomed: AtomicBool,
    outbox: mpsc::UnboundedSender<Kind>,
    last_question: AtomicU64,
    questions: Mutex<HashMap<u64, oneshot::Sender<Answer>>>,
}

impl Session {
    pub fn new(hello: &Hello, closed: CancellationToken) -> (Arc<Self>, mpsc::UnboundedReceiver<Kind>) {
        let (outbox, orders) = mpsc::unbounded_channel();
        let session = Self {
            id: getrandom::u64().expect("Linux always has randomness once it has booted"),
            instance: hello.instance.clone(),
            machine_name: hello.machine_name.clone(),
            address: hello.address,
            closed,
            is_welcomed: AtomicBool::new(false),
            outbox,
            last_question: AtomicU64::new(0),
            questions: Mutex::default(),
        };
        (Arc::new(session), orders)
    }

    pub fn order(&self, order: &Order) {
        self.send(Kind::OrderJson(protocol::encode(order)));
    }

    pub fn send(&self, kind: Kind) {
        if self.is_welcomed.load(Relaxed) {
            // It fails only if the session has closed.
            let _ = self.outbox.send(kind);
        }
    }

    /// `None` if the session closes first.
    pub async fn ask(&self, measure: bool) -> Option<Answer> {
        let (number, (answer, answered)) = (self.last_question.fetch_add(1, Relaxed), oneshot::channel());
        self.questions.lock().insert(number, answer);
        self.order(&Order::Ask { number, measure });
        self.closed.run_until_cancelled(answered).await?.ok()
    }

    pub fn answered(&self, number: u64, answer: Answer) {
        if let Some(asker) = self.questions.lock().remove(&number) {
            // The asker may have given up.
            let _ = asker.send(answer);
        }
    }
}

#[tonic::async_trait]
impl Forwarder for Session {
    async fn answers(self: Arc<Self>) -> bool {
        self.ask(false).await.is_some()
    }
}
