//! A job in a container, which inherits no variable and outlives the command that started it.

use std::{
    ffi::{OsStr, OsString},
    fs,
    io::Write,
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use itertools::Itertools;
use tempfile::NamedTempFile;
use tpud_api::v1;
use tpud_client::ContainerEdits;
use tpud_core::text;

use crate::cli::{environment, output::note_without_blocking as note};

const ENGINES: [&str; 3] = ["docker", "podman", "nerdctl"];
const WRAPPERS: [&str; 6] = ["sudo", "env", "timeout", "time", "nice", "nohup"];
/// Of `run`'s long flags, the usual ones that take no value.
const SWITCHES: [&str; 9] =
    ["--rm", "--detach", "--privileged", "--init", "--interactive", "--tty", "--read-only", "--replace", "--rootfs"];
/// Of its short flags, likewise. They may be run together, as in `-it`.
const SHORT_SWITCHES: &str = "ditPq";
const CDI_KIND: &str = "tpud.local/tpu";
const ENGINE_PATIENCE: Duration = Duration::from_secs(30);

/// Where `run` is, in a command such as `sudo docker --context far run`.
pub fn place_of_run(command: &[OsString]) -> Option<usize> {
    let is_engine = |word: &OsString| ENGINES.iter().any(|engine| Path::new(word).ends_with(engine));
    let is_wrapped = WRAPPERS.iter().any(|wrapper| Path::new(&command[0]).ends_with(wrapper));
    let engine = command.iter().position(is_engine).filter(|&place| place == 0 || is_wrapped)?;
    let is_flag = |word: &OsStr| word.as_encoded_bytes().starts_with(b"-");
    let may_take_value = |word: &OsStr| is_flag(word) && !word.as_encoded_bytes().contains(&b'=');
    let run = command.iter().skip(engine).position(|word| word == "run")? + engine;
    let is_before_any_command =
        |(before, word): (&OsString, &OsString)| is_flag(word) || word == "container" || may_take_value(before);
    command[engine..run].iter().tuple_windows().all(is_before_any_command).then_some(run)
}

/// The flags between `run` and the image, each with its value or else `true`.
fn flags_of_run(command: &[OsString]) -> Vec<(String, String)> {
    let after_run = place_of_run(command).map_or(&[][..], |run| &command[run + 1..]);
    let mut words = after_run.iter().map(|word| word.to_string_lossy().into_owned());
    let mut flags = Vec::new();
    while let Some(word) = words.next().filter(|word| word.starts_with('-')) {
        if let Some((flag, value)) = word.split_once('=') {
            flags.push((flag.to_owned(), value.to_owned()));
        } else if word[1..].chars().all(|letter| SHORT_SWITCHES.contains(letter)) {
            flags.extend(word[1..].chars().map(|letter| (format!("-{letter}"), "true".to_owned())));
        } else {
            let value = if SWITCHES.contains(&&*word) { Some("true".to_owned()) } else { words.next() };
            flags.push((word, value.unwrap_or_default()));
        }
    }
    flags
}

/// Refuses a container that would not have just its lease's chips, for just as long.
pub fn check(command: &[OsString]) -> anyhow::Result<()> {
    for (flag, value) in flags_of_run(command) {
        match (&*flag, &*value) {
            ("-d" | "--detach", "true") => {
                bail!("the lease would end as soon as the container starts; leave out {flag}")
            }
            ("--device", node) if node.starts_with("/dev/accel") || node.starts_with("/dev/vfio") => {
                bail!("tpud gives the container its lease's chips; leave out --device {}", text::printable(node))
            }
            _ => {}
        }
    }
    Ok(())
}

pub struct Container {
    /// With the lease's chips and variables among its flags.
    pub command: Vec<OsString>,
    /// The words before `run`. Empty if the command starts its containers in some other way.
    engine: Vec<OsString>,
    label: String,
    is_disposable: bool,
    /// The file, and the name of its device.
    cdi: Option<(NamedTempFile, String)>,
}

impl Container {
    /// `None` for a job that has nothing to do with containers.
    pub fn prepare(command: &[OsString], lease: &v1::Lease, cdi_folder: Option<&Path>) -> anyhow::Result<Option<Self>> {
        let run = place_of_run(command);
        if run.is_none() && cdi_folder.is_none() {
            return Ok(None);
        }
        let given = flags_of_run(command);
        let is_on = |switch: &str| given.iter().any(|(flag, value)| flag == switch && value == "true");
        let mounts_dev = given.iter().any(|(_, value)| value.starts_with("/dev:") || value.starts_with("/dev/vfio:"));
        let sees_every_node = is_on("--privileged") || mounts_dev;
        let edits = ContainerEdits::new(lease, environment::of(lease, lease.ranks.first())?.set, sees_every_node)?;
        let cdi = cdi_folder.map(|folder| write_cdi(folder, lease, &edits)).transpose()?;

        let label = format!("tpud.fence={}", lease.fence);
        let mut flags = vec![format!("--label={label}")];
        match &cdi {
            Some((_, device)) => flags.push(format!("--device={device}")),
            None => {
                flags.extend(edits.nodes.iter().map(|node| format!("--device={node}")));
                flags.extend(edits.variables.iter().map(|(name, value)| format!("--env={name}={value}")));
            }
        }
        if edits.needs_locked_memory() {
            flags.push("--ulimit=memlock=-1:-1".to_owned());
        }
        let mut command = command.to_vec();
        let mut engine = Vec::new();
        if let Some(run) = run {
            engine.extend(command[..run].iter().filter(|word| *word != "container").cloned());
            command.splice(run + 1..run + 1, flags.into_iter().map(OsString::from));
        }
        Ok(Some(Self { command, engine, label, is_disposable: is_on("--rm"), cdi }))
    }

    pub fn apply(&self, command: &mut Command) {
        if let Some((_, device)) = &self.cdi {
            command.env("TPUD_CDI_DEVICE", device);
        }
    }

    /// Kills the container, if it has outlived its command.
    pub async fn end(&self) {
        if self.engine.is_empty() {
            return;
        }
        let kill = async {
            let of_this_lease = ["ps", "--quiet", "--filter", &format!("label={}", self.label)];
            let running = self.ask_engine(of_this_lease).await?;
            // An engine whose monitor was killed with the job complains, and tidies up all the same.
            for id in running.split_whitespace() {
                let _ = self.ask_engine(["stop", "-t", "0", id]).await;
                if self.is_disposable {
                    let _ = self.ask_engine(["rm", "--force", id]).await;
                }
            }
            ensure!(running.is_empty() || self.ask_engine(of_this_lease).await?.is_empty(), "it is still running");
            Ok(())
        };
        if let Err(error) = tokio::time::timeout(ENGINE_PATIENCE, kill).await.unwrap_or_else(|late| Err(late.into())) {
            note(format!("cannot make sure that the container with the label {} has ended: {error:#}", self.label))
                .await;
        }
    }

    async fn ask_engine(&self, arguments: impl IntoIterator<Item = &str>) -> anyhow::Result<String> {
        let mut command = tokio::process::Command::new(&self.engine[0]);
        let output =
            command.args(&self.engine[1..]).args(arguments).stdin(Stdio::null()).kill_on_drop(true).output().await?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

fn write_cdi(folder: &Path, lease: &v1::Lease, edits: &ContainerEdits) -> anyhow::Result<(NamedTempFile, String)> {
    let name = format!("lease-{}", lease.fence);
    let write = || {
        fs::create_dir_all(folder)?;
        let mut file = tempfile::Builder::new().prefix("tpud-").suffix(".json").tempfile_in(folder)?;
        file.write_all(edits.cdi_specification(CDI_KIND, &name).as_bytes()).map(|()| file)
    };
    let file = write().with_context(|| format!("cannot write a CDI file in {}", folder.display()))?;
    Ok((file, format!("{CDI_KIND}={name}")))
}
