//! etcd with its default settings, called through the same tonic client as tpud is.

use std::time::{Duration, Instant};

use bytes::Bytes;
use prost::Message;
use tonic::transport::Channel;

use super::{Server, bare, free_address};
use crate::common::etcd::{
    Etcd, member_command,
    wire::{
        Compare, DeleteRangeRequest, LeaseResponse, Number, RangeRequest, RangeResponse, RequestOp, TxnRequest,
        TxnResponse,
    },
};

/// `v3lockpb.LockRequest`, and without its lease `UnlockRequest`.
#[derive(Message)]
struct LockRequest {
    #[prost(bytes = "bytes", tag = "1")]
    name: Bytes,
    #[prost(int64, tag = "2")]
    lease: i64,
}

#[derive(Message)]
struct LockResponse {
    #[prost(bytes = "bytes", tag = "2")]
    key: Bytes,
}

/// Returns once they take writes.
pub async fn start(members: usize) -> Vec<Server> {
    let peer_urls: Vec<String> = (0..members).map(|_| format!("http://{}", free_address())).collect();
    let member = |number| {
        Server::spawn(|address, folder| {
            member_command(number, &format!("http://{address}"), &peer_urls, &folder.join("data"))
        })
    };
    let servers: Vec<Server> = (0..members).map(member).collect();
    let started = Instant::now();
    let client = Etcd::new(std::slice::from_ref(&servers[0].address), None).unwrap();
    servers[0].channel().await;
    while client.txn(TxnRequest { success: vec![RequestOp::put("up", "", 0)], ..Default::default() }).await.is_err() {
        assert!(started.elapsed() < Duration::from_secs(60), "{}", servers[0].log());
    }
    servers
}

async fn call<R: Message + Default>(channel: &Channel, path: &'static str, request: impl Message) -> R {
    R::decode(bare::call(channel, path, request.encode_to_vec().into()).await).unwrap()
}

pub async fn create(channel: &Channel, key: &str) {
    let success = vec![RequestOp::put(key, "leased by anonymous", 0)];
    let request = TxnRequest { compare: vec![Compare::revision(key, 0)], success, failure: Vec::new() };
    assert!(call::<TxnResponse>(channel, "/etcdserverpb.KV/Txn", request).await.succeeded);
}

pub async fn delete(channel: &Channel, key: &str) {
    call::<()>(
        channel,
        "/etcdserverpb.KV/DeleteRange",
        DeleteRangeRequest { key: key.to_owned(), ..Default::default() },
    )
    .await;
}

pub async fn read_chips(channel: &Channel) -> RangeResponse {
    call(
        channel,
        "/etcdserverpb.KV/Range",
        RangeRequest { key: "chip/".into(), range_end: "chip0".into(), ..Default::default() },
    )
    .await
}

pub async fn lease(channel: &Channel, seconds: i64) -> i64 {
    call::<LeaseResponse>(channel, "/etcdserverpb.Lease/LeaseGrant", Number { value: seconds }).await.id
}

/// Returns the key to unlock.
pub async fn lock(channel: Channel, lease: i64) -> Bytes {
    call::<LockResponse>(&channel, "/v3lockpb.Lock/Lock", LockRequest { name: "lock".into(), lease }).await.key
}

pub async fn unlock(channel: &Channel, name: Bytes) {
    call::<()>(channel, "/v3lockpb.Lock/Unlock", LockRequest { name, lease: 0 }).await;
}
