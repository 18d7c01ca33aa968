//! `tpud fit`.

use std::process::ExitCode;

use tonic::Status;
use tpud_api::v1;
use tpud_client::Client;
use tpud_core::text;

use super::{arguments::Demand, output::TRY_LATER, render, session::Session};

pub async fn run(session: &Session, demand: Demand) -> anyhow::Result<ExitCode> {
    let request = v1::CheckFitRequest::from(demand);
    let reply = session.client.inventory().check_fit(request.clone()).await?.into_inner();
    let for_run = if reply.fits() && !session.json { for_run(&session.client, request, &reply).await? } else { None };
    let success = session.print(&reply, |reply| {
        let place = render::place(&reply.chips);
        match (reply.fits(), &reply.blockers[..]) {
            (true, _) => format!("Fits now, on {place}.\n{}", for_run.unwrap_or_default()),
            (false, []) => format!("Does not fit: {}.", text::printable(&reply.reason)),
            (false, blockers) => format!(
                "Does not fit: {}.\nThe nearest place is {place}. In the way:\n{}",
                text::printable(&reply.reason),
                render::overview::chip_groups(blockers.iter())
            ),
        }
    })?;
    Ok(if reply.fits() { success } else { TRY_LATER.into() })
}

/// What `tpud run` would make of a request that fits, if that is something else.
async fn for_run(
    client: &Client,
    request: v1::CheckFitRequest,
    fit: &v1::CheckFitResponse,
) -> Result<Option<String>, Status> {
    let here = client.topology().get_host(v1::GetHostRequest::default()).await?.into_inner();
    if fit.chips.iter().all(|chip| chip.host_id == here.host_id) {
        return Ok(None);
    }
    let uses = format!("`tpud run` uses this host, number {}", here.host_id());
    if fit.chips.len() > here.chips.len() {
        return Ok(Some(format!("{uses}; with --gang, started on every host, it spans several.")));
    }
    if request.host_id.is_some() || !request.chip_ids.is_empty() {
        return Ok(Some(format!("{uses}, so start it there.")));
    }
    let local =
        client.inventory().check_fit(v1::CheckFitRequest { host_id: here.host_id, ..request }).await?.into_inner();
    Ok(Some(if local.fits() {
        format!("{uses}, where it fits on {}.", render::place(&local.chips))
    } else {
        format!("{uses}, where it does not fit now.")
    }))
}
