//! Where a daemon is.

use std::{fmt, net::Ipv6Addr, path::PathBuf, str::FromStr};

use http::uri::Authority;

use crate::{api, text};

/// Read from `host:port`, `host`, `unix:PATH` or `unix:@NAME`.
#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Unix(PathBuf),
    Tcp(Authority),
}

impl Address {
    /// Where a daemon on this host may be, best first: a Unix socket tells it who we are.
    pub fn local() -> [Self; 3] {
        let loopback = format!("127.0.0.1:{}", api::DEFAULT_PORT).parse().expect("a valid address");
        [Self::Unix(api::SYSTEM_SOCKET.into()), Self::Unix(api::SHARED_SOCKET.into()), Self::Tcp(loopback)]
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
            None => format!("{authority}:{}", api::DEFAULT_PORT).parse().ok(),
            Some(_) => Some(authority),
        };
        let authority = host_and_port.parse().ok().and_then(with_port).filter(|it: &Authority| !it.host().is_empty());
        authority
            .map(Self::Tcp)
            .ok_or_else(|| format!("{} is not an address; write HOST:PORT or unix:PATH", text::quoted(written)))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_read_as_people_write_them() {
        for (written, meant) in [
            (" tpu-1:9000\r", "tpu-1:9000"),
            ("tpu-1", "tpu-1:8460"),
            ("HTTPS://tpu-1:9000/", "tpu-1:9000"),
            ("::1", "[::1]:8460"),
            ("unix:///run/a.sock", "unix:/run/a.sock"),
            ("UNIX:@tpud", "unix:@tpud"),
            ("./a.sock", "unix:./a.sock"),
        ] {
            assert_eq!(written.parse::<Address>().unwrap().to_string(), meant);
        }
        for written in ["", ":8460", "a b", "tpu-1:99999", "tpu-1:port"] {
            assert!(written.parse::<Address>().is_err(), "{written:?}");
        }
    }
}
