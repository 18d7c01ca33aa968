//! `tpud run` inside a job of another.

use std::env;

use anyhow::bail;
use tpud_api::v1;
use tpud_client::Client;
use tpud_core::text;

use crate::host::jobs::KEEPER_VARIABLE;

/// Refuses to wait for chips that come free only when this job, and so this command, has ended.
pub async fn check(client: &Client, request: &v1::HoldRequest) -> anyhow::Result<()> {
    let may_wait = request.wait.is_some() && request.gang.is_empty() && !request.guest;
    let is_in_a_job = [KEEPER_VARIABLE, "SLURM_JOB_ID"].iter().any(|name| env::var_os(name).is_some());
    let Some(lease_id) = env::var("TPUD_LEASE").ok().filter(|_| may_wait && is_in_a_job) else {
        return Ok(());
    };
    let Ok(reply) = client.leases().get_lease(v1::GetLeaseRequest { lease_id, ..Default::default() }).await else {
        return Ok(());
    };
    // With another fence it is a lease of another daemon's.
    let Some(outer) = reply.into_inner().lease.filter(|it| env::var("TPUD_FENCE") == Ok(it.fence.to_string())) else {
        return Ok(());
    };
    let wanted = client.inventory().check_fit(v1::CheckFitRequest::from(request)).await?.into_inner().chips;
    let topology = client.topology().get_topology(v1::GetTopologyRequest::default()).await?.into_inner();
    let per_host = if topology.flat { topology.devices.len() } else { topology.chips_per_host() as usize };
    let needs_its_chips = match request.chip_ids.len() + request.ordinals.len() {
        0 => wanted.len() + outer.chips.len().min(per_host) > per_host,
        _ => wanted.iter().any(|chip| outer.chips.iter().any(|own| own.id == chip.id)),
    };
    if needs_its_chips {
        bail!(
            "this runs inside the job of lease {}, and would wait for ever for that job's own chips; \
             start the command without `tpud run`",
            text::printable(&outer.id)
        );
    }
    Ok(())
}
