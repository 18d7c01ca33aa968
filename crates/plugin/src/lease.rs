//! The hosted lease that `TPUD_CHIPS` asks for, from the queue to the process's exit.

use std::{io::Write, path::PathBuf, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{oneshot, watch},
    task::JoinHandle,
    time::timeout,
};
use tonic::Status;
use tpud_api::{
    error::{Code, Error, Result, error, fail},
    stream::CheckAccessRequest,
    v1,
};
use tpud_client::{Client, ConnectError, Identity, LeaseGuard, Update};
use tpud_core::text;

use crate::{process, remote::Remote, transport::Transport};

/// Outlasts a cut of 30 s, and the attempt to connect that is failing as it ends.
const TCP_LINGER: Duration = Duration::from_secs(45);
/// A daemon that has not heard by then ends the lease by itself.
const RELEASE_PATIENCE: Duration = Duration::from_secs(3);

/// The task that holds the lease, and the way to have it let go.
static HOLDER: Mutex<Option<(oneshot::Sender<()>, JoinHandle<()>)>> = Mutex::new(None);

pub type Notices = watch::Receiver<Option<v1::Notice>>;

/// As the user has written them.
pub struct Settings {
    pub chips: String,
    pub address: Option<String>,
    pub identity: Option<PathBuf>,
    pub wait: Option<String>,
    pub preemptible: bool,
    pub name: String,
}

impl Settings {
    fn request(&self) -> Result<v1::HoldRequest> {
        let demand = self.chips.trim();
        let (chips, shape) = match demand.parse() {
            Ok(count) => (Some(count), String::new()),
            Err(_) if demand.contains(['x', 'X']) => (None, demand.to_owned()),
            Err(_) => fail!(
                INVALID_ARGUMENT,
                "TPUD_CHIPS is {}; give a count like 4, or a shape like 2x2",
                text::quoted(demand)
            ),
        };
        let wait = self.wait.as_deref().map_or(Ok(Duration::MAX), text::parse_span);
        Ok(v1::HoldRequest {
            chips,
            shape,
            wait: Some(tpud_api::duration(wait.map_err(|cause| error!(INVALID_ARGUMENT, "TPUD_WAIT: {cause}"))?)),
            name: text::truncated(&text::printable(&self.name), text::LONGEST_NAME).to_owned(),
            hosted: true,
            preemptible: self.preemptible,
            ..Default::default()
        })
    }
}

pub async fn connect(address: Option<&str>, identity: Option<Identity>) -> Result<Client> {
    let address =
        address.map(str::parse).transpose().map_err(|cause| error!(INVALID_ARGUMENT, "TPUD_ADDRESS: {cause}"))?;
    let client = Client::find(address, identity).await.map_err(unreachable)?;
    match client.streams().check_access(CheckAccessRequest {}).await.map_err(explained) {
        Err(error) if error.code == Code::UNIMPLEMENTED && error.message.is_empty() => {
            fail!(UNIMPLEMENTED, "the daemon at {} is too old for tpud-jax; have an admin upgrade it", client.address())
        }
        outcome => outcome.map(|_| client),
    }
}

fn unreachable(cause: ConnectError) -> Error {
    match cause {
        ConnectError::NoLocalDaemon => error!(UNAVAILABLE, "no daemon is running here; set TPUD_ADDRESS to HOST:PORT"),
        ConnectError::Identity { path, source } => {
            error!(INVALID_ARGUMENT, "TPUD_IDENTITY: cannot read {}: {source}", path.display())
        }
        _ => error!(UNAVAILABLE, "{cause}"),
    }
}

pub fn explained(status: Status) -> Error {
    match tpud_api::is_broken_connection(&status) {
        true => error!(UNAVAILABLE, "the connection to the daemon failed: {}", tpud_api::root_cause(&status)),
        false => Error { message: text::printable(status.message()), ..status.into() },
    }
}

/// Returns once the chips are ours. If it is dropped before that, so is the place in the queue.
pub async fn acquire(settings: Settings) -> Result<(Arc<Remote>, Notices)> {
    let mut request = settings.request()?;
    let identity = settings.identity.as_deref().map(Identity::load).transpose().map_err(unreachable)?;
    let client = connect(settings.address.as_deref(), identity).await?;
    if let Some(socket) = client.unix_socket() {
        process::close_in_forked_children(socket);
    }
    request.linger = matches!(client.address(), tpud_api::Address::Tcp(_)).then(|| tpud_api::duration(TCP_LINGER));

    let ((let_go, must_let_go), (grant, granted)) = (oneshot::channel(), oneshot::channel());
    let holder = process::RUNTIME.spawn(async move {
        process::release_at_exit();
        let mut guard = client.hold(request);
        tokio::select! {
            _ = must_let_go => {}
            () = hold(client, &mut guard, grant) => {}
        }
        let _ = timeout(RELEASE_PATIENCE, guard.release()).await;
    });
    *HOLDER.lock() = Some((let_go, holder));
    granted.await.map_err(|_| error!(CANCELLED, "this process is exiting"))?
}

/// Returns once the daemon has heard, or has had its time.
pub async fn release() {
    let holder = HOLDER.lock().take();
    if let Some((let_go, holder)) = holder {
        drop(let_go);
        let _ = holder.await;
    }
}

/// Returns when the lease is of no more use.
async fn hold(client: Client, guard: &mut LeaseGuard, mut grant: oneshot::Sender<Result<(Arc<Remote>, Notices)>>) {
    let lease = tokio::select! {
        () = grant.closed() => return,
        lease = wait_in_queue(guard) => match lease {
            Ok(lease) => lease,
            Err(status) => return drop(grant.send(Err(explained(status)))),
        },
    };
    let remote = Remote::start(Transport::new(client, lease.id, guard.secret()));
    let (notice, notices) = watch::channel(None);
    notice.send_if_modified(|known| is_news(known, lease.notice));
    if grant.send(Ok((remote.clone(), notices))).is_err() {
        return;
    }
    loop {
        tokio::select! {
            () = remote.ended() => return,
            update = guard.next() => match update {
                Update::Lease(lease) => _ = notice.send_if_modified(|known| is_news(known, lease.notice)),
                Update::Disconnected => {}
                Update::Ended(status) => return remote.end(error!(Reason::LeaseLost, "lease {} has ended: {}", guard.lease().id, explained(status))),
            },
        }
    }
}

/// The time that remains changes without being news.
fn is_news(known: &mut Option<v1::Notice>, now: Option<v1::Notice>) -> bool {
    let cause = now.as_ref().map(|notice| notice.cause);
    std::mem::replace(known, now).map(|notice| notice.cause) != cause
}

async fn wait_in_queue(guard: &mut LeaseGuard) -> Result<v1::Lease, Status> {
    let mut told = 0;
    loop {
        match guard.next().await {
            Update::Ended(status) => return Err(status),
            Update::Disconnected => {}
            Update::Lease(lease) if lease.state() == v1::LeaseState::Active => {
                if told > 0 {
                    say(&format!("got {}", text::count(lease.chips.len(), "chip")));
                }
                return Ok(*lease);
            }
            Update::Lease(lease) if ![0, told].contains(&lease.queue_position) => {
                told = lease.queue_position;
                let obstacle = if lease.obstacle.is_empty() { String::new() } else { format!(": {}", lease.obstacle) };
                say(&format!("waiting for {}, number {told} in the queue{obstacle}", lease.demand));
            }
            Update::Lease(_) => {}
        }
    }
}

/// Nobody may be reading, and the network thread must not wait for that.
pub fn say(news: &str) {
    let line = format!("tpud: {}\n", text::printable(news));
    tokio::task::spawn_blocking(move || std::io::stderr().write_all(line.as_bytes()));
}
