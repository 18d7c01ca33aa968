//! GCE's instance metadata.

use std::{
    env, fs,
    path::Path,
    time::{Duration, Instant},
};

/// For all requests together. The server is local to the machine, and answers in milliseconds if at all.
const DEADLINE: Duration = Duration::from_secs(2);

pub struct Metadata {
    attributes_url: String,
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
            attributes_url: format!("http://{host}/computeMetadata/v1/instance/attributes"),
            give_up_at: Instant::now() + DEADLINE,
        })
    }

    /// Blocks. `None` if there is no such attribute, or no answer.
    pub fn attribute(&self, name: &str) -> Option<String> {
        let left = self.give_up_at.checked_duration_since(Instant::now())?;
        let request = ureq::get(format!("{}/{name}", self.attributes_url)).header("Metadata-Flavor", "Google");
        let request = request.config().proxy(None).max_redirects(0).timeout_global(Some(left)).build();
        match request.call().and_then(|mut response| response.body_mut().read_to_string()) {
            Ok(value) => Some(value),
            Err(ureq::Error::StatusCode(404)) => None,
            Err(error) => {
                tracing::warn!(name, %error, "cannot read instance metadata");
                None
            }
        }
    }
}
