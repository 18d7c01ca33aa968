//! GCE's instance metadata.

use std::{
    env, fs,
    path::Path,
    time::{Duration, Instant},
};

/// For all requests together. The server is local to the machine, and answers in milliseconds if at all.
const DEADLINE: Duration = Duration::from_secs(2);

/// How long the server may hold a request for a change. Google's own agent asks for as much.
const LONG_POLL: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Metadata {
    instance_url: String,
    give_up_at: Instant,
}

impl Metadata {
    /// `None` off GCE, where the server's name could lead anywhere, and where the environment forbids asking.
    pub fn if_allowed(sysroot: &Path) -> Option<Self> {
        let variable = |name| env::var(name).ok().map(|value| value.trim().to_lowercase()).filter(|it| !it.is_empty());
        let is_skipped = variable("TPU_SKIP_MDS_QUERY").is_some_and(|value| value != "0" && value != "false");
        let product = fs::read_to_string(sysroot.join("sys/class/dmi/id/product_name")).ok()?;
        let host = variable("GCE_METADATA_IP").unwrap_or_else(|| "metadata.google.internal".to_owned());
        (product.starts_with("Google") && !is_skipped).then(|| Self {
            instance_url: format!("http://{host}/computeMetadata/v1/instance"),
            give_up_at: Instant::now() + DEADLINE,
        })
    }

    /// Blocks. `None` if there is no such attribute, or no answer.
    pub fn attribute(&self, name: &str) -> Option<String> {
        let left = self.give_up_at.checked_duration_since(Instant::now())?;
        match self.get(&format!("attributes/{name}"), left).and_then(|mut it| it.body_mut().read_to_string()) {
            Ok(value) => Some(value),
            Err(ureq::Error::StatusCode(404)) => None,
            Err(error) => {
                tracing::warn!(name, %error, "cannot read instance metadata");
                None
            }
        }
    }

    /// Blocks until a key's value no longer has this `etag`, or for a minute. `key` ends in `?` or `&`. A key that is
    /// not there is empty.
    pub fn next_value(&self, key: &str, etag: &mut String) -> Option<String> {
        let path = format!("{key}wait_for_change=true&timeout_sec={}&last_etag={etag}", LONG_POLL.as_secs());
        let mut response = match self.get(&path, LONG_POLL + Duration::from_secs(10)) {
            Err(ureq::Error::StatusCode(404)) => return Some(String::new()),
            answer => answer.ok()?,
        };
        let value = response.body_mut().read_to_string().ok()?;
        let given = response.headers().get(http::header::ETAG).and_then(|it| it.to_str().ok());
        *etag = given.unwrap_or("0").chars().filter(char::is_ascii_alphanumeric).collect();
        Some(value)
    }

    fn get(&self, path: &str, deadline: Duration) -> Result<http::Response<ureq::Body>, ureq::Error> {
        let request = ureq::get(format!("{}/{path}", self.instance_url)).header("Metadata-Flavor", "Google");
        request.config().proxy(None).max_redirects(0).timeout_global(Some(deadline)).build().call()
    }
}
