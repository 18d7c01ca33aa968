//! Programs that start a process for each chip by themselves, counting on a whole host.

use std::{env, ffi::OsString, fs, io, io::Read, iter, path::Path, process::Command};

use anyhow::bail;
use itertools::Itertools;
use tempfile::TempDir;
use tpud_api::v1;
use tpud_client::Client;

use super::{Arguments, container};
use crate::cli::output::note_without_blocking as note;

/// A script's calls are near its top or in a short file; this is no reason to read a large one.
const MOST_SCRIPT_BYTES: u64 = 1 << 20;

#[derive(PartialEq)]
enum Launcher {
    Torchrun {
        starts_several: bool,
    },
    /// `torch_xla.launch` or `xmp.spawn`.
    TorchXla,
    VllmPipeline,
}

impl Launcher {
    /// As far as the command and its script show.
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
        if has_program("vllm") {
            return asks_for_several(&["--pipeline", "-pp"]).then_some(Self::VllmPipeline);
        }
        let place = words.iter().position(|word| word.ends_with(".py"))?;
        let is_python = |word: &OsString| {
            Path::new(word)
                .file_name()
                .is_some_and(|name| name == "uv" || name.as_encoded_bytes().starts_with(b"python"))
        };
        let is_run = place == 0 || command[..place].iter().any(is_python);
        let script = Some(Path::new(&command[place])).filter(|script| is_run && script.is_file())?;
        let mut bytes = Vec::new();
        fs::File::open(script).ok()?.take(MOST_SCRIPT_BYTES).read_to_end(&mut bytes).ok()?;
        starts_torch_xla_processes(&String::from_utf8_lossy(&bytes)).then_some(Self::TorchXla)
    }
}

fn starts_torch_xla_processes(script: &str) -> bool {
    let outside_docstrings = script.split(r#"""""#).step_by(2);
    let lines = outside_docstrings.flat_map(str::lines).filter_map(|line| line.split('#').next());
    let code: String = lines.flat_map(str::split_whitespace).collect();
    let launches = code.contains("xla.launch(") || (code.contains("torch_xlaimportlaunch") && code.contains("launch("));
    let spawns = code.contains("xla_multiprocessing") && code.contains("spawn(");
    (launches || spawns) && !code.contains("nprocs=1") && !code.contains("debug_single_process=True")
}

/// Corrects or refuses a command that would go wrong, before it waits for chips.
pub async fn must_run_per_chip(client: &Client, arguments: &Arguments) -> anyhow::Result<bool> {
    let is_container = container::place_of_run(&arguments.command).is_some();
    let launcher = Launcher::of(&arguments.command).filter(|_| !is_container);
    if arguments.per_chip && (is_container || matches!(launcher, Some(Launcher::Torchrun { .. }))) {
        bail!("--per-chip would start this command once for each chip, and it starts its own processes; leave it out");
    }
    let Some(launcher) = launcher.filter(|_| !arguments.per_chip) else { return Ok(arguments.per_chip) };
    let request = arguments.hold_request();
    let chips = if request.guest {
        let asked = v1::GetLeaseRequest { lease_id: request.lease_id, secret: request.secret, whole_slice: false };
        client.leases().get_lease(asked).await?.into_inner().lease.unwrap_or_default().chips
    } else {
        client.inventory().check_fit(v1::CheckFitRequest::from(&request)).await?.into_inner().chips
    };
    let topology = client.topology().get_topology(v1::GetTopologyRequest::default()).await?.into_inner();
    if topology.flat || !(1..topology.chips_per_host() as usize).contains(&chips.len()) {
        return Ok(false);
    }
    match launcher {
        Launcher::Torchrun { starts_several: false } => Ok(false),
        Launcher::TorchXla if chips.len() == 1 => Ok(false),
        Launcher::Torchrun { .. } => bail!(
            "torchrun cannot divide part of a host; write `tpud run --chips {} --per-chip -- python SCRIPT`, which sets \
             the same variables, or take the whole host",
            chips.len()
        ),
        Launcher::VllmPipeline => bail!("vLLM's pipeline stages cannot divide part of a host; take the whole host"),
        Launcher::TorchXla => {
            let way_out = "to run it once, wrap it in `sh -c`";
            note(format!("torch_xla cannot divide part of a host, so this runs as with --per-chip; {way_out}")).await;
            Ok(true)
        }
    }
}

/// Has torch_xla's own launchers run their function in the process that they are in. It is a folder for Python's path.
pub struct TorchAdapter(TempDir);

impl TorchAdapter {
    pub fn write() -> io::Result<Self> {
        let folder = TempDir::with_prefix("tpud-per-chip-")?;
        fs::write(folder.path().join("sitecustomize.py"), include_str!("sitecustomize.py"))?;
        Ok(Self(folder))
    }

    pub fn apply(&self, command: &mut Command, lease: &v1::Lease) {
        let others = env::var_os("PYTHONPATH").filter(|path| !path.is_empty());
        let path = iter::once(self.0.path().as_os_str()).chain(others.as_deref()).collect_vec().join(":".as_ref());
        // By this a script knows that its processes have been started for it.
        command.env("PYTHONPATH", path).env("TORCHELASTIC_RUN_ID", format!("tpud-{}", lease.fence));
    }
}
