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
    #[arg(long, value_name = "NAME[:ROLE]", value_delimiter = ',', required_unless_present = "host")]
    user: Vec<NewUser>,
    /// Give known users new credentials. Jobs that hold leases with the old ones lose those when the daemon reloads
    #[arg(long, requires = "user")]
    replace: bool,
}

pub fn run(Arguments { folder, host, user, replace }: Arguments) -> anyhow::Result<()> {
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
