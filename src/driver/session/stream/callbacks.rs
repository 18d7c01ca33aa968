//! Relays a running program's callbacks to the plugin, and its answers back.

use std::{
    io::{self, Write},
    os::unix::net::UnixStream,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
        mpsc,
    },
};

use bytes::Bytes;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tpud_api::{
    error::{Result, error},
    stream::{Callback, CallbackAnswer, Sent, callback::Kind},
};

use crate::{
    backend::{Channel, DataRequest, Host},
    driver::lane::FarEnd,
};

/// Dropped unused if no answer can come.
type Asker = Box<dyn FnOnce(Result<Bytes>) + Send>;

#[derive(Default)]
pub struct CallbackRelay {
    /// The plugin attaches this pipe as it launches the first program that needs it.
    socket: OnceLock<Mutex<UnixStream>>,
    last_id: AtomicU64,
    askers: Mutex<FxHashMap<u64, Asker>>,
}

struct Execution {
    relay: Arc<CallbackRelay>,
    id: u64,
}

impl CallbackRelay {
    pub(super) fn host_of(self: &Arc<Self>, execution: u64) -> Arc<dyn Host> {
        Arc::new(Execution { relay: self.clone(), id: execution })
    }

    pub(super) fn serve(&self, lane: &mut FarEnd) -> io::Result<()> {
        self.socket.set(Mutex::new(lane.socket()?)).map_err(|_| io::ErrorKind::AlreadyExists)?;
        while let Ok(CallbackAnswer { id, failure, data }) = lane.next_message() {
            let asker = self.askers.lock().remove(&id);
            if let Some(asker) = asker {
                asker(failure.map_or(Ok(data), |it| Err(it.into())));
            }
        }
        // Later callbacks then fail as they are written.
        lane.socket()?.shutdown(std::net::Shutdown::Both)?;
        self.askers.lock().clear();
        Ok(())
    }
}

impl Execution {
    fn ask(&self, channel: Channel, total_bytes: u64, kind: Kind, asker: Asker) {
        let (relay, execution) = (&self.relay, self.id);
        let id = relay.last_id.fetch_add(1, Ordering::Relaxed);
        let callback = Callback {
            id,
            execution,
            device: channel.device as u32,
            channel: channel.id,
            total_bytes,
            kind: Some(kind),
        };
        relay.askers.lock().insert(id, asker);
        if relay.socket.wait().lock().write_all(&tpud_api::frame(&callback)).is_err() {
            relay.askers.lock().remove(&id);
        }
    }
}

impl Host for Execution {
    fn send(&self, channel: Channel, data: Vec<u8>, total_bytes: usize, is_last: bool) -> Result<()> {
        let (answer, answered) = mpsc::channel();
        let sent = Kind::Sent(Sent { data: data.into(), is_last });
        self.ask(channel, total_bytes as u64, sent, Box::new(move |outcome| _ = answer.send(outcome)));
        answered.recv().map_err(|_| error!(ABORTED, "the client has gone"))?.map(drop)
    }

    fn recv(&self, channel: Channel, request: DataRequest) {
        let Ok((total_bytes, granule_bytes)) = request.sizes() else { return };
        // Without its bytes the program fails, which is how any failure here is reported.
        let supply = move |answer: Result<Bytes>| _ = answer.and_then(|data| request.supply(data.into()));
        self.ask(channel, total_bytes, Kind::GranuleBytes(granule_bytes), Box::new(supply));
    }
}
