//! The client commands, and the daemon's settings.

use nix::sys::signal::Signal;

use crate::support::*;

#[tokio::test]
async fn topology_draws_the_chips_by_host() {
    let daemon = Daemon::simulate("v6e-16").await;
    let expected = "\
v6e-16 (simulated): 4x4x1 chips on 4 hosts
4 chips a host, 1 device a chip. Wraparound: none. This is host 0.

Chip ids by host:
host 0  host 1
0  1    2  3
4  5    6  7
host 2  host 3
8  9    10 11
12 13   14 15
";
    assert_eq!(daemon.run("topology").await.ok(), expected);
    assert_eq!(
        daemon.run("topology --json").await.json(),
        finish(&mut daemon.grpcurl("tpud.v1.TopologyService/GetTopology", "{}")).await.json()
    );
    assert_says(&daemon.run("topology --device 6").await.ok(), "2        6       1     6     2,1,0  0");
    assert_eq!(daemon.run("topology --host 3 --core-type embedding-v2").await.ok().lines().count(), 9);
    daemon.run("topology --export $DIR/topology.pb").await.ok();
    assert!(std::fs::read(daemon.launch.path("topology.pb")).unwrap().starts_with(&[0x0a, 4, 4, 4, 1, 1]));
    assert_says(&daemon.run("platforms").await.ok(), "simulator  yes     4");
    assert_says(&Launch::cpu_plugin(12).start().await.run("topology").await.ok(), "no coordinates");
}

#[tokio::test]
async fn status_reads_without_colour_and_has_it_on_request() {
    let daemon = Daemon::simulate("v4-8").await;
    daemon.run("acquire --chip-ids 0 --name 'my job' --label team=a").await.ok();
    daemon.run("cordon 3 --reason 'bad link'").await.ok();
    let _waiter = daemon.enqueue(chips(2)).await;
    let status = daemon.run("status").await.ok();
    for part in [
        "#0 +1\n.2 x3\n",
        ". 1 free   + 1 earmarked   # 1 leased   x 1 cordoned",
        "my job",
        "waiting #1",
        "cordoned  bad link",
    ] {
        assert_says(&status, part);
    }
    assert!(!status.contains('\x1b'));
    assert_says(&finish(daemon.command("status").env("CLICOLOR_FORCE", "1")).await.ok(), "\x1b[34m#0");
    assert_eq!(daemon.run("leases --label team=a --json").await.json()["leases"].as_array().unwrap().len(), 1);
    assert_says(&daemon.run("leases 1").await.ok(), "env TPU_VISIBLE_CHIPS=0");
}

#[tokio::test]
async fn exit_codes_tell_no_room_from_never() {
    let daemon = Daemon::simulate("v4-8").await;
    assert_says(&daemon.run("fit --shape 2x2").await.ok(), "Fits now, on chips 0-3 of host 0");
    assert_says(&daemon.run("acquire --chips 1 --ttl 1.5H").await.ok(), "expires in 1h 30m");
    for (command, code) in [
        ("fit --chips 4", 75),
        ("acquire --chips 4", 75),
        ("acquire --chips 4 --wait 0.01", 75),
        ("acquire --chips 3", 1),
        ("acquire", 2),
        ("release 9", 1),
    ] {
        assert_eq!(daemon.run(command).await.status.code(), Some(code), "{command}");
    }
    assert_says(&daemon.run("status --address unix:$DIR/none").await.failure(), "No such file");
}

#[tokio::test]
async fn acquire_hold_shows_who_is_ahead_and_releases_on_ctrl_c() {
    let daemon = Daemon::simulate("v4-8").await;
    daemon.run("acquire --chips 4 --owner alice --name bert").await.ok();
    let mut holder = Running::start(&mut daemon.command("acquire --chips 2 --hold --wait"));
    assert_says(&holder.logs("number 1 in the queue").await, "Holding: alice (bert, 4 chips)");
    daemon.run("release 1").await.ok();
    holder.prints("until this command ends").await;
    holder.signal(Signal::SIGINT);
    holder.finish().await.ok();
    assert_eq!(daemon.map().await, "....");
}

#[tokio::test]
async fn a_flag_overrides_a_variable_which_overrides_the_file() {
    let file = Launch::new("").config("\u{feff}# saved on Windows\r\nsimulate = \" V4-16 \"\r\nnotice = 45\r\n");
    let variable = file.clone().env("TPUD_SIMULATE", "v4-32");
    for (launch, expected) in
        [(file.clone(), "v4-16"), (variable.clone(), "v4-32"), (variable.with("--simulate v4-64"), "v4-64")]
    {
        let mut daemon = launch.start().await;
        assert_eq!(daemon.topology().await.accelerator_type, expected);
        let lease = daemon.acquire(chips(1)).await;
        assert_says(&daemon.run(&format!("revoke {}", lease.id)).await.ok(), "ends in 45s");
        daemon.release(&lease).await;
        daemon.stop(Signal::SIGINT).await.ok();
    }
}

#[tokio::test]
async fn a_mistake_in_the_file_is_named_with_its_line() {
    for (text, line, saying) in [
        ("simulate = 'v4-8'\n\nlisen = '127.0.0.1:1'", "line 3", "unknown field `lisen`"),
        ("[limits]\nwaiter = 1", "line 2", "unknown field `waiter`"),
        ("notice = 'soon'", "line 1", "not a span of time"),
        ("\nsimulate = 'v4-9'", "line 2", "the nearest is v4-8"),
    ] {
        let refusal = Launch::new("").config(text).refusal().await;
        for part in [line, saying, "tpud.toml"] {
            assert_says(&refusal, part);
        }
    }
}

#[tokio::test]
async fn grpcurl_shows_an_errors_reason() {
    let daemon = Daemon::simulate("v4-8").await;
    daemon.acquire(chips(4)).await;
    let refused = finish(&mut daemon.grpcurl("tpud.v1.LeaseService/Acquire", r#"{"chips": 1}"#)).await;
    assert_says(&refused.stderr, r#""reason": "NO_ROOM""#);
}
