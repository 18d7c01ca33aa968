//! `tpud credentials`.

use std::path::PathBuf;

use super::output;
use crate::credentials::{self, NewUser};

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder to make or add to
    folder: PathBuf,
    /// A name or IP address by which clients reach the daemon, besides this host's own name. Repeatable.
    /// Replaces the daemon's certificate
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    host: Vec<String>,
    /// A user, and a role of reader, user (the default) or admin. Repeatable. A known user's old credentials are
    /// replaced, and jobs that hold leases with them lose those when the daemon reloads
    #[arg(long, value_name = "NAME[:ROLE]", value_delimiter = ',', required_unless_present = "host")]
    user: Vec<NewUser>,
}

pub fn run(Arguments { folder, host, user }: Arguments) -> anyhow::Result<()> {
    let handouts = credentials::issue(&folder, &host, &user)?;
    let mut text =
        format!("Serve with --credentials {}, or send SIGHUP to a daemon that already does.\n", folder.display());
    for (NewUser { name, role }, handout) in user.iter().zip(handouts) {
        text += &format!("Give {name} ({}) the folder {}, to use with --identity.\n", role.name(), handout.display());
    }
    Ok(output::print(&text)?)
}
