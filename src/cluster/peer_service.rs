//! `PeerService`: the leader's end of its members' sessions.

use std::sync::Arc;

use tonic::{Request, Response, Streaming, codegen::BoxStream};
use tpud_api::error::{Result, error, fail};
use tpud_core::{
    lease::{Event, Greeting},
    text,
    topology::Host,
};

use super::{protocol, roster::Roster, session::Session};
use crate::{
    convert::request,
    outage,
    server::{Reply, Shared, check_hosted},
    store::RecordCodec,
    wire::{
        peer::{self, Hello, join_request::Kind as Report, peer_service_server::PeerService},
        peer_v1,
    },
};

#[derive(Clone)]
pub struct Service {
    pub shared: Arc<Shared>,
    pub roster: Roster,
    pub measured_at: i64,
}

impl Service {
    /// What is reported under the roster's lock reaches the coordinator in the order in which sessions come and go.
    fn admit(&self, host: &Host, hello: &Hello, session: &Arc<Session>) -> Result<()> {
        let coordinator = &self.shared.coordinator;
        let codec = RecordCodec::new(self.shared.platform.clone());
        let held = protocol::decode_assignment(&codec, hello.held.clone().unwrap_or_default())?;
        let greeting = Arc::new(Greeting { session: session.id, boot_id: hello.boot_id.as_str().into(), held });
        let mut outcome = Ok(());
        self.roster.send_modify(|sessions| {
            if let Some(other) = sessions[host.id].as_ref().filter(|other| other.instance != hello.instance) {
                let Hello { host_name, machine_name, .. } = hello;
                let (name, address) = (&other.machine_name, other.address);
                outcome = Err(error!(
                    ALREADY_EXISTS,
                    "the daemon on {machine_name} is refused: the one at {address}, on {name}, is {host_name} already"
                ));
                return;
            }
            if let Some(earlier) = sessions[host.id].replace(session.clone()) {
                earlier.closed.cancel();
            }
            if let Some(members) = &self.shared.platform.members {
                members.addresses.write()[host.id] = Some(match session.address.ip() {
                    ip if ip.is_ipv6() => format!("[{ip}]"),
                    ip => ip.to_string(),
                });
            }
            coordinator.report(Event::HostJoined { host: host.id, greeting });
            let view = Arc::new(hello.view.clone().unwrap_or_default().into());
            coordinator.report(Event::Viewed { host: host.id, view });
        });
        outcome
    }

    async fn listen(self, host: Host, hello: Hello, session: Arc<Session>, mut reports: Streaming<peer::JoinRequest>) {
        tracing::info!(host = hello.host_name, address = hello.address, version = hello.version, "host joined");
        let is_current =
            |sessions: &Vec<Option<Arc<Session>>>| sessions[host.id].as_ref().is_some_and(|it| it.id == session.id);
        while let Some(Ok(Some(message))) = session.closed.run_until_cancelled(reports.message()).await {
            match message.kind {
                Some(Report::View(view)) => {
                    let sessions = self.roster.borrow();
                    if is_current(&sessions) {
                        self.shared.coordinator.report(Event::Viewed { host: host.id, view: Arc::new(view.into()) });
                    }
                }
                Some(Report::Answer(peer::Answer { number, measured })) => session.answered(number, measured),
                // From a later release.
                Some(Report::Hello(_)) | None => {}
            }
        }
        session.closed.cancel();
        self.roster.send_if_modified(|sessions| {
            let was_current = is_current(sessions) && !self.shared.stop.is_cancelled();
            if was_current {
                tracing::warn!(host = hello.host_name, "host has gone silent");
                sessions[host.id] = None;
                self.shared.coordinator.report(Event::HostSilent(host.id));
            }
            was_current
        });
    }
}

#[tonic::async_trait]
impl PeerService for Service {
    type JoinStream = BoxStream<peer::JoinResponse>;

    async fn join(&self, request: Request<Streaming<peer::JoinRequest>>) -> Reply<Self::JoinStream> {
        let mut reports = request.into_inner();
        let first = reports.message().await?.unwrap_or_default();
        let Some(Report::Hello(hello)) = first.kind else { fail!(INTERNAL, "expected a hello") };
        if hello.measured_at != self.measured_at {
            fail!(Reason::NoLeader, "one of us has yet to take up the latest measurement");
        }
        let host = self.shared.platform.host_named(&hello.host_name).ok_or_else(|| error!(INTERNAL, "no such host"))?;
        let address = hello.address.parse().map_err(|_| error!(INTERNAL, "a bad address"))?;
        let (session, mut orders) = Session::new(&hello, address, self.shared.stop.child_token());
        self.admit(host, &hello, &session)?;
        tokio::spawn(self.clone().listen(host.clone(), hello, session.clone(), reports));

        let closes = session.closed.clone().drop_guard();
        Ok(Response::new(Box::pin(async_stream::stream! {
            let _with_the_stream = closes;
            loop {
                // What has been sent goes out first: the last inventory is among it.
                tokio::select! {
                    biased;
                    Some(kind) = orders.recv() => yield Ok(peer::JoinResponse { kind: Some(kind) }),
                    () = session.closed.cancelled() => break,
                }
            }
            yield Err(outage::stopping());
        })))
    }

    async fn locate(&self, request: Request<peer::LocateRequest>) -> Reply<peer::LocateResponse> {
        let machine = self.shared.coordinator.snapshot();
        let lease = machine.live_lease(request::lease_id(&request.get_ref().lease_id)?)?;
        check_hosted(lease)?;
        let session = machine.hosts_of(lease).next().and_then(|host| self.roster.borrow()[host].clone());
        let session =
            session.ok_or_else(|| error!(Reason::ForwardingInterrupted, "the lease's host is not answering"))?;
        Ok(Response::new(peer::LocateResponse { address: session.address.to_string() }))
    }
}

/// What a daemon of 0.1.0 finds. It exits with this message, and its jobs run on.
pub struct Refusal;

#[tonic::async_trait]
impl peer_v1::peer_service_server::PeerService for Refusal {
    type JoinStream = BoxStream<peer_v1::JoinResponse>;

    async fn join(&self, request: Request<Streaming<peer_v1::JoinRequest>>) -> Reply<Self::JoinStream> {
        let first = request.into_inner().message().await?.unwrap_or_default();
        let report: serde_json::Value = serde_json::from_slice(&first.report_json).unwrap_or_default();
        let host = text::printable(report["Hello"]["host_name"].as_str().unwrap_or("a host"));
        tracing::warn!(host, "a daemon of tpud 0.1.0 is refused; upgrade it");
        fail!(
            FAILED_PRECONDITION,
            "{host} is refused: it runs tpud 0.1.0, and the slice has been upgraded. Upgrade it too; its jobs run on"
        )
    }
}
