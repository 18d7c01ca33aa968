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
    if !may_wait || !is_in_a_job {
        return Ok(());
    }
    let Some(outer) = outer_lease(client).await else { return Ok(()) };
    let wanted = client.inventory().check_fit(v1::CheckFitRequest::from(request)).await?.into_inner().chips;
    let topology = client.topology().get_topology(v1::GetTopologyRequest::default()).await?.into_inner();
    let per_host = if topology.flat { topology.devices.len() } else { topology.chips_per_host() as usize };
    let needs_its_chips = if request.chip_ids.is_empty() && request.ordinals.is_empty() {
        wanted.len() + outer.chips.len().min(per_host) > per_host
    } else {
        wanted.iter().any(|chip| outer.chips.iter().any(|own| own.id == chip.id))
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

/// The lease that this process's environment names, if this daemon has it.
async fn outer_lease(client: &Client) -> Option<v1::Lease> {
    let request = v1::GetLeaseRequest { lease_id: env::var("TPUD_LEASE").ok()?, ..Default::default() };
    let lease = client.leases().get_lease(request).await.ok()?.into_inner().lease?;
    // With another fence it is a lease of another daemon's.
    (env::var("TPUD_FENCE") == Ok(lease.fence.to_string())).then_some(lease)
}
