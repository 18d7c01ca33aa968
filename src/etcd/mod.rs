//! As much of an etcd client as a slice needs.

pub mod wire;

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, ensure};
use http::{Uri, uri::PathAndQuery};
use prost::Message;
use tokio::time::{Instant, sleep, timeout};
use tonic::{
    Code, Request, Status,
    client::Grpc,
    transport::{Channel, ClientTlsConfig, Endpoint},
};
use tpud_api::Codec;
use tpud_core::text;

use self::wire::{KeyValue, LeaseResponse, Number, RangeRequest, RangeResponse, TxnRequest, TxnResponse};

/// All that tpud keeps in etcd has a key that begins like this.
pub const KEY_PREFIX: &str = "/tpud/";
/// After this long a call is tried again on the next member.
const ATTEMPT_DEADLINE: Duration = Duration::from_secs(1);
/// Long enough for etcd to elect a leader, which takes one to two seconds by default.
const PATIENCE: Duration = Duration::from_secs(3);
/// etcd takes pings that come closer than 5 s together for abuse.
const KEEPALIVE: Duration = Duration::from_secs(10);
const PAGE_KEYS: i64 = 2000;

/// Every call is repeated until it is answered or [`PATIENCE`] is over, so each must be safe to repeat.
#[derive(Clone)]
pub struct Etcd {
    members: Arc<[(Uri, Channel)]>,
    preferred: Arc<AtomicUsize>,
}

/// The first key after all those with a prefix that ends in a slash.
fn end_of(prefix: &str) -> String {
    format!("{}0", prefix.trim_end_matches('/'))
}

fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

impl Etcd {
    /// `urls` may leave out the scheme and the port.
    pub fn new(urls: &[String], tls: Option<ClientTlsConfig>) -> anyhow::Result<Self> {
        let scheme = if tls.is_some() { "https" } else { "http" };
        let member = |written: &str| {
            let unreadable =
                || format!("{} is not an etcd URL; write one like {scheme}://10.0.0.1:2379", text::quoted(written));
            let url: Uri = written.parse().ok().filter(|url: &Uri| url.host().is_some()).with_context(unreadable)?;
            ensure!(
                url.scheme_str().is_none_or(|given| given.eq_ignore_ascii_case(scheme)),
                "{written}: https goes with --etcd-identity, and http without"
            );
            let host = url.host().unwrap_or_default();
            let port = url.port_u16().unwrap_or(2379);
            ensure!(
                tls.is_some() || is_loopback(host),
                "{written}: an etcd beyond loopback needs TLS, since whoever can reach it is an admin of the slice. \
                 `tpud credentials DIR --etcd {host}` makes what etcd and --etcd-identity need"
            );
            let mut endpoint = Endpoint::from_shared(format!("{scheme}://{host}:{port}"))?
                .connect_timeout(ATTEMPT_DEADLINE)
                .http2_keep_alive_interval(KEEPALIVE)
                .keep_alive_timeout(PATIENCE);
            if let Some(tls) = &tls {
                endpoint =
                    endpoint.tls_config(tls.clone().domain_name(host.trim_matches(['[', ']'])).timeout(PATIENCE))?;
            }
            Ok((endpoint.uri().clone(), endpoint.connect_lazy()))
        };
        let written =
            urls.iter().flat_map(|list| list.split([',', ' ', ';'])).map(str::trim).filter(|url| !url.is_empty());
        let members: Arc<[_]> = written.map(member).collect::<anyhow::Result<_>>()?;
        ensure!(!members.is_empty(), "--etcd has no URL");
        // So that the hosts of a slice do not all lean on the first.
        let first = getrandom::u32()? as usize;
        Ok(Self { members, preferred: Arc::new(first.into()) })
    }

    pub fn urls(&self) -> impl Iterator<Item = &Uri> {
        self.members.iter().map(|(url, _)| url)
    }

    pub async fn txn(&self, request: TxnRequest) -> Result<TxnResponse, Status> {
        self.call("/etcdserverpb.KV/Txn", request).await
    }

    /// Every key under a prefix that ends in a slash. It is read in pages, so nobody may be changing it.
    pub async fn list(&self, prefix: &str) -> Result<Vec<KeyValue>, Status> {
        self.range(prefix.to_owned(), end_of(prefix)).await
    }

    /// From `first` up to, but not with, `range_end`.
    pub async fn range(&self, first: String, range_end: String) -> Result<Vec<KeyValue>, Status> {
        let mut all: Vec<KeyValue> = Vec::new();
        loop {
            let key = all.last().map_or_else(|| first.clone(), |last| format!("{}\0", last.key));
            let request = RangeRequest { key, range_end: range_end.clone(), limit: PAGE_KEYS, ..Default::default() };
            let page: RangeResponse = self.call("/etcdserverpb.KV/Range", request).await?;
            all.extend(page.kvs);
            if !page.more {
                return Ok(all);
            }
        }
    }

    /// Whether any key lacks a prefix that ends in a slash.
    pub async fn has_keys_outside(&self, prefix: &str) -> Result<bool, Status> {
        // To etcd, a NUL is the least key and, as the end of a range, no end.
        for (key, range_end) in [("\0".to_owned(), prefix.to_owned()), (end_of(prefix), "\0".to_owned())] {
            let request = RangeRequest { key, range_end, count_only: true, ..Default::default() };
            if self.call::<_, RangeResponse>("/etcdserverpb.KV/Range", request).await?.count > 0 {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub async fn compact(&self, revision: i64) -> Result<(), Status> {
        self.call("/etcdserverpb.KV/Compact", Number { value: revision }).await
    }

    pub async fn grant_lease(&self, ttl: Duration) -> Result<LeaseResponse, Status> {
        self.call("/etcdserverpb.Lease/LeaseGrant", Number { value: ttl.as_secs() as i64 }).await
    }

    /// On the wire, a stream of one request and one answer is a plain call.
    pub async fn keep_alive(&self, lease: i64) -> Result<LeaseResponse, Status> {
        self.call("/etcdserverpb.Lease/LeaseKeepAlive", Number { value: lease }).await
    }

    pub async fn revoke_lease(&self, lease: i64) -> Result<(), Status> {
        self.call("/etcdserverpb.Lease/LeaseRevoke", Number { value: lease }).await
    }

    async fn call<Q, R>(&self, path: &'static str, message: Q) -> Result<R, Status>
    where
        Q: Message + Clone + 'static,
        R: Message + Default + 'static,
    {
        let give_up_at = Instant::now() + PATIENCE;
        loop {
            let preferred = self.preferred.load(Relaxed);
            let (url, channel) = &self.members[preferred % self.members.len()];
            let attempt = async {
                let mut client = Grpc::new(channel.clone());
                let mut request = Request::new(message.clone());
                // A member that is cut off from the rest then refuses at once.
                request.metadata_mut().insert("hasleader", "true".parse().expect("plain ASCII"));
                client.ready().await.map_err(|cause| Status::from_error(cause.into()))?;
                let path = PathAndQuery::from_static(path);
                client.max_decoding_message_size(usize::MAX).unary(request, path, Codec::default()).await
            };
            let status = match timeout(ATTEMPT_DEADLINE, attempt).await {
                Ok(Ok(response)) => return Ok(response.into_inner()),
                Ok(Err(status)) => status,
                Err(_) => Status::unavailable("no answer"),
            };
            let is_transient = tpud_api::is_broken_connection(&status)
                || matches!(status.code(), Code::Unavailable | Code::DeadlineExceeded | Code::Unknown);
            // If another call has moved on already, that is as good.
            let _ = self.preferred.compare_exchange(preferred, preferred.wrapping_add(1), Relaxed, Relaxed);
            if !is_transient || Instant::now() > give_up_at {
                let cause = if tpud_api::is_broken_connection(&status) {
                    tpud_api::root_cause(&status).to_string()
                } else {
                    status.message().to_owned()
                };
                let code = if is_transient { Code::Unavailable } else { status.code() };
                return Err(Status::new(code, format!("etcd at {url}: {cause}")));
            }
            sleep(Duration::from_millis(20)).await;
        }
    }
}
