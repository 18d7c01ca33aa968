//! Asks one port for its figures. Anything may be listening there, so the answer's size and time are bounded.

use std::{
    net::{Ipv4Addr, Shutdown},
    time::Duration,
};

use http::uri::PathAndQuery;
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, time::timeout};
use tonic::{
    Request,
    client::Grpc,
    transport::{Channel, Endpoint},
};
use tpud_api::Codec;

use super::wire::{self, MetricRequest, MetricResponse};
use crate::{
    blocking,
    host::tcp_peer::{self, Ends, TcpPeer},
};

const PATIENCE: Duration = Duration::from_secs(1);
const LARGEST_REPLY_BYTES: usize = 64 << 10;

/// Each has a row for each device or chip, or none if it is not known.
#[derive(Default)]
pub struct Rows {
    pub memory_used: Vec<f64>,
    pub memory_total: Vec<f64>,
    pub duty_cycle: Vec<f64>,
}

/// With the user who has answered.
pub async fn ask(port: u16) -> Option<(u32, Rows)> {
    let stream =
        timeout(PATIENCE, TcpStream::connect((Ipv4Addr::LOCALHOST, port))).await.ok()?.ok()?.into_std().ok()?;
    let ends = Ends { ours: stream.local_addr().ok()?, theirs: stream.peer_addr().ok()? };
    let mut copy = Some(TokioIo::new(TcpStream::from_std(stream.try_clone().ok()?).ok()?));
    let connector = tower::service_fn(move |_| std::future::ready(copy.take().ok_or("the connection has broken")));
    let conversation = async {
        let channel = Endpoint::from_static("http://localhost").connect_with_connector(connector).await.ok()?;
        let (memory_used, memory_total, duty_cycle) = tokio::join!(
            rows(&channel, wire::MEMORY_USED),
            rows(&channel, wire::MEMORY_TOTAL),
            rows(&channel, wire::DUTY_CYCLE)
        );
        // Only now is it sure to have accepted the connection, which until then is nobody's.
        let TcpPeer::User(uid) = blocking::within(PATIENCE, move || tcp_peer::find(ends)).await? else { return None };
        Some((uid, Rows { memory_used, memory_total, duty_cycle }))
    };
    let answer = timeout(PATIENCE, conversation).await;
    // This ends the connection's task, whatever the other side does. It fails only if that has closed already.
    let _ = stream.shutdown(Shutdown::Both);
    answer.ok()?
}

async fn rows(channel: &Channel, name: &str) -> Vec<f64> {
    let mut client = Grpc::new(channel.clone()).max_decoding_message_size(LARGEST_REPLY_BYTES);
    let request = Request::new(MetricRequest { metric_name: name.to_owned(), skip_node_aggregation: true });
    let ask = async {
        client.ready().await.ok()?;
        let path = PathAndQuery::from_static(wire::GET_RUNTIME_METRIC);
        // A unary call would read on for as long as more messages came.
        let mut replies = client.server_streaming(request, path, Codec::default()).await.ok()?.into_inner();
        let reply: MetricResponse = replies.message().await.ok()??;
        let value = |wire::Row { gauge }| gauge.as_double.or(gauge.as_int.map(|it| it as f64));
        reply
            .metric
            .metrics
            .into_iter()
            .map(|row| value(row).filter(|it| it.is_finite() && *it >= 0.0))
            .collect::<Option<Vec<_>>>()
    };
    ask.await.unwrap_or_default()
}
