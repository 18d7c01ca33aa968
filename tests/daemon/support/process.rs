//! Child processes that a test starts, reads and always ends.

use std::{
    ffi::OsStr,
    fs,
    os::unix::process::ExitStatusExt,
    path::PathBuf,
    process::{ExitStatus, Stdio},
    sync::Arc,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWriteExt, BufReader},
    process::{Child, Command},
    sync::watch,
    task::JoinHandle,
};

use super::{soon, tools};

/// The binary, in an environment that cannot lead it to a real library or daemon.
pub fn tpud(arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let mut command = Command::new(tools::binary());
    command.args(arguments).env_clear().env("PATH", "/usr/bin:/bin").env("HOME", "/nonexistent").stdin(Stdio::null());
    command
}

pub fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]).stdin(Stdio::null());
    command
}

#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(self.status.success(), "{self:#?}");
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    /// What it said as it failed, without crashing.
    #[track_caller]
    pub fn failure(self) -> String {
        assert!(
            !self.status.success() && self.status.signal().is_none() && !self.stderr.contains("panicked"),
            "{self:#?}"
        );
        self.stderr
    }
}

pub async fn finish(command: &mut Command) -> Finished {
    Running::start(command).finish().await
}

pub struct Running {
    pub child: Child,
    pub pid: u32,
    stdout: Lines,
    stderr: Lines,
}

struct Lines {
    seen: watch::Receiver<Vec<Arc<str>>>,
    reader: JoinHandle<()>,
}

impl Lines {
    fn follow(pipe: impl AsyncRead + Unpin + Send + 'static) -> Self {
        let (sender, seen) = watch::channel(Vec::new());
        let reader = tokio::spawn(async move {
            let mut lines = BufReader::new(pipe).lines();
            while let Ok(Some(line)) = lines.next_line().await {
                sender.send_modify(|seen| seen.push(line.into()));
            }
        });
        Self { seen, reader }
    }

    async fn find(&self, wanted: &str) -> Option<String> {
        let find = |seen: &Vec<Arc<str>>| seen.iter().find(|line| line.contains(wanted)).map(ToString::to_string);
        soon(self.seen.clone().wait_for(|seen| find(seen).is_some())).await.ok().and_then(|seen| find(&seen))
    }

    fn text(&self) -> String {
        self.seen.borrow().iter().map(|line| format!("{line}\n")).collect()
    }
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let spawned = command.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn();
        let mut child = spawned.unwrap_or_else(|error| panic!("{command:?}: {error}; has scripts/install-tools run?"));
        let stdout = Lines::follow(child.stdout.take().unwrap());
        let stderr = Lines::follow(child.stderr.take().unwrap());
        Self { pid: child.id().unwrap(), child, stdout, stderr }
    }

    /// Waits for a line of standard output with this in it.
    pub async fn prints(&self, wanted: &str) -> String {
        self.stdout
            .find(wanted)
            .await
            .unwrap_or_else(|| panic!("no {wanted:?} in {}{}", self.stdout.text(), self.stderr.text()))
    }

    /// Waits for a line of standard error with this in it.
    pub async fn logs(&self, wanted: &str) -> String {
        self.stderr.find(wanted).await.unwrap_or_else(|| panic!("no {wanted:?} in {}", self.stderr.text()))
    }

    /// Gives it a line of input.
    pub async fn say(&mut self, line: &str) {
        self.child.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).await.unwrap();
    }

    pub fn log(&self) -> String {
        self.stderr.text()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().expect("it has not been reaped") as i32), signal).unwrap();
    }

    /// Closes its input, and waits for it to end.
    pub async fn finish(&mut self) -> Finished {
        let status = soon(self.child.wait()).await.unwrap();
        soon(async { tokio::try_join!(&mut self.stdout.reader, &mut self.stderr.reader).unwrap() }).await;
        Finished { status, stdout: self.stdout.text(), stderr: self.stderr.text() }
    }

    pub fn open_files(&self) -> Vec<PathBuf> {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", self.pid)).into_iter().flatten().flatten();
        descriptors.filter_map(|entry| fs::read_link(entry.path()).ok()).collect()
    }

    /// The pid of its descendant with this name.
    pub fn descendant(&self, name: &str) -> Pid {
        let all: Vec<_> = all_processes().collect();
        let mut family = vec![self.pid as i32];
        while let Some(parent) = family.pop() {
            for child in all.iter().filter(|stat| stat.ppid == parent) {
                if child.comm == name {
                    return Pid::from_raw(child.pid);
                }
                family.push(child.pid);
            }
        }
        panic!("it has no {name}");
    }

    /// The pids of its children.
    pub fn children(&self) -> Vec<u32> {
        let children = all_processes().filter(|stat| stat.ppid as u32 == self.pid && stat.state != 'Z');
        children.map(|stat| stat.pid as u32).collect()
    }
}

fn all_processes() -> impl Iterator<Item = procfs::process::Stat> {
    procfs::process::all_processes().unwrap().filter_map(|process| process.ok()?.stat().ok())
}

/// Ends a child of ours with all that it has started, and none of them has time to notice.
pub fn wipe_out(root: u32) {
    let mut family = vec![root as i32];
    for next in 0.. {
        let Some(&parent) = family.get(next) else { break };
        let is_still = |stat: procfs::process::Stat| matches!(stat.state, 'T' | 'Z' | 'D');
        let _it_may_have_exited = kill(Pid::from_raw(parent), Signal::SIGSTOP);
        while procfs::process::Process::new(parent).and_then(|it| it.stat()).is_ok_and(|stat| !is_still(stat)) {
            let _a_keeper_may_have_woken_it = kill(Pid::from_raw(parent), Signal::SIGSTOP);
        }
        family.extend(all_processes().filter(|stat| stat.ppid == parent).map(|stat| stat.pid));
    }
    for pid in family {
        let _it_may_have_exited = kill(Pid::from_raw(pid), Signal::SIGKILL);
    }
}

pub fn is_alive(pid: u32) -> bool {
    procfs::process::Process::new(pid as i32).and_then(|process| process.stat()).is_ok_and(|stat| stat.state != 'Z')
}

/// Runs a script under a real Python. It ends when its input is closed, unless it says otherwise.
pub fn python(script: &str) -> Command {
    let mut command = Command::new(tools::installed("venv/bin/python"));
    command.args(["-u", "-c", script]).stdin(Stdio::piped());
    command
}
