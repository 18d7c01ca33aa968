//! A Python process that times the work which it is asked for.

use std::{
    io::{BufRead, BufReader, Lines, Write},
    process::{Child, ChildStdout, Command, Stdio},
    time::Duration,
};

use super::installed;

pub struct Python(Child, Lines<BufReader<ChildStdout>>);

impl Python {
    pub fn command(environment: &str) -> Command {
        Self::in_package(Command::new(installed(&format!("{environment}/bin/python"))))
    }

    /// The same, with no network but a loopback of its own.
    pub fn alone(environment: &str) -> Command {
        let mut command = Command::new("unshare");
        command.args(["--net", "sh", "-c", "ip link set lo up && exec \"$@\"", "sh"]);
        command.arg(installed(&format!("{environment}/bin/python")));
        Self::in_package(command)
    }

    fn in_package(mut command: Command) -> Command {
        command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/python"));
        command.env("PYTHONPATH", "src").env("JAX_PLATFORMS", "cpu");
        command
    }

    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Self(child, lines)
    }

    pub fn line(&mut self) -> String {
        self.1.next().unwrap().unwrap()
    }

    fn say(&mut self, line: &str) {
        writeln!(self.0.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub fn seconds(&mut self) -> Duration {
        Duration::from_secs_f64(self.line().parse().unwrap())
    }

    pub fn time(&mut self, work: &str) -> Duration {
        self.say(work);
        self.seconds()
    }
}

impl Drop for Python {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        self.0.wait().unwrap();
    }
}

/// Clients from `benchmarks/remote.py`, which all do the same work at once.
pub struct Team(Vec<Python>);

impl Team {
    pub fn start(clients: usize, command: &mut Command) -> Self {
        Self((0..clients).map(|_| Python::start(command)).collect())
    }

    /// The slowest client's.
    pub fn time(&mut self, work: &str) -> Duration {
        self.0.iter_mut().for_each(|client| client.say(work));
        self.0.iter_mut().for_each(|client| assert_eq!(client.line(), "ready"));
        self.0.iter_mut().for_each(|client| client.say("go"));
        self.0.iter_mut().map(Python::seconds).max().unwrap()
    }
}
