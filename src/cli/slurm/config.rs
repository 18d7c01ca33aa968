//! The lines that tell Slurm of this host's chips, and of the hook.

use std::process::ExitCode;

use anyhow::Context;
use itertools::Itertools;
use tpud_api::v1;

use super::Arguments;
use crate::{
    cli::{output, session::Session},
    host::pci::Board,
};

pub async fn print(session: &Session, Arguments { script, sysroot }: &Arguments) -> anyhow::Result<ExitCode> {
    let host = session.client.topology().get_host(v1::GetHostRequest::default()).await?.into_inner();
    let count = host.chips.len();
    let script = script.display();
    let host_name = nix::unistd::gethostname()?.to_string_lossy().into_owned();
    let node = host_name.split('.').next().unwrap_or_default();
    let files = match Board::find(sysroot) {
        Some(board) => {
            let file = |index| Some(board.host_path(board.nodes(index).ok()?.first()?).display().to_string());
            (0..count).map(file).collect::<Option<Vec<_>>>().context("a chip has no device node; see `tpud doctor`")?
        }
        // Slurm wants a device for each, and only counts them.
        None => (0..count).map(|index| format!("/dev/tty{index}")).collect(),
    };
    output::print(&format!(
        "# slurm.conf. Slurm tells a Prolog how many a job has only of a resource that is named gpu.\n\
         GresTypes=gpu\n\
         Prolog={script}\n\
         TaskProlog={script}\n\
         Epilog={script}\n\
         # On this node's NodeName line: Gres=gpu:tpu:{count}\n\
         \n\
         # gres.conf. Leave ConstrainDevices off in cgroup.conf, since tpud picks the chips.\n\
         NodeName={node} Name=gpu Type=tpu Flags=no_gpu_env File={}\n",
        files.iter().join(",")
    ))?;
    Ok(ExitCode::SUCCESS)
}
