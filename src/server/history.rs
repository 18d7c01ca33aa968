//! `ListHistory` and `GetUsage`.

use std::time::{Duration, SystemTime};

use itertools::Itertools;
use tonic::Status;
use tpud_api::{duration, error::fail, v1};

use super::Shared;
use crate::{
    convert::{lease as view, request, topology},
    platform::Platform,
    store::{Entry, Query},
};

const DEFAULT_PAGE_SIZE: usize = 100;
const FAR_FUTURE: Duration = Duration::from_secs(1 << 40);

impl Shared {
    pub(super) async fn list_history(&self, asked: v1::ListHistoryRequest) -> Result<v1::ListHistoryResponse, Status> {
        let given = |text: &str| Some(text.trim().to_owned()).filter(|text| !text.is_empty());
        let query = Query {
            id: given(&asked.lease_id).as_deref().map(request::lease_id).transpose()?,
            owner: given(&asked.owner),
            name: given(&asked.name),
            labels: asked.labels,
            chips: request::slots_of_chips(&self.platform, &asked.chip_ids, &[])?,
            since: request::time("since", asked.since)?,
            failed: asked.failed,
        };
        let most = match request::page_size(asked.page_size)? {
            0 => DEFAULT_PAGE_SIZE,
            size => size,
        };
        let before = request::page_token(&asked.page_token)?;
        let machine = self.coordinator.snapshot();
        let (entries, next) = self.coordinator.history()?.list(&machine, &query, most, before).await?;
        Ok(v1::ListHistoryResponse {
            leases: entries.into_iter().map(|entry| past_lease(&self.platform, entry)).collect(),
            next_page_token: next.map(|key| key.to_string()).unwrap_or_default(),
        })
    }

    pub(super) async fn get_usage(&self, asked: v1::GetUsageRequest) -> Result<v1::GetUsageResponse, Status> {
        let since = request::time("since", asked.since)?.unwrap_or(SystemTime::UNIX_EPOCH);
        let until = request::time("until", asked.until)?.unwrap_or(SystemTime::UNIX_EPOCH + FAR_FUTURE);
        if until < since {
            fail!(INVALID_ARGUMENT, "until is earlier than since");
        }
        let usage = self.coordinator.history()?.usage(&self.coordinator.snapshot(), since..until).await?;
        let owners = usage.by_owner.into_iter().map(|(owner, total)| v1::get_usage_response::Owner {
            owner,
            chip_seconds: total.chip_seconds,
            leases: total.leases,
        });
        Ok(v1::GetUsageResponse {
            owners: owners.sorted_by(|a, b| b.chip_seconds.total_cmp(&a.chip_seconds)).collect(),
            source: self.coordinator.term,
            complete_since: usage.complete_since.map(Into::into),
        })
    }
}

fn past_lease(platform: &Platform, entry: Entry) -> v1::PastLease {
    let between = |from: SystemTime, to: SystemTime| duration(to.duration_since(from).unwrap_or_default());
    let ended = entry.ended();
    let freed = entry.freed();
    let was_granted = entry.fence > 0;
    let Entry { id, fence, owner, name, labels, demand, since, account, hosted, preemptible, gang, .. } = entry;
    v1::PastLease {
        id: id.to_string(),
        chips: topology::chips(&platform.topology, &account.chips),
        ending: Some(view::ending(&entry.ending)),
        exit_status: entry.ending.exit_status,
        granted: was_granted.then(|| since.into()),
        ended: Some(ended.into()),
        waited: Some(if was_granted { duration(account.waited) } else { between(since, ended) }),
        ran: was_granted.then(|| between(since, ended)),
        overstayed: was_granted.then(|| between(ended, freed)),
        chip_seconds: account.chip_seconds,
        peak_memory_bytes: account.peak_memory_bytes,
        mean_duty_cycle: account.mean_duty_cycle(),
        fence,
        owner,
        name,
        labels,
        demand,
        hosted,
        preemptible,
        gang,
    }
}
