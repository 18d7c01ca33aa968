//! Health checks alone, without TLS, for probes that can do no better, such as Kubernetes's.

use std::sync::Arc;

use hyper::server::conn::http2;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic_health::{
    pb::health_server::HealthServer,
    server::{HealthReporter, HealthService},
};

use super::{connection::serve_briefly, limits::LARGEST_REQUEST_BYTES};

pub async fn serve(listener: Arc<TcpListener>, health: HealthReporter, stop: CancellationToken) {
    let service = HealthServer::new(HealthService::from_health_reporter(health));
    let routes = Routes::new(service.max_decoding_message_size(LARGEST_REQUEST_BYTES));
    let mut server = http2::Builder::new(TokioExecutor::new());
    server.max_concurrent_streams(8);
    let answer = |stream| server.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes.clone()));
    serve_briefly(&listener, &stop, answer).await;
}
