//! Files and values as people really save and type them.

use std::fs;

use crate::support::*;

fn save_as_on_windows(path: &std::path::Path) {
    let text = fs::read_to_string(path).unwrap();
    fs::write(path, format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"))).unwrap();
}

#[tokio::test]
async fn every_file_may_have_a_byte_order_mark_and_windows_line_ends() {
    let launch = with_credentials(Launch::new("")).await.with_board("v4", 4).config("notice = \"1m\"\n");
    launch.write("root/etc/tpu/tpu-env", "ACCELERATOR_TYPE: 'v4-32'\n");
    let folders = ["credentials", "credentials/users/ursula"].map(|folder| launch.path(folder).read_dir().unwrap());
    let files = folders.into_iter().flatten().map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
    let files = files.chain(["tpud.toml", "root/etc/tpu/tpu-env"].map(|name| launch.path(name)));
    for path in files {
        save_as_on_windows(&path);
    }

    finish(tpud(["credentials", "--user", "nora"]).arg(launch.path("credentials"))).await.ok();
    let daemon = launch.start().await;
    for user in ["ursula", "nora"] {
        let status = format!("--address {} --identity $DIR/credentials/users/{user} status", daemon.tcp);
        assert_says(&daemon.run(&status).await.ok(), "v4-32");
    }
}

#[tokio::test]
async fn tpu_env_may_have_comments_and_be_written_for_a_shell() {
    for written in [
        "ACCELERATOR_TYPE: \"v4-32\"#pod\nWORKER_ID: 1",
        "ACCELERATOR_TYPE: 'v4-32'  # pod\nWORKER_ID: 1 # the second",
        "# ACCELERATOR_TYPE: 'v4-16'\nACCELERATOR_TYPE: v4-32 # it's a pod\nWORKER_ID: \"1\"",
        "export TPU_ACCELERATOR_TYPE=\"tpu-v4-32\"\nexport TPU_WORKER_ID=1",
    ] {
        let launch = Launch::new("").with_board("v4", 4);
        launch.write("root/etc/tpu/tpu-env", written);
        let topology = launch.start().await.topology().await;
        assert_eq!((&*topology.accelerator_type, topology.local_host_id), ("v4-32", Some(1)), "{written}");
    }
}

#[tokio::test]
async fn a_setting_is_read_in_the_file_as_it_is_in_a_flag() {
    let settings = "simulate = ' V4-8'\nlog_format = 'JSON'\nabi = 'PJRT'\nchips_per_user = '1'\nmetrics_listen = 0
        plugin_option = 'a=b'\ncompute_users = 'alice, bob'\n[limits]\nwaiters = '5'";
    let daemon = Launch::new("").config(settings).start().await;
    assert_says(&daemon.run("acquire --chips 2").await.failure(), "at most 1");
    assert!(daemon.metrics.starts_with("127.0.0.1:"));
    assert_says(&Launch::new("").config("abi = 'xla'").refusal().await, "\"xla\" is not one of pjrt or legacy");
}

#[tokio::test]
async fn a_time_limit_may_be_written_as_for_slurm_but_not_as_a_bare_number() {
    let daemon = Daemon::simulate("v4-8").await;
    assert_says(&daemon.run("run --chips 1 --time 90 -- true").await.failure(), "90m for minutes");
    daemon.run("acquire --chips 1 --time 1:30:00").await.ok();
    assert_eq!(daemon.leases().await[0].time_limit, seconds(5400.0));
}

#[tokio::test]
async fn types_are_read_as_gke_spells_them() {
    let told = Launch::new("").with_board("v5e", 4).env("TPU_ACCELERATOR_TYPE", "v5lite-4");
    for (launch, chips, label) in [
        (Launch::new("--simulate v5lite-4"), 4, "tpu-v5-lite-device"),
        (told, 4, "tpu-v5-lite-device"),
        (Launch::new("--simulate v5litepod-4"), 4, "tpu-v5-lite-podslice"),
        (Launch::new("--simulate tpu-v6e-8"), 8, "tpu-v6e-slice"),
    ] {
        let inventory = launch.start().await.inventory().await;
        assert_eq!((inventory.chips.len(), &*inventory.labels["cloud.google.com/gke-tpu-accelerator"]), (chips, label));
    }
}
