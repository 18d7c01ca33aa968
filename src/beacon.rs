//! How a slice's leader asks a rank's keeper after it, while that host's daemon is not answering.
//!
//! ```text
//! leader ── a random challenge ──────────────────► keeper
//!        ◄─ its outcome if it has one, signed ────
//!        ── a receipt, once that is stored ──────►
//! ```
//!
//! Both sign with the lease's secret, which never crosses this connection.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use aws_lc_rs::hmac;
use futures_util::{StreamExt, stream};
use prost::Message;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use tpud_core::lease::JobReport;

use crate::wire::peer::Signal;

/// For a whole exchange, which may include a commit.
pub const PATIENCE: Duration = Duration::from_secs(5);
const MOST_AT_ONCE: usize = 16;
const RECEIPT: &[u8] = b"stored";

type Challenge = [u8; 16];

struct Exchange {
    stream: TcpStream,
    key: hmac::Key,
    challenge: Challenge,
}

impl Exchange {
    fn new(stream: TcpStream, secret: &str, challenge: Challenge) -> Self {
        Self { stream, key: hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), challenge }
    }

    async fn send(&mut self, body: &[u8]) -> io::Result<()> {
        let tag = hmac::sign(&self.key, &[&self.challenge, body].concat());
        let length = u16::try_from(body.len()).map_err(io::Error::other)?;
        self.stream.write_all(&[&length.to_be_bytes(), body, tag.as_ref()].concat()).await
    }

    async fn receive(&mut self) -> io::Result<Vec<u8>> {
        let mut body = vec![0; self.stream.read_u16().await?.into()];
        let mut tag = [0; 32];
        self.stream.read_exact(&mut body).await?;
        self.stream.read_exact(&mut tag).await?;
        hmac::verify(&self.key, &[&self.challenge, &body[..]].concat(), &tag).map_err(io::Error::other)?;
        Ok(body)
    }
}

/// The keeper's end.
pub struct Beacon(TcpListener);

impl Beacon {
    pub async fn bind(address: IpAddr) -> io::Result<Self> {
        TcpListener::bind((address, 0)).await.map(Self)
    }

    pub fn port(&self) -> io::Result<u16> {
        Ok(self.0.local_addr()?.port())
    }

    /// Returns once a leader has stored the outcome.
    pub async fn serve(self, secret: &str, outcome: watch::Receiver<Option<JobReport>>) {
        let stored = Notify::new();
        let answer = async |mut stream: TcpStream| {
            let mut challenge = Challenge::default();
            stream.read_exact(&mut challenge).await?;
            let mut exchange = Exchange::new(stream, secret, challenge);
            let outcome = outcome.borrow().as_ref().map(Into::into);
            exchange.send(&Signal { outcome }.encode_to_vec()).await?;
            if exchange.receive().await? == RECEIPT {
                stored.notify_one();
            }
            io::Result::Ok(())
        };
        let callers = stream::repeat(()).then(|()| self.0.accept());
        let serving = callers.for_each_concurrent(MOST_AT_ONCE, async |accepted| match accepted {
            // Whoever has asked will ask again.
            Ok((stream, _)) => _ = timeout(PATIENCE, answer(stream)).await,
            Err(_out_of_descriptors) => sleep(PATIENCE).await,
        });
        tokio::select! {
            () = serving => {}
            () = stored.notified() => {}
        }
    }
}

/// The leader's end.
pub struct Answer {
    pub outcome: Option<JobReport>,
    exchange: Exchange,
}

pub async fn ask(beacon: SocketAddr, secret: &str) -> io::Result<Answer> {
    let mut stream = TcpStream::connect(beacon).await?;
    let mut challenge = Challenge::default();
    getrandom::fill(&mut challenge).map_err(io::Error::other)?;
    stream.write_all(&challenge).await?;
    let mut exchange = Exchange::new(stream, secret, challenge);
    let signal = Signal::decode(&exchange.receive().await?[..])?;
    Ok(Answer { outcome: signal.outcome.map(Into::into), exchange })
}

impl Answer {
    /// Lets the keeper exit.
    pub async fn give_receipt(mut self) -> io::Result<()> {
        self.exchange.send(RECEIPT).await
    }
}
