//! How the daemon and a driver process talk.
//!
//! A *lane* is a socket pair that carries one call at a time, with a thread of the driver's blocked on its far end. The
//! daemon makes as many as it needs, and hands them over through the socket that is the driver's standard input.
//! Closing a lane abandons its call.
//!
//! A frame is a gRPC code in one byte, a length in four, and a message or the text of the error. So a frame that is no
//! error is exactly what gRPC sends, and the daemon passes it on unread.

use std::{
    io::{self, IoSlice, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    os::{fd::AsFd, unix::net::UnixStream},
};

use bytes::Bytes;
use prost::Message;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg, sockopt::set_socket_send_buffer_size,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tpud_api::{
    HEADER_BYTES,
    error::{Code, Error, Result},
};

use crate::wire::driver::{Call, call::Kind};

/// A driver process runs other people's code, and must not make the daemon allocate whatever it likes.
const LARGEST_FRAME_BYTES: usize = 64 << 20;
const READ_AHEAD_BYTES: usize = 16 << 10;
const SOCKET_BUFFER_BYTES: usize = 1 << 20;

fn header(code: Code, length: usize) -> [u8; HEADER_BYTES] {
    let [a, b, c, d] = (length as u32).to_be_bytes();
    [code.0 as u8, a, b, c, d]
}

fn length_in([_, length @ ..]: [u8; HEADER_BYTES]) -> usize {
    u32::from_be_bytes(length) as usize
}

/// The daemon's end.
pub struct Lane(BufReader<tokio::net::UnixStream>);

impl Lane {
    pub fn open(control: &UnixStream) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        [&ours, &theirs].into_iter().try_for_each(|end| set_socket_send_buffer_size(end, SOCKET_BUFFER_BYTES))?;
        let (mut space, passed) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [theirs.as_fd()]);
        let mut attached = SendAncillaryBuffer::new(&mut space);
        attached.push(SendAncillaryMessage::ScmRights(&passed));
        sendmsg(control, &[IoSlice::new(&[0])], &mut attached, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
        ours.set_nonblocking(true)?;
        Ok(Self(BufReader::new(tokio::net::UnixStream::from_std(ours)?)))
    }

    pub async fn send(&mut self, kind: Kind) -> io::Result<()> {
        self.send_bytes(&tpud_api::frame(&Call { kind: Some(kind) })).await
    }

    /// For a call that nothing has answered yet.
    pub fn into_socket(self) -> tokio::net::UnixStream {
        self.0.into_inner()
    }

    pub async fn send_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(bytes).await
    }

    /// A whole frame, or the error in it.
    pub async fn receive(&mut self) -> io::Result<Result<Bytes>> {
        let mut head = [0; HEADER_BYTES];
        self.0.read_exact(&mut head).await?;
        let length =
            Some(length_in(head)).filter(|&length| length <= LARGEST_FRAME_BYTES).ok_or(io::ErrorKind::InvalidData)?;
        let mut frame = Vec::with_capacity(HEADER_BYTES + length);
        frame.extend(head);
        let mut rest = (&mut self.0).take(length as u64);
        while rest.limit() > 0 {
            if rest.read_buf(&mut frame).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(match head[0] {
            0 => Ok(frame.into()),
            code => Err(Error::new(Code(code.into()), String::from_utf8_lossy(&frame[HEADER_BYTES..]))),
        })
    }
}

/// The next lane, or `None` once the daemon has shut the control socket.
pub fn accept(control: &UnixStream) -> Option<UnixStream> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let receive = || recvmsg(control, &mut [IoSliceMut::new(&mut [0])], &mut attached, RecvFlags::CMSG_CLOEXEC);
    rustix::io::retry_on_intr(receive).ok()?;
    match attached.drain().next()? {
        RecvAncillaryMessage::ScmRights(mut passed) => passed.next().map(UnixStream::from),
        _ => None,
    }
}

/// The driver's end.
pub struct FarEnd<'a>(io::BufReader<&'a UnixStream>);

impl<'a> FarEnd<'a> {
    pub fn new(socket: &'a UnixStream) -> Self {
        Self(io::BufReader::with_capacity(READ_AHEAD_BYTES, socket))
    }

    /// For other threads to write to.
    pub fn socket(&self) -> io::Result<UnixStream> {
        self.0.get_ref().try_clone()
    }

    pub fn next_call(&mut self) -> io::Result<Kind> {
        self.next_message::<Call>()?.kind.ok_or(io::ErrorKind::InvalidData.into())
    }

    pub fn next_message<M: Message + Default>(&mut self) -> io::Result<M> {
        let mut head = [0; HEADER_BYTES];
        self.fill(&mut head)?;
        let length = length_in(head);
        if head[0] != 0 || length > tpud_api::LARGEST_COMMAND_BYTES {
            return Err(io::Error::other("a message has a bad header"));
        }
        let mut message = vec![0; length];
        self.fill(&mut message)?;
        Ok(M::decode(Bytes::from(message))?)
    }

    /// Whether some of what comes next has already been read.
    pub fn has_more(&self) -> bool {
        !self.0.buffer().is_empty()
    }

    pub fn skip(&mut self, bytes: usize) -> io::Result<()> {
        io::copy(&mut (&mut self.0).take(bytes as u64), &mut io::sink()).map(drop)
    }

    pub fn fill(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        self.0.read_exact(bytes)
    }

    pub fn answer(&mut self, outcome: Result<Vec<u8>>) -> io::Result<()> {
        match outcome {
            Ok(message) => self.send(Code(0), &message, &[]),
            // A library's code is not trusted to be one.
            Err(error) => self.send(Code(error.code.0.clamp(1, 16)), error.message.as_bytes(), &[]),
        }
    }

    /// Sends a message whose last field is `bulk`, without copying that.
    pub fn answer_in_parts(&mut self, start: &[u8], bulk: &[u8]) -> io::Result<()> {
        self.send(Code(0), start, bulk)
    }

    fn send(&mut self, code: Code, start: &[u8], bulk: &[u8]) -> io::Result<()> {
        let socket = self.0.get_mut();
        socket.write_all(&[&header(code, start.len() + bulk.len()), start].concat())?;
        socket.write_all(bulk)
    }
}
