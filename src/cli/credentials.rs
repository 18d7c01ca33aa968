//! `tpud credentials`.

use std::path::PathBuf;

use super::output;
use crate::credentials::{self, Handout, NewUser};

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder to make or add to
    folder: PathBuf,
    /// A name or IP address by which clients reach the daemon, besides this host's own name. Repeatable.
    /// Replaces the daemon's certificate
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    host: Vec<String>,
    /// A user, and a role of reader, user (the default for a new one) or admin. Repeatable
    #[arg(long, value_name = "NAME[:ROLE]", value_delimiter = ',', required_unless_present_any = ["host", "etcd"])]
    user: Vec<NewUser>,
    /// Give known users new credentials. Jobs that hold leases with the old ones lose those when the daemon reloads
    #[arg(long, requires = "user")]
    replace: bool,
    /// The name or IP address of a member of a slice's etcd. Makes what etcd and --etcd-identity need. Name every
    /// member each time, since this replaces their certificate
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    etcd: Vec<String>,
}

pub fn run(Arguments { folder, host, user, replace, etcd }: Arguments) -> anyhow::Result<()> {
    if !etcd.is_empty() {
        output::print(&for_etcd(&credentials::issue_for_etcd(&folder, &etcd)?))?;
    }
    if host.is_empty() && user.is_empty() {
        return Ok(());
    }
    let handouts = credentials::issue(&folder, &host, &user, replace)?;
    let mut text =
        format!("Serve with --credentials {}, or send SIGHUP to a daemon that already does.\n", folder.display());
    for (NewUser { name, .. }, Handout { role, folder }) in user.iter().zip(handouts) {
        let role = role.name();
        text += &match folder {
            Some(folder) => format!("Give {name} ({role}) the folder {}, to use with --identity.\n", folder.display()),
            None => format!("{name} ({role}) keeps the same credentials; --replace makes new ones.\n"),
        };
    }
    Ok(output::print(&text)?)
}

fn for_etcd([for_members, for_daemons]: &[PathBuf; 2]) -> String {
    let server = for_members.display();
    let client = for_daemons.display();
    let flags = |of: &str| {
        format!(
            "  --{of}client-cert-auth --{of}trusted-ca-file {server}/ca.pem --{of}cert-file {server}/server.pem --{of}key-file {server}/server.key"
        )
    };
    format!(
        "Give each member of etcd the folder {server}, https in its URLs, and these flags:\n{}\n{}\n\
         Give each host the folder {client}, to use with --etcd-identity.\n",
        flags(""),
        flags("peer-")
    )
}
