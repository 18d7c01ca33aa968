//! Topology queries.

use itertools::Itertools;
use prost::Message;
use tonic::Code;
use tpud::api::v1::{self, get_device_request::Selector};

use crate::support::*;

fn at(x: i32, y: i32, z: i32) -> v1::Coordinates {
    v1::Coordinates { x: Some(x), y: Some(y), z: Some(z) }
}

#[tokio::test]
async fn each_generation_has_its_published_form() {
    for (written, name, version, bounds, hosts, per_chip, wraps) in [
        ("v2-8", "v2-8", Some(1), [2, 2, 1], 1, 2, None),
        ("v3-2048", "v3-2048", Some(2), [32, 32, 1], 256, 2, Some([true, true, false])),
        ("v4-64", "v4-64", Some(3), [2, 4, 4], 8, 1, Some([false; 3])),
        ("V5LITEPOD-8", "v5litepod-8", Some(4), [2, 4, 1], 1, 1, Some([false; 3])),
        ("v5e-1", "v5litepod-1", Some(4), [1, 1, 1], 1, 1, Some([false; 3])),
        ("v5p:4x4x8", "v5p-256", Some(4), [4, 4, 8], 32, 1, Some([true; 3])),
        ("v6e-128", "v6e-128", None, [8, 16, 1], 32, 1, Some([false, true, false])),
        ("tpu7x-18432", "tpu7x-18432", None, [16, 24, 24], 2304, 2, Some([true; 3])),
    ] {
        let topology = Daemon::simulate(written).await.topology().await;
        assert_eq!((&*topology.accelerator_type, topology.version, topology.simulated), (name, version, Some(true)));
        assert_eq!(
            (xyz(topology.chip_bounds), topology.host_count(), topology.devices_per_chip()),
            (bounds, hosts, per_chip)
        );
        assert_eq!(topology.wraparound.map(|it| [it.x(), it.y(), it.z()]), wraps, "{written}");
        assert_eq!(topology.devices.len() as i32, hosts * topology.devices_per_host());
        for device in &topology.devices {
            let [x, y, z] = xyz(device.chip);
            assert_eq!(device.id(), device.core_index() + per_chip * (x + bounds[0] * (y + bounds[1] * z)));
        }
    }
    assert_says(&Launch::new("--simulate v4-24").refusal().await, "the nearest is v4-16 or v4-32");
    assert_says(&Launch::new("--simulate v4-16 --host 2").refusal().await, "hosts run 0 to 1");
}

#[tokio::test]
async fn devices_hosts_and_chips_are_found_in_every_way() {
    let daemon = Launch::new("--simulate v3-32 --host 1").start().await;
    let device = async |selector, core_index| {
        let request = v1::GetDeviceRequest { selector: Some(selector), core_index, ..Default::default() };
        daemon.client.topology().get_device(request).await.map(tonic::Response::into_inner)
    };
    let found = device(Selector::DeviceId(13), 0).await.unwrap();
    let it = found.device.clone().unwrap();
    assert_eq!(
        (xyz(it.chip), it.core_index(), it.host_id(), it.ordinal(), xyz(found.host_coordinates)),
        ([2, 1, 0], 1, 1, 5, [1, 0, 0])
    );
    assert_eq!(device(Selector::Chip(at(2, 1, 0)), 1).await.unwrap(), found);
    assert_eq!(device(Selector::Ordinal(5), 0).await.unwrap(), found);
    assert_refused(device(Selector::DeviceId(32), 0).await, Code::NotFound, "ids run 0 to 31");
    assert_refused(device(Selector::Chip(at(2, 1, 0)), 2).await, Code::NotFound, "a chip has 2");
    assert_refused(device(Selector::Chip(at(-1, 0, 0)), 0).await, Code::NotFound, "the slice is 4x4x1");
    assert_refused(device(Selector::Ordinal(8), 0).await, Code::NotFound, "there are 8 on host 1");

    let selector = Some(v1::get_host_request::Selector::Coordinates(at(0, 1, 0)));
    let host = daemon
        .client
        .topology()
        .get_host(v1::GetHostRequest { selector, ..Default::default() })
        .await
        .unwrap()
        .into_inner();
    assert_eq!((host.host_id(), host.chips.iter().map(v1::Chip::id).collect_vec()), (2, vec![8, 9, 12, 13]));
    assert_eq!(host.devices.iter().map(v1::Device::id).collect_vec(), [16, 17, 18, 19, 24, 25, 26, 27]);

    for (chip, exists) in [(at(3, 3, 0), true), (at(4, 0, 0), false), (at(0, 0, 1), false), (at(0, i32::MIN, 0), false)]
    {
        let reply =
            daemon.client.topology().has_chip(v1::HasChipRequest { chip: Some(chip), ..Default::default() }).await;
        assert_eq!(reply.unwrap().into_inner().has_chip, Some(exists));
    }
}

#[tokio::test]
async fn an_ordinal_is_within_a_host_or_a_lease_and_never_a_silent_zero() {
    let daemon = Daemon::simulate("v3-32").await;
    let lease = daemon.acquire(chip_ids(&[6, 7])).await;
    let ordinal = async |device_id, host_id, lease_id: &str| {
        let request =
            v1::GetDeviceOrdinalRequest { device_id, host_id, lease_id: lease_id.to_owned(), ..Default::default() };
        daemon
            .client
            .topology()
            .get_device_ordinal(request)
            .await
            .map(|reply| (reply.get_ref().ordinal(), reply.get_ref().host_id()))
    };
    assert_eq!(ordinal(Some(13), None, "").await.unwrap(), (5, 1));
    assert_eq!(ordinal(Some(13), Some(1), &lease.id).await.unwrap(), (1, 1));
    assert_refused(ordinal(Some(13), Some(0), "").await, Code::NotFound, "on host 1, not on host 0");
    assert_refused(ordinal(Some(4), None, &lease.id).await, Code::NotFound, "not part of lease");
    assert_refused(ordinal(None, None, "").await, Code::InvalidArgument, "device_id is missing");

    let back = v1::GetDeviceRequest { selector: Some(Selector::Ordinal(1)), lease_id: lease.id, ..Default::default() };
    assert_eq!(daemon.client.topology().get_device(back).await.unwrap().into_inner().device.unwrap().id, Some(13));
}

#[tokio::test]
async fn the_export_is_tensorflows_topology_proto() {
    let daemon = Daemon::simulate("v4-16").await;
    let exported =
        daemon.client.topology().export_topology(v1::ExportTopologyRequest::default()).await.unwrap().into_inner();
    let coordinates = (0..8).flat_map(|id| [id % 2, id / 2 % 2, id / 4, 0]);
    let expected = [0x0a, 4, 2, 2, 2, 1, 0x10, 2, 0x18, 4, 0x22, 32]
        .into_iter()
        .chain(coordinates)
        .chain([0x2a, 4, 0x08, 2, 0x10, 4]);
    assert_eq!(exported.topology_proto, expected.collect_vec());
}

#[tokio::test]
async fn reflection_in_both_versions_serves_the_comments_and_health_answers() {
    let daemon = Daemon::simulate("v4-8").await;
    let described =
        finish(tools::grpcurl().args(["-plaintext", &daemon.tcp, "describe", "tpud.v1.LeaseService"])).await.ok();
    assert_says(&described, "Leases chips for as long as the stream is open");
    let health =
        finish(&mut daemon.grpcurl("grpc.health.v1.Health/Check", r#"{"service": "tpud.v1.LeaseService"}"#)).await;
    assert_eq!(health.json()["status"], "SERVING");

    use tonic_reflection::pb::v1alpha::{server_reflection_client::*, server_reflection_request::*, *};
    let channel = tonic::transport::Endpoint::new(format!("http://{}", daemon.tcp)).unwrap().connect().await.unwrap();
    let request = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let replies =
        ServerReflectionClient::new(channel).server_reflection_info(futures_util::stream::iter([request])).await;
    let listing = replies.unwrap().into_inner().message().await.unwrap().unwrap().encode_to_vec();
    assert_says(&String::from_utf8_lossy(&listing), "tpud.v1.TopologyService");
}
