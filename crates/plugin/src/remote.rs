//! Commands to the lease's driver process, and what becomes of them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::{SetOnce, oneshot};
use tpud_api::{
    Pipe,
    error::{Error, Result, error, fail},
    stream::{Command, PipeKind, Reply, command, reply},
};

use crate::{
    process::{self, RUNTIME},
    transport::{Reader, Transport},
};

/// Deletes go with the next command. If none comes within this time, they go by themselves.
const DELETE_AFTER: Duration = Duration::from_millis(20);

/// What waits for a command's reply. It runs on the network thread, and must not wait.
pub struct Pending {
    /// What is still to be filled, of a download.
    pub destination: &'static mut [u8],
    pub then: Box<dyn FnOnce(Result<Option<reply::Kind>>) + Send>,
}

impl Pending {
    pub fn new(then: impl FnOnce(Result<Option<reply::Kind>>) + Send + 'static) -> Self {
        Self { destination: &mut [], then: Box::new(then) }
    }
}

#[derive(Default)]
struct State {
    pending: FxHashMap<u64, Pending>,
    deletes: Vec<u64>,
    is_flush_due: bool,
}

pub struct Remote {
    pub transport: Arc<Transport>,
    commands: Arc<Pipe>,
    last_id: AtomicU64,
    state: Mutex<State>,
    /// Set under the lock, so that nothing is left pending.
    failure: SetOnce<Error>,
}

impl Remote {
    pub fn start(transport: Arc<Transport>) -> Arc<Self> {
        let (commands, (last_id, state, failure)) = (transport.open(PipeKind::Commands), Default::default());
        let this = Arc::new(Self { transport, commands, last_id, state, failure });
        RUNTIME.spawn(this.clone().serve_replies());
        this
    }

    /// The first of `count` ids that follow one another.
    pub fn new_ids(&self, count: usize) -> u64 {
        self.last_id.fetch_add(count as u64, Relaxed) + 1
    }

    pub fn end(&self, cause: Error) {
        self.commands.close(cause);
    }

    pub async fn ended(&self) {
        self.failure.wait().await;
    }

    /// Blocks this thread. Ctrl-C works while the daemon is away, when that may take a minute.
    pub fn wait<T>(&self, future: impl Future<Output = Result<T>>) -> Result<T> {
        process::wait(future, || self.transport.is_cut())
    }

    /// Waits until the client is no longer too far ahead.
    pub fn wait_for_room(&self) -> Result<()> {
        process::check_not_forked()?;
        if self.commands.has_room() { Ok(()) } else { process::hold_back(self.commands.room()) }
    }

    /// Never waits. `data` follows the command. After an error, `pending` is dropped unused.
    pub fn send(&self, id: u64, kind: Option<command::Kind>, data: Bytes, pending: Option<Pending>) -> Result<()> {
        process::check_not_forked()?;
        let mut state = self.state.lock();
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        state.pending.extend(pending.map(|pending| (id, pending)));
        let deletes = std::mem::take(&mut state.deletes);
        self.commands.write_message(&Command { id, deletes, data_bytes: data.len() as u32, kind }, data);
        Ok(())
    }

    /// Sends a command, for its reply to be awaited.
    pub fn ask(&self, id: u64, kind: command::Kind) -> impl Future<Output = Result<Option<reply::Kind>>> + use<> {
        let (answer, answered) = oneshot::channel();
        let sent = self.send(id, Some(kind), Bytes::new(), Some(Pending::new(|reply| _ = answer.send(reply))));
        async move {
            sent?;
            answered.await.map_err(|_| error!(CANCELLED, "this process is exiting"))?
        }
    }

    pub fn call(&self, kind: command::Kind) -> Result<Option<reply::Kind>> {
        self.wait(self.ask(self.new_ids(1), kind))
    }

    /// Of a buffer or a program.
    pub fn delete(self: &Arc<Self>, id: u64) {
        if process::is_forked() || self.failure.initialized() {
            return;
        }
        let mut state = self.state.lock();
        state.deletes.push(id);
        if !std::mem::replace(&mut state.is_flush_due, true) {
            RUNTIME.spawn(self.clone().flush_deletes());
        }
    }

    async fn flush_deletes(self: Arc<Self>) {
        tokio::time::sleep(DELETE_AFTER).await;
        let mut state = self.state.lock();
        state.is_flush_due = false;
        if !state.deletes.is_empty() {
            let command = Command { deletes: std::mem::take(&mut state.deletes), ..Command::default() };
            self.commands.write_message(&command, Bytes::new());
        }
    }

    async fn serve_replies(self: Arc<Self>) {
        let mut reader = Reader::new(self.commands.clone());
        let failure = loop {
            if let Err(failure) = self.serve_reply(&mut reader).await {
                break failure;
            }
        };
        self.commands.close(failure.clone());
        if process::is_exiting() {
            return;
        }
        let abandoned = {
            let mut state = self.state.lock();
            self.failure.set(failure.clone()).expect("only we set it");
            std::mem::take(&mut state.pending)
        };
        abandoned.into_values().for_each(|pending| (pending.then)(Err(failure.clone())));
    }

    async fn serve_reply(&self, reader: &mut Reader) -> Result<()> {
        let Reply { id, data_bytes, kind } = reader.message().await?;
        if process::is_exiting() {
            fail!(CANCELLED, "this process is exiting");
        }
        let unexpected = || error!(INTERNAL, "the daemon has sent a reply to nothing");
        if data_bytes > 0 {
            let take = |it: &mut Pending| it.destination.split_off_mut(..data_bytes as usize);
            let piece = self.state.lock().pending.get_mut(&id).and_then(take);
            return reader.fill(piece.ok_or_else(unexpected)?).await;
        }
        let outcome = match kind {
            Some(reply::Kind::Failure(failure)) => Err(Error::from(failure)),
            kind => Ok(kind),
        };
        let Some(Pending { destination, then }) = self.state.lock().pending.remove(&id) else {
            return Err(outcome.err().unwrap_or_else(unexpected));
        };
        let is_short = outcome.is_ok() && !destination.is_empty();
        then(if is_short { Err(error!(INTERNAL, "the daemon has sent too few bytes")) } else { outcome });
        Ok(())
    }
}

/// The reply of one kind, or an error.
macro_rules! reply_of {
    ($kind:ident, $reply:expr) => {
        match $reply {
            Some(tpud_api::stream::reply::Kind::$kind(reply)) => Ok(reply),
            _ => Err(tpud_api::error::error!(INTERNAL, "the daemon has sent a reply of the wrong kind")),
        }
    };
}
pub(crate) use reply_of;
