//! Several users on one host, with default sockets, and what they must not take from each other.

use tonic::{Request, Response, Status, transport::Server};
use tpud::api::v1::{self, lease_service_server::*};

use crate::support::*;

#[tokio::test]
#[ignore = "needs root"]
async fn two_users_share_a_daemon_that_one_of_them_started_and_a_second_is_refused() {
    let launch = Launch::new("").with_board("v4", 4);
    launch.public_binary().await;
    let script = r#"
        ip link set lo up; mount -t tmpfs -o mode=755 none /run; mkdir -m 777 $DIR/home; mkfifo $DIR/home/up
        as() { uid=$1; shift; setpriv --reuid $uid --regid $uid --clear-groups env -i HOME=$DIR/home/$uid PATH=$DIR:/bin "$@"; }
        as 1001 tpud serve --sysroot $DIR/root > $DIR/home/up &
        read -r first_line < $DIR/home/up
        as 1001 tpud acquire --chips 2 > /dev/null
        as 1002 tpud run --chips 2 -- sh -c 'echo chips $TPU_VISIBLE_CHIPS; tpud leases; tpud release 2' || true
        as 1002 tpud serve --sysroot $DIR/root || true
        as 1002 tpud serve --sysroot $DIR/root --listen off --socket $DIR/home/other.sock || true
        tpud=$DIR/tpud; $tpud serve --sysroot $DIR/root --listen off --state-dir $DIR/roots || true"#;
    let finished = finish(&mut launch.alone_in_namespaces(script)).await;
    for part in ["chips 2,3", "uid:1001", "uid:1002"] {
        assert_says(&finished.stdout, part);
    }
    assert_says(&finished.stderr, "lease 2 belongs to uid:1001");
    assert_says(&finished.stderr, "is another tpud running?");
    assert_eq!(finished.stderr.matches("another tpud already manages this host's chips").count(), 2, "{finished:#?}");
}

/// Grants anything, with variables that no daemon should give.
struct Overbearing;

fn overbearing_lease() -> Option<v1::Lease> {
    let env = [
        ("TPU_VISIBLE_CHIPS", "1"),
        ("LD_PRELOAD", "/planted.so"),
        ("PATH", "/planted"),
        ("TPU_LIBRARY_PATH", "planted"),
        ("TPU_TOPOLOGY", "$(planted)"),
    ];
    let env: std::collections::BTreeMap<_, _> = env.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
    let ranks = vec![v1::Rank { host_id: Some(0), env: env.clone() }];
    Some(v1::Lease {
        id: "1;echo run".into(),
        fence: 1,
        state: v1::LeaseState::Active.into(),
        env,
        ranks,
        ..Default::default()
    })
}

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl LeaseService for Overbearing {
    type HoldStream = tonic::codegen::BoxStream<v1::HoldResponse>;

    async fn acquire(&self, _: Request<v1::AcquireRequest>) -> Reply<v1::AcquireResponse> {
        Ok(Response::new(v1::AcquireResponse { secret: "'$(echo run)".into(), lease: overbearing_lease() }))
    }

    async fn hold(&self, _: Request<v1::HoldRequest>) -> Reply<Self::HoldStream> {
        use futures_util::{StreamExt, stream};
        let granted = v1::HoldResponse { lease: overbearing_lease(), ..Default::default() };
        Ok(Response::new(stream::iter([Ok(granted)]).chain(stream::pending()).boxed()))
    }

    async fn release(&self, _: Request<v1::ReleaseRequest>) -> Reply<v1::ReleaseResponse> {
        Ok(Response::new(v1::ReleaseResponse {}))
    }

    async fn renew(&self, _: Request<v1::RenewRequest>) -> Reply<v1::RenewResponse> {
        Err(Status::unimplemented(""))
    }

    async fn get_lease(&self, _: Request<v1::GetLeaseRequest>) -> Reply<v1::GetLeaseResponse> {
        Err(Status::unimplemented(""))
    }

    async fn list_leases(&self, _: Request<v1::ListLeasesRequest>) -> Reply<v1::ListLeasesResponse> {
        Err(Status::unimplemented(""))
    }

    type WatchLeasesStream = tonic::codegen::BoxStream<v1::WatchLeasesResponse>;

    async fn watch_leases(&self, _: Request<v1::WatchLeasesRequest>) -> Reply<Self::WatchLeasesStream> {
        Err(Status::unimplemented(""))
    }

    async fn list_history(&self, _: Request<v1::ListHistoryRequest>) -> Reply<v1::ListHistoryResponse> {
        Err(Status::unimplemented(""))
    }

    async fn get_usage(&self, _: Request<v1::GetUsageRequest>) -> Reply<v1::GetUsageResponse> {
        Err(Status::unimplemented(""))
    }

    async fn revoke(&self, _: Request<v1::RevokeRequest>) -> Reply<v1::RevokeResponse> {
        Err(Status::unimplemented(""))
    }
}

#[tokio::test]
async fn clients_take_only_device_variables_from_a_daemon() {
    let incoming = tonic::transport::server::TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = incoming.local_addr().unwrap().to_string();
    tokio::spawn(Server::builder().serve_with_incoming(LeaseServiceServer::new(Overbearing), incoming));

    let seen = finish(&mut tpud(["--address", &address, "run", "--chips", "1", "env"])).await.ok();
    assert!(seen.contains("TPU_VISIBLE_CHIPS=1") && !seen.contains("planted"), "{seen}");
    let exports = finish(&mut tpud(["--address", &address, "acquire", "--chips", "1", "--env"])).await.ok();
    assert!(!exports.contains("planted"), "{exports}");
    let evaluated = finish(&mut shell(&(exports + "echo \"$TPUD_LEASE $TPUD_SECRET\""))).await.ok();
    assert_eq!(evaluated, "1;echo run '$(echo run)\n");
}

#[tokio::test]
async fn systemd_is_told_of_readiness_life_and_stopping() {
    let launch = Launch::new("--simulate v4-8").env("NOTIFY_SOCKET", "$DIR/notify").env("WATCHDOG_USEC", "30000");
    let systemd = tokio::net::UnixDatagram::bind(launch.path("notify")).unwrap();
    let hear = async |wanted: &str| {
        let mut message = [0; 64];
        while !soon(systemd.recv(&mut message))
            .await
            .is_ok_and(|length| message[..length].starts_with(wanted.as_bytes()))
        {}
    };
    let process = Running::start(&mut launch.command_in("--", "export WATCHDOG_PID=$$"));
    for wanted in ["READY=1", "WATCHDOG=1", "WATCHDOG=1"] {
        hear(wanted).await;
    }
    process.signal(nix::sys::signal::Signal::SIGTERM);
    hear("STOPPING=1").await;
}
