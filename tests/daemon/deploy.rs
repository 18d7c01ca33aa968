//! What is in `deploy/`.

use std::fs;

use itertools::Itertools;
use tokio::process::Command;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};
use tpud::{api::v1, client::Client};

use crate::support::{tools::repository, *};

#[tokio::test]
#[ignore = "needs root"]
async fn the_package_installs_and_serves_a_job_for_another_user_with_only_the_units_capabilities() {
    let launch = Launch::new("").with_board("v4", 4);
    let mut build = Command::new(repository().join("deploy/build-deb"));
    finish(build.arg(launch.path("")).arg(tools::binary())).await.ok();

    // Everything that installing changes lands in overlays, which go with the namespace.
    let script = r#"
        PATH=/usr/sbin:/usr/bin:/sbin:/bin; ip link set lo up; mount -t tmpfs -o mode=755 none /run
        mkdir $DIR/changes; mount -t tmpfs none $DIR/changes
        for folder in etc usr var; do
            mkdir $DIR/changes/$folder $DIR/changes/$folder.work
            mount -t overlay none /$folder -o lowerdir=/$folder,upperdir=$DIR/changes/$folder,workdir=$DIR/changes/$folder.work
        done
        dpkg --path-include='/usr/share/*' -i $DIR/tpud_*.deb
        ls /usr/share/man/man1/tpud-run.1.gz /usr/share/bash-completion/completions/tpud
        systemd-analyze verify /lib/systemd/system/tpud.service 2>&1 | (! grep tpud)

        setting() { sed -n "s/^$1=//p" /lib/systemd/system/tpud.service; }
        capabilities=$(setting AmbientCapabilities | tr 'A-Z ' 'a-z,' | sed 's/cap_/+/g')
        install -d -o tpud /run/tpud /var/lib/tpud; mkfifo $DIR/up
        setpriv --reuid $(setting User) --regid $(setting Group) --clear-groups --inh-caps $capabilities \
            --ambient-caps $capabilities $(setting ExecStart) --sysroot $DIR/root > $DIR/up &
        read -r first_line < $DIR/up
        setpriv --reuid 1002 --regid 1002 --clear-groups tpud run --chips 1 -- \
            sh -c 'exec 7<$DIR/root/dev/accel0; until tpud status | grep "open in pid $$"; do :; done'
        tpud status --json | (! grep unverified)
        dpkg --purge tpud; test ! -e /var/lib/tpud"#;
    assert_says(&finish(&mut launch.alone_in_namespaces(script)).await.ok(), "of uid:1002");
}

#[tokio::test]
async fn every_setting_in_the_commented_config_is_real() {
    let text = fs::read_to_string(repository().join("deploy/tpud.toml")).unwrap();
    let is_setting = |line: &&str| line.starts_with('[') || (line.contains(" = ") && !line.starts_with("# "));
    let uncommented = text.lines().filter(is_setting).map(|line| line.trim_start_matches('#')).join("\n");
    assert!(uncommented.lines().count() > 20);
    assert_says(&Launch::new("").config(&uncommented).refusal().await, "credentials/users.toml");
}

#[tokio::test]
async fn the_alert_rules_are_valid_and_name_real_metrics() {
    let rules = repository().join("deploy/alerts.yaml");
    finish(Command::new(tools::installed("debian/usr/bin/promtool")).args(["check", "rules"]).arg(&rules)).await.ok();

    let daemon = Launch::new("--simulate v4-8 --metrics-listen 127.0.0.1:0").start().await;
    daemon.release(&daemon.acquire(chips(1)).await).await;
    let url = format!("http://{}/metrics", daemon.metrics);
    let metrics = ureq::get(url).config().proxy(None).build().call().unwrap().body_mut().read_to_string().unwrap();
    let rules = fs::read_to_string(rules).unwrap();
    let names = rules.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| word.starts_with("tpud_"));
    let names = names.collect_vec();
    assert_eq!(names.len(), 8);
    for name in names {
        assert_says(&metrics, &format!("\n{name}"));
    }
}

#[tokio::test]
async fn the_health_port_answers_probes_and_nothing_else() {
    let daemon = Launch::new("--simulate v4-8 --health-listen 127.0.0.1:0").start().await;
    let serving = daemon.logged("\"serving\"").await;
    let address = serving["health"].as_str().unwrap();
    let channel =
        tonic::transport::Endpoint::from_shared(format!("http://{address}")).unwrap().connect().await.unwrap();
    let answer = HealthClient::new(channel).check(HealthCheckRequest::default()).await.unwrap();
    assert_eq!(answer.get_ref().status(), ServingStatus::Serving);

    let client = Client::connect(address.parse().unwrap(), None).await.unwrap();
    let refusal = client.topology().get_topology(v1::GetTopologyRequest::default()).await.unwrap_err();
    assert_eq!(refusal.code(), tonic::Code::Unimplemented);
}
