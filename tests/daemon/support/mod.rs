//! What the tests share.

mod daemon;
pub mod history;
mod holders;
mod metadata;
mod metrics;
mod process;
pub mod slice;
mod stalls;
mod sysroot;
pub mod tools;

use std::time::{Duration, Instant};

pub use daemon::{Daemon, Launch, with_credentials};
pub use holders::{holding, until_chip};
pub use metadata::MetadataMock;
pub use metrics::{footprint, scrape, scrape_at, until_footprint};
pub use process::{Finished, Running, finish, is_alive, python, shell, tpud, wipe_out};
use tonic::{Code, Status};
use tpud::{api::v1, client::Update};

/// Long enough for a loaded machine. Only a failing test ever waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls for something that announces itself in no other way.
pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = check().await {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("gave up waiting")
}

pub fn seconds(seconds: f64) -> Option<prost_types::Duration> {
    Some(tpud::api::duration(Duration::from_secs_f64(seconds)))
}

pub fn chips(count: i32) -> v1::AcquireRequest {
    v1::AcquireRequest { chips: Some(count), ttl: seconds(3600.0), ..Default::default() }
}

pub fn chip_ids(ids: &[i32]) -> v1::AcquireRequest {
    v1::AcquireRequest { chip_ids: ids.to_vec(), ttl: seconds(3600.0), ..Default::default() }
}

pub fn hosted(request: v1::AcquireRequest) -> v1::AcquireRequest {
    v1::AcquireRequest { hosted: true, ..request }
}

/// A `Hold` that waits its turn and does not linger.
pub fn waiting(request: v1::AcquireRequest) -> v1::HoldRequest {
    v1::AcquireRequest { ttl: seconds(0.0), wait: seconds(3600.0), ..request }.into()
}

pub fn ids_of(lease: &v1::Lease) -> Vec<i32> {
    lease.chips.iter().map(v1::Chip::id).collect()
}

pub fn xyz(at: Option<v1::Coordinates>) -> [i32; 3] {
    let at = at.unwrap();
    [at.x.unwrap(), at.y.unwrap(), at.z.unwrap()]
}

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Status>, code: Code, saying: &str) {
    let status = outcome.unwrap_err();
    assert_eq!(status.code(), code, "{status:?}");
    assert_says(status.message(), saying);
}

#[track_caller]
pub fn assert_says(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in:\n{text}");
}

/// Follows a guard until its lease looks as wanted.
pub async fn until(guard: &mut tpud::client::LeaseGuard, wanted: impl Fn(&v1::Lease) -> bool) -> v1::Lease {
    while guard.lease().id.is_empty() || !wanted(&guard.lease()) {
        if let Update::Ended(status) = soon(guard.next()).await {
            assert!(wanted(&guard.lease()), "it ended: {status:?}");
        }
    }
    guard.lease()
}
