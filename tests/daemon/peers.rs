//! Daemons of other releases, played by grpcurl.

use std::{fs, process::Stdio};

use serde_json::Value;
use tokio::process::Command;

use crate::{
    common::etcd::wire::{RequestOp, TxnRequest},
    support::{slice::*, *},
};

async fn stored(etcd: &EtcdCluster, name: &str) -> Value {
    let read = TxnRequest { success: vec![RequestOp::get(&format!("/tpud/pod/{name}"), false)], ..Default::default() };
    serde_json::from_slice(&etcd.client().txn(read).await.unwrap().found(0).unwrap().value).unwrap()
}

/// Joins the leader by this version of the protocol, as `rewrite` has changed it.
async fn join(pod: &Pod, version: &str, rewrite: impl Fn(String) -> String) -> Command {
    let launch = &pod.daemons[0].launch;
    let keys = &stored(&pod.etcd, "slice").await["keys"];
    for name in ["authority", "certificate", "key"] {
        launch.write(name, keys[name].as_str().unwrap());
    }
    let proto = tools::repository().join(format!("proto/tpud/peer/{version}/peer.proto"));
    launch.write("peer.proto", &rewrite(fs::read_to_string(proto).unwrap()));
    let flags = "-cacert $DIR/authority -cert $DIR/certificate -key $DIR/key -servername tpud-peer -import-path $DIR \
                 -proto peer.proto -d @";
    let mut command = tools::grpcurl();
    command.args(launch.expand(flags).split(' ')).arg(stored(&pod.etcd, "leader").await["address"].as_str().unwrap());
    command.arg(format!("tpud.peer.{version}.PeerService/Join")).stdin(Stdio::piped());
    command
}

#[tokio::test]
async fn a_daemon_of_0_1_0_is_deposed_and_refused_by_name() {
    let mut pod = Pod::start(0, |etcd, host| etcd.member("v4-16", host)).await;
    let old_leader = RequestOp::put("/tpud/pod/leader", r#"{"instance":"old","address":"127.0.0.1:1"}"#, 0);
    let put = TxnRequest { success: vec![old_leader], ..Default::default() };
    eventually("etcd has the key", async || pod.etcd.client().txn(put.clone()).await.ok()).await;
    pod.daemons.push(pod.etcd.member("v4-16", 0).start().await);
    pod.daemons[0].until_map("....????").await;

    let mut old = Running::start(&mut join(&pod, "v1", |proto| proto.replace("bytes report", "string report")).await);
    old.say(r#"{"report_json": "{\"Hello\": {\"host_name\": \"host-1\"}}"}"#).await;
    let refusal = old.finish().await.failure();
    assert_says(&refusal, "FailedPrecondition");
    assert_says(&refusal, "host-1 is refused: it runs tpud 0.1.0");
}

#[tokio::test]
async fn a_later_daemon_may_say_more() {
    let pod = Pod::start(1, |etcd, host| etcd.member("v4-16", host)).await;
    let with_more = |proto: String| {
        let proto = proto.replace("Answer answer = 3;", "Answer answer = 3; string news = 99;");
        proto.replace("message Hello {", "message Hello { string mood = 99;")
    };
    let mut later = Running::start(&mut join(&pod, "v2", with_more).await);
    let hello = r#""version": 3, "mood": "new", "host_name": "host-1", "address": "127.0.0.1:1""#;
    later.say(&format!(r#"{{"hello": {{{hello}}}}} {{"news": "more"}}"#)).await;
    later.prints("welcome").await;
    later.say(r#"{"view": {"chips": [{}, {"open": true}, {}, {}]}}"#).await;
    pod.daemons[0].until_map(".....!..").await;
}
