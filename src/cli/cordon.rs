//! `tpud cordon` and `tpud uncordon`.

use std::process::ExitCode;

use tpud_api::v1;
use tpud_core::text;

use super::{arguments::Numbers, session::Session};

#[derive(clap::Args)]
#[group(required = true)]
pub struct Targets {
    /// Chip ids, such as 0,1 or 0-3
    #[arg(value_name = "CHIP_IDS")]
    chips: Vec<Numbers>,
    /// Every chip of these hosts
    #[arg(long, value_name = "IDS")]
    host: Vec<Numbers>,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    targets: Targets,
    /// Shown to whoever finds the chips cordoned
    #[arg(long)]
    reason: String,
}

fn flatten(lists: Vec<Numbers>) -> Vec<i32> {
    lists.into_iter().flat_map(|list| list.0).collect()
}

fn chips(ids: &[i32]) -> String {
    format!("{} {}", if ids.len() == 1 { "chip" } else { "chips" }, text::ranges(ids.iter().copied()))
}

pub async fn cordon(session: &Session, Arguments { targets, reason }: Arguments) -> anyhow::Result<ExitCode> {
    let request = v1::CordonRequest { chip_ids: flatten(targets.chips), host_ids: flatten(targets.host), reason };
    session.print(session.client.inventory().cordon(request).await?.get_ref(), |reply| {
        format!("Cordoned {}. Any lease there runs on.", chips(&reply.chip_ids))
    })
}

pub async fn uncordon(session: &Session, targets: Targets) -> anyhow::Result<ExitCode> {
    let request = v1::UncordonRequest { chip_ids: flatten(targets.chips), host_ids: flatten(targets.host) };
    session.print(session.client.inventory().uncordon(request).await?.get_ref(), |reply| {
        format!("Uncordoned {}.", chips(&reply.chip_ids))
    })
}
