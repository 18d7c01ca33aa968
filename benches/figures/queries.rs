//! Calls that change nothing on disk, beside a bare tonic server that sends as many bytes.

use bytes::Bytes;
use prost::Message;
use tpud::api::v1::{self, get_device_request::Selector};

use crate::support::{
    Server, bare, chips,
    measure::{contender, race},
    table,
};

pub async fn run() {
    let limit = Server::bare();
    table("Call | Slice | Callers | tpud | Bare tonic | Ratio");
    for slice in ["v4-8", "tpu7x-18432"] {
        let tpud = Server::simulate(slice);
        for (path, request) in requests(&tpud).await {
            let length = bare::call(&tpud.channel().await, path, request.clone()).await.len();
            for callers in [1, 64] {
                let call = async |channel, _| bare::call(&channel, path, request.clone()).await;
                let echo = async |channel, _| bare::call(&channel, bare::CALL, bare::asking_for(length)).await;
                let [ours, best] = race(callers, [contender(&tpud, call), contender(&limit, echo)]).await;
                let name = path.rsplit('/').next().unwrap();
                println!(
                    "| {name}, {length} B | {slice} | {callers} | {ours} | {best} | {:.2} |",
                    ours.rate / best.rate
                );
            }
        }
    }
}

async fn requests(tpud: &Server) -> [(&'static str, Bytes); 5] {
    let client = tpud.client().await;
    let v1::AcquireResponse { secret, lease } = client.acquire(chips(1)).await.unwrap();
    let inventory = client.inventory().get_inventory(v1::GetInventoryRequest::default()).await.unwrap();
    let poll = v1::GetInventoryRequest { known_revision: inventory.get_ref().revision };
    let device = v1::GetDeviceRequest { selector: Some(Selector::DeviceId(3)), ..Default::default() };
    let chip = v1::HasChipRequest { chip: Some(v1::Coordinates::default()), ..Default::default() };
    [
        ("/tpud.v1.TopologyService/GetTopology", Vec::new()),
        ("/tpud.v1.TopologyService/GetDevice", device.encode_to_vec()),
        ("/tpud.v1.TopologyService/HasChip", chip.encode_to_vec()),
        ("/tpud.v1.InventoryService/GetInventory", poll.encode_to_vec()),
        (
            "/tpud.v1.LeaseService/Renew",
            v1::RenewRequest { lease_id: lease.unwrap().id, secret, ttl: None }.encode_to_vec(),
        ),
    ]
    .map(|(path, request)| (path, request.into()))
}
