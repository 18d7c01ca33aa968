//! The folder of credentials that lets the daemon listen beyond loopback, and the folder that each user takes away.

mod issue;

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    path::Path,
    sync::Arc,
};

use anyhow::{Context, bail};
pub use issue::{Handout, NewUser, issue, issue_for_etcd};
use serde::Deserialize;
use tokio_rustls::rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tpud_api::files::{AUTHORITY, read_text};
use tpud_core::{text, text::LONGEST_NAME};

const AUTHORITY_KEY: &str = "ca.key";
const SERVER_CERTIFICATE: &str = "server.pem";
const SERVER_KEY: &str = "server.key";
const USERS: &str = "users.toml";

/// Each may do all that the one before may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum, serde_with::DeserializeFromStr)]
pub enum Role {
    Reader,
    User,
    Admin,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Reader => "reader",
            Self::User => "user",
            Self::Admin => "admin",
        }
    }
}

impl std::str::FromStr for Role {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        clap::ValueEnum::from_str(written.trim(), true)
            .map_err(|_| format!("{} is not a role; write reader, user or admin", text::quoted(written)))
    }
}

/// A SHA-256 digest.
#[derive(Clone, Copy, PartialEq, Eq, Hash, serde_with::DeserializeFromStr)]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        let mut digest = [0; 32];
        digest.copy_from_slice(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes).as_ref());
        Self(digest)
    }

    /// Short enough to store with each rank.
    pub fn prefix(self) -> u64 {
        u64::from_be_bytes(*self.0.first_chunk().expect("it has 32 bytes"))
    }

    pub fn hex(self) -> String {
        base16ct::lower::encode_string(&self.0)
    }
}

impl std::str::FromStr for Digest {
    type Err = &'static str;

    /// Also as OpenSSL prints one: upper case, with colons.
    fn from_str(written: &str) -> Result<Self, Self::Err> {
        let bytes = base16ct::mixed::decode_vec(written.trim().replace(':', "")).ok();
        bytes.and_then(|bytes| bytes.try_into().ok()).map(Self).ok_or("a SHA-256 digest is 64 hexadecimal digits")
    }
}

/// What a caller has presented.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Proof {
    Token(Digest),
    /// One that the authority has signed.
    Certificate {
        common_name: Arc<str>,
        digest: Digest,
    },
}

impl Proof {
    pub fn of_certificate(der: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
        let common_name = certificate.subject().iter_common_name().next()?.as_str().ok()?.into();
        Some(Self::Certificate { common_name, digest: Digest::of(der) })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct User {
    role: Role,
    token_sha256: Option<Digest>,
    /// If set, no other certificate with this user's name will do.
    certificate_sha256: Option<Digest>,
}

pub struct Credentials {
    pub tls: Arc<ServerConfig>,
    users: BTreeMap<Arc<str>, User>,
    names_by_token: HashMap<Digest, Arc<str>>,
}

impl Credentials {
    pub fn load(folder: &Path) -> anyhow::Result<Self> {
        let path = folder.join(USERS);
        let users: BTreeMap<Arc<str>, User> = crate::toml_file::read(&path)?;
        let mut names_by_token = HashMap::new();
        for (name, user) in &users {
            text::check("a user's name", name, LONGEST_NAME).with_context(|| path.display().to_string())?;
            if let Some(other) = user.token_sha256.and_then(|token| names_by_token.insert(token, name.clone())) {
                bail!("{}: {other} and {name} have the same token", path.display());
            }
        }
        Ok(Self { tls: Arc::new(tls(folder)?), users, names_by_token })
    }

    pub fn identify(&self, proof: &Proof) -> Option<(Arc<str>, Role)> {
        let (name, user) = match proof {
            Proof::Token(digest) => self.users.get_key_value(self.names_by_token.get(digest)?)?,
            Proof::Certificate { common_name, digest } => (self.users.get_key_value(common_name))
                .filter(|(_, user)| user.certificate_sha256.is_none_or(|pinned| pinned == *digest))?,
        };
        Some((name.clone(), user.role))
    }
}

fn read(folder: &Path, name: &str) -> anyhow::Result<String> {
    let path = folder.join(name);
    read_text(&path).with_context(|| format!("cannot read {}", path.display()))
}

fn tls(folder: &Path) -> anyhow::Result<ServerConfig> {
    let unreadable = |name: &str| format!("cannot read {}", folder.join(name).display());
    let certificates = |name: &str| {
        let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(read(folder, name)?.as_bytes()).collect();
        found.with_context(|| unreadable(name))
    };
    let provider = Arc::new(tokio_rustls::rustls::crypto::aws_lc_rs::default_provider());
    // Without an authority there are only tokens.
    let verifier = if fs::exists(folder.join(AUTHORITY))? {
        let mut roots = RootCertStore::empty();
        for root in certificates(AUTHORITY)? {
            roots.add(root).with_context(|| unreadable(AUTHORITY))?;
        }
        WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
            .allow_unauthenticated()
            .build()
            .with_context(|| unreadable(AUTHORITY))?
    } else {
        WebPkiClientVerifier::no_client_auth()
    };
    let key =
        PrivateKeyDer::from_pem_slice(read(folder, SERVER_KEY)?.as_bytes()).with_context(|| unreadable(SERVER_KEY))?;
    let mut config = (ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier))
    .with_single_cert(certificates(SERVER_CERTIFICATE)?, key)
    .with_context(|| format!("{SERVER_CERTIFICATE} and {SERVER_KEY} in {} are not a pair", folder.display()))?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(config)
}
