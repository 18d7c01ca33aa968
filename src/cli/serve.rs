//! `tpud serve`.

use std::{num::NonZero, process::ExitCode, time::Duration};

use tokio::runtime::{Builder, Runtime};
use tpud_core::text;

use super::{output, session};
use crate::{
    blocking,
    daemon::{self, Addresses, Config},
    log::{self, LogFormat},
    platform::Platform,
};

/// TPU hosts have hundreds of cores, which belong to the jobs.
const MOST_THREADS: usize = 4;

/// How long the last words may wait for a standard error that nobody reads.
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

pub fn run(config: Config) -> anyhow::Result<ExitCode> {
    let config = config.complete()?;
    let log = log::start(config.log_format.unwrap_or(LogFormat::Text));
    let runtime = runtime(&config)?;
    let outcome = runtime.block_on(daemon::run(config, announce));
    let code = if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    runtime.block_on(blocking::within(EXIT_PATIENCE, || {
        drop(log);
        if let Err(error) = outcome {
            output::note(&output::explain(&error));
        }
    }));
    // Threads that are stuck must not hold up the exit.
    runtime.shutdown_background();
    Ok(code)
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
    let mut lines = vec![format!(
        "tpud is leasing {} of {what}. In another terminal, try:",
        text::count(platform.reach().len(), "chip")
    )];
    if !tpud_api::is_default_socket(socket) {
        lines.push(format!("  export TPUD_ADDRESS=unix:{}", socket.display()));
    }
    lines.extend(["topology", "run --chips 1 -- env", "top"].map(|command| format!("  tpud {command}")));
    if !tls && let Some(tcp) = tcp {
        lines.push(format!("  grpcurl -plaintext {tcp} tpud.v1.TopologyService/GetTopology"));
    }
    // Nobody may be reading.
    tokio::task::spawn_blocking(move || output::print(&lines.join("\n")));
}
