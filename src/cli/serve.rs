//! `tpud serve`.

use std::{
    io::{self, IsTerminal},
    num::NonZero,
};

use tokio::runtime::{Builder, Runtime};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

use super::{output, session};
use crate::{
    api,
    daemon::{self, Addresses, Config, LogFormat},
    platform::Platform,
    text,
};

/// TPU hosts have hundreds of cores, which belong to the jobs.
const MOST_THREADS: usize = 4;

pub fn run(config: Config) -> anyhow::Result<()> {
    let config = config.complete()?;
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    match config.log_format {
        Some(LogFormat::Json) => logs.json().flatten_event(true).init(),
        _ => logs
            .with_ansi(
                anstream::AutoStream::choice(&io::stderr()) != anstream::ColorChoice::Never
                    && io::stderr().is_terminal(),
            )
            .init(),
    }

    let runtime = runtime(&config)?;
    let outcome = runtime.block_on(daemon::run(config, announce));
    // A lookup in the user database may hang, and must not hold up the exit.
    runtime.shutdown_timeout(std::time::Duration::from_secs(1));
    outcome
}

/// Waking another thread costs more than most calls do, and only encryption can need more than one core.
fn runtime(config: &Config) -> anyhow::Result<Runtime> {
    if config.credentials.is_none() && config.etcd.is_empty() {
        return session::runtime();
    }
    let threads = std::thread::available_parallelism().map_or(1, NonZero::get).min(MOST_THREADS);
    Ok(Builder::new_multi_thread().worker_threads(threads).enable_all().build()?)
}

fn announce(platform: &Platform, addresses: &Addresses) {
    let Addresses { socket, tcp, tls, metrics, health } = addresses;
    tracing::info!(
        platform = platform.name,
        chips = platform.reach().len(),
        socket = %socket.display(),
        listen = tcp.map(tracing::field::display),
        metrics = metrics.map(tracing::field::display),
        health = health.map(tracing::field::display),
        tls,
        "serving"
    );

    let topology = &platform.topology;
    let what = topology.accelerator_type().unwrap_or_else(|| platform.name.clone());
    let what = if platform.is_simulated() { format!("a simulated {what}") } else { what };
    let is_findable = api::is_default_socket(socket);
    let mut lines = vec![format!(
        "tpud is leasing {} of {what}. In another terminal, try:",
        text::count(platform.reach().len(), "chip")
    )];
    lines.extend((!is_findable).then(|| format!("  export TPUD_ADDRESS=unix:{}", socket.display())));
    lines.extend(["topology", "run --chips 1 -- env", "top"].map(|command| format!("  tpud {command}")));
    lines.extend(
        tcp.filter(|_| !tls).map(|tcp| format!("  grpcurl -plaintext {tcp} tpud.v1.TopologyService/GetTopology")),
    );
    // Nobody may be reading.
    let _ = output::print(&lines.join("\n"));
}
