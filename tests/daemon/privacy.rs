//! What one user gives reaches no other as a secret, or as anything but text.

use std::process::Stdio;

use nix::sys::signal::Signal;
use prost_reflect::{DescriptorPool, Kind};
use serde_json::{Value, json};
use tpud::api::v1;

use crate::support::*;

const SECRET: &str = "MARKED-SECRET-0123456789";
/// Clears the screen, forges a line, and turns the rest round.
const ESCAPE: &str = "\x1b[2J\nMARKED-LINE\u{202e}";
/// The fields that are the caller's alone. Every other is meant to be shown, or quoted in an error.
const PRIVATE_FIELDS: [&str; 2] = ["request_id", "secret"];

/// A request for each call that would succeed, or get as far as it can.
fn usual_request(method: &str, lease_id: &str) -> Value {
    match method {
        "Acquire" => json!({"chips": 1, "ttl": "3600s"}),
        "Hold" => json!({"chips": 1, "local_job": true, "linger": "3600s"}),
        "CheckFit" => json!({"chips": 1}),
        "Cordon" => json!({"chip_ids": [63], "reason": "test"}),
        "Revoke" => json!({"lease_id": lease_id, "grace": "3600s"}),
        "Renew" | "Release" | "GetLease" | "Compile" | "Execute" => json!({"lease_id": lease_id}),
        _ => json!({}),
    }
}

/// Sends the marks in each text field of each call, as the API's own descriptors list them. Returns how many there are.
async fn send_marks_in_every_field(daemon: &Daemon) -> usize {
    let pool = DescriptorPool::decode(tpud::api::DESCRIPTORS).unwrap();
    let mut calls = Vec::new();
    for method in pool.services().flat_map(|service| service.methods().collect::<Vec<_>>()) {
        for field in method.input().fields() {
            let mark =
                if PRIVATE_FIELDS.contains(&field.name()) { format!("{SECRET}{}", calls.len()) } else { ESCAPE.into() };
            let values = match field.kind() {
                _ if field.is_map() => vec![json!({&mark: "value"}), json!({"key": mark})],
                Kind::String if field.is_list() => vec![json!([mark])],
                Kind::String => vec![json!(mark)],
                _ => Vec::new(),
            };
            calls.extend(values.into_iter().map(|value| (method.clone(), field.name().to_owned(), value)));
        }
    }

    let mut lease = daemon.acquire(chips(1)).await;
    for (method, field, value) in &calls {
        if daemon.lease(&lease.id).await.is_err() {
            lease = daemon.acquire(chips(1)).await;
        }
        let mut request = usual_request(method.name(), &lease.id);
        request[field] = value.clone();
        let mut grpcurl = tools::grpcurl();
        grpcurl.args(["-plaintext", "-max-time", "1", "-d", &request.to_string()]);
        let reply = finish(grpcurl.arg(daemon.socket.to_string()).arg(method.full_name())).await;
        assert!(!reply.stderr.contains("Failed to dial") && !reply.stderr.contains("Error invoking"), "{reply:?}");
        assert_is_text(&reply.stderr, &format!("{} with {field}", method.name()));
    }
    calls.len()
}

#[track_caller]
fn assert_is_text(seen: &str, place: &str) {
    let is_forged = seen.lines().any(|line| line.starts_with("MARKED-LINE"));
    assert!(!seen.contains(['\x1b', '\u{202e}']) && !is_forged, "{place} has an escape:\n{seen:?}");
}

#[tokio::test]
async fn no_secret_or_escape_reaches_any_reply_listing_log_or_metric() {
    let launch = Launch::new("--simulate v4-128 --metrics-listen 127.0.0.1:0").env("RUST_LOG", "tpud=trace");
    let mut daemon = launch.start().await;
    let observer = daemon.anonymous().await;
    let mut watch = observer.inventory().watch_inventory(v1::WatchInventoryRequest {}).await.unwrap().into_inner();

    // A job and two foreign processes, with the marks wherever a command line has room for them.
    let script = launch.path(&format!("train{ESCAPE}.sh"));
    std::fs::write(&script, launch.expand("exec 7<$DIR/state/dev/accel$CHIP; echo open; read -r line")).unwrap();
    let arguments = [&format!("--key={SECRET}"), SECRET, ESCAPE];
    let mut leased = daemon.command("run --chip-ids 0 -- sh");
    leased.arg(&script).args(arguments).env("CHIP", "0");
    let mut foreign = tokio::process::Command::new("sh");
    foreign.arg(&script).args(arguments).env("CHIP", "1");
    let mut retitled = tokio::process::Command::new("sh");
    retitled.arg0(format!("worker{ESCAPE} --key=a/{SECRET}")).arg(&script).env("CHIP", "2");
    let holders = [leased, foreign, retitled].map(|mut it| Running::start(it.env("KEY", SECRET).stdin(Stdio::piped())));
    for holder in &holders {
        holder.prints("open").await;
    }
    let is_named =
        async || (daemon.inventory().await.chips.iter().flat_map(|it| &it.holders).count() == 3).then_some(());
    eventually("all three are named", is_named).await;
    assert!(until_chip(&daemon, 0, |_| true).await.holders[0].command.starts_with("sh train"));
    daemon.run(&format!("run --chips 1 -- KEY={SECRET} true")).await;

    assert!(send_marks_in_every_field(&daemon).await > 50);

    let mut seen = Vec::new();
    let last: usize = daemon.acquire(chips(1)).await.id.parse().unwrap();
    let each_lease = (1..=last).map(|id| format!("leases {id}"));
    let queries =
        ["status", "leases", "fit --chips 64", "run --chips 4 --no-wait true", "run --chips 4 --wait 0.1 true"];
    for command in queries.map(str::to_owned).into_iter().chain(each_lease) {
        for format in ["", "--json"] {
            let finished = daemon.run(&format!("--address {} {format} {command}", daemon.tcp)).await;
            seen.push((format!("{format} {command}"), finished.stdout + &finished.stderr));
        }
    }
    let doctor = daemon.run(&format!("--address {} doctor --sysroot $DIR/root", daemon.tcp)).await;
    seen.extend([("doctor".to_owned(), doctor.stdout), ("metrics".to_owned(), scrape(&daemon).await)]);
    assert_says(&seen[0].1, "sh train");

    let log = daemon.stop(Signal::SIGTERM).await.stderr;
    for line in log.lines() {
        let fields: serde_json::Map<String, Value> = serde_json::from_str(line).unwrap();
        seen.extend(fields.values().filter_map(Value::as_str).map(|text| (line.to_owned(), text.to_owned())));
    }
    while let Ok(Some(change)) = soon(watch.message()).await {
        let chips = change.chips.into_iter();
        let texts =
            chips.flat_map(|it| it.holders.into_iter().map(|holder| holder.command).chain([it.owner, it.reason]));
        seen.extend(texts.map(|text| ("a watch".to_owned(), text)));
    }
    for (place, text) in seen {
        assert!(!text.contains(SECRET), "{place} has a secret:\n{text}");
        assert_is_text(&text, &place);
    }
}

#[tokio::test]
async fn a_drivers_last_words_are_for_the_holder_alone() {
    let daemon = Launch::standin("pjrt.c").start().await;
    let mut guard = daemon.enqueue(hosted(chips(1))).await;
    let lease = soon(guard.granted()).await.unwrap();
    let driver = daemon.process.descendant("tpud-driver");
    std::fs::write(format!("/proc/{driver}/fd/2"), format!("cannot compile {SECRET}\n")).unwrap();
    nix::sys::signal::kill(driver, Signal::SIGKILL).unwrap();
    assert_says(&until(&mut guard, |lease| lease.ending.is_some()).await.ending.unwrap().message, SECRET);
    assert!(!daemon.gone(&lease.id).await.contains(SECRET));
}
