//! Tells someone who waits for or holds a lease what is happening to it.

use std::time::Duration;

use itertools::Itertools;

use super::{output, render};
use crate::{
    api::v1,
    client::{Client, LeaseGuard, Update},
    text,
};

/// Enough to show who has the chips and who is next, however long the queue.
const MOST_LISTED: i32 = 200;
const MOST_NAMED: usize = 4;
/// Looking up who is ahead must not hold up a grant, or Ctrl-C.
const LOOKUP_PATIENCE: Duration = Duration::from_millis(500);
const RELEASE_PATIENCE: Duration = Duration::from_secs(6);

pub struct Progress<'a> {
    client: &'a Client,
    queue_position: i32,
    notice: Option<v1::EndCause>,
    pub is_disconnected: bool,
}

impl<'a> Progress<'a> {
    pub fn new(client: &'a Client) -> Self {
        Self { client, queue_position: 0, notice: None, is_disconnected: false }
    }

    pub async fn until_granted(&mut self, guard: &mut LeaseGuard) -> Result<v1::Lease, tonic::Status> {
        loop {
            let update = guard.next().await;
            self.tell(&update).await;
            match update {
                Update::Lease(lease) if lease.state() == v1::LeaseState::Active => return Ok(*lease),
                Update::Ended(status) => return Err(status),
                _ => {}
            }
        }
    }

    pub async fn tell(&mut self, update: &Update) {
        let lease = match update {
            Update::Lease(lease) => lease,
            Update::Ended(_) => return,
            Update::Disconnected => {
                self.is_disconnected = true;
                return output::note("the daemon is away; the lease stands, and this will re-attach");
            }
        };
        if std::mem::take(&mut self.is_disconnected) {
            output::note("re-attached");
        }
        if std::mem::replace(&mut self.queue_position, lease.queue_position) != lease.queue_position {
            output::note(&match lease.queue_position {
                0 if lease.chips.is_empty() => "the gang is gathering on other hosts".to_owned(),
                0 => format!("got {}", render::place(&lease.chips)),
                place => format!(
                    "waiting for {}, number {place} in the queue{}",
                    lease.demand,
                    self.who_is_ahead(place).await
                ),
            });
        }
        let notice = lease.notice.as_ref().map(v1::Notice::cause);
        if std::mem::replace(&mut self.notice, notice) != notice {
            output::note(&lease.notice.as_ref().map_or("the notice is withdrawn".to_owned(), render::notice));
        }
    }

    async fn who_is_ahead(&self, place: i32) -> String {
        let mut leases = self.client.leases();
        let listing = leases.list_leases(v1::ListLeasesRequest { page_size: MOST_LISTED, ..Default::default() });
        let Ok(Ok(page)) = tokio::time::timeout(LOOKUP_PATIENCE, listing).await else { return String::new() };
        let (holders, waiters): (Vec<_>, Vec<_>) = page
            .get_ref()
            .leases
            .iter()
            .filter(|lease| lease.queue_position < place)
            .partition(|lease| lease.queue_position == 0);
        let named = |title: &str, leases: Vec<&v1::Lease>| {
            let name = |lease: &&v1::Lease| match lease.name.as_str() {
                "" => format!("{} ({})", lease.owner, lease.demand),
                name => format!("{} ({name}, {})", lease.owner, lease.demand),
            };
            let more = if leases.len() > MOST_NAMED { " and others" } else { "" };
            let names = text::printable(&leases.iter().take(MOST_NAMED).map(name).join(", "));
            if leases.is_empty() { String::new() } else { format!(". {title}: {names}{more}") }
        };
        named("Ahead", waiters) + &named("Holding", holders)
    }
}

/// A daemon that cannot be told ends the lease by itself, so this does not keep anyone waiting for one.
pub async fn let_go(release: impl Future<Output = Result<(), tonic::Status>>) {
    if !matches!(tokio::time::timeout(RELEASE_PATIENCE, release).await, Ok(Ok(()))) {
        output::note("could not tell the daemon; it will end the lease by itself");
    }
}
