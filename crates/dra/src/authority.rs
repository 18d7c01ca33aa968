//! Takes the `:authority` header out of a connection's requests.
//!
//! The kubelet dials a registration socket by its bare path, and sends that path as the authority. It is not a valid one,
//! so h2 would reset every call.

use std::io;

use loona_hpack::{Decoder, Encoder};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};

// From RFC 9113.
const PREFACE_BYTES: usize = 24;
const FRAME_HEADER_BYTES: usize = 9;
const LARGEST_FRAME_BYTES: usize = 1 << 14;
const HEADERS: u8 = 0x1;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;

/// The connection as a server should see it.
pub fn without_authority(connection: tokio::net::UnixStream) -> DuplexStream {
    let (ours, servers) = tokio::io::duplex(LARGEST_FRAME_BYTES);
    tokio::spawn(async move {
        let (from_client, mut to_client) = connection.into_split();
        let (mut from_server, to_server) = tokio::io::split(ours);
        let ended = tokio::select! {
            ended = pass_requests(from_client, to_server) => ended,
            ended = tokio::io::copy(&mut from_server, &mut to_client) => ended.map(drop),
        };
        tracing::debug!(?ended, "a registration connection has ended");
    });
    servers
}

async fn pass_requests(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    tokio::io::copy(&mut (&mut from).take(PREFACE_BYTES as u64), &mut to).await?;
    let (mut decoder, mut encoder) = (Decoder::new(), Encoder::new());
    loop {
        let mut header = [0; FRAME_HEADER_BYTES];
        from.read_exact(&mut header).await?;
        let [high, middle, low, kind, flags, ..] = header;
        let length = u32::from_be_bytes([0, high, middle, low]) as usize;
        // gRPC's short headers are never split, padded or given a priority.
        if length > LARGEST_FRAME_BYTES || (kind == HEADERS && flags & !END_STREAM != END_HEADERS) {
            return Err(io::Error::other("a frame that no kubelet sends"));
        }
        let mut payload = vec![0; length];
        from.read_exact(&mut payload).await?;
        if kind == HEADERS {
            let fields = decoder.decode(&payload).map_err(io::Error::other)?;
            payload = encoder.encode(
                fields.iter().filter(|(name, _)| name != b":authority").map(|(name, value)| (&name[..], &value[..])),
            );
            header[..3].copy_from_slice(&(payload.len() as u32).to_be_bytes()[1..]);
        }
        to.write_all(&[&header[..], &payload].concat()).await?;
    }
}
