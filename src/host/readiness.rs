//! Waits for a descriptor that tokio has no type for.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use tokio::io::{Interest, unix::AsyncFd};

pub struct Readiness(AsyncFd<OwnedFd>);

impl Readiness {
    #[allow(unsafe_code)]
    pub fn of(source: impl AsFd) -> io::Result<Self> {
        let copy = source.as_fd().try_clone_to_owned()?;
        // SAFETY: the copy is owned by the `AsyncFd`, which is never lent out to be changed.
        Ok(Self(unsafe { AsyncFd::register_with_interest(copy, Interest::READABLE) }?))
    }

    /// Returns when something new has arrived. Read all that there is before waiting again.
    pub async fn next(&self) {
        self.0.readable().await.expect("the runtime outlives its tasks").clear_ready();
    }
}
