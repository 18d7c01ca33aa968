//! The Rust client, against the table of cases that the Python client runs too.

use std::{collections::BTreeMap, fs, time::Duration};

use futures_util::future::join_all;
use nix::sys::signal::Signal;
use serde::Deserialize;
use tonic::Status;
use tonic_types::StatusExt;
use tpud::{
    api::{self, v1},
    client::{Address, Client, Identity, LeaseGuard, Update},
};

use crate::support::*;

#[derive(Deserialize)]
struct Table {
    addresses: Vec<BTreeMap<String, String>>,
    cases: Vec<Case>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Case {
    name: String,
    config: String,
    secured: bool,
    tcp: bool,
    identity: Option<String>,
    files: BTreeMap<String, String>,
    before: Vec<String>,
    daemon: String,
    request: Option<Request>,
    then: Vec<String>,
    map: Option<String>,
    reason: Option<String>,
    #[serde(rename = "exception")]
    _in_python: String,
    saying: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Request {
    chips: i32,
    wait: f64,
    local: bool,
    owner: String,
}

/// A reason and a message.
struct Failure(String, String);

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        let sent = status.get_details_error_info().map(|info| info.reason);
        let reason = api::reason_of(&status).map(|reason| reason.name().to_owned()).or(sent);
        Self(reason.unwrap_or_default(), status.message().to_owned())
    }
}

fn table() -> Table {
    toml::from_str(include_str!("../client-cases.toml")).unwrap()
}

impl Case {
    async fn connect(&self, daemon: &Daemon) -> Result<Client, Failure> {
        let folder = self.identity.as_ref().map(|user| match user.as_str() {
            "stranger" => daemon.launch.path("others/users/stranger"),
            user => daemon.launch.path("credentials/users").join(user),
        });
        for (name, text) in &self.files {
            let path = folder.as_ref().unwrap().join(name);
            fs::write(&path, text.replace("{}", &fs::read_to_string(&path).unwrap())).unwrap();
        }
        let address = if self.tcp { daemon.tcp.parse().unwrap() } else { daemon.socket.clone() };
        let connected = Client::connect(address, folder.map(|folder| Identity::load(&folder).unwrap())).await;
        connected.map_err(|error| Failure(String::new(), error.to_string()))
    }

    /// Leaves the lease, if there is one, in `held`.
    async fn call(&self, daemon: &mut Daemon, held: &mut Option<LeaseGuard>) -> Result<(), Failure> {
        let client = self.connect(daemon).await?;
        match self.daemon.as_str() {
            "stopped" => daemon.process.signal(Signal::SIGSTOP),
            "killed" | "restarting" => _ = daemon.stop(Signal::SIGKILL).await,
            _ => {}
        }
        let Some(Request { chips, wait, local, owner }) = &self.request else {
            return Ok(client.inventory().get_inventory(v1::GetInventoryRequest::default()).await.map(drop)?);
        };
        let guard = held.insert(client.hold(v1::HoldRequest {
            chips: Some(*chips),
            wait: seconds(*wait),
            local_job: *local,
            owner: owner.clone(),
            ..Default::default()
        }));
        if self.daemon == "restarting" {
            // The outage is what is being tested.
            tokio::time::sleep(Duration::from_secs(10)).await;
            daemon.start_again().await;
        }
        guard.granted().await?;
        if self.then.is_empty() {
            return Ok(());
        }
        for command in &self.then {
            daemon.run(command).await.ok();
        }
        loop {
            if let Update::Ended(status) = guard.next().await {
                return Err(status.into());
            }
        }
    }

    async fn run(self) {
        let launch = Launch::new("--simulate v4-8 --notice 1h").config(&self.config);
        finish(tpud(["credentials", "--user", "stranger"]).arg(launch.path("others"))).await.ok();
        let mut daemon = if self.secured { with_credentials(launch).await } else { launch }.start().await;
        for command in &self.before {
            daemon.run(command).await.ok();
        }
        let mut held = None;
        let failure = soon(self.call(&mut daemon, &mut held)).await.err();
        let (reason, message) = failure.map(|Failure(reason, message)| (reason, message)).unzip();
        assert_eq!(reason, self.reason, "{}: {message:?}", self.name);
        assert_says(&message.unwrap_or_default(), &self.saying);
        if let Some(map) = self.map {
            assert_eq!(daemon.map().await, map, "{}", self.name);
        }
    }
}

#[test]
fn addresses_read_as_people_write_them() {
    for case in table().addresses {
        let read = case["written"].parse::<Address>().map(|address| address.to_string());
        assert_eq!(read.ok().as_ref(), case.get("meant"), "{case:?}");
    }
}

#[tokio::test]
async fn the_rust_client_does_as_the_table_says() {
    join_all(table().cases.into_iter().map(Case::run)).await;
}

#[test]
fn the_manual_has_every_reason() {
    let manual = fs::read_to_string(tools::repository().join("docs/api.md")).unwrap();
    for name in <api::error::Reason as strum::VariantNames>::VARIANTS {
        assert_says(&manual, name);
    }
}
