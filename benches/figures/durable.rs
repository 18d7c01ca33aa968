//! Changes that are on disk before they are acknowledged, beside etcd doing the like on the same disk.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
    time::{Duration, Instant},
};

use prost::Message;
use tokio::time::sleep;
use tonic::transport::Channel;
use tpud::api::v1::{self, inventory_service_client::InventoryServiceClient, lease_service_client::LeaseServiceClient};

use crate::support::{
    Server, bare, chips, etcd, hour,
    measure::{brief, contender, in_turns, race, repeat, timed},
    table,
};

/// etcd's watches catch up every 100 ms, so a waiter that is older than that is its better case.
const LONG_QUEUED: Duration = Duration::from_millis(130);

async fn sync_time() -> Duration {
    let file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    repeat(500, async || timed(async { bare::overwrite_and_sync(&file) }).await).await.p50()
}

fn release_of(v1::AcquireResponse { secret, lease }: v1::AcquireResponse) -> v1::ReleaseRequest {
    v1::ReleaseRequest { lease_id: lease.unwrap().id, secret, ..Default::default() }
}

pub async fn acquire_and_release(channel: Channel, request: v1::AcquireRequest) {
    let mut leases = LeaseServiceClient::new(channel);
    let granted = leases.acquire(request).await.unwrap().into_inner();
    leases.release(release_of(granted)).await.unwrap();
}

async fn cycles(peer: &Server, limit: &Server) {
    // Many callers share their syncs, so their limit is calls with none.
    for (slice, callers, path) in [
        ("v5p-8192", 1, bare::DURABLE),
        ("v5p-8192", 64, bare::CALL),
        ("v4-8", 1, bare::DURABLE),
        ("tpu7x-18432", 1, bare::DURABLE),
    ] {
        let tpud = Server::simulate(slice);
        let client = tpud.client().await;
        let sample = client.acquire(chips(1)).await.unwrap();
        let grant = sample.encode_to_vec();
        client.leases().release(release_of(sample)).await.unwrap();
        let two_calls = async |channel, _| {
            bare::call(&channel, path, bare::asking_for(grant.len())).await;
            std::hint::black_box(v1::AcquireResponse::decode(&*grant).unwrap());
            bare::call(&channel, path, bare::asking_for(0)).await;
        };
        let create_and_delete = async |channel, caller| {
            let key = format!("key/{caller}");
            etcd::create(&channel, &key).await;
            etcd::delete(&channel, &key).await;
        };
        let ours = contender(&tpud, |channel, _| acquire_and_release(channel, chips(1)));
        let [ours, theirs, best] =
            race(callers, [ours, contender(peer, create_and_delete), contender(limit, two_calls)]).await;
        let [ratio, most] = [&ours, &best].map(|it| it.rate / theirs.rate);
        println!(
            "| Acquire + Release on {slice}, callers: {callers} | {ours} | {theirs} | {ratio:.2}x | {best}: {most:.2}x |"
        );
    }
}

async fn take_the_chip(channel: Channel) -> v1::ReleaseRequest {
    let reply =
        LeaseServiceClient::new(channel).acquire(v1::AcquireRequest { wait: hour(), ..chips(1) }).await.unwrap();
    release_of(reply.into_inner())
}

/// How long after `free` begins `waiting` ends, and with what.
async fn until_next<T: Send + 'static>(
    waiting: impl Future<Output = T> + Send + 'static,
    free: impl Future,
) -> (Duration, T) {
    let waiter = tokio::spawn(async { (waiting.await, Instant::now()) });
    sleep(LONG_QUEUED).await;
    let started = Instant::now();
    free.await;
    let (granted, at) = waiter.await.unwrap();
    (at - started, granted)
}

async fn hand_overs(peer: &Server, limit: &Channel) {
    let tpud = Server::simulate("v5e-1");
    let ([ours, our_waiter], [theirs, their_waiter]) =
        ([tpud.channel().await, tpud.channel().await], [peer.channel().await, peer.channel().await]);
    let mut leases = LeaseServiceClient::new(ours.clone());
    let (mut held, mut key) =
        (take_the_chip(ours.clone()).await, etcd::lock(theirs.clone(), etcd::lease(&theirs, 3600).await).await);
    let [quick, slow, best] = in_turns(41, async || {
        let (quick, slow);
        (quick, held) = until_next(take_the_chip(our_waiter.clone()), leases.release(held.clone())).await;
        let waiting = etcd::lock(their_waiter.clone(), etcd::lease(&theirs, 3600).await);
        (slow, key) = until_next(waiting, etcd::unlock(&theirs, key.clone())).await;
        sleep(LONG_QUEUED).await;
        [quick, slow, timed(bare::call(limit, bare::DURABLE, bare::asking_for(0))).await]
    })
    .await;
    let ([ratio, most], [quick, slow, best]) =
        ([quick, best].map(|it| slow.div_duration_f64(it)), [quick, slow, best].map(brief));
    println!("| Release to the next waiter's grant | {quick} | {slow} | {ratio:.1}x | {best}: {most:.1}x |");
    leases.release(held).await.unwrap();
    etcd::unlock(&theirs, key).await;

    let [quick, slow] = in_turns(7, async || {
        let mut holder = tpud.command("acquire --chips 1 --hold").stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(holder.stdout.take().unwrap());
        output.read_line(&mut String::new()).unwrap();
        let (quick, held) = until_next(take_the_chip(our_waiter.clone()), async { holder.kill().unwrap() }).await;
        holder.wait().unwrap();
        leases.release(held).await.unwrap();

        // A holder that dies has simply stopped renewing.
        etcd::lock(theirs.clone(), etcd::lease(&theirs, 2).await).await;
        let (slow, key) =
            until_next(etcd::lock(their_waiter.clone(), etcd::lease(&theirs, 3600).await), async {}).await;
        etcd::unlock(&theirs, key).await;
        [quick, slow]
    })
    .await;
    println!(
        "| Holder killed to the next grant | {} | {} | {:.0}x | |",
        brief(quick),
        brief(slow),
        slow.div_duration_f64(quick)
    );
}

async fn inventories(peer: &Server, limit: &Server) {
    let tpud = Server::simulate("v5p-8192");
    let (client, theirs) = (tpud.client().await, peer.channel().await);
    for _ in 0..512 {
        client.acquire(chips(4)).await.unwrap();
    }
    futures_util::future::join_all((0..4096).map(async |chip| etcd::create(&theirs, &format!("chip/{chip}")).await))
        .await;
    let sample = client.inventory().get_inventory(v1::GetInventoryRequest::default()).await.unwrap();
    let sample = sample.get_ref().encode_to_vec();
    let changes = tokio::spawn(async move {
        let mut pace = tokio::time::interval(Duration::from_millis(20));
        loop {
            pace.tick().await;
            let held = client.acquire(chips(1)).await.unwrap();
            etcd::create(&theirs, "churn").await;
            sleep(Duration::from_millis(8)).await;
            client.leases().release(release_of(held)).await.unwrap();
            etcd::delete(&theirs, "churn").await;
        }
    });
    let read = async |channel, _| {
        let reply = InventoryServiceClient::new(channel).get_inventory(v1::GetInventoryRequest::default()).await;
        assert_eq!(reply.unwrap().get_ref().chips.len(), 4096);
    };
    let range = async |channel, _| assert_eq!(etcd::read_chips(&channel).await.kvs.len(), 4096);
    let only_decode = async |channel, _| {
        bare::call(&channel, bare::CALL, bare::asking_for(sample.len())).await;
        std::hint::black_box(v1::GetInventoryResponse::decode(&*sample).unwrap());
    };
    let [ours, theirs, best] =
        race(1, [contender(&tpud, read), contender(peer, range), contender(limit, only_decode)]).await;
    changes.abort();
    let [ratio, most] = [&ours, &best].map(|it| it.rate / theirs.rate);
    println!(
        "| Inventory of 4,096 chips, half leased, decoded | {ours} | {theirs} | {ratio:.1}x | {best}: {most:.1}x |"
    );
}

pub async fn run() {
    println!("\nfdatasync of an overwritten block: {}", brief(sync_time().await));
    let (peer, limit) = (etcd::start(1).await.remove(0), Server::bare());
    table("Work | tpud | etcd | Ratio | Bare tonic and the disk, and their ratio");
    cycles(&peer, &limit).await;
    hand_overs(&peer, &limit.channel().await).await;
    inventories(&peer, &limit).await;
}
