//! The certificate that a slice's daemons show each other.
//!
//! It is kept in etcd, so it needs no setting up. Whoever can read it there could rewrite the leases in any case.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use rcgen::{BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair};
use serde::{Deserialize, Serialize};
use tokio_rustls::rustls::{
    RootCertStore, ServerConfig,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

const NAME: &str = "tpud-peer";
/// How often daemons ping each other, and how long they wait for the answer.
pub const KEEPALIVE: Duration = Duration::from_millis(1500);

/// In PEM. The authority's own key is thrown away.
#[derive(Clone, Serialize, Deserialize)]
pub struct Keys {
    authority: String,
    certificate: String,
    key: String,
}

impl Keys {
    pub fn generate() -> anyhow::Result<Self> {
        let authority_key = KeyPair::generate()?;
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.distinguished_name.push(DnType::CommonName, "tpud slice");
        let key = KeyPair::generate()?;
        let mut peer = CertificateParams::new([NAME.to_owned()])?;
        peer.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        Ok(Self {
            authority: authority.self_signed(&authority_key)?.pem(),
            certificate: peer.signed_by(&key, &Issuer::new(authority, authority_key))?.pem(),
            key: key.serialize_pem(),
        })
    }

    pub fn server(&self) -> anyhow::Result<Arc<ServerConfig>> {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(self.authority.as_bytes())?)?;
        let chain = vec![CertificateDer::from_pem_slice(self.certificate.as_bytes())?];
        let provider = Arc::new(aws_lc_rs::default_provider());
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?;
        let mut config = (ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?)
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, PrivateKeyDer::from_pem_slice(self.key.as_bytes())?)?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(Arc::new(config))
    }

    pub fn endpoint(&self, address: SocketAddr) -> Result<Endpoint, tonic::transport::Error> {
        let tls = (ClientTlsConfig::new().domain_name(NAME).timeout(KEEPALIVE))
            .ca_certificate(Certificate::from_pem(&self.authority))
            .identity(Identity::from_pem(&self.certificate, &self.key));
        Ok((Endpoint::from_shared(format!("https://{address}"))?.tls_config(tls)?)
            .connect_timeout(KEEPALIVE)
            .http2_keep_alive_interval(KEEPALIVE)
            .keep_alive_timeout(KEEPALIVE)
            // A stream that a user does not read must not hold up their others.
            .initial_stream_window_size(256 << 10)
            .initial_connection_window_size(i32::MAX as u32))
    }
}
