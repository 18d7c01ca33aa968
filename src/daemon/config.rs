//! The settings of `tpud serve`. A flag overrides its variable, which overrides the config file.

use std::{
    env,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use anyhow::{Context, ensure};
use clap::builder::FalseyValueParser;
use serde::Deserialize;
use serde_with::{OneOrMany, serde_as};
use tpud_client::Identity;
use tpud_core::{
    lease::Policy,
    topology::{Shape, Slice},
};

use crate::{
    backend::{Abi, LibrarySource, PluginOption},
    cluster, discovery,
    driver::Confinement,
    etcd::Etcd,
    log::LogFormat,
    platform::search,
    server::Limits,
    span::Span,
    toml_file,
    toml_file::{Choice, Parsed},
};

#[derive(Clone, Copy, Debug)]
struct Simulated {
    slice: Slice,
    is_lite_device: bool,
}

impl FromStr for Simulated {
    type Err = tpud_api::error::Error;

    fn from_str(written: &str) -> Result<Self, Self::Err> {
        Ok(Self { slice: written.parse()?, is_lite_device: Slice::names_lite_device(written) })
    }
}

#[serde_as]
#[derive(Clone, Debug, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// A TOML file with any of these settings, spelt like `state_dir`, and a [limits] table
    #[arg(long, env = "TPUD_CONFIG", value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,

    /// Simulate a slice, such as v4-32, v5e-8 or v5p:4x4x8
    #[arg(long, env = "TPUD_SIMULATE", value_name = "TYPE", help_heading = "Hardware")]
    #[serde_as(as = "Option<Parsed>")]
    simulate: Option<Simulated>,

    /// Play only this host of the simulated slice
    #[arg(long, env = "TPUD_HOST", value_name = "ID", help_heading = "Hardware")]
    #[serde_as(as = "Option<Parsed>")]
    pub host: Option<usize>,

    /// A device library to load, or `self` for symbols already in the process. Repeatable [default: find libtpu]
    #[arg(long, env = "TPUD_LIBRARY", value_name = "PATH", help_heading = "Hardware")]
    #[serde_as(as = "OneOrMany<_>")]
    pub library: Vec<PathBuf>,

    /// The interface to use where a library has both [default: pjrt]
    #[arg(long, env = "TPUD_ABI", ignore_case = true, help_heading = "Hardware")]
    #[serde_as(as = "Option<Choice>")]
    pub abi: Option<Abi>,

    /// The platform to lease, where there are several
    #[arg(long, env = "TPUD_PLATFORM", value_name = "NAME", help_heading = "Hardware")]
    pub platform: Option<String>,

    /// An option for PJRT clients. Integers and booleans are passed as such. Repeatable
    #[arg(long, env = "TPUD_PLUGIN_OPTION", value_name = "KEY=VALUE", help_heading = "Hardware")]
    #[serde_as(as = "OneOrMany<Parsed>")]
    pub plugin_option: Vec<PluginOption>,

    /// Where /sys, /dev and /etc/tpu are read from, for containers and tests [default: /]
    #[arg(long, env = "TPUD_SYSROOT", value_name = "DIR", help_heading = "Hardware")]
    sysroot: Option<PathBuf>,

    /// How long a library may take to load and answer [default: 60s]
    #[arg(long, env = "TPUD_LIBRARY_TIMEOUT", value_name = "TIME", help_heading = "Hardware")]
    library_timeout: Option<Span>,

    /// The box that a pair of chips forms: 1x2x1 or 2x1x1 [default: as measured, or else as is usual for the type]
    #[arg(long, env = "TPUD_PAIR_SHAPE", value_name = "SHAPE", help_heading = "Hardware")]
    #[serde_as(as = "Option<Parsed>")]
    pub pair_shape: Option<Shape>,

    /// The TCP address, or `off`. Beyond loopback it needs --credentials [default: 127.0.0.1:8460]
    #[arg(long, env = "TPUD_LISTEN", value_name = "ADDR", help_heading = "Serving")]
    #[serde_as(as = "Option<Parsed>")]
    pub listen: Option<String>,

    /// The Unix socket [default: /run/tpud/tpud.sock if this user may create it, otherwise @tpud]
    #[arg(long, env = "TPUD_SOCKET", value_name = "PATH", help_heading = "Serving")]
    pub socket: Option<PathBuf>,

    /// A folder made by `tpud credentials`. TCP then needs TLS and a token or certificate. SIGHUP reloads it
    #[arg(long, env = "TPUD_CREDENTIALS", value_name = "DIR", help_heading = "Serving")]
    pub credentials: Option<PathBuf>,

    /// Make nobody an admin by their uid, for a socket that root containers can reach. Admins then need --credentials
    #[arg(long, env = "TPUD_NO_SOCKET_ADMINS", value_parser = FalseyValueParser::new(), help_heading = "Serving")]
    pub no_socket_admins: bool,

    /// Serve Prometheus metrics at http://ADDR/metrics
    #[arg(long, env = "TPUD_METRICS_LISTEN", value_name = "ADDR", help_heading = "Serving")]
    #[serde_as(as = "Option<Parsed>")]
    pub metrics_listen: Option<String>,

    /// Also serve gRPC health checks, and nothing else, here without TLS
    #[arg(long, env = "TPUD_HEALTH_LISTEN", value_name = "ADDR", help_heading = "Serving")]
    #[serde_as(as = "Option<Parsed>")]
    pub health_listen: Option<String>,

    /// How often to ping a quiet TCP peer, and how long to wait for its answer [default: 10s]
    #[arg(long, env = "TPUD_KEEPALIVE", value_name = "TIME", help_heading = "Serving")]
    keepalive: Option<Span>,

    /// Logs go to standard error, filtered by RUST_LOG [default: text]
    #[arg(long, env = "TPUD_LOG_FORMAT", value_name = "FORMAT", ignore_case = true, help_heading = "Serving")]
    #[serde_as(as = "Option<Choice>")]
    pub log_format: Option<LogFormat>,

    /// Where leases are kept [default: $XDG_STATE_HOME/tpud, else /var/lib/tpud for root, else ~/.local/state/tpud]
    #[arg(long, env = "TPUD_STATE_DIR", value_name = "DIR", help_heading = "Leasing")]
    state_dir: Option<PathBuf>,

    /// How long a preempted or revoked holder has to finish [default: 30s]
    #[arg(long, env = "TPUD_NOTICE", value_name = "TIME", help_heading = "Leasing")]
    notice: Option<Span>,

    /// The most chips that one user may hold at once [default: no cap]
    #[arg(long, env = "TPUD_CHIPS_PER_USER", value_name = "N", help_heading = "Leasing")]
    #[serde_as(as = "Option<Parsed>")]
    chips_per_user: Option<usize>,

    /// The longest time limit of a lease, and that of one which gives none [default: no limit]
    #[arg(long, env = "TPUD_MAX_TIME", value_name = "TIME", help_heading = "Leasing")]
    max_time: Option<Span>,

    /// A lease whose chips have done nothing for this long gives way to a waiter, after a notice [default: never]
    #[arg(long, env = "TPUD_IDLE_LIMIT", value_name = "TIME", help_heading = "Leasing")]
    idle_limit: Option<Span>,

    /// Waiters go by their owners' use, which counts for half after this long. 0 gives order of arrival [default: 7d]
    #[arg(long, env = "TPUD_FAIR_SHARE_HALF_LIFE", value_name = "TIME", help_heading = "Leasing")]
    fair_share_half_life: Option<Span>,

    /// Let only the user who holds a chip open it. Root and containers are not stopped
    #[arg(long, env = "TPUD_ENFORCE", value_parser = FalseyValueParser::new(), help_heading = "Leasing")]
    pub enforce: bool,

    /// Who, besides admins, may run programs on hosted leases; `*` for every identified user
    #[arg(long, env = "TPUD_COMPUTE_USERS", value_name = "NAMES", value_delimiter = ',', help_heading = "Leasing")]
    #[serde_as(as = "OneOrMany<_>")]
    pub compute_users: Vec<String>,

    /// A file or folder that the library needs, and that confined driver processes may read and write. Repeatable
    #[arg(long, env = "TPUD_DRIVER_PATH", value_name = "PATH", help_heading = "Leasing")]
    #[serde_as(as = "OneOrMany<_>")]
    driver_path: Vec<PathBuf>,

    /// Leave driver processes unconfined, for a library that needs it. Only admins may then run programs
    #[arg(long, env = "TPUD_NO_CONFINEMENT", value_parser = FalseyValueParser::new(), help_heading = "Leasing")]
    no_confinement: bool,

    /// Lease the whole slice together with its other hosts' daemons, through these etcd members
    #[arg(long, env = "TPUD_ETCD", value_name = "URLS", help_heading = "Pod slices")]
    #[serde_as(as = "OneOrMany<_>")]
    pub etcd: Vec<String>,

    /// The slice's name in etcd, the same on all its hosts
    #[arg(long, env = "TPUD_SLICE", value_name = "NAME", help_heading = "Pod slices")]
    #[serde_as(as = "Option<Parsed>")]
    slice: Option<String>,

    /// A folder with ca.pem, client.pem and client.key, for an etcd that has TLS
    #[arg(long, env = "TPUD_ETCD_IDENTITY", value_name = "DIR", help_heading = "Pod slices")]
    etcd_identity: Option<PathBuf>,

    /// Where the other daemons reach this one, as IP:PORT [default: the address that reaches etcd, and any port]
    #[arg(long, env = "TPUD_PEER_LISTEN", value_name = "ADDR", help_heading = "Pod slices")]
    peer_listen: Option<String>,

    #[arg(skip)]
    pub limits: Limits,
}

impl Config {
    /// Fills in from the config file whatever no flag or variable gave, and checks the result.
    pub fn complete(mut self) -> anyhow::Result<Self> {
        if let Some(path) = self.config.clone() {
            let mut file: Self = toml_file::read(&path)?;
            file.anchor_paths(path.parent().unwrap_or(Path::new("")));
            self = self.over(file);
        }
        let names = self.compute_users.iter().flat_map(|list| list.split([',', ';', ' ']));
        self.compute_users = names.map(str::trim).filter(|name| !name.is_empty()).map(str::to_owned).collect();
        let hosts = self.simulate.map(|it| it.slice.host_bounds().volume());
        if let Some(host) = self.host {
            let hosts = hosts.context("--host goes with --simulate")?;
            ensure!(host < hosts, "there is no host {host}; this slice's hosts run 0 to {}", hosts - 1);
        }
        ensure!(
            self.pair_shape.is_none_or(|pair| [[1, 2, 1], [2, 1, 1]].contains(&pair.0)),
            "--pair-shape is 1x2x1 or 2x1x1"
        );
        ensure!(
            self.chips_per_user != Some(0),
            "--chips-per-user is 0, which would allow nothing; leave it out for no cap"
        );
        for (flag, span) in [("--max-time", self.max_time), ("--idle-limit", self.idle_limit)] {
            ensure!(span.is_none_or(|span| !span.0.is_zero()), "{flag} is 0; leave it out for no limit");
        }
        ensure!(self.limits.history_mib > 0, "limits.history_mib must be at least 1");
        ensure!(!self.keepalive().is_zero(), "--keepalive must be more than 0");
        let year = Duration::from_secs(365 * 24 * 3600);
        ensure!(
            self.keepalive().max(self.library_timeout()) <= year,
            "--keepalive and --library-timeout are at most a year"
        );
        Ok(self)
    }

    fn over(self, file: Self) -> Self {
        fn either<T>(given: Vec<T>, from_file: Vec<T>) -> Vec<T> {
            if given.is_empty() { from_file } else { given }
        }
        Self {
            config: self.config,
            simulate: self.simulate.or(file.simulate),
            host: self.host.or(file.host),
            library: either(self.library, file.library),
            abi: self.abi.or(file.abi),
            platform: self.platform.or(file.platform),
            plugin_option: either(self.plugin_option, file.plugin_option),
            sysroot: self.sysroot.or(file.sysroot),
            library_timeout: self.library_timeout.or(file.library_timeout),
            pair_shape: self.pair_shape.or(file.pair_shape),
            listen: self.listen.or(file.listen),
            socket: self.socket.or(file.socket),
            credentials: self.credentials.or(file.credentials),
            no_socket_admins: self.no_socket_admins || file.no_socket_admins,
            metrics_listen: self.metrics_listen.or(file.metrics_listen),
            health_listen: self.health_listen.or(file.health_listen),
            keepalive: self.keepalive.or(file.keepalive),
            log_format: self.log_format.or(file.log_format),
            state_dir: self.state_dir.or(file.state_dir),
            notice: self.notice.or(file.notice),
            chips_per_user: self.chips_per_user.or(file.chips_per_user),
            max_time: self.max_time.or(file.max_time),
            idle_limit: self.idle_limit.or(file.idle_limit),
            fair_share_half_life: self.fair_share_half_life.or(file.fair_share_half_life),
            enforce: self.enforce || file.enforce,
            compute_users: either(self.compute_users, file.compute_users),
            driver_path: either(self.driver_path, file.driver_path),
            no_confinement: self.no_confinement || file.no_confinement,
            etcd: either(self.etcd, file.etcd),
            slice: self.slice.or(file.slice),
            etcd_identity: self.etcd_identity.or(file.etcd_identity),
            peer_listen: self.peer_listen.or(file.peer_listen),
            limits: file.limits,
        }
    }

    /// A relative path in a file is relative to that file, and `~` means what it does in a shell.
    fn anchor_paths(&mut self, folder: &Path) {
        let socket = self.socket.iter_mut().filter(|name| !name.to_string_lossy().starts_with('@'));
        // `self` and a name for the loader to find are not paths.
        let libraries =
            self.library.iter_mut().filter(|name| name.components().count() > 1 || folder.join(name).exists());
        let folders = [&mut self.state_dir, &mut self.credentials, &mut self.sysroot, &mut self.etcd_identity];
        for path in folders.into_iter().flatten().chain(&mut self.driver_path).chain(socket).chain(libraries) {
            let in_home = path.strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest)));
            *path = in_home.unwrap_or_else(|| folder.join(&path));
        }
    }

    pub fn library_timeout(&self) -> Duration {
        self.library_timeout.map_or(Duration::from_secs(60), |span| span.0)
    }

    pub fn keepalive(&self) -> Duration {
        self.keepalive.map_or(Duration::from_secs(10), |span| span.0)
    }

    pub fn discovery(&self) -> anyhow::Result<discovery::Settings> {
        let sysroot = self.sysroot.clone().unwrap_or_else(|| "/".into());
        ensure!(sysroot.is_dir(), "--sysroot {} is not a folder", sysroot.display());
        let paths =
            if self.library.is_empty() && self.simulate.is_some() { Vec::new() } else { search::paths(&self.library) };
        let source = |path| LibrarySource { path, abi: self.abi, options: self.plugin_option.clone() };
        Ok(discovery::Settings {
            libraries: paths.into_iter().map(source).collect(),
            searching: self.library.is_empty(),
            simulate: self.simulate.map(|it| it.slice),
            simulates_lite_device: self.simulate.is_some_and(|it| it.is_lite_device),
            simulated_host: self.host,
            platform: self.platform.clone(),
            pair_shape: self.pair_shape,
            library_timeout: self.library_timeout(),
            state_dir: self.state_dir()?,
            enforce: self.enforce,
            sysroot,
        })
    }

    pub fn cluster(&self) -> anyhow::Result<Option<cluster::Settings>> {
        ensure!(self.etcd.is_empty() == self.slice.is_none(), "--etcd and --slice go together");
        let Some(slice) = &self.slice else { return Ok(None) };
        let tls = self.etcd_identity.as_deref().map(Identity::load).transpose()?.map(|identity| identity.tls());
        Ok(Some(cluster::Settings {
            etcd: Etcd::new(&self.etcd, tls)?,
            slice: slice.trim().to_lowercase(),
            peer_listen: self.peer_listen.clone(),
        }))
    }

    /// The inner error says why there is none.
    pub fn confinement(&self) -> anyhow::Result<Result<Confinement, String>> {
        if self.no_confinement {
            return Ok(Err("the daemon was started with --no-confinement".to_owned()));
        }
        let secrets = [&self.credentials, &self.etcd_identity, &self.config, &Some(self.state_dir()?)];
        let secrets = secrets.into_iter().flatten().cloned().collect();
        Ok(Confinement::check_kernel().map(|()| Confinement { paths: self.driver_path.clone(), secrets }))
    }

    pub fn policy(&self) -> Policy {
        let half_life = self.fair_share_half_life.map_or(Duration::from_hours(7 * 24), |span| span.0);
        Policy {
            notice: self.notice.map_or(Duration::from_secs(30), |span| span.0),
            chips_per_user: self.chips_per_user,
            leases_per_user: self.limits.leases_per_user,
            waiters: self.limits.waiters,
            prepare_within: self.library_timeout().saturating_add(Duration::from_secs(30)),
            host_lost_after: self.limits.host_silence.0,
            max_time: self.max_time.map(|span| span.0),
            idle_limit: self.idle_limit.map(|span| span.0),
            half_life: (!half_life.is_zero()).then_some(half_life),
        }
    }

    /// By default each simulated slice has a folder of its own, so that trying one never touches real leases.
    fn state_dir(&self) -> anyhow::Result<PathBuf> {
        if let Some(given) = &self.state_dir {
            return Ok(given.clone());
        }
        let base = match env::var_os("XDG_STATE_HOME").filter(|path| !path.is_empty()) {
            Some(path) => path.into(),
            None if nix::unistd::geteuid().is_root() => PathBuf::from("/var/lib"),
            None => env::home_dir()
                .context("there is no home folder to keep state in; give --state-dir")?
                .join(".local/state"),
        };
        Ok(match self.simulate.filter(|_| self.library.is_empty()) {
            Some(Simulated { slice: Slice { generation, chip_bounds, .. }, .. }) => {
                let host = self.host.map(|id| format!("-host-{id}")).unwrap_or_default();
                base.join(format!("tpud-simulated/{}-{chip_bounds}{host}", generation.facts().name))
            }
            None => base.join("tpud"),
        })
    }
}
