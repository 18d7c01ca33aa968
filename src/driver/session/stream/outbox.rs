//! Replies on their way to the plugin. The library's threads add to them, and so must never wait for the socket.

use std::{
    collections::VecDeque,
    io::{self, Write},
    os::unix::net::UnixStream,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::{Buf, BytesMut};
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::net::{SendFlags, send};
use tpud_api::{
    error::{Error, Result},
    frame_into,
    stream::{Reply, reply::Kind},
};

use super::throttle::Pass;
use crate::{backend::Staging, driver::session::buffers::PIECE_BYTES};

/// While more commands are being carried out, a reply waits this long for others to travel with.
const GATHERING: Duration = Duration::from_micros(500);
/// A download of up to this size goes as any reply does.
const SMALL_BYTES: usize = 32 << 10;

struct Download {
    id: u64,
    data: Staging,
    sent: usize,
    _pass: Pass,
}

#[derive(Default)]
struct Waiting {
    replies: BytesMut,
    downloads: VecDeque<Download>,
    is_more_expected: bool,
    is_writer_busy: bool,
    is_closed: bool,
}

pub struct Outbox {
    socket: UnixStream,
    waiting: Mutex<Waiting>,
    news: Condvar,
}

/// Answers a command once each of its devices has let go of this.
pub struct Completion {
    outbox: Arc<Outbox>,
    id: u64,
    failure: OnceLock<Error>,
    _pass: Pass,
}

impl Completion {
    pub fn note(&self, outcome: Result<()>) {
        outcome.unwrap_or_else(|error| _ = self.failure.set(error));
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        self.outbox.reply(self.id, self.failure.take().map_or(Ok(None), Err));
    }
}

fn piece(id: u64, bytes: usize) -> Reply {
    Reply { id, data_bytes: bytes as u32, kind: None }
}

impl Outbox {
    pub fn new(socket: UnixStream) -> Arc<Self> {
        Arc::new(Self { socket, waiting: Mutex::default(), news: Condvar::new() })
    }

    pub fn completion(self: &Arc<Self>, id: u64, _pass: Pass) -> Arc<Completion> {
        Arc::new(Completion { outbox: self.clone(), id, failure: OnceLock::new(), _pass })
    }

    pub fn reply(&self, id: u64, outcome: Result<Option<Kind>>) {
        let kind = outcome.unwrap_or_else(|error| Some(Kind::Failure(error.into())));
        self.add(|replies| frame_into(&Reply { id, data_bytes: 0, kind }, replies));
    }

    pub fn download(&self, id: u64, data: Staging, _pass: Pass) {
        if data.len() > SMALL_BYTES {
            let mut waiting = self.waiting.lock();
            if !waiting.is_closed {
                waiting.downloads.push_back(Download { id, data, sent: 0, _pass });
            }
            self.news.notify_one();
            return;
        }
        self.add(|replies| {
            if !data.is_empty() {
                frame_into(&piece(id, data.len()), replies);
                replies.extend_from_slice(&data);
            }
            frame_into(&piece(id, 0), replies);
        });
    }

    /// Says whether another command is already here.
    pub fn expect_more(&self, is_expected: bool) {
        let mut waiting = self.waiting.lock();
        waiting.is_more_expected = is_expected;
        if !is_expected {
            self.send_at_once(&mut waiting);
        }
    }

    pub fn close(&self) {
        self.waiting.lock().is_closed = true;
        self.news.notify_one();
    }

    fn add(&self, write: impl FnOnce(&mut BytesMut)) {
        let mut waiting = self.waiting.lock();
        let was_empty = waiting.replies.is_empty();
        write(&mut waiting.replies);
        if !waiting.is_more_expected {
            self.send_at_once(&mut waiting);
        }
        if was_empty && !waiting.replies.is_empty() {
            self.news.notify_one();
        }
    }

    /// Saves waking the writer, as far as the socket has room.
    fn send_at_once(&self, waiting: &mut Waiting) {
        if !waiting.is_writer_busy && !waiting.replies.is_empty() {
            let sent = send(&self.socket, &waiting.replies, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            waiting.replies.advance(sent.unwrap_or(0));
        }
    }

    pub fn write_until_closed(&self) {
        let mut waiting = self.waiting.lock();
        while !waiting.is_closed {
            self.news.wait_while(&mut waiting, |it| it.replies.is_empty() && it.downloads.is_empty() && !it.is_closed);
            if waiting.is_more_expected && waiting.downloads.is_empty() {
                self.news.wait_for(&mut waiting, GATHERING);
            }
            let (replies, mut download) = (waiting.replies.split(), waiting.downloads.pop_front());
            waiting.is_writer_busy = true;
            let written = MutexGuard::unlocked(&mut waiting, || self.write(replies, &mut download));
            waiting.is_writer_busy = false;
            waiting.is_closed |= written.is_err();
            if let Some(unfinished) = download {
                waiting.downloads.push_front(unfinished);
            }
        }
        waiting.downloads.clear();
        self.send_at_once(&mut waiting);
    }

    /// Only one piece of the download goes, so that later replies need not wait for the rest.
    fn write(&self, mut replies: BytesMut, download: &mut Option<Download>) -> io::Result<()> {
        let mut socket = &self.socket;
        let Some(Download { id, data, sent, .. }) = download else { return socket.write_all(&replies) };
        let bytes = &data[*sent..data.len().min(*sent + PIECE_BYTES)];
        frame_into(&piece(*id, bytes.len()), &mut replies);
        socket.write_all(&replies)?;
        socket.write_all(bytes)?;
        *sent += bytes.len();
        // A piece of no bytes has ended it.
        if bytes.is_empty() {
            *download = None;
        }
        Ok(())
    }
}
