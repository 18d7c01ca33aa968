//! `tpud fit`.

use std::process::ExitCode;

use super::{arguments::Demand, output::TRY_LATER, render, session::Session};
use crate::{api::v1, text};

pub async fn run(session: &Session, demand: Demand) -> anyhow::Result<ExitCode> {
    let reply = session.client.inventory().check_fit(v1::CheckFitRequest::from(demand)).await?.into_inner();
    session.print(&reply, |reply| {
        let place = render::place(&reply.chips);
        match (reply.fits(), &reply.blockers[..]) {
            (true, _) => format!("Fits now, on {place}."),
            (false, []) => format!("Does not fit: {}.", text::printable(&reply.reason)),
            (false, blockers) => format!(
                "Does not fit: {}.\nThe nearest place is {place}. In the way:\n{}",
                text::printable(&reply.reason),
                render::overview::chip_groups(blockers.iter())
            ),
        }
    })?;
    Ok(if reply.fits() { ExitCode::SUCCESS } else { TRY_LATER.into() })
}
