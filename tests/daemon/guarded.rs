//! `--enforce`, with real users and character devices.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
};

use nix::sys::{
    signal::Signal,
    stat::{Mode, SFlag, makedev, mknod},
};
use tpud::api::v1;

use crate::support::{slice::Pod, *};

const NODE: &str = "root/dev/accel0";

/// Chip 0 is a twin of `/dev/full`, which nothing else here keeps open.
fn with_device(launch: Launch, mode: u32) -> Launch {
    let launch = launch.with_board("v4", 4);
    fs::remove_file(launch.path(NODE)).unwrap();
    mknod(&launch.path(NODE), SFlag::S_IFCHR, Mode::empty(), makedev(1, 7)).unwrap();
    fs::set_permissions(launch.path(NODE), fs::Permissions::from_mode(mode)).unwrap();
    launch
}

async fn can_open(uid: u32, node: &std::path::Path) -> bool {
    finish(shell(&format!("exec 3<> {}", node.display())).uid(uid).gid(uid)).await.status.success()
}

#[tokio::test]
#[ignore = "needs root"]
async fn only_the_holder_can_open_a_chip_across_a_crash_and_a_reset_of_its_mode() {
    let launch = with_device(Launch::new("--enforce"), 0o666);
    let mut daemon = launch.start().await;
    let node = launch.path(NODE);
    let who_can = async || (can_open(1001, &node).await, can_open(1002, &node).await);
    assert_eq!(who_can().await, (false, false));
    daemon.run_as(1002, "run --chip-ids 0 -- sh -c 'exec 3<> $DIR/root/dev/accel0'").await.ok();
    let granted = daemon.run_as(1001, "acquire --chip-ids 0 --ttl 1h --wait --json").await.json();
    assert_eq!(who_can().await, (true, false));

    daemon.stop(Signal::SIGKILL).await;
    assert_eq!(who_can().await, (true, false));
    daemon.start_again().await;
    assert_eq!(who_can().await, (true, false));
    for mode in [0o666, 0o600] {
        fs::set_permissions(&node, fs::Permissions::from_mode(mode)).unwrap();
        eventually("it is guarded again", async || (who_can().await == (true, false)).then_some(())).await;
    }
    daemon.run_as(1001, &format!("release {}", granted["lease"]["id"])).await.ok();
    assert_eq!(who_can().await, (false, false));

    daemon.acquire(v1::AcquireRequest { owner: "nobody".into(), wait: seconds(60.0), ..chip_ids(&[0]) }).await;
    assert!(can_open(65534, &node).await);
}

#[tokio::test]
#[ignore = "needs root"]
async fn turning_it_off_or_unguarding_restores_the_nodes() {
    let launch = with_device(Launch::new("--enforce"), 0o646);
    let mode = || fs::metadata(launch.path(NODE)).unwrap().mode() & 0o777;
    launch.start().await.stop(Signal::SIGTERM).await;
    assert_eq!(mode(), 0o660);
    launch.instead("").start().await.stop(Signal::SIGTERM).await;
    assert_eq!(mode(), 0o646);

    let mut daemon = launch.start().await;
    daemon.stop(Signal::SIGKILL).await;
    let advice = daemon.run_as(1001, "doctor --sysroot $DIR/root").await;
    assert_says(&advice.stdout, "sudo tpud unguard");
    assert_says(&daemon.run("unguard --sysroot $DIR/root --state-dir $DIR/state").await.ok(), "Restored 4 nodes");
    assert!(mode() == 0o646 && can_open(1002, &launch.path(NODE)).await);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_daemon_that_does_not_own_the_nodes_does_not_pretend_to_guard_them() {
    let launch = with_device(Launch::new("--enforce"), 0o666)
        .env("TPUD_STATE_DIR", "$DIR/own/state")
        .env("TPUD_SOCKET", "$DIR/own/socket");
    fs::create_dir(launch.path("own")).unwrap();
    std::os::unix::fs::chown(launch.path("own"), Some(1001), None).unwrap();
    assert_says(
        &finish(&mut launch.command_as(1001).await).await.failure(),
        "--enforce needs a daemon that is root or owns",
    );
}

#[tokio::test]
#[ignore = "needs root"]
async fn each_host_of_a_slice_admits_the_holder_before_the_grant() {
    let pod = Pod::start(2, |etcd, host| etcd.member("v4-16", host).with("--enforce")).await;
    pod.daemons[0].until_map("........").await;
    let lease = pod.daemons[0].acquire(v1::AcquireRequest { owner: "nobody".into(), ..chips(8) }).await;
    let node = pod.daemons[1].launch.path("state/dev/accel0");
    assert!(can_open(65534, &node).await && !can_open(1001, &node).await);
    pod.daemons[0].release(&lease).await;
    eventually("it is shut", async || (!can_open(65534, &node).await).then_some(())).await;
}
