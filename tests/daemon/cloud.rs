//! GCE's warnings, from a metadata server on loopback.

use tonic::Code;
use tpud::api::v1::EndCause;

use crate::support::{slice::Pod, *};

#[tokio::test]
async fn on_a_spot_preemption_every_job_of_the_slice_gets_its_notice_and_nothing_more_is_granted() {
    let metadata = MetadataMock::start(&[]).await;
    metadata.set("preempted", "FALSE");
    let warned_on_one_host = |launch: Launch, host| if host == 1 { launch.on_gce(&metadata.address) } else { launch };
    let pod = Pod::start(2, |etcd, host| warned_on_one_host(etcd.member("v4-16", host), host)).await;
    let daemon = &pod.daemons[0];
    daemon.until_map("........").await;
    let job = daemon.job("--chips 1", "trap 'echo saving; exit 0' TERM").await;
    metadata.set("preempted", "TRUE");
    job.prints("saving").await;
    assert_eq!(daemon.past("1").await.ending.unwrap().cause(), EndCause::SpotPreempted);
    assert_refused(daemon.try_acquire(chips(1)).await, Code::ResourceExhausted, "taking back this spot VM");
}

#[tokio::test]
async fn planned_maintenance_is_shown_and_stops_grants_only_once_it_is_due() {
    let metadata = MetadataMock::start(&[]).await;
    metadata
        .set("upcoming-maintenance", r#"{"maintenanceStatus": "PENDING", "windowStartTime": "2027-02-01T09:00:00Z"}"#);
    metadata.set("maintenance-event", "NONE");
    let daemon = Launch::new("--simulate v4-8").on_gce(&metadata.address).start().await;
    let shown =
        async || daemon.run("status").await.ok().contains("WARNING: maintenance is planned from 2027-02-01T09:00:00Z");
    eventually("it is shown", async || shown().await.then_some(())).await;
    let lease = daemon.acquire(chips(1)).await;

    metadata.set("maintenance-event", "TERMINATE_ON_HOST_MAINTENANCE");
    daemon.until_map("????").await;
    assert_eq!(daemon.lease(&lease.id).await.unwrap().notice, None);
    metadata.set("maintenance-event", "NONE");
    metadata.set("upcoming-maintenance", r#"{"error": "no notifications have been received yet"}"#);
    daemon.until_map("#...").await;
    eventually("it is gone", async || (!shown().await).then_some(())).await;
}
