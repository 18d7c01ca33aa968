//! The access table, cell by cell, with real grpcurl.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tonic::Code;
use tpud::{
    api::v1,
    client::{Client, Identity},
};

use crate::support::*;

/// A way of calling: grpcurl's flags, its target, and the Unix user it runs as.
struct Door {
    flags: String,
    target: String,
    uid: Option<u32>,
}

impl Door {
    /// The reply, or the name of the code.
    async fn call(&self, daemon: &Daemon, method: &str, request: &Value) -> Result<Value, String> {
        // Another user may have no way to the tools' folder.
        let program = daemon.launch.path("grpcurl");
        if !program.exists() {
            finish(tokio::process::Command::new("cp").arg(tools::installed("conda/bin/grpcurl")).arg(&program))
                .await
                .ok();
        }
        let mut command = tokio::process::Command::new(program);
        command.args(shlex::split(&daemon.launch.expand(&self.flags)).unwrap()).args([
            "-d",
            &request.to_string(),
            &self.target,
            method,
        ]);
        if let Some(uid) = self.uid {
            command.uid(uid).gid(uid);
        }
        let finished = finish(&mut command).await;
        if finished.status.success() {
            return Ok(serde_json::Deserializer::from_str(&finished.stdout).into_iter().next().unwrap().unwrap());
        }
        let codes = ["PermissionDenied", "Unauthenticated"];
        Err(codes.into_iter().find(|code| finished.stderr.contains(code)).map_or(finished.stderr, str::to_owned))
    }

    /// The columns of the table that this caller is allowed. Any refusal must be `refusal`.
    async fn allowed(&self, daemon: &Daemon, refusal: &str) -> String {
        let mut allowed = Vec::new();
        let mut attempt = async |column: &'static str, calls: &[(&str, Value)]| {
            let mut replies = Vec::new();
            for (method, request) in calls {
                replies.push(self.call(daemon, &format!("tpud.v1.{method}"), request).await);
            }
            if replies.iter().all(Result::is_ok) {
                allowed.push(column);
            } else {
                assert!(
                    replies.iter().all(|reply| reply.as_ref().err().is_some_and(|code| code == refusal)),
                    "{column}: {replies:?}"
                );
            }
            replies.remove(0).ok()
        };
        let using = |held: Value| {
            [
                "LeaseService/Renew",
                "ContextService/ListResources",
                "ContextService/GetMemoryStats",
                "LeaseService/Release",
            ]
            .map(|method| (method, held.clone()))
        };
        let someone_elses = async || {
            let reply = daemon
                .client
                .acquire(v1::AcquireRequest { owner: "someone".into(), hosted: true, ..chips(1) })
                .await
                .unwrap();
            (reply.lease.unwrap().id, reply.secret)
        };

        let queries = ["TopologyService/GetTopology", "InventoryService/GetInventory", "LeaseService/ListLeases"]
            .map(|method| (method, json!({})));
        attempt("query", &[&queries[..], &[("InventoryService/CheckFit", json!({"chips": 1}))]].concat()).await;
        if let Some(own) = attempt("acquire", &[("LeaseService/Acquire", json!({"chips": 1, "hosted": true}))]).await {
            attempt("own-by-name", &using(json!({"lease_id": own["lease"]["id"]}))[..3]).await;
            attempt("own-by-secret", &using(json!({"lease_id": own["lease"]["id"], "secret": own["secret"]}))).await;
        }
        let (id, secret) = someone_elses().await;
        attempt("others-by-secret", &using(json!({"lease_id": id, "secret": secret}))).await;
        let (id, _) = someone_elses().await;
        attempt("wrong-secret", &using(json!({"lease_id": id, "secret": "wrong"}))).await;
        attempt("others", &using(json!({"lease_id": id}))).await;
        attempt("for-others", &[("LeaseService/Acquire", json!({"chips": 1, "owner": "someone"}))]).await;
        let admin = [
            ("LeaseService/Revoke", json!({"lease_id": someone_elses().await.0})),
            ("InventoryService/Cordon", json!({"chip_ids": [0], "reason": "test"})),
            ("InventoryService/Uncordon", json!({"chip_ids": [0]})),
        ];
        attempt("admin", &admin).await;
        allowed.join(" ")
    }
}

const USER: &str = "query acquire own-by-name own-by-secret";
const ADMIN: &str = "query acquire own-by-name own-by-secret others-by-secret others for-others admin";

async fn connect_as(daemon: &Daemon, user: &str) -> Client {
    let identity = Identity::load(&daemon.launch.path("credentials/users").join(user)).unwrap();
    Client::connect(daemon.tcp.parse().unwrap(), Some(identity)).await.unwrap()
}

fn tls(daemon: &Daemon, flags: &str) -> Door {
    Door { flags: format!("-cacert $DIR/credentials/ca.pem {flags}"), target: daemon.tcp.clone(), uid: None }
}

fn certificate(folder: &str) -> String {
    format!("-cert $DIR/{folder}/client.pem -key $DIR/{folder}/client.key")
}

#[tokio::test]
#[ignore = "needs root"]
async fn on_the_unix_socket_peer_credentials_decide() {
    let launch = Launch::new("--simulate v4-64");
    std::os::unix::fs::chown(launch.path(""), Some(60_001), None).unwrap();
    let daemon = launch.start_as(launch.command_as(60_001).await).await;
    for (uid, expected) in [(0, ADMIN), (60_001, ADMIN), (60_002, USER)] {
        let door = Door { flags: "-plaintext".into(), target: daemon.socket.to_string(), uid: Some(uid) };
        assert_eq!(door.allowed(&daemon, "PermissionDenied").await, expected, "uid {uid}");
    }
}

#[tokio::test]
async fn on_loopback_without_credentials_only_the_secret_counts() {
    let daemon = Daemon::simulate("v4-64").await;
    let door = Door { flags: "-plaintext".into(), target: daemon.tcp.clone(), uid: None };
    assert_eq!(door.allowed(&daemon, "PermissionDenied").await, "query acquire own-by-secret others-by-secret");

    let client = daemon.anonymous().await;
    assert_refused(
        client.acquire(v1::AcquireRequest { request_id: "short".into(), ..chips(1) }).await,
        Code::InvalidArgument,
        "16 characters",
    );
    let lease_id = client.acquire(chips(1)).await.unwrap().lease.unwrap().id;
    let seen = client.leases().get_lease(v1::GetLeaseRequest { lease_id, ..Default::default() }).await.unwrap();
    assert!(seen.into_inner().lease.unwrap().env.is_empty());
}

#[tokio::test]
async fn over_tls_a_token_or_a_certificate_gives_its_role() {
    let daemon = with_credentials(Launch::new("--simulate v4-128")).await.start().await;
    for (user, expected) in [("rita", "query"), ("ursula", USER), ("ada", ADMIN)] {
        let token = fs::read_to_string(daemon.launch.path(&format!("credentials/users/{user}/token"))).unwrap();
        for flags in [format!("-H 'authorization: Bearer {token}'"), certificate(&format!("credentials/users/{user}"))]
        {
            assert_eq!(tls(&daemon, &flags).allowed(&daemon, "PermissionDenied").await, expected, "{flags}");
        }
    }
    assert_eq!(connect_as(&daemon, "ursula").await.acquire(chips(1)).await.unwrap().lease.unwrap().owner, "ursula");
    let hold = connect_as(&daemon, "rita").await.leases().hold(waiting(chips(1))).await;
    assert_refused(hold, Code::PermissionDenied, "rita is a reader");
}

#[tokio::test]
async fn once_there_are_credentials_nothing_but_health_works_without_them() {
    let daemon = with_credentials(Launch::new("--simulate v4-64")).await.start().await;
    // Reflection needs credentials too, so give grpcurl the descriptors.
    fs::write(daemon.launch.path("api.bin"), [tpud::api::DESCRIPTORS, tonic_health::pb::FILE_DESCRIPTOR_SET].concat())
        .unwrap();
    for flags in ["", "-H 'authorization: Bearer wrong'", "-H 'authorization: Basic abc'"] {
        let door = tls(&daemon, &format!("-protoset $DIR/api.bin {flags}"));
        assert_eq!(door.allowed(&daemon, "Unauthenticated").await, "");
        assert_eq!(door.call(&daemon, "grpc.health.v1.Health/Check", &json!({})).await.unwrap()["status"], "SERVING");
    }

    finish(tpud(["credentials", "--user", "ada:admin"]).arg(daemon.launch.path("forged"))).await.ok();
    let forged = tls(&daemon, &format!("-connect-timeout 2 {}", certificate("forged/users/ada")));
    assert!(forged.call(&daemon, "tpud.v1.TopologyService/GetTopology", &json!({})).await.is_err());
    let plaintext = daemon.run(&format!("status --address {}", daemon.tcp)).await.failure();
    assert_says(&plaintext, "--identity");
    daemon.run(&format!("status --address {} --identity $DIR/credentials/users/rita", daemon.tcp)).await.ok();
}

#[tokio::test]
async fn sighup_reloads_credentials_and_cuts_off_those_withdrawn() {
    let daemon = with_credentials(Launch::new("--simulate v4-8")).await.start().await;
    let (old_ursula, rita) = (connect_as(&daemon, "ursula").await, connect_as(&daemon, "rita").await);
    let watch = async |client: &Client| {
        client.inventory().watch_inventory(v1::WatchInventoryRequest {}).await.map(tonic::Response::into_inner)
    };
    let (mut cut, mut kept) = (watch(&old_ursula).await.unwrap(), watch(&rita).await.unwrap());
    cut.message().await.unwrap();
    kept.message().await.unwrap();
    let users = daemon.launch.path("credentials/users.toml");
    let listed = fs::read_to_string(&users).unwrap();
    finish(
        tokio::process::Command::new("cp")
            .arg("-r")
            .args(["credentials/users/ursula", "old"].map(|name| daemon.launch.path(name))),
    )
    .await
    .ok();

    fs::write(&users, "[rita]\nrole = \"boss\"\n").unwrap();
    daemon.process.signal(Signal::SIGHUP);
    assert_says(&daemon.process.logs("the old ones stay").await, "line 2");
    watch(&old_ursula).await.unwrap();

    fs::write(&users, format!("# keep me\n{listed}")).unwrap();
    let issue = async |arguments: &str| {
        finish(tpud(["credentials"]).arg(daemon.launch.path("credentials")).args(arguments.split(' '))).await.ok()
    };
    assert_says(&issue("--user rita,nora").await, "rita (reader) keeps the same credentials");
    assert_says(&issue("--user ursula,ada --replace").await, "Give ada (admin)");
    assert_says(&fs::read_to_string(&users).unwrap(), "# keep me");
    daemon.process.signal(Signal::SIGHUP);
    daemon.process.logs("credentials reloaded").await;
    assert!(soon(cut.message()).await.is_err());
    assert_refused(old_ursula.acquire(chips(1)).await, Code::Unauthenticated, "token is not known");
    let old_certificate =
        tls(&daemon, &certificate("old")).call(&daemon, "tpud.v1.TopologyService/GetTopology", &json!({})).await;
    assert_eq!(old_certificate.unwrap_err(), "Unauthenticated");
    for user in ["ursula", "nora"] {
        connect_as(&daemon, user).await.acquire(chips(1)).await.unwrap();
    }
    assert!(soon(kept.message()).await.unwrap().is_some());
}

#[tokio::test]
async fn the_daemon_will_not_listen_beyond_loopback_without_credentials() {
    for address in ["0.0.0.0:0", "[::]:0"] {
        assert_says(
            &Launch::new(&format!("--simulate v4-8 --listen {address}")).refusal().await,
            "tpud credentials DIR",
        );
    }
    assert_says(&Launch::new("--simulate v4-8 --credentials $DIR/none").refusal().await, "none/users.toml");
}
