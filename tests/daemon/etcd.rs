//! A slice is safe by default, whatever etcd it is given.

use futures_util::future::join_all;
use nix::sys::signal::Signal;
use tonic::Code;

use crate::{
    common::etcd::wire::{RequestOp, TxnRequest},
    support::{slice::*, *},
};

#[tokio::test]
#[ignore = "needs root"]
async fn an_etcd_beyond_loopback_needs_tls() {
    let launch = Launch::new("--simulate v4-8 --host 0 --slice pod --etcd 127.0.0.1,10.7.0.2:2379");
    assert_says(&finish(&mut launch.command_in("--net", "")).await.failure(), "`tpud credentials DIR --etcd 10.7.0.2`");
}

#[tokio::test]
async fn only_an_etcd_that_is_tpuds_alone_is_compacted() {
    for foreign_key in [None, Some("/registry/pods")] {
        let mut pod = Pod::start(0, |etcd, host| etcd.member("v4-8", host)).await;
        let etcd = pod.etcd.client();
        let put = TxnRequest {
            success: foreign_key.iter().map(|key| RequestOp::put(key, "", 0)).collect(),
            ..Default::default()
        };
        eventually("etcd has the key", async || etcd.txn(put.clone()).await.ok()).await;
        pod.daemons.push(pod.etcd.member("tpu7x-18432", 0).start().await);
        // Each is about 3 MiB of history, and 64 are kept.
        for round in 0..26 {
            pod.daemons[0].run(&format!("cordon 0-9215 --reason {round:0>256}")).await.ok();
        }
        let is_compacted = etcd.compact(2).await.is_err_and(|status| status.code() == Code::OutOfRange);
        assert_eq!(is_compacted, foreign_key.is_none());
        let advice = pod.daemons[0].run("doctor").await.stdout;
        assert_eq!(advice.contains("--auto-compaction-retention"), foreign_key.is_some(), "{advice}");
    }
}

#[tokio::test]
async fn a_refusal_to_compact_is_logged_alerted_and_explained() {
    let etcd = EtcdCluster::at(vec![EtcdCluster::on_loopback().address().to_owned()]).await;
    let _etcd_process = Running::start(&mut etcd.command(0));
    let script = format!(
        "import base64, json, ssl, urllib.request
tls = ssl.create_default_context(cafile='{0}/ca.pem')
tls.load_cert_chain('{0}/client.pem', '{0}/client.key')
def call(path, **body): urllib.request.urlopen('{1}/v3/auth/' + path, json.dumps(body).encode(), context=tls)
for name in ['root', 'tpud']:
    call('user/add', name=name, password='unused')
    call('role/add', name=name)
    call('user/grant', user=name, role=name)
key, end = (base64.b64encode(it).decode() for it in [b'/tpud/', b'/tpud0'])
call('role/grant', name='tpud', perm=dict(permType='READWRITE', key=key, range_end=end))
call('enable')",
        etcd.identity.as_ref().unwrap(),
        etcd.urls()
    );
    let launch = etcd.member("v4-8", 0).with("--metrics-listen 127.0.0.1:0");
    let mut daemon = launch.start().await;
    finish(&mut python(&script)).await.ok();
    daemon.restart(Signal::SIGTERM).await;

    daemon.process.logs("cannot compact").await;
    daemon.acquire(chips(1)).await;
    assert_says(&daemon.run("doctor").await.stdout, "grant-role");
    assert_says(&scrape(&daemon).await, "\ntpud_etcd_compaction_refused 1");
}

#[tokio::test]
async fn after_a_restore_from_a_snapshot_no_chip_is_granted_twice_and_no_fence_repeats() {
    let mut pod = Pod::v4_32().await;
    let data = pod.etcd.data(0);
    let snapshot = pod.daemons[0].launch.path("snapshot");
    let replace_while_stopped = async |pod: &mut Pod, script: String| {
        pod.etcd_process.signal(Signal::SIGKILL);
        pod.etcd_process.finish().await;
        finish(&mut shell(&script)).await.ok();
        join_all(pod.daemons.iter().map(|daemon| async {
            eventually("it has no quorum", async || daemon.topology().await.stale.then_some(())).await;
        }))
        .await;
        pod.etcd_process = Running::start(&mut pod.etcd.command(0));
    };
    let ended_since = pod.daemons[0].acquire(chip_ids(&[4, 5, 6, 7])).await;
    replace_while_stopped(&mut pod, format!("cp -r {} {}", data.display(), snapshot.display())).await;
    pod.daemons[0].until_map("....####........").await;
    pod.daemons[0].release(&ended_since).await;

    // None of these has opened a chip, so only their hosts' word shows that they are there.
    let mut jobs = vec![pod.daemons[1].job("--chips 2", "").await];
    jobs.extend(join_all(pod.daemons[2..].iter().map(|daemon| daemon.job("--gang a --chip-ids 8-15", ""))).await);
    let last = pod.daemons[0].acquire(chip_ids(&[0])).await;
    let is_noted = async || pod.daemons[0].launch.path("state/agent.binpb").exists().then_some(());
    eventually("host 0 has noted its lease", is_noted).await;
    pod.daemons[0].restart(Signal::SIGKILL).await;
    replace_while_stopped(&mut pod, format!("rm -r {0}; mv {1} {0}", data.display(), snapshot.display())).await;

    pod.daemons[0].until_map("#...##..########").await;
    let next = pod.daemons[0].acquire(chip_ids(&[6])).await;
    assert!(next.fence > last.fence && next.id == "5", "{next:?}");
    assert_eq!(pod.daemons[1].lease(&last.id).await.unwrap().fence, last.fence);
    for job in &mut jobs {
        job.finish().await.ok();
    }
    pod.daemons[0].until_map("#.....#.........").await;
}
