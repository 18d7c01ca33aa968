//! Keeps a pipe attached to the daemon through cuts in the network, and reads messages from it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::{Buf, Bytes};
use futures_util::{StreamExt, stream};
use prost::Message;
use tonic::Status;
use tpud_api::{
    Pipe,
    error::{Error, Reason, Result, error},
    stream::{AttachRequest, PipeKind},
};
use tpud_client::{Backoff, Client};

use crate::{lease, process::RUNTIME};

/// By then the daemon has ended the lease.
const PATIENCE: Duration = Duration::from_secs(60);
/// A shorter cut is not worth a word.
const QUIET: Duration = Duration::from_secs(1);

pub struct Transport {
    client: Client,
    /// What opens each call.
    opening: AttachRequest,
    is_cut: AtomicBool,
}

impl Transport {
    pub fn new(client: Client, lease_id: String, secret: String) -> Arc<Self> {
        let opening = AttachRequest { lease_id, secret, client_id: tpud_api::secret::generate(), ..Default::default() };
        Arc::new(Self { client, opening, is_cut: AtomicBool::new(false) })
    }

    pub fn is_cut(&self) -> bool {
        self.is_cut.load(Relaxed)
    }

    /// The pipe closes when the lease ends, or the daemon has been away for too long.
    pub fn open(self: &Arc<Self>, kind: PipeKind) -> Arc<Pipe> {
        let pipe = Arc::<Pipe>::default();
        let (this, kept) = (self.clone(), pipe.clone());
        RUNTIME.spawn(async move { kept.close(this.stay_attached(&kept, kind).await) });
        pipe
    }

    async fn stay_attached(&self, pipe: &Arc<Pipe>, kind: PipeKind) -> Error {
        let mut backoff = Backoff::default();
        loop {
            let Err(status) = self.attach(pipe, kind, &mut backoff).await;
            if !tpud_api::is_outage(&status) && tpud_api::reason_of(&status) != Some(Reason::TooManyCalls) {
                return lease::explained(status);
            }
            if backoff.has_failed_for(PATIENCE) {
                let (lease, cause) = (&self.opening.lease_id, lease::explained(status));
                return error!(UNAVAILABLE, "lease {lease} is lost: the daemon has been away for a minute ({cause})");
            }
            if backoff.has_failed_for(QUIET) && !self.is_cut.swap(true, Relaxed) {
                lease::say("the daemon cannot be reached; trying again, for up to a minute");
            }
            backoff.pause().await;
        }
    }

    async fn attach(&self, pipe: &Arc<Pipe>, kind: PipeKind, backoff: &mut Backoff) -> Result<!, Status> {
        let opening = AttachRequest { pipe: kind.into(), ..self.opening.clone() };
        let segments = pipe.clone().segments().take_while(|segment| std::future::ready(segment.is_ok()));
        let rest = segments.map(|segment| AttachRequest { segment: segment.ok(), ..Default::default() });
        let mut responses = self.client.streams().attach(stream::iter([opening]).chain(rest)).await?.into_inner();
        *backoff = Backoff::default();
        if self.is_cut.swap(false, Relaxed) {
            lease::say("re-attached; nothing was lost");
        }
        while let Some(response) = responses.message().await? {
            pipe.receive(response.segment.unwrap_or_default())?;
        }
        pipe.check_open()?;
        Err(error!(Reason::DaemonStopping, "the daemon has closed the stream").into())
    }
}

pub struct Reader {
    pipe: Arc<Pipe>,
    unread: Bytes,
}

impl Reader {
    pub fn new(pipe: Arc<Pipe>) -> Self {
        Self { pipe, unread: Bytes::new() }
    }

    pub async fn fill(&mut self, mut destination: &mut [u8]) -> Result<()> {
        while !destination.is_empty() {
            if self.unread.is_empty() {
                self.unread = self.pipe.read().await?;
            }
            let (now, later) = destination.split_at_mut(destination.len().min(self.unread.len()));
            self.unread.copy_to_slice(now);
            destination = later;
        }
        Ok(())
    }

    pub async fn message<M: Message + Default>(&mut self) -> Result<M> {
        let mut header = [0; tpud_api::HEADER_BYTES];
        self.fill(&mut header).await?;
        let [_, length @ ..] = header;
        let mut message = vec![0; u32::from_be_bytes(length) as usize];
        self.fill(&mut message).await?;
        M::decode(Bytes::from(message)).map_err(|cause| error!(INTERNAL, "the daemon's reply is malformed: {cause}"))
    }
}
