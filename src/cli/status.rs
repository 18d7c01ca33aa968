//! `tpud status`.

use std::process::ExitCode;

use futures_util::future::join_all;
use itertools::Itertools;
use serde_json::json;
use tpud_api::v1;

use super::{
    output,
    render::{self, overview::Overview},
    session::Options,
};

pub async fn run(options: Options) -> anyhow::Result<ExitCode> {
    let daemons = options.each_daemon();
    let mut answers = join_all(daemons.iter().map(ask)).await;
    if let [_] = answers[..] {
        let (inventory, picture) = answers.remove(0)?;
        output::print(&if options.json { output::json(&inventory)? } else { picture })?;
        return Ok(ExitCode::SUCCESS);
    }

    let each = daemons.iter().map(Options::label).zip(&answers);
    let text = if options.json {
        let entry = |(address, answer): (_, &anyhow::Result<(_, _)>)| match answer {
            Ok((inventory, _)) => anyhow::Ok(json!({ "address": address, "inventory": output::as_json(inventory)? })),
            Err(error) => Ok(json!({ "address": address, "error": output::explain(error) })),
        };
        serde_json::to_string_pretty(&json!({ "daemons": each.map(entry).collect::<anyhow::Result<Vec<_>>>()? }))?
    } else {
        each.map(|(address, answer)| render::section(&address, answer.as_ref().map(|(_, picture)| picture))).join("\n")
    };
    output::print(&text)?;
    Ok(if answers.iter().any(Result::is_ok) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The inventory and, unless that is all that is wanted, the picture.
async fn ask(options: &Options) -> anyhow::Result<(v1::GetInventoryResponse, String)> {
    let client = options.connect().await?.client;
    let inventory = client.inventory().get_inventory(v1::GetInventoryRequest::default()).await?.into_inner();
    if options.json {
        return Ok((inventory, String::new()));
    }
    let overview = Overview::new(client.topology().get_topology(v1::GetTopologyRequest::default()).await?.get_ref());
    let leases =
        if inventory.stale { Vec::new() } else { client.list_leases(v1::ListLeasesRequest::default()).await? };
    let picture = overview.draw(&inventory, &leases);
    Ok((inventory, picture))
}
