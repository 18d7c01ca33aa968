//! Every other call and command, on a small slice and on the largest with 2,000 leases.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use prost::Message;
use tpud::{
    api::v1,
    client::{Client, Identity},
};

use crate::support::{
    Server, bare, chips, hour,
    measure::{brief, in_turns, repeat, time_command, timed},
    table,
};

fn calls() -> [(&'static str, Vec<u8>); 14] {
    let fit = |count| v1::CheckFitRequest { chips: Some(count), ..Default::default() }.encode_to_vec();
    [
        ("/tpud.v1.TopologyService/ListPlatforms", Vec::new()),
        ("/tpud.v1.TopologyService/GetPlatform", Vec::new()),
        ("/tpud.v1.TopologyService/ListDevices", Vec::new()),
        ("/tpud.v1.TopologyService/GetHost", Vec::new()),
        (
            "/tpud.v1.TopologyService/GetDeviceOrdinal",
            v1::GetDeviceOrdinalRequest { device_id: Some(1), ..Default::default() }.encode_to_vec(),
        ),
        ("/tpud.v1.TopologyService/ExportTopology", Vec::new()),
        (
            "/tpud.v1.LeaseService/GetLease",
            v1::GetLeaseRequest { lease_id: "1".into(), ..Default::default() }.encode_to_vec(),
        ),
        ("/tpud.v1.LeaseService/ListLeases", Vec::new()),
        ("/tpud.v1.LeaseService/ListHistory", Vec::new()),
        ("/tpud.v1.LeaseService/GetUsage", Vec::new()),
        ("/tpud.v1.InventoryService/ListProblems", Vec::new()),
        ("/tpud.v1.InventoryService/GetInventory", Vec::new()),
        ("/tpud.v1.InventoryService/CheckFit", fit(4)),
        ("/grpc.health.v1.Health/Check", Vec::new()),
    ]
}

/// Those that share a row undo each other.
const COMMANDS: [&[&str]; 13] = [
    &["topology"],
    &["topology --json"],
    &["platforms"],
    &["status"],
    &["status --json"],
    &["leases"],
    &["history"],
    &["usage"],
    &["fit --chips 1"],
    &["renew 1"],
    &["revoke 1 --grace 1h"],
    &["cordon --host 0 --reason test", "uncordon --host 0"],
    &["doctor"],
];

/// Those that need a lease of their own.
async fn with_leases(daemon: &Server) -> [(&'static str, Duration); 5] {
    let client = daemon.client().await;
    let hold = async || {
        let mut guard = client.hold(chips(1).into());
        guard.granted().await.unwrap();
        guard.release().await.unwrap();
    };
    let acquire = async || time_command(&mut daemon.command("acquire --chips 1 --ttl 1ms --wait"));
    let release = async || {
        let id = client.acquire(v1::AcquireRequest { wait: hour(), ..chips(1) }).await.unwrap().lease.unwrap().id;
        time_command(&mut daemon.command(&format!("release {id}")))
    };
    let hosted = client.acquire(v1::AcquireRequest { hosted: true, ..chips(1) }).await.unwrap();
    let (lease_id, secret) = (hosted.lease.unwrap().id, hosted.secret);
    let listing = v1::ListResourcesRequest { lease_id: lease_id.clone(), secret: secret.clone() };
    let stats = v1::GetMemoryStatsRequest { lease_id, secret, ordinal: None };
    let list = async || client.contexts().list_resources(listing.clone()).await.unwrap();
    let ask = async || client.contexts().get_memory_stats(stats.clone()).await.unwrap();
    [
        ("Hold and Release", repeat(300, async || timed(hold()).await).await.p50()),
        ("ListResources", repeat(300, async || timed(list()).await).await.p50()),
        ("GetMemoryStats", repeat(300, async || timed(ask()).await).await.p50()),
        ("`acquire`", repeat(15, acquire).await.p50()),
        ("`release`", repeat(15, release).await.p50()),
    ]
}

/// Those that have to do with a detached job.
async fn with_jobs(daemon: &Server) -> [(&'static str, Duration); 4] {
    let client = daemon.client().await;
    let command = |line: &str| {
        let mut command = daemon.command(line);
        command.env("XDG_STATE_HOME", daemon.folder.path());
        command
    };
    let [submit, logs, cancel] = in_turns(15, async || {
        let started = Instant::now();
        let output = command("run --chips 1 --detach -- sleep 600").output().unwrap();
        let (submit, id) = (started.elapsed(), String::from_utf8(output.stdout).unwrap());
        let [logs, cancel] =
            ["logs", "cancel"].map(|verb| time_command(&mut command(&format!("{verb} {}", id.trim()))));
        [submit, logs, cancel]
    })
    .await;
    let watch = async || {
        let mut events = client.leases().watch_leases(v1::WatchLeasesRequest::default()).await.unwrap().into_inner();
        events.message().await.unwrap()
    };
    let watch = repeat(100, async || timed(watch()).await).await.p50();
    [("`run --detach`", submit), ("`logs`", logs), ("`cancel`", cancel), ("WatchLeases, to its first reply", watch)]
}

async fn tls() -> [Duration; 2] {
    let keys = tempfile::tempdir().unwrap();
    time_command(
        Command::new(env!("CARGO_BIN_EXE_tpud")).arg("credentials").arg(keys.path()).args(["--user", "alice"]),
    );
    let (daemon, identity) = (
        Server::tpud(&format!("--simulate v4-8 --credentials {}", keys.path().display())),
        Identity::load(&keys.path().join("users/alice")).unwrap(),
    );
    daemon.unix_channel().await;
    let connect = async || Client::connect(daemon.address.parse().unwrap(), Some(identity.clone())).await.unwrap();
    let call = async |client: Client| client.topology().get_topology(v1::GetTopologyRequest::default()).await.unwrap();
    let (first, client) =
        (repeat(100, async || timed(async { call(connect().await).await }).await).await, connect().await);
    [first.p50(), repeat(3000, async || timed(call(client.clone())).await).await.p50()]
}

pub async fn run() {
    let daemons = [Server::simulate("v4-8"), Server::simulate("tpu7x-18432")];
    for (daemon, leases) in daemons.iter().zip([1, 2000]) {
        let client = daemon.client().await;
        for number in 0..leases {
            client.acquire(chips([1, 2, 4, 8][number % 4])).await.unwrap();
        }
    }
    table("Median time | v4-8 | tpu7x-18432, 2,000 leases");
    for (path, request) in calls() {
        print!("| {} |", path.rsplit('/').next().unwrap());
        for daemon in &daemons {
            let channel = daemon.channel().await;
            print!(
                " {} |",
                brief(
                    repeat(300, async || timed(bare::call(&channel, path, request.clone().into())).await).await.p50()
                )
            );
        }
        println!();
    }
    for commands in COMMANDS {
        print!("| `{}` |", commands.join("`, `"));
        for daemon in &daemons {
            let all = async || commands.iter().map(|command| time_command(&mut daemon.command(command))).sum();
            print!(" {} |", brief(repeat(15, all).await.p50()));
        }
        println!();
    }
    let others = async |daemon| with_leases(daemon).await.into_iter().chain(with_jobs(daemon).await);
    for ((name, small), (_, large)) in others(&daemons[0]).await.zip(others(&daemons[1]).await) {
        println!("| {name} | {} | {} |", brief(small), brief(large));
    }
    let [first, later] = tls().await;
    println!("| TLS: connect and GetTopology | {} | |\n| TLS: GetTopology | {} | |", brief(first), brief(later));
}
