//! What a client shows to a daemon that has credentials.

use std::{fs, io, path::Path};

use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::Interceptor,
    transport::{self, Certificate, ClientTlsConfig},
};

use super::ConnectError;
use crate::credentials::{AUTHORITY, CLIENT_CERTIFICATE, CLIENT_KEY, TOKEN};

/// The authority that signed the daemon's certificate, with a client certificate, a token or both.
#[derive(Clone)]
pub struct Identity {
    pub(super) tls: ClientTlsConfig,
    pub(super) bearer: Bearer,
}

impl Identity {
    pub(crate) fn into_tls(self) -> ClientTlsConfig {
        self.tls
    }
    /// Reads a folder that `tpud credentials` made for a user: `ca.pem`, and `client.pem` with `client.key` or `token`.
    pub fn load(folder: &Path) -> Result<Self, ConnectError> {
        let unreadable = |name: &str, source| ConnectError::Identity { path: folder.join(name), source };
        let required = |name: &str| fs::read_to_string(folder.join(name)).map_err(|source| unreadable(name, source));
        let optional = |name: &str| folder.join(name).exists().then(|| required(name)).transpose();

        let mut tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(required(AUTHORITY)?));
        if let Some(certificate) = optional(CLIENT_CERTIFICATE)? {
            tls = tls.identity(transport::Identity::from_pem(certificate, required(CLIENT_KEY)?));
        }
        let header =
            optional(TOKEN)?.map(|token| format!("Bearer {}", token.trim()).parse::<AsciiMetadataValue>()).transpose();
        let mut header = header.map_err(|cause| unreadable(TOKEN, io::Error::other(cause)))?;
        header.iter_mut().for_each(|header| header.set_sensitive(true));
        Ok(Self { tls, bearer: Bearer(header) })
    }
}

/// Adds the token, if there is one, to each call.
#[derive(Clone, Default)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}
