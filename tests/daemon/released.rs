//! State that a release stored opens whole. `tests/fixtures` has what each release wrote, and what it said of that.

use std::{collections::BTreeMap, fs, path::PathBuf};

use futures_util::future::join_all;
use serde_json::Value;

use crate::{
    common::etcd::wire::{RequestOp, TxnRequest},
    support::{slice::EtcdCluster, *},
};

/// A hosted lease does not outlive its daemon.
const HOSTED_LEASE: &str = "6";

struct Fixture(PathBuf);

impl Fixture {
    fn named(name: &str) -> Self {
        Self(tools::repository().join("tests/fixtures/0.1.0").join(name))
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.0.join(name)).unwrap()).unwrap()
    }

    fn copy_state_to(&self, launch: &Launch) {
        fs::create_dir(launch.path("state")).unwrap();
        for file in self.0.join("state").read_dir().unwrap().map(Result::unwrap) {
            fs::copy(file.path(), launch.path("state").join(file.file_name())).unwrap();
        }
    }

    /// Starts a daemon within the same boot as the release's, and among the same jobs.
    async fn start(&self, launch: Launch) -> Daemon {
        let prelude = format!(
            r#"echo 00000000-0000-0000-0000-000000000000 > $DIR/boot
            mount --bind $DIR/boot /proc/sys/kernel/random/boot_id
            while read -r pid started; do
                echo $((pid - 1)) > /proc/sys/kernel/ns_last_pid
                sleep 1000 &
                awk -v started=$started '{{ $22 = started; print }}' /proc/$pid/stat > $DIR/stat-$pid
                mount --bind $DIR/stat-$pid /proc/$pid/stat
            done < {}"#,
            self.0.join("jobs").display()
        );
        launch.start_as(launch.command_in("--pid --kill-child --mount-proc", &prelude)).await
    }

    async fn assert_is_whole(&self, daemon: &Daemon) {
        daemon.gone(HOSTED_LEASE).await;
        let then = self.json("leases.json");
        let now = daemon.run("leases --json").await.json();
        let then: Vec<_> = then["leases"].as_array().unwrap().iter().filter(|it| it["id"] != HOSTED_LEASE).collect();
        assert_eq!((then.len(), now["leases"].as_array().unwrap().len()), (12, 12));
        for (then, now) in then.into_iter().zip(now["leases"].as_array().unwrap()) {
            assert_keeps(then, now);
        }

        let then = self.json("inventory.json");
        let now = daemon.run("status --json").await.json();
        let chips = then["chips"].as_array().unwrap().iter().zip(now["chips"].as_array().unwrap());
        for (then, now) in chips.filter(|(then, _)| then["leaseId"] != HOSTED_LEASE) {
            assert_keeps(then, now);
        }

        let repeat = "acquire --chip-ids 8-15 --ttl 2h --name évaluation --label team=vision --label run=7 --owner bob \
                      --preemptible --request-id released-request-id --json";
        let secret = fs::read_to_string(self.0.join("secret")).unwrap();
        assert_eq!(daemon.run(repeat).await.json()["secret"], secret.trim());
        daemon.run("revoke 11").await.ok();
        let next = daemon.acquire(chip_ids(&[6])).await;
        assert!(next.id == "14" && next.fence > 7, "{next:?}");
    }
}

/// A later version may say more, and gives every holder its full time again.
#[track_caller]
fn assert_keeps(then: &Value, now: &Value) {
    let Value::Object(fields) = then else { return assert_eq!(then, now) };
    for (name, value) in fields.iter().filter(|(name, _)| !["expiresIn", "remaining"].contains(&name.as_str())) {
        assert_keeps(value, &now[name]);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_state_folder_of_0_1_0_opens_whole() {
    let fixture = Fixture::named("alone");
    let launch = Launch::new("--simulate v4-64 --notice 1h");
    fixture.copy_state_to(&launch);
    fixture.assert_is_whole(&fixture.start(launch).await).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_etcd_rows_of_0_1_0_open_whole() {
    let fixture = Fixture::named("slice");
    let etcd = EtcdCluster::on_loopback();
    let _etcd_process = Running::start(&mut etcd.command(0));
    let rows: BTreeMap<String, String> = serde_json::from_value(fixture.json("etcd.json")).unwrap();
    let put = |(key, hex): (&String, &String)| RequestOp::put(key, base16ct::lower::decode_vec(hex).unwrap(), 0);
    let write = TxnRequest { success: rows.iter().map(put).collect(), ..Default::default() };
    eventually("etcd has the rows", async || etcd.client().txn(write.clone()).await.ok()).await;

    let launches: Vec<_> = (0..8).map(|host| etcd.member("v4-64", host).with("--notice 1h")).collect();
    fixture.copy_state_to(&launches[0]);
    let daemons = join_all(launches.into_iter().map(|launch| fixture.start(launch))).await;
    daemons[0].until_map("#~..##.x########################").await;
    fixture.assert_is_whole(&daemons[0]).await;
}
