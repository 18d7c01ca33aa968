//! Programs that start a process for each chip by themselves, counting on a whole host.

use std::{ffi::OsString, path::Path};

use anyhow::bail;
use itertools::Itertools;
use tpud_api::v1;
use tpud_client::Client;

use super::{Arguments, container};

#[derive(PartialEq)]
enum Launcher {
    Torchrun { starts_several: bool },
    VllmPipeline,
}

impl Launcher {
    fn of(command: &[OsString]) -> Option<Self> {
        let words = command.iter().map(|word| word.to_string_lossy()).collect_vec();
        let has_program = |name: &str| words.iter().any(|word| Path::new(&**word).ends_with(name));
        // Python's parsers take any abbreviation of a flag.
        let asks_for_several = |starts: &[&str]| {
            let parts = words.iter().flat_map(|word| word.splitn(2, '='));
            parts.tuple_windows().any(|(flag, value)| starts.iter().any(|it| flag.starts_with(it)) && value != "1")
        };
        if has_program("torchrun") || has_program("torch.distributed.run") {
            return Some(Self::Torchrun { starts_several: asks_for_several(&["--nproc"]) });
        }
        (has_program("vllm") && asks_for_several(&["--pipeline", "-pp"])).then_some(Self::VllmPipeline)
    }
}

/// Refuses a command that would go wrong, before it waits for chips.
pub async fn check(client: &Client, arguments: &Arguments) -> anyhow::Result<()> {
    let is_container = container::place_of_run(&arguments.command).is_some();
    let launcher = if is_container { None } else { Launcher::of(&arguments.command) };
    if arguments.per_chip {
        if is_container || matches!(launcher, Some(Launcher::Torchrun { .. })) {
            bail!(
                "--per-chip would start this command once for each chip, and it starts its own processes; leave it out"
            );
        }
        return Ok(());
    }
    let Some(launcher) = launcher else { return Ok(()) };
    let request = arguments.hold_request();
    let chips = if request.guest {
        let asked = v1::GetLeaseRequest { lease_id: request.lease_id, secret: request.secret, ..Default::default() };
        client.leases().get_lease(asked).await?.into_inner().lease.unwrap_or_default().chips
    } else {
        client.inventory().check_fit(v1::CheckFitRequest::from(&request)).await?.into_inner().chips
    };
    let topology = client.topology().get_topology(v1::GetTopologyRequest::default()).await?.into_inner();
    let is_part_of_a_host = (1..topology.chips_per_host() as usize).contains(&chips.len());
    if topology.flat || !is_part_of_a_host {
        return Ok(());
    }
    match launcher {
        Launcher::Torchrun { starts_several: false } => Ok(()),
        Launcher::Torchrun { .. } => bail!(
            "torchrun cannot divide part of a host; write `tpud run --chips {} --per-chip -- python SCRIPT`, which sets \
             the same variables, or take the whole host",
            chips.len()
        ),
        Launcher::VllmPipeline => bail!("vLLM's pipeline stages cannot divide part of a host; take the whole host"),
    }
}
