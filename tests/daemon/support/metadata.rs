//! A stand-in for a GCE machine's metadata server.

use std::{collections::HashMap, sync::Arc};

use http::{Response, StatusCode};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{net::TcpListener, sync::watch};

pub struct MetadataMock {
    pub address: String,
    /// The attributes that have been asked for.
    pub asked: Arc<Mutex<Vec<String>>>,
    /// By path.
    values: watch::Sender<HashMap<String, String>>,
}

impl MetadataMock {
    pub async fn start(attributes: &[(&str, &str)]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let this = Self { address, asked: Arc::default(), values: watch::Sender::default() };
        for (name, value) in attributes {
            this.set(&format!("attributes/{name}"), value);
        }
        let (asked, values) = (this.asked.clone(), this.values.clone());
        let answer = move |request: http::Request<_>| {
            let path = request.uri().path().to_owned();
            let query = request.uri().query().unwrap_or_default().to_owned();
            if path.contains("/attributes/") {
                asked.lock().push(path.clone());
            }
            let is_flavoured = request.headers().get("metadata-flavor").is_some_and(|value| value == "Google");
            let mut values = values.subscribe();
            async move {
                let etag = |value: &String| format!("{:08x}", crc32fast::hash(value.as_bytes()));
                let is_news = |all: &HashMap<_, _>| {
                    all.get(&path).is_none_or(|it| !query.ends_with(&format!("last_etag={}", etag(it))))
                };
                match values.wait_for(is_news).await.ok().and_then(|all| all.get(&path).cloned()) {
                    _ if !is_flavoured => Response::builder().status(StatusCode::FORBIDDEN).body(String::new()),
                    Some(value) => Response::builder().header("ETag", etag(&value)).body(value),
                    None => Response::builder().status(StatusCode::NOT_FOUND).body("not found".to_owned()),
                }
            }
        };
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(answer.clone())));
            }
        });
        this
    }

    /// `key` is below `instance/`.
    pub fn set(&self, key: &str, value: &str) {
        self.values.send_modify(|all| _ = all.insert(format!("/computeMetadata/v1/instance/{key}"), value.to_owned()));
    }
}
