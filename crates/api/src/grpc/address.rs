//! Where a daemon is.

use std::{
    fmt,
    net::Ipv6Addr,
    path::{Path, PathBuf},
    str::FromStr,
};

use http::uri::Authority;

pub const DEFAULT_PORT: u16 = 8460;
/// The daemon's Unix socket if it may create that, and otherwise [`SHARED_SOCKET`].
pub const SYSTEM_SOCKET: &str = "/run/tpud/tpud.sock";
/// In Linux's abstract namespace, where any user's daemon can listen and every user's client can look.
pub const SHARED_SOCKET: &str = "@tpud";

pub fn is_default_socket(name: &Path) -> bool {
    [SYSTEM_SOCKET, SHARED_SOCKET].map(Path::new).contains(&name)
}

/// A socket's name as the kernel takes it: there a leading NUL, and not `@`, marks the abstract namespace.
pub fn socket_address(name: &Path) -> PathBuf {
    match name.to_str().and_then(|name| name.strip_prefix('@')) {
        Some(abstract_name) => format!("\0{abstract_name}").into(),
        None => name.to_owned(),
    }
}

/// Read from `host:port`, `host`, `unix:PATH` or `unix:@NAME`.
#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Unix(PathBuf),
    Tcp(Authority),
}

impl Address {
    /// Where a daemon on this host may be, best first: a Unix socket tells it who we are.
    pub fn local() -> [Self; 3] {
        [Self::Unix(SYSTEM_SOCKET.into()), Self::Unix(SHARED_SOCKET.into()), Self::loopback()]
    }

    pub fn loopback() -> Self {
        Self::Tcp(format!("127.0.0.1:{DEFAULT_PORT}").parse().expect("a valid address"))
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        let written = written.trim();
        let (scheme, rest) = written.split_once(':').unwrap_or_default();
        let host_and_port = match scheme.to_lowercase().as_str() {
            "unix" if !rest.is_empty() => return Ok(Self::Unix(rest.strip_prefix("//").unwrap_or(rest).into())),
            _ if written.starts_with(['/', '.', '@']) => return Ok(Self::Unix(written.into())),
            "http" | "https" | "grpc" if rest.starts_with("//") => rest.trim_matches('/').to_owned(),
            _ if written.parse::<Ipv6Addr>().is_ok() => format!("[{written}]"),
            _ => written.to_owned(),
        };
        let with_port = |authority: Authority| match authority.port_u16() {
            None => format!("{authority}:{DEFAULT_PORT}").parse().ok(),
            Some(_) => Some(authority),
        };
        let authority = host_and_port.parse().ok().and_then(with_port).filter(|it: &Authority| !it.host().is_empty());
        authority.map(Self::Tcp).ok_or_else(|| format!("{written:?} is not an address; write HOST:PORT or unix:PATH"))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::Tcp(authority) => authority.fmt(f),
        }
    }
}
