//! A person at an interactive shell, in a real pseudo-terminal.

use std::{
    fs::File,
    io::{Read, Write},
};

use nix::pty::{Winsize, openpty};
use tokio::{process::Command, sync::watch};

use crate::support::*;

struct Terminal {
    keyboard: File,
    screen: watch::Receiver<String>,
    /// How much of the screen has been looked at.
    seen: usize,
    _shell: tokio::process::Child,
}

impl Terminal {
    async fn open(daemon: &Daemon) -> Self {
        let pty = openpty(&Winsize { ws_row: 30, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
        let end = || pty.slave.try_clone().unwrap();
        let mut shell = Command::new("setsid");
        shell.args(["--ctty", "bash", "--norc", "--noediting", "-i"]).stdin(end()).stdout(end()).stderr(end());
        shell.env_clear().env("TERM", "xterm").env("PS1", "ready $?> ").env("TPUD_ADDRESS", daemon.socket.to_string());
        let _shell = shell.env("PATH", tools::path_with_tpud()).kill_on_drop(true).spawn().unwrap();

        let keyboard = File::from(pty.master);
        let (sender, screen) = watch::channel(String::new());
        let mut output = keyboard.try_clone().unwrap();
        let mut bytes = [0; 4096];
        std::thread::spawn(move || {
            while let Ok(length @ 1..) = output.read(&mut bytes) {
                sender.send_modify(|screen| screen.push_str(&String::from_utf8_lossy(&bytes[..length])));
            }
        });
        let mut this = Self { keyboard, screen, seen: 0, _shell };
        this.press("stty tostop\n", "ready 0> ").await;
        this
    }

    /// Types, and waits for something new to be shown.
    async fn press(&mut self, keys: &str, expected: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        let seen = self.seen;
        let shown = tokio::time::timeout(PATIENCE, self.screen.wait_for(|screen| screen[seen..].contains(expected)));
        let is_shown = shown.await.is_ok();
        let screen = self.screen.borrow();
        assert!(is_shown, "no {expected:?} in {:?}", &screen[seen..]);
        self.seen += screen[seen..].find(expected).unwrap() + expected.len();
    }
}

#[tokio::test]
async fn ctrl_c_and_ctrl_z_work_on_a_job_as_on_any_command() {
    let daemon = Daemon::simulate("v4-8").await;
    let mut terminal = Terminal::open(&daemon).await;
    terminal.press("tpud run --chips 4 -- sed -u 's/^/heard: /'\none\n", "heard: one").await;
    terminal.press("\x1a", "ready 148> ").await;
    assert_eq!(daemon.map().await, "####", "a stopped job still has its chips");

    terminal.press("tpud run --chips 1 -- true\n", "number 1 in the queue").await;
    terminal.press("\x03", "ready 130> ").await;
    terminal.press("fg\ntwo\n", "heard: two").await;
    terminal.press("\x03", "ready 130> ").await;
    assert_eq!(daemon.map().await, "....");

    let counter = "trap 'n=$((n+1)); echo interrupt $n' INT; echo $((6*7)); until read x; do :; done; echo total $n";
    daemon.launch.write("count.sh", counter);
    terminal.press(&daemon.launch.expand("tpud run --chips 1 -- bash $DIR/count.sh\n"), "42\r").await;
    terminal.press("\x03", "interrupt 1").await;
    terminal.press("\n", "total 1").await;
}

#[tokio::test]
async fn a_waiter_that_is_suspended_lets_its_turn_pass_and_queues_again() {
    let daemon = Daemon::simulate("v4-8").await;
    let mut terminal = Terminal::open(&daemon).await;
    let lease = daemon.acquire(chips(4)).await;
    terminal.press("tpud run --chips 4 -- expr 6 '*' 7\n", "in the queue").await;
    terminal.press("\x1a", "ready 148> ").await;
    assert_eq!(daemon.leases().await.len(), 2, "it keeps its place until then");
    daemon.release(&lease).await;
    daemon.until_map("....").await;
    terminal.press("fg\n", "42\r").await;
}

#[tokio::test]
async fn the_shell_sees_a_job_stop_itself_and_a_lone_job_ignores_ctrl_z() {
    let daemon = Daemon::simulate("v4-8").await;
    let mut terminal = Terminal::open(&daemon).await;
    terminal.press("tpud run --chips 1 -- sh -c 'kill -TSTP $$; exit 5'\n", "ready 148> ").await;
    terminal.press("fg\n", "ready 5> ").await;

    // As under `ssh -t host COMMAND`, where there is no shell to go back to.
    terminal.press("exec tpud run --chips 1 -- sed -u 's/^/heard: /'\none\n", "heard: one").await;
    terminal.press("\x1atwo\n", "heard: two").await;
    terminal.press("\x03", "").await;
    daemon.until_map("....").await;
}

#[tokio::test]
async fn a_job_that_is_stopped_can_still_be_revoked() {
    let daemon = Daemon::simulate("v4-8").await;
    let mut terminal = Terminal::open(&daemon).await;
    terminal.press("tpud run --chips 4 -- sed -u 's/^/heard: /'\none\n", "heard: one").await;
    terminal.press("\x1a", "ready 148> ").await;
    daemon.run("revoke 1 --grace 0").await.ok();
    daemon.until_map("....").await;
}

#[tokio::test]
async fn top_follows_changes_and_restarts_and_gives_the_terminal_back() {
    let mut daemon = Daemon::simulate("v4-8").await;
    let mut terminal = Terminal::open(&daemon).await;
    terminal.press("tpud top\n", "4 free").await;
    let _job = daemon.job("--chips 4 --name bert", "exec 7<$DIR/state/dev/accel0").await;
    let _waiter = daemon.enqueue(chips(1)).await;
    for expected in ["bert", "waiting #1", "open in pid"] {
        terminal.press("", expected).await;
    }
    daemon.stop(nix::sys::signal::Signal::SIGKILL).await;
    terminal.press("", "OUT OF DATE").await;
    daemon.start_again().await;
    terminal.press("", "q quits").await;
    terminal.press("q", "\x1b[?1049l").await;
    terminal.press("", "ready 0> ").await;
    terminal.press("echo $((6*7))\n", "42\r\n").await;
    assert_says(&daemon.run("top").await.failure(), "needs a terminal");
}
