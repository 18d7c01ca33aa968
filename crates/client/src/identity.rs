//! What a client shows to a daemon that has credentials.

use std::{io, path::Path};

use tonic::{
    metadata::{AsciiMetadataValue, errors::InvalidMetadataValue},
    transport::{self, Certificate, ClientTlsConfig},
};
use tpud_api::files::{AUTHORITY, CLIENT_CERTIFICATE, CLIENT_KEY, TOKEN, read_text};

use crate::ConnectError;

/// The authority that signed the daemon's certificate, with a client certificate, a token or both.
#[derive(Clone)]
pub struct Identity {
    tls: ClientTlsConfig,
    pub(crate) authorization: Option<AsciiMetadataValue>,
}

impl Identity {
    /// Reads a folder that `tpud credentials` made for a user: `ca.pem`, and `client.pem` with `client.key` or `token`.
    pub fn load(folder: &Path) -> Result<Self, ConnectError> {
        let unreadable = |name: &str, source| ConnectError::Identity { path: folder.join(name), source };
        let required = |name: &str| read_text(&folder.join(name)).map_err(|source| unreadable(name, source));
        let optional = |name: &str| folder.join(name).exists().then(|| required(name)).transpose();

        let authority = required(AUTHORITY)?;
        let certificate = match optional(CLIENT_CERTIFICATE)? {
            Some(certificate) => Some((certificate, required(CLIENT_KEY)?)),
            None => None,
        };
        Self::new(&authority, certificate, optional(TOKEN)?).map_err(|cause| unreadable(TOKEN, io::Error::other(cause)))
    }

    /// From PEM texts: the authority's certificate, and the client's with its key. Only the token can be refused.
    pub fn new(
        authority: &str,
        client: Option<(String, String)>,
        token: Option<String>,
    ) -> Result<Self, InvalidMetadataValue> {
        let mut tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authority));
        if let Some((certificate, key)) = client {
            tls = tls.identity(transport::Identity::from_pem(certificate, key));
        }
        let mut authorization =
            token.map(|token| format!("Bearer {}", token.trim()).parse::<AsciiMetadataValue>()).transpose()?;
        if let Some(header) = &mut authorization {
            header.set_sensitive(true);
        }
        Ok(Self { tls, authorization })
    }

    /// The certificates alone, for a channel of one's own.
    pub fn tls(&self) -> ClientTlsConfig {
        self.tls.clone()
    }
}
