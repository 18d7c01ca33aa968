//! The replies to a lease's latest `Execute` calls, so that repeating one runs nothing.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;
use tpud_api::{error::Result, v1};

/// As many as can be in progress at once, and as many again.
const REMEMBERED: usize = 64;

#[derive(Default)]
pub struct Reply {
    /// Not yet set while the program runs.
    pub outcome: OnceLock<Result<v1::ExecuteResponse>>,
    is_disowned: Mutex<bool>,
}

impl Reply {
    pub fn disown(&self) {
        *self.is_disowned.lock() = true;
    }

    /// The handles of results that nobody will ever learn.
    pub fn orphans(&self) -> Vec<String> {
        let is_disowned = *self.is_disowned.lock();
        match self.outcome.get() {
            Some(Ok(reply)) if is_disowned => reply.results.iter().map(|result| result.handle.clone()).collect(),
            _ => Vec::new(),
        }
    }
}

/// By request id, oldest first.
#[derive(Default)]
pub struct Replies(Mutex<VecDeque<(String, Arc<Reply>)>>);

impl Replies {
    pub fn find(&self, request_id: &str) -> Option<Arc<Reply>> {
        self.0.lock().iter().find(|(id, _)| id == request_id).map(|(_, reply)| reply.clone())
    }

    pub fn find_or_begin(&self, request_id: &str) -> Arc<Reply> {
        if request_id.is_empty() {
            return Arc::default();
        }
        let mut replies = self.0.lock();
        if let Some((_, earlier)) = replies.iter().find(|(id, _)| id == request_id) {
            return earlier.clone();
        }
        if replies.len() == REMEMBERED {
            replies.pop_front();
        }
        let reply = Arc::<Reply>::default();
        replies.push_back((request_id.to_owned(), reply.clone()));
        reply
    }
}
