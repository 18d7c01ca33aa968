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
    let board = Board::find(sysroot);
    let remark = if board.is_none() {
        "\n# This host has no chips, so terminals stand in. Slurm only counts the files."
    } else {
        ""
    };
    let files = match board {
        Some(board) => {
            let file = |index| Some(board.host_path(board.nodes(index).ok()?.first()?).display().to_string());
            (0..count).map(file).collect::<Option<Vec<_>>>().context("a chip has no device node; see `tpud doctor`")?
        }
        None => (0..count).map(|index| format!("/dev/tty{index}")).collect(),
    };
    output::print(&format!(
        "# slurm.conf. The resource must be named gpu, because Slurm gives a Prolog no other resource's count.\n\
         GresTypes=gpu\n\
         Prolog={script}\n\
         TaskProlog={script}\n\
         Epilog={script}\n\
         # On this node's NodeName line: Gres=gpu:tpu:{count}\n\
         \n\
         # gres.conf. Leave ConstrainDevices off in cgroup.conf, since tpud picks the chips.{remark}\n\
         NodeName={node} Name=gpu Type=tpu Flags=no_gpu_env File={}\n",
        files.iter().join(",")
    ))?;
    Ok(ExitCode::SUCCESS)
}
