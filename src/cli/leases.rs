//! `tpud leases`.

use std::process::ExitCode;

use tpud_api::v1;
use tpud_core::text;

use super::{
    arguments::{Label, label_map},
    render,
    session::Session,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Show just this lease, with its labels and environment
    #[arg(conflicts_with_all = ["owner", "label"])]
    lease: Option<String>,
    /// Only this owner's
    #[arg(long, value_name = "NAME")]
    owner: Option<String>,
    /// Only those with this label. Repeatable
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<Label>,
}

pub async fn run(session: &Session, Arguments { lease, owner, label }: Arguments) -> anyhow::Result<ExitCode> {
    if let Some(lease_id) = lease {
        let mut reply =
            session.client.leases().get_lease(v1::GetLeaseRequest { lease_id, ..Default::default() }).await?;
        if let Some(lease) = &mut reply.get_mut().lease {
            tpud_api::variables::keep_only_device_variables(lease);
        }
        return session.print(reply.get_ref(), |reply| {
            render::leases(reply.lease.as_slice()) + &reply.lease.as_ref().map(details).unwrap_or_default()
        });
    }
    let request =
        v1::ListLeasesRequest { owner: owner.unwrap_or_default(), labels: label_map(label), ..Default::default() };
    let reply = v1::ListLeasesResponse { leases: session.client.list_leases(request).await?, ..Default::default() };
    session.print(
        &reply,
        |reply| if reply.leases.is_empty() { "No leases.".to_owned() } else { render::leases(&reply.leases) },
    )
}

/// A line for each member of its gang, each label and each variable.
fn details(lease: &v1::Lease) -> String {
    let members = lease.members.iter().map(|member| {
        let rank = member.rank.map(|rank| format!("rank {rank}, ")).unwrap_or_default();
        format!("{}: {rank}{}", member.host_name, render::constant(member.state().as_str_name(), "RANK_STATE_"))
    });
    let labels = lease.labels.iter().map(|(key, value)| format!("label {key}={value}"));
    let variables = lease.env.iter().map(|(name, value)| format!("env {name}={value}"));
    members.chain(labels).chain(variables).map(|line| text::printable(&line) + "\n").collect()
}
