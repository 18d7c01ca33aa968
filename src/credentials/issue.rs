//! Makes a working set of credentials, or adds to one.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::{self as unix_fs, DirBuilderExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, ensure};
use itertools::Itertools;
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use toml_edit::{DocumentMut, Table, value};
use tpud_api::{
    files::{CLIENT_CERTIFICATE, CLIENT_KEY, TOKEN},
    secret,
};

use super::*;

#[derive(Clone, Debug)]
pub struct NewUser {
    pub name: String,
    /// `None` leaves a known user's role as it is, and makes a new one a user.
    pub role: Option<Role>,
}

pub struct Handout {
    pub role: Role,
    /// `None` if the user keeps the one that they have.
    pub folder: Option<PathBuf>,
}

impl FromStr for NewUser {
    type Err = String;

    /// `alice`, or `alice:admin`.
    fn from_str(written: &str) -> Result<Self, String> {
        let (name, role) = written.split_once([':', '=']).map_or((written, None), |(name, role)| (name, Some(role)));
        let name = name.trim();
        // It becomes a folder's name, and X.509 allows a common name 64 characters.
        let is_plain = name.chars().all(|c| c.is_alphanumeric() || "._-@".contains(c));
        if !is_plain || name.len() > 64 || !name.starts_with(|c: char| c.is_alphanumeric() || c == '_') {
            return Err("a name is up to 64 letters, digits and ._-@, and starts with a letter or digit".to_owned());
        }
        Ok(Self { name: name.to_owned(), role: role.map(str::parse).transpose()? })
    }
}

/// The certificate authority of a folder.
struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    /// Makes the folder and the authority, if they are not there.
    fn of(folder: &Path, name: &str) -> anyhow::Result<Self> {
        private_folder(folder)?;
        if !fs::exists(folder.join(AUTHORITY))? {
            let mut params = named(name, Vec::new())?;
            let key = KeyPair::generate()?;
            params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
            write(folder, AUTHORITY_KEY, &key.serialize_pem())?;
            write(folder, AUTHORITY, &params.self_signed(&key)?.pem())?;
        }
        let certificate = read(folder, AUTHORITY)?;
        let issuer = Issuer::from_ca_cert_pem(&certificate, KeyPair::from_pem(&read(folder, AUTHORITY_KEY)?)?)?;
        Ok(Self { certificate, issuer })
    }

    fn sign(
        &self,
        mut params: CertificateParams,
        purposes: &[ExtendedKeyUsagePurpose],
    ) -> anyhow::Result<(Certificate, KeyPair)> {
        let key = KeyPair::generate()?;
        params.extended_key_usages = purposes.into();
        params.use_authority_key_identifier_extension = true;
        Ok((params.signed_by(&key, &self.issuer)?, key))
    }

    /// The certificate is good for `hosts`, and for this host.
    fn issue_server(
        &self,
        folder: &Path,
        name: &str,
        hosts: &[String],
        purposes: &[ExtendedKeyUsagePurpose],
    ) -> anyhow::Result<()> {
        let own_name = nix::unistd::gethostname()?.to_string_lossy().into_owned();
        let names =
            ["localhost", "127.0.0.1", "::1", &own_name].into_iter().chain(hosts.iter().map(|host| host.trim()));
        let names = names.unique().map(str::to_owned).collect_vec();
        for name in hosts {
            let is_valid =
                tokio_rustls::rustls::pki_types::ServerName::try_from(name.trim().trim_start_matches("*.")).is_ok();
            ensure!(is_valid, "{} is not a host name or an IP address; leave out any port", text::quoted(name));
        }
        let (certificate, key) = self.sign(named(name, names)?, purposes)?;
        write(folder, SERVER_KEY, &key.serialize_pem())?;
        write(folder, SERVER_CERTIFICATE, &certificate.pem())
    }

    fn issue_client(&self, handout: &Path, name: &str) -> anyhow::Result<Certificate> {
        let (certificate, key) = self.sign(named(name, Vec::new())?, &[ExtendedKeyUsagePurpose::ClientAuth])?;
        private_folder(handout)?;
        write(handout, AUTHORITY, &self.certificate)?;
        write(handout, CLIENT_CERTIFICATE, &certificate.pem())?;
        write(handout, CLIENT_KEY, &key.serialize_pem())?;
        Ok(certificate)
    }
}

/// Returns the folder for etcd's members, and the one for the daemons. They have an authority of their own, since etcd
/// would take any user's certificate from the other.
pub fn issue_for_etcd(folder: &Path, members: &[String]) -> anyhow::Result<[PathBuf; 2]> {
    use ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
    let folder = folder.join("etcd");
    let authority = Authority::of(&folder, "tpud etcd authority")?;
    let for_members = folder.join("server");
    let for_daemons = folder.join("client");
    private_folder(&for_members)?;
    // A member is also its peers' client.
    authority.issue_server(&for_members, "etcd", members, &[ServerAuth, ClientAuth])?;
    write(&for_members, AUTHORITY, &authority.certificate)?;
    if !fs::exists(for_daemons.join(CLIENT_KEY))? {
        authority.issue_client(&for_daemons, "tpud")?;
    }
    Ok([for_members, for_daemons])
}

/// Makes whatever the folder lacks. Naming `hosts` replaces the server's certificate. Known users keep their tokens
/// and certificates unless told to `replace` them.
pub fn issue(folder: &Path, hosts: &[String], users: &[NewUser], replace: bool) -> anyhow::Result<Vec<Handout>> {
    let authority = Authority::of(folder, "tpud authority")?;
    if !hosts.is_empty() || !fs::exists(folder.join(SERVER_CERTIFICATE))? {
        authority.issue_server(folder, "tpud", hosts, &[ExtendedKeyUsagePurpose::ServerAuth])?;
    }

    let mut listing: DocumentMut =
        if fs::exists(folder.join(USERS))? { read(folder, USERS)?.parse()? } else { DocumentMut::new() };
    let mut handouts = Vec::new();
    for NewUser { name, role } in users {
        let known: Option<Role> = listing.get(name).and_then(|user| user.get("role")?.as_str()?.parse().ok());
        let role = role.or(known).unwrap_or(Role::User);
        if known.is_some() && !replace {
            listing[name]["role"] = value(role.name());
            handouts.push(Handout { role, folder: None });
            continue;
        }
        let token = secret::generate();
        let handout = folder.join("users").join(name);
        let certificate = authority.issue_client(&handout, name)?;
        write(&handout, TOKEN, &token)?;
        let entry = [
            ("role", role.name().to_owned()),
            ("token_sha256", Digest::of(token.as_bytes()).hex()),
            ("certificate_sha256", Digest::of(certificate.der()).hex()),
        ];
        listing[name] = entry.into_iter().map(|(key, text)| (key, value(text))).collect::<Table>().into();
        handouts.push(Handout { role, folder: Some(handout) });
    }
    write(folder, USERS, &listing.to_string())?;
    Ok(handouts)
}

fn named(common_name: &str, hosts: Vec<String>) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    Ok(params)
}

fn private_folder(path: &Path) -> anyhow::Result<()> {
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .with_context(|| format!("cannot create {}", path.display()))
}

/// Replaces a file whole. It goes to its folder's owner, so that root can add users for a daemon that is not root.
fn write(folder: &Path, name: &str, text: &str) -> anyhow::Result<()> {
    let (path, draft) = (folder.join(name), folder.join(format!(".{name}.{}", secret::generate())));
    let replace = || {
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        unix_fs::fchown(&file, Some(folder.metadata()?.uid()), None)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(&draft, &path)?;
        File::open(folder)?.sync_all()
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}
