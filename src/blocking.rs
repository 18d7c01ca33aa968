//! Work that can block for ever, done where that holds up nobody else.
//!
//! A read of `/proc` waits for a process that is stuck, a look-up for a directory server, and an open for a driver. A
//! thread cannot be taken out of such a call, so it is left behind, and whoever asked goes on without the answer.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, OnceLock, mpsc},
    thread,
    time::{Duration, Instant},
    vec,
};

use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

/// How long [`each`] lets one item keep the rest waiting.
const OVERTAKE_AFTER: Duration = Duration::from_millis(50);

/// The items on which [`each`] has left a thread, by kind of work. They are not tried again until it has returned.
static STUCK: Mutex<BTreeSet<(&str, u32)>> = Mutex::new(BTreeSet::new());

type Work = Box<dyn FnOnce() + Send>;

/// A thread of one's own, which starts when first needed and lasts for as long as this does.
pub struct Worker {
    name: &'static str,
    queue: OnceLock<mpsc::Sender<Work>>,
}

impl Worker {
    pub const fn new(name: &'static str) -> Self {
        Self { name, queue: OnceLock::new() }
    }

    /// The work is done, in its turn, whether or not the answer is awaited. It fails if no thread can be started.
    pub fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<oneshot::Receiver<T>> {
        let queue = match self.queue.get() {
            Some(queue) => queue,
            None => {
                let (queue, queued) = mpsc::channel::<Work>();
                thread::Builder::new().name(self.name.to_owned()).spawn(|| {
                    for work in queued {
                        // It has been reported, and whoever awaits the answer gets none.
                        let _ = panic::catch_unwind(AssertUnwindSafe(work));
                    }
                })?;
                self.queue.get_or_init(|| queue)
            }
        };
        let (answer, answered) = oneshot::channel();
        queue.send(Box::new(|| drop(answer.send(work())))).map_err(|_| io::Error::other("a thread has died"))?;
        Ok(answered)
    }
}

/// `None` if there is no answer in time.
pub async fn within<T: Send + 'static>(patience: Duration, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    tokio::time::timeout(patience, tokio::task::spawn_blocking(work)).await.ok()?.ok()
}

struct Progress<T> {
    waiting: vec::IntoIter<u32>,
    running: BTreeSet<u32>,
    done: BTreeMap<u32, T>,
    is_abandoned: bool,
}

/// What [`each`] shares with its threads.
struct Batch<T, F> {
    kind: &'static str,
    work: F,
    progress: Mutex<Progress<T>>,
    thread_finished: Condvar,
}

/// Does some `kind` of work for each of many pids or uids. The answer lacks those that take longer than `patience`.
pub fn each<T: Send + 'static>(
    kind: &'static str,
    items: impl IntoIterator<Item = u32>,
    patience: Duration,
    work: impl Fn(u32) -> T + Send + Sync + 'static,
) -> BTreeMap<u32, T> {
    let stuck = STUCK.lock().clone();
    let waiting = items.into_iter().filter(|&item| !stuck.contains(&(kind, item))).collect::<Vec<_>>().into_iter();
    let progress = Progress { waiting, running: BTreeSet::new(), done: BTreeMap::new(), is_abandoned: false };
    let batch = Arc::new(Batch { kind, work, progress: Mutex::new(progress), thread_finished: Condvar::new() });

    let mut progress = batch.progress.lock();
    let mut last_start = Instant::now();
    let mut left_before = progress.waiting.len();
    while progress.waiting.len() > 0 || (!progress.running.is_empty() && last_start.elapsed() < patience) {
        let is_stalled = progress.waiting.len() > 0 && progress.waiting.len() == left_before;
        if is_stalled {
            let batch = batch.clone();
            // Without a thread, the next round tries again.
            let _ = thread::Builder::new().spawn(move || batch.work_through());
        }
        left_before = progress.waiting.len();
        batch.thread_finished.wait_for(&mut progress, OVERTAKE_AFTER);
        if progress.waiting.len() < left_before {
            last_start = Instant::now();
        }
    }
    progress.is_abandoned = true;
    STUCK.lock().extend(progress.running.iter().map(|&item| (kind, item)));
    std::mem::take(&mut progress.done)
}

impl<T, F: Fn(u32) -> T> Batch<T, F> {
    fn work_through(&self) {
        let mut progress = self.progress.lock();
        while let Some(item) = progress.waiting.next() {
            progress.running.insert(item);
            let answer = parking_lot::MutexGuard::unlocked(&mut progress, || (self.work)(item));
            progress.running.remove(&item);
            progress.done.insert(item, answer);
            if progress.is_abandoned {
                STUCK.lock().remove(&(self.kind, item));
            }
        }
        self.thread_finished.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_that_block_are_left_out_and_cost_one_thread_each() {
        let (gate, attempts) = (Arc::new(Mutex::new(())), Arc::new(Mutex::new(0)));
        let _closed = gate.lock();
        for _ in 0..3 {
            let (gate, attempts) = (gate.clone(), attempts.clone());
            let answers = each("test", 0..10, Duration::from_secs(1), move |item| {
                if item % 4 == 1 {
                    *attempts.lock() += 1;
                    drop(gate.lock());
                }
                item * 2
            });
            assert_eq!(answers.into_values().collect::<Vec<_>>(), [0, 4, 6, 8, 12, 14, 16]);
        }
        assert_eq!(*attempts.lock(), 3);
    }
}
