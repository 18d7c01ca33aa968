//! The HTTP endpoint that Prometheus scrapes.

use std::{sync::Arc, time::Duration};

use http::{Response, StatusCode, header::CONTENT_TYPE};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{connection::accept, limits::Quota};
use crate::{coordinator::Coordinator, metrics::Metrics};

const MOST_AT_ONCE: usize = 64;
const DEADLINE: Duration = Duration::from_secs(10);

pub async fn serve(listener: TcpListener, metrics: Arc<Metrics>, coordinator: Coordinator, stop: CancellationToken) {
    let scrapes = Quota::new(MOST_AT_ONCE);
    while let Some((stream, _)) = accept(&stop, || listener.accept()).await {
        let Some(permit) = scrapes.take(&"".into(), 1) else { continue };
        let (metrics, coordinator) = (metrics.clone(), coordinator.clone());
        let service = service_fn(move |request| {
            let response = match (request.uri().path() == "/metrics").then(|| metrics.render(&coordinator.snapshot())) {
                Some(Ok(text)) => Response::builder()
                    .header(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")
                    .body(text),
                _ => Response::builder().status(StatusCode::NOT_FOUND).body("metrics are at /metrics\n".to_owned()),
            };
            std::future::ready(response)
        });
        tokio::spawn(async move {
            // A scrape that fails is Prometheus's to report.
            let _ = timeout(
                DEADLINE,
                http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service),
            )
            .await;
            drop(permit);
        });
    }
}
