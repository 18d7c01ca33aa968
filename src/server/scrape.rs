//! The HTTP endpoint that Prometheus scrapes.

use std::sync::Arc;

use http::{Response, StatusCode, header::CONTENT_TYPE};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use super::connection::serve_briefly;
use crate::{coordinator::Coordinator, metrics::Metrics};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Gives the coordinator whose leases are to be counted. In a slice, only the leader's has any.
pub type Leader = Arc<dyn Fn() -> Coordinator + Send + Sync>;

pub async fn serve(listener: Arc<TcpListener>, metrics: Arc<Metrics>, leader: Leader, stop: CancellationToken) {
    let respond = move |request: http::Request<_>| {
        let response = if request.uri().path() == "/metrics"
            && let Ok(text) = metrics.render(&leader().snapshot())
        {
            Response::builder().header(CONTENT_TYPE, OPEN_METRICS).body(text)
        } else {
            Response::builder().status(StatusCode::NOT_FOUND).body("metrics are at /metrics\n".to_owned())
        };
        std::future::ready(response)
    };
    let answer = |stream| {
        http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service_fn(respond.clone()))
    };
    serve_briefly(&listener, &stop, answer).await;
}
