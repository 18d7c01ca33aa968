//! The names of this host's users. The user database may be on a network, and so be slow or away.

use std::{collections::BTreeMap, sync::Arc, task::Poll, time::Duration};

use nix::unistd::{Uid, User};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, futures::Notified},
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;
use tpud_core::{lease::Principal, text};

/// How long an answer is good for.
const FRESH_FOR: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Entry {
    /// The last that was found. It outlasts failures, since a database that is away often says "no such user".
    name: Option<Arc<str>>,
    last_look_up: Option<LookUp>,
}

#[derive(Clone)]
struct LookUp {
    began: Instant,
    done: CancellationToken,
}

static USERS: Mutex<BTreeMap<u32, Entry>> = Mutex::new(BTreeMap::new());

/// The last name known. It never blocks.
pub fn name(uid: u32) -> Arc<str> {
    USERS.lock().get(&uid).and_then(|entry| entry.name.clone()).unwrap_or_else(|| Principal::name_for_uid(uid))
}

pub fn is_known(uid: u32) -> bool {
    USERS.lock().get(&uid).is_some_and(|entry| entry.name.is_some())
}

/// Takes a name on trust until a look-up says otherwise.
pub fn remember(uid: u32, name: &str) {
    USERS.lock().entry(uid).or_default().name.get_or_insert_with(|| name.into());
}

/// Asks the database, which may block for ever.
pub fn look_up(uid: u32) -> Arc<str> {
    if let Ok(Some(user)) = User::from_uid(Uid::from_raw(uid)) {
        USERS.lock().entry(uid).or_default().name = Some(text::printable(&user.name).into());
    }
    name(uid)
}

/// Brings [`name`] up to date, unless the database is slow to answer. One user takes up one thread at most.
pub async fn refresh(uid: u32) {
    let look_up = {
        let mut users = USERS.lock();
        let last = &mut users.entry(uid).or_default().last_look_up;
        last.take_if(|it| it.done.is_cancelled() && it.began.elapsed() > FRESH_FOR);
        last.get_or_insert_with(|| begin_look_up(uid)).clone()
    };
    if !look_up.done.is_cancelled() {
        let _or_go_on_without = timeout_at(look_up.began + PATIENCE, look_up.done.cancelled()).await;
    }
}

fn begin_look_up(uid: u32) -> LookUp {
    let done = CancellationToken::new();
    let finishing = done.clone().drop_guard();
    tokio::task::spawn_blocking(move || {
        look_up(uid);
        drop(finishing);
    });
    LookUp { began: Instant::now(), done }
}

/// The uid that a name was last found to have, if any, and when it was last asked after.
type Found = (Poll<Option<u32>>, Instant);

static UIDS: Mutex<BTreeMap<String, Found>> = Mutex::new(BTreeMap::new());
static UID_FOUND: Notify = Notify::const_new();

/// A principal's account on this host, if it has one. It never blocks: it is pending until the first look-up has ended.
pub fn uid_of(principal: &Principal, this_host: usize) -> Poll<Option<u32>> {
    let name = match principal {
        Principal::Unix { user, .. } if user.host == this_host => return Poll::Ready(Some(user.uid)),
        Principal::Anonymous | Principal::Probe => return Poll::Ready(None),
        named => named.name(),
    };
    if let Some(uid) = Principal::uid_in_name(name) {
        return Poll::Ready(Some(uid));
    }
    let mut uids = UIDS.lock();
    let last = uids.get(name).copied();
    let found = last.map_or(Poll::Pending, |(found, _)| found);
    if last.is_none_or(|(found, asked)| found.is_ready() && asked.elapsed() > FRESH_FOR) {
        uids.insert(name.to_owned(), (found, Instant::now()));
        let name = name.to_owned();
        tokio::task::spawn_blocking(move || {
            // As for names, an answer outlasts failures.
            let earlier = if let Poll::Ready(uid) = found { uid } else { None };
            let uid = User::from_name(&name).ok().flatten().map(|user| user.uid.as_raw()).or(earlier);
            UIDS.lock().insert(name, (Poll::Ready(uid), Instant::now()));
            UID_FOUND.notify_waiters();
        });
    }
    found
}

/// Returns when a look-up that [`uid_of`] has begun ends, at any time after this is called.
pub fn next_uid_found() -> Notified<'static> {
    UID_FOUND.notified()
}

/// Returns once [`uid_of`] has an answer, unless the database is slow.
pub async fn find_uid(principal: &Principal, this_host: usize) {
    let found = async {
        loop {
            let next = next_uid_found();
            if uid_of(principal, this_host).is_ready() {
                break;
            }
            next.await;
        }
    };
    let _or_go_on_without = timeout_at(Instant::now() + PATIENCE, found).await;
}
