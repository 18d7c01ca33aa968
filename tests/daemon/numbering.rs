//! A chip keeps its index, its cordon and its lease, whatever becomes of the others.

use std::fs;

use nix::sys::signal::Signal;

use crate::support::*;

/// The sysroot's folder for the chip that was made with this index.
fn pci_folder(index: usize) -> String {
    format!("root/sys/bus/pci/devices/0000:00:{:02x}.0", 20 - index)
}

async fn visible_chips(daemon: &Daemon, id: usize) -> String {
    daemon.run(&format!("run --chip-ids {id} --no-wait -- printenv TPU_VISIBLE_CHIPS")).await.ok()
}

#[tokio::test]
async fn cordons_and_leases_stay_with_their_chips_when_another_leaves_the_bus() {
    let launch = Launch::new("").with_board("v5e", 8);
    let mut daemon = launch.start().await;
    daemon.run("cordon 2 --reason bad").await.ok();
    daemon.acquire(chip_ids(&[3])).await;

    fs::rename(launch.path(&pci_folder(1)), launch.path("unplugged")).unwrap();
    fs::remove_file(launch.path("root/dev/vfio/9")).unwrap();
    for _ in ["as it happens", "after a restart"] {
        daemon.until_map(".?x#....").await;
        // The driver counts only the chips that are there.
        assert_eq!([visible_chips(&daemon, 0).await, visible_chips(&daemon, 4).await], ["0\n", "3\n"]);
        daemon.restart(Signal::SIGTERM).await;
    }
    assert_says(&daemon.run("status").await.ok(), "0000:00:13 has left the PCI bus");
    let _foreign = holding(&launch, "root/dev/vfio/12").await;
    daemon.until_map(".?x#!...").await;

    fs::rename(launch.path("unplugged"), launch.path(&pci_folder(1))).unwrap();
    launch.write("root/dev/vfio/9", "");
    daemon.restart(Signal::SIGTERM).await;
    assert_eq!((daemon.map().await, visible_chips(&daemon, 5).await), ("..x#!...".into(), "5\n".into()));
}

#[tokio::test]
async fn a_cordon_stays_with_its_chip_when_the_driver_numbers_them_afresh() {
    let launch = Launch::standin("pjrt.c").with_board("v4", 4);
    let number = |numbers: [usize; 4]| {
        for (index, number) in numbers.into_iter().enumerate() {
            let folder = launch.path(&pci_folder(index)).join("accel");
            let _the_first_time = fs::remove_dir_all(&folder);
            fs::create_dir_all(folder.join(format!("accel{number}"))).unwrap();
        }
    };
    number([0, 1, 2, 3]);
    let mut daemon = launch.start().await;
    daemon.run("cordon 2 --reason bad").await.ok();
    daemon.stop(Signal::SIGTERM).await.ok();

    number([0, 2, 1, 3]);
    let mut daemon = launch.clone().env("STANDIN_WIRING", "0,2,1,3").start().await;
    assert_eq!((daemon.map().await, visible_chips(&daemon, 1).await), ("..x.".into(), "2\n".into()));

    // With nothing that names a chip, the driver's order is taken up again.
    daemon.run("uncordon 2").await.ok();
    daemon.restart(Signal::SIGTERM).await;
    let chip = daemon.acquire(chip_ids(&[1])).await;
    assert_eq!((chip.chips[0].index(), &*chip.env["TPU_VISIBLE_CHIPS"]), (2, "2"));
}

#[tokio::test]
async fn addresses_outlast_the_removal_of_the_state_and_a_chip_that_returns_is_taken_back() {
    let launch = Launch::new("").with_board("v5e", 4);
    let mut daemon = launch.start().await;
    fs::remove_dir_all(launch.path("state")).unwrap();
    daemon.run("cordon 2 --reason bad").await.ok();
    daemon.stop(Signal::SIGKILL).await;

    fs::rename(launch.path(&pci_folder(1)), launch.path("unplugged")).unwrap();
    fs::remove_file(launch.path("root/dev/vfio/9")).unwrap();
    daemon.start_again().await;
    assert_eq!((daemon.map().await, visible_chips(&daemon, 3).await), (".?x.".into(), "2\n".into()));

    fs::rename(launch.path("unplugged"), launch.path(&pci_folder(1))).unwrap();
    launch.write("root/dev/vfio/9", "");
    daemon.until_map("..x.").await;
    assert_eq!([visible_chips(&daemon, 1).await, visible_chips(&daemon, 3).await], ["1\n", "3\n"]);
}
