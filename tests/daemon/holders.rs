//! Who has a chip open.

use std::{fs, process::Stdio};

use nix::{
    pty::openpty,
    sys::{
        signal::Signal,
        stat::{Mode, SFlag, makedev, mknod},
    },
    unistd::ttyname,
};
use tonic::Code;
use tpud::api::v1;

use crate::support::*;

const NOBODY: u32 = 65534;

#[tokio::test]
async fn a_foreign_holder_is_named_and_untouched_and_its_chip_is_not_granted() {
    let mut daemon = Daemon::simulate("v4-8").await;
    let mut foreigner = holding(&daemon.launch, "state/dev/accel0").await;
    for _ in ["seen by a hint", "there before the daemon"] {
        assert_refused(daemon.try_acquire(chip_ids(&[0])).await, Code::ResourceExhausted, "open without a lease");
        let holders = until_chip(&daemon, 0, |chip| !chip.holders.is_empty()).await.holders;
        assert_eq!((holders.len(), holders[0].pid as u32), (1, foreigner.pid));
        assert_says(&daemon.run("status").await.ok(), &format!("foreign  open in pid {} of ", foreigner.pid));
        daemon.restart(Signal::SIGTERM).await;
    }
    assert_eq!(daemon.inventory().await.chips[0].holders[0].command, "cat");

    let mut waiter = daemon.enqueue(chips(4)).await;
    foreigner.finish().await.ok();
    soon(waiter.granted()).await.unwrap();
}

#[tokio::test]
async fn a_chip_opened_just_before_a_request_is_never_granted() {
    let daemon = Daemon::simulate("v5e-1").await;
    for _ in 0..50 {
        let node = fs::File::open(daemon.launch.path("state/dev/accel0")).unwrap();
        assert_refused(daemon.try_acquire(chips(1)).await, Code::ResourceExhausted, "no room");
        drop(node);
        daemon.until_map(".").await;
    }
}

#[tokio::test]
async fn a_leftover_process_keeps_only_its_own_chip_draining_until_it_exits() {
    let mut daemon = Daemon::simulate("v4-8").await;
    let lease = daemon.acquire(chips(2)).await;
    let mut leftover = holding(&daemon.launch, "state/dev/accel1").await;
    // Opens and closes that merge with its own must not hide it.
    for _ in 0..3 {
        drop(fs::File::open(daemon.launch.path("state/dev/accel1")).unwrap());
    }
    daemon.release(&lease).await;
    assert_eq!(daemon.map().await, ".~..");
    daemon.restart(Signal::SIGKILL).await;
    assert_eq!(daemon.map().await, ".~..");
    leftover.finish().await.ok();
    daemon.until_map("....").await;
}

#[tokio::test]
async fn a_job_that_strays_outside_its_lease_is_named() {
    let daemon = Daemon::simulate("v4-8").await;
    let _job = daemon.job("--chips 1", "exec 7<$DIR/state/dev/accel0 8<$DIR/state/dev/accel3").await;
    assert_eq!(until_chip(&daemon, 3, |chip| !chip.holders.is_empty()).await.holders[0].lease_id, "1");
    assert_says(&daemon.run("status").await.ok(), "outside its lease 1");
    assert_says(&daemon.process.logs("outside its lease").await, "\"lease\":1");
}

#[tokio::test]
async fn a_chip_that_vanishes_is_unavailable_and_its_holder_is_told() {
    let daemon = Daemon::simulate("v4-8").await;
    let job = daemon.job("--chips 1", "").await;
    fs::remove_file(daemon.launch.path("state/dev/accel0")).unwrap();
    assert_says(&job.logs("unavailable").await, "missing: there is no");
    assert_eq!(daemon.map().await, "?...");
    daemon.launch.write("state/dev/accel0", "");
    job.logs("withdrawn").await;
    assert_eq!(daemon.map().await, "#...");
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_holder_of_a_containers_twin_node_is_found_though_it_gives_no_hint() {
    let launch = Launch::new("").with_board("v4", 4);
    // /dev/full, which nothing else here opens.
    let make =
        |name| mknod(&launch.path(name), SFlag::S_IFCHR, Mode::from_bits_truncate(0o666), makedev(1, 7)).unwrap();
    fs::remove_file(launch.path("root/dev/accel0")).unwrap();
    make("root/dev/accel0");
    make("accel0");
    let daemon = launch.start().await;

    let lease = daemon.acquire(chip_ids(&[0])).await;
    let mut twin = holding(&launch, "accel0").await;
    daemon.release(&lease).await;
    assert_eq!(daemon.map().await, "~...");
    twin.finish().await.ok();
    daemon.until_map("....").await;
    daemon.release(&daemon.acquire(chip_ids(&[0])).await).await;
    assert_eq!(daemon.map().await, "....", "it is free by the time Release returns");

    let _foreign = holding(&launch, "accel0").await;
    daemon.until_map("!...").await;
}

async fn unprivileged(launch: &Launch) -> Daemon {
    std::os::unix::fs::chown(launch.path(""), Some(NOBODY), None).unwrap();
    launch.start_as(launch.command_as(NOBODY).await).await
}

#[tokio::test]
#[ignore = "needs root"]
async fn without_privilege_chips_are_unverified_but_hints_still_count() {
    let daemon = unprivileged(&Launch::new("--simulate v4-8")).await;
    let chip = until_chip(&daemon, 0, |chip| chip.unverified).await;
    assert_says(&chip.reason, "other users' processes are hidden");
    let lease = daemon.acquire(chips(1)).await;
    let mut hidden = holding(&daemon.launch, "state/dev/accel0").await;
    daemon.release(&lease).await;
    assert_eq!((daemon.map().await.as_str(), daemon.inventory().await.chips[0].holders.len()), ("~...", 0));
    hidden.finish().await.ok();
    daemon.until_map("....").await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_node_that_refuses_to_open_settles_it_without_privilege() {
    // A terminal in exclusive mode answers EBUSY, as a VFIO group that is held does.
    let launch = Launch::new("").with_board("v5e", 4);
    let terminals = [(); 2].map(|()| openpty(None, None).unwrap());
    for (terminal, node, mode) in [(&terminals[0], "root/dev/vfio/8", 0o666), (&terminals[1], "root/dev/vfio/9", 0o600)]
    {
        nix::sys::stat::fchmod(&terminal.slave, Mode::from_bits_truncate(mode)).unwrap();
        launch.replace_node(node, &ttyname(&terminal.slave).unwrap());
    }
    let daemon = unprivileged(&launch).await;
    assert_says(&until_chip(&daemon, 1, |chip| chip.reason.contains("forbidden")).await.reason, "vfio/9");
    until_chip(&daemon, 0, |chip| !chip.unverified && chip.state() == v1::ChipState::Free).await;

    rustix::termios::ioctl_tiocexcl(&terminals[0].slave).unwrap();
    assert_refused(daemon.try_acquire(chip_ids(&[0])).await, Code::ResourceExhausted, "open without a lease");
    rustix::termios::ioctl_tiocnxcl(&terminals[0].slave).unwrap();
    daemon.until_map("....").await;
}

/// Maps a node, closes it, and keeps the mapping until its input is closed. Python's own `mmap` would keep it open.
async fn mapping(launch: &Launch, node: &str) -> Running {
    let script = "import ctypes, os, sys
node = os.open(sys.argv[1], os.O_RDONLY)
assert ctypes.CDLL(None).mmap(None, 4096, 1, 2, node, 0) != -1
os.close(node); print('mapped'); sys.stdin.read()";
    let holder = Running::start(python(script).arg(launch.path(node)));
    holder.prints("mapped").await;
    holder
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_chip_that_is_only_mapped_counts_as_open() {
    let launch = Launch::new("").with_board("v4", 4);
    // /dev/zero, which can be mapped.
    fs::remove_file(launch.path("root/dev/accel0")).unwrap();
    for name in ["root/dev/accel0", "accel0"] {
        mknod(&launch.path(name), SFlag::S_IFCHR, Mode::from_bits_truncate(0o666), makedev(1, 5)).unwrap();
    }
    let mut daemon = launch.start().await;
    for node in ["root/dev/accel0", "accel0"] {
        let mut holder = mapping(&launch, node).await;
        daemon.restart(Signal::SIGKILL).await;
        assert_eq!(daemon.map().await, "!...");
        assert_eq!(daemon.inventory().await.chips[0].holders[0].pid as u32, holder.pid);
        holder.finish().await.ok();
        daemon.until_map("....").await;
    }
}

#[tokio::test]
async fn a_chip_that_its_driver_calls_owned_counts_as_open() {
    let launch = Launch::new("").with_board("v4", 4);
    let _device = launch.character_device("root/dev/accel1");
    launch.write("root/sys/class/accel/accel1/is_device_owned", "1\n");
    let daemon = launch.start().await;
    assert_eq!(daemon.map().await, ".!..");
    launch.write("root/sys/class/accel/accel1/is_device_owned", "0\n");
    daemon.until_map("....").await;
}

#[tokio::test]
async fn on_a_crowded_host_a_process_that_has_slept_through_a_census_is_found_once_it_maps_a_chip() {
    let crowd =
        Running::start(shell("for _ in $(seq 250); do cat <&3 & done 3<&0; echo up; wait").stdin(Stdio::piped()));
    crowd.prints("up").await;
    let launch = Launch::new("").with_board("v4", 4);
    launch.write("root/dev/accel1", "some bytes to map");
    let script = "import ctypes, os; print('asleep'); input(); fd = os.open('$DIR/root/dev/accel1', os.O_RDWR)
ctypes.CDLL(None).mmap(None, ctypes.c_size_t(1), 1, 1, fd, ctypes.c_long(0)); os.close(fd); print('mapped'); input()";
    let mut sleeper = Running::start(&mut python(&launch.expand(script)));
    sleeper.prints("asleep").await;
    let daemon = launch.start().await;
    sleeper.say("").await;
    sleeper.prints("mapped").await;
    let is_named = async || {
        daemon.inventory().await.chips.iter().flat_map(|chip| &chip.holders).any(|it| it.pid as u32 == sleeper.pid)
    };
    eventually("it is named", async || is_named().await.then_some(())).await;
}
