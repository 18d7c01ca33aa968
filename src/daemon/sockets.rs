//! Binds the sockets that the settings ask for.

use std::{io, net::SocketAddr, path::PathBuf};

use anyhow::ensure;
use tokio::net::TcpListener;

use super::Config;
use crate::{
    api,
    server::listen::{self, UnixSocket},
};

pub struct Sockets {
    pub unix: UnixSocket,
    pub tcp: Option<TcpListener>,
    pub metrics: Option<TcpListener>,
    tls: bool,
}

/// Where the daemon turned out to listen.
pub struct Addresses {
    pub socket: PathBuf,
    pub tcp: Option<SocketAddr>,
    pub tls: bool,
    pub metrics: Option<SocketAddr>,
}

impl Sockets {
    pub fn bind(config: &Config) -> anyhow::Result<Self> {
        let address = |written: Option<&str>| {
            written.filter(|written| !written.trim().eq_ignore_ascii_case("off")).map(listen::resolve).transpose()
        };
        let tcp = address(Some(config.listen.as_deref().unwrap_or(&api::DEFAULT_PORT.to_string())))?;
        let tls = config.credentials.is_some();
        if let Some(tcp) = tcp {
            ensure!(
                tls || tcp.ip().to_canonical().is_loopback(),
                "listening on {tcp} would let anyone on the network take chips. Make credentials with \
                 `tpud credentials DIR` and give --credentials DIR, or listen on 127.0.0.1"
            );
        }
        Ok(Self {
            tcp: tcp.map(|address| listen::tcp(address, "--listen")).transpose()?,
            metrics: (address(config.metrics_listen.as_deref())?)
                .map(|address| listen::tcp(address, "--metrics-listen"))
                .transpose()?,
            unix: UnixSocket::bind(&config.socket.clone().unwrap_or_else(UnixSocket::default_name))?,
            tls,
        })
    }

    pub fn addresses(&self) -> io::Result<Addresses> {
        let local = |listener: &Option<TcpListener>| listener.as_ref().map(TcpListener::local_addr).transpose();
        Ok(Addresses {
            socket: self.unix.name.clone(),
            tcp: local(&self.tcp)?,
            tls: self.tls,
            metrics: local(&self.metrics)?,
        })
    }
}
