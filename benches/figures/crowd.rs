//! A fragmented slice with a long queue and many watchers.

use std::{cell::Cell, rc::Rc, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::task::spawn_local;
use tpud::{api::v1, client::Client};

use crate::{
    durable::acquire_and_release,
    support::{
        Server, chips, hour,
        measure::{contender, race, repeat, timed},
        table,
    },
};

const WAITERS: usize = 10_000;
const WATCHERS: usize = 1000;
/// The most that one address may have by default is 4,096.
const CONNECTIONS: usize = 1000;

/// Takes one chip of about every third host, which leaves no large box free.
async fn fragment(client: &Client, hosts: i32) {
    let mut rng = fastrand::Rng::with_seed(2);
    for host in (0..hosts).filter(|_| rng.u8(..3) == 0) {
        client.acquire(v1::AcquireRequest { host_id: Some(host), ..chips(1) }).await.unwrap();
    }
}

pub async fn run() {
    let (crowded, empty) = (Server::simulate("tpu7x-18432"), Server::simulate("v4-8"));
    let clients: Vec<Client> = stream::iter(0..CONNECTIONS).then(|_| crowded.client()).collect().await;
    fragment(&clients[0], 2304).await;
    for (number, client) in clients.iter().cycle().take(WAITERS).enumerate() {
        let request = v1::AcquireRequest { wait: hour(), ..chips([256, 512, 1024, 2048][number % 4]) };
        let mut places = client.leases().hold(v1::HoldRequest::from(request)).await.unwrap().into_inner();
        assert_eq!(places.message().await.unwrap().unwrap().lease.unwrap().queue_position, number as i32 + 1);
        spawn_local(places.count());
    }

    table("On tpu7x-18432, fragmented, with 10,000 waiters | Figure");
    let cycle = |channel, _| acquire_and_release(channel, chips(1));
    let [slow, quick] = race(1, [contender(&crowded, cycle), contender(&empty, cycle)]).await;
    println!("| Acquire + Release | {slow} |\n| The same on an empty v4-8 | {quick} |");
    println!("| Ratio of median times | {:.2} |", slow.times.p50().div_duration_f64(quick.times.p50()));

    let (heard, all_heard) = (Rc::new(Cell::new(0)), Rc::new(tokio::sync::Notify::new()));
    for client in clients.iter().cycle().take(WATCHERS) {
        let mut changes = client.inventory().watch_inventory(v1::WatchInventoryRequest::default()).await.unwrap();
        assert!(changes.get_mut().message().await.unwrap().unwrap().snapshot);
        let (heard, all_heard) = (heard.clone(), all_heard.clone());
        spawn_local(changes.into_inner().for_each(move |_| {
            heard.set(heard.get() + 1);
            if heard.get() % WATCHERS == 0 {
                all_heard.notify_one();
            }
            std::future::ready(())
        }));
    }
    let fan_out = repeat(100, async || {
        tokio::time::sleep(Duration::from_millis(5)).await;
        timed(futures_util::future::join(clients[0].acquire(chips(1)), all_heard.notified())).await
    });
    println!("| From a request until 1,000 watchers have its change | {} |", fan_out.await);
    println!("| The daemon's peak memory, with {CONNECTIONS} connections | {:.0} MiB |", crowded.peak_mib());
}
