//! Tells someone who waits for or holds a lease what is happening to it.

use std::{pin::pin, time::Duration};

use futures_util::FutureExt;
use itertools::Itertools;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tonic::Status;
use tpud_api::v1;
use tpud_client::{ANSWER_DEADLINE, Client, LeaseGuard, Update};
use tpud_core::text;

use super::{output::note_without_blocking as note, render};

/// Enough to show who has the chips and who is next, however long the queue.
const MOST_LISTED: i32 = 200;
const MOST_NAMED: usize = 4;
/// Looking up who is ahead must not hold up a grant, or Ctrl-C.
const LOOKUP_PATIENCE: Duration = Duration::from_millis(500);
const RELEASE_PATIENCE: Duration = Duration::from_secs(6);
/// After each word of a wait there is none for this long, and then for four times as long. So a long queue makes a few
/// lines for each job, and not one for each job at each change.
const FIRST_QUIET: Duration = Duration::from_secs(5);

pub struct Progress {
    client: Client,
    /// The place in the queue and the obstacle that were last told of.
    told_wait: Option<(i32, String)>,
    quiet: Duration,
    quiet_until: Instant,
    notice: Option<(v1::EndCause, String)>,
    stray_chips: Vec<v1::Chip>,
    pub is_disconnected: bool,
    /// Whether to look up who is ahead.
    pub names_others: bool,
}

fn wait_of(lease: &v1::Lease) -> Option<(i32, String)> {
    (lease.queue_position > 0).then(|| (lease.queue_position, lease.obstacle.clone()))
}

impl Progress {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            told_wait: None,
            quiet: FIRST_QUIET,
            quiet_until: Instant::now(),
            notice: None,
            stray_chips: Vec::new(),
            is_disconnected: false,
            names_others: true,
        }
    }

    pub async fn until_granted(&mut self, guard: &mut LeaseGuard) -> Result<v1::Lease, Status> {
        self.until(guard, |lease| lease.state() == v1::LeaseState::Active).await
    }

    pub async fn until(
        &mut self,
        guard: &mut LeaseGuard,
        is_wanted: fn(&v1::Lease) -> bool,
    ) -> Result<v1::Lease, Status> {
        let mut silence = pin!(sleep(ANSWER_DEADLINE).fuse());
        loop {
            let has_news = wait_of(&guard.lease()).is_some_and(|wait| Some(wait) != self.told_wait);
            let update = tokio::select! {
                update = guard.next() => update,
                () = &mut silence, if guard.lease().id.is_empty() && !self.is_disconnected => {
                    note("the daemon is slow to answer; it may be stopped, or stuck on its disk".to_owned()).await;
                    continue;
                }
                () = sleep_until(self.quiet_until), if has_news && !self.is_disconnected => {
                    Update::Lease(Box::new(guard.lease()))
                }
            };
            self.tell(&update).await;
            match update {
                Update::Lease(lease) if is_wanted(&lease) => return Ok(*lease),
                Update::Ended(status) => return Err(status),
                _ => {}
            }
        }
    }

    pub async fn tell(&mut self, update: &Update) {
        let lease = match update {
            Update::Lease(lease) => lease,
            Update::Ended(_) => {
                self.is_disconnected = false;
                return;
            }
            Update::Disconnected => {
                self.is_disconnected = true;
                let kept = if self.told_wait.is_some() { "the place in the queue" } else { "any lease" };
                return note(format!("the daemon is away for now; {kept} stands, and this will re-attach")).await;
            }
        };
        if std::mem::take(&mut self.is_disconnected) {
            note("re-attached".to_owned()).await;
        }
        self.tell_of_wait(lease).await;
        self.tell_of_stray_chips(lease).await;
        self.tell_of_notice(lease).await;
    }

    async fn tell_of_stray_chips(&mut self, lease: &v1::Lease) {
        let told = std::mem::replace(&mut self.stray_chips, lease.stray_chips.clone());
        if lease.stray_chips.iter().any(|chip| !told.contains(chip)) {
            let (stray, own) = (render::place(&lease.stray_chips), render::place(&lease.chips));
            let advice = "something in it overrides TPU_VISIBLE_CHIPS, and may break another user's job";
            note(format!("this job has opened {stray}, outside its lease of {own}; {advice}")).await;
        }
    }

    async fn tell_of_notice(&mut self, lease: &v1::Lease) {
        // Of a notice that has a deadline, only the cause is news.
        let gist =
            |it: &v1::Notice| (it.cause(), if it.remaining.is_none() { it.message.clone() } else { String::new() });
        let earlier = std::mem::replace(&mut self.notice, lease.notice.as_ref().map(gist));
        if earlier == self.notice {
            return;
        }
        match (&lease.notice, earlier) {
            (Some(notice), _) => note(render::notice(notice)).await,
            (None, Some((v1::EndCause::HostLost, _))) => {
                note("every rank that runs can be heard again".to_owned()).await
            }
            (None, _) => note("the notice is withdrawn".to_owned()).await,
        }
    }

    async fn tell_of_wait(&mut self, lease: &v1::Lease) {
        let wait = wait_of(lease);
        let is_too_soon = wait.is_some() && self.told_wait.is_some() && Instant::now() < self.quiet_until;
        if wait == self.told_wait || is_too_soon {
            return;
        }
        let news = match &wait {
            None if lease.chips.is_empty() => "the gang is gathering on other hosts".to_owned(),
            None => format!("got {}", render::place(&lease.chips)),
            Some((place, obstacle)) => {
                let obstacle = if obstacle.is_empty() { String::new() } else { format!(": {obstacle}") };
                let others = if self.names_others { self.who_is_ahead(*place).await } else { String::new() };
                let estimate =
                    render::expected_wait(lease).map(|estimate| format!(". It {estimate}")).unwrap_or_default();
                format!("waiting for {}, number {place} in the queue{obstacle}{estimate}{others}", lease.demand)
            }
        };
        self.told_wait = wait;
        self.quiet_until = Instant::now() + self.quiet;
        self.quiet = self.quiet.saturating_mul(4).min(Duration::from_secs(24 * 3600));
        note(text::printable(&news)).await;
    }

    async fn who_is_ahead(&self, place: i32) -> String {
        let mut leases = self.client.leases();
        let listing = leases.list_leases(v1::ListLeasesRequest { page_size: MOST_LISTED, ..Default::default() });
        let Ok(Ok(page)) = timeout(LOOKUP_PATIENCE, listing).await else { return String::new() };
        let earlier = page.get_ref().leases.iter().filter(|lease| lease.queue_position < place);
        let (holders, waiters): (Vec<_>, Vec<_>) = earlier.partition(|lease| lease.queue_position == 0);
        let unlisted = (place as usize - 1).saturating_sub(waiters.len());
        by_owner("Ahead", &waiters, unlisted) + &by_owner("Holding", &holders, 0)
    }
}

/// ". Ahead: alice (37 jobs), bob (train.py, 2 chips) and 5 more".
fn by_owner(title: &str, leases: &[&v1::Lease], unlisted: usize) -> String {
    if leases.is_empty() {
        return String::new();
    }
    let owners = leases.iter().map(|lease| &lease.owner).unique().take(MOST_NAMED);
    let groups = owners.map(|owner| leases.iter().filter(|lease| lease.owner == *owner).collect_vec()).collect_vec();
    let describe = |group: &Vec<&&v1::Lease>| match group[..] {
        [only] if only.name.is_empty() => format!("{} ({})", only.owner, only.demand),
        [only] => format!("{} ({}, {})", only.owner, only.name, only.demand),
        _ => format!("{} ({} jobs)", group[0].owner, group.len()),
    };
    let named = groups.iter().map(describe).join(", ");
    match leases.len() + unlisted - groups.iter().map(Vec::len).sum::<usize>() {
        0 => format!(". {title}: {named}"),
        more => format!(". {title}: {named} and {more} more"),
    }
}

pub async fn is_answered(release: impl Future<Output = Result<(), Status>>) -> bool {
    matches!(timeout(RELEASE_PATIENCE, release).await, Ok(Ok(())))
}

/// A daemon that does not hear ends the lease by itself, so this keeps nobody waiting.
pub async fn let_go(release: impl Future<Output = Result<(), Status>>) {
    if !is_answered(release).await {
        note("could not tell the daemon; it will end the lease by itself".to_owned()).await;
    }
}
