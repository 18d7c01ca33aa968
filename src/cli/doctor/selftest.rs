//! `tpud doctor --selftest`: a small program on a lease of each size, directly and hosted.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use bytes::Bytes;
use itertools::Itertools;
use prost::Message;
use tpud_api::{
    HEADER_BYTES,
    v1::{self, argument::Source},
};
use tpud_client::{Client, JobEnd, LeaseGuard};
use tpud_core::text;

use super::{Report, Verdict};
use crate::{
    backend::{self, LibrarySource},
    cli::{environment, output::explain, render, session::Options},
    driver,
    platform::search,
    wire::driver::call::Kind,
};

const PATIENCE: Duration = Duration::from_secs(120);
/// For the chips of the trial before to be seen closed.
const WAIT: Duration = Duration::from_secs(10);

pub(super) async fn run(report: &mut Report, options: &Options, given: &[PathBuf]) {
    if let Err(error) = try_each_size(report, options, given).await {
        report.add(Verdict::Problem, "selftest", explain(&error), "mend that, and try again");
    }
}

async fn try_each_size(report: &mut Report, options: &Options, given: &[PathBuf]) -> anyhow::Result<()> {
    let client = options.connect().await?.client;
    let topology = client.topology().get_topology(v1::GetTopologyRequest::default()).await?.into_inner();
    let platforms = client.topology().list_platforms(v1::ListPlatformsRequest {}).await?.into_inner().platforms;
    let platform = platforms.into_iter().find(|platform| platform.leased).context("the daemon leases no platform")?;
    ensure!(
        !platform.simulated(),
        "the simulator cannot run programs; serve a real library, as scripts/serve-cpu does"
    );
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let version = env!("CARGO_PKG_VERSION");
    let library = platform.version.lines().join("; ");
    report.ok("versions", format!("tpud {version} on Linux {}; {} {library}", kernel.trim(), platform.library));

    // Never the daemon's word for it, since any user can start a daemon.
    let paths = search::paths(given);
    let path = paths.iter().find(|path| path.as_ref().is_some_and(|path| path.exists())).or(paths.first());
    let source =
        backend::Source::Library(LibrarySource { path: path.cloned().flatten(), abi: None, options: Vec::new() });
    let per_chip = platform.device_count() / topology.chips_per_host().max(1);
    let sizes = [1, 2, 4, 8].into_iter().filter(|&chips| chips <= topology.chips_per_host());
    for (chips, hosted) in sizes.cartesian_product([false, true]) {
        let trial = Trial {
            client: &client,
            source: &source,
            hosted,
            devices: (chips * per_chip) as usize,
            is_flat: topology.flat,
        };
        let mut guard = client.hold(v1::HoldRequest {
            chips: Some(chips),
            hosted,
            on_this_host: true,
            wait: Some(tpud_api::duration(WAIT)),
            name: "tpud doctor --selftest".to_owned(),
            ..Default::default()
        });
        let started = Instant::now();
        let outcome = tokio::time::timeout(PATIENCE, trial.run(&mut guard)).await;
        let lease = guard.lease();
        let took = text::span(started.elapsed());
        // What matters has been found out, and the daemon ends the lease in any case.
        let _ = guard.finish(JobEnd::default()).await;

        let place =
            if lease.chips.is_empty() { text::count(chips as usize, "chip") } else { render::place(&lease.chips) };
        let what = format!("{place}, {}", if hosted { "hosted" } else { "direct" });
        match outcome.context("there was no answer").flatten() {
            Ok(()) => report.ok("selftest", format!("{what}: the sum is right, in {took}")),
            Err(error) => {
                let variables =
                    lease.env.iter().filter(|_| !hosted).map(|(name, value)| format!("; {name}={value}")).join("");
                let remedy = "unless the chips are busy, or the daemon has no `library`, paste this report into a bug";
                report.add(Verdict::Problem, "selftest", format!("{what}: {}{variables}", explain(&error)), remedy);
            }
        }
    }
    Ok(())
}

struct Trial<'a> {
    client: &'a Client,
    source: &'a backend::Source,
    hosted: bool,
    devices: usize,
    /// Such a library may show devices that are not the lease's.
    is_flat: bool,
}

impl Trial<'_> {
    async fn run(&self, guard: &mut LeaseGuard) -> anyhow::Result<()> {
        let lease = guard.granted().await?;
        let (devices, results) = if self.hosted {
            (self.devices, self.through_the_daemon(&lease, guard.secret()).await?)
        } else {
            self.directly(&lease).await?
        };
        ensure!(devices == self.devices || self.is_flat, "the library shows {devices} devices, not {}", self.devices);
        let sum = Bytes::copy_from_slice(&((devices * (devices + 1) / 2) as f32).to_le_bytes());
        let is_right = results.len() == devices && results.iter().all(|result| result.data.as_ref() == Some(&sum));
        ensure!(is_right, "the sum over its devices is wrong: {results:?}");
        Ok(())
    }

    async fn through_the_daemon(&self, lease: &v1::Lease, secret: String) -> anyhow::Result<Vec<v1::Buffer>> {
        let mut contexts = self.client.contexts();
        let lease_id = lease.id.clone();
        let request =
            v1::CompileRequest { lease_id: lease_id.clone(), secret: secret.clone(), ..summing(self.devices) };
        let executable = contexts.compile(request).await?.into_inner().executable;
        let request = v1::ExecuteRequest { lease_id, secret, ..counting(executable, self.devices) };
        Ok(contexts.execute(request).await?.into_inner().results)
    }

    /// Also returns how many devices the library has shown.
    async fn directly(&self, lease: &v1::Lease) -> anyhow::Result<(usize, Vec<v1::Buffer>)> {
        let variables = environment::of(lease, None)?;
        let (devices, reply) = driver::work_directly(self.source, &variables, PATIENCE / 2, async |link, devices| {
            let compiled = link.clone().call(Kind::Compile(summing(devices))).await?;
            let executable = v1::CompileResponse::decode(&compiled[HEADER_BYTES..]).unwrap_or_default().executable;
            Ok((devices, link.call(Kind::Execute(counting(executable, devices))).await?))
        })
        .await?;
        Ok((devices, v1::ExecuteResponse::decode(&reply[HEADER_BYTES..])?.results))
    }
}

fn scalar() -> v1::ArrayType {
    v1::ArrayType { element_type: v1::ElementType::F32.into(), dims: Vec::new() }
}

/// Adds up a number from each device, which takes the links between them.
fn summing(devices: usize) -> v1::CompileRequest {
    let group = (0..devices).join(", ");
    let program = format!(
        r#"func.func @main(%x: tensor<f32>) -> tensor<f32> {{
          %sum = "stablehlo.all_reduce"(%x) ({{
            ^bb0(%a: tensor<f32>, %b: tensor<f32>):
              %c = stablehlo.add %a, %b : tensor<f32>
              stablehlo.return %c : tensor<f32>
          }}) {{replica_groups = dense<[[{group}]]> : tensor<1x{devices}xi64>}} : (tensor<f32>) -> tensor<f32>
          return %sum : tensor<f32>
        }}"#
    );
    let replica_ordinals = (0..devices as i32).collect();
    v1::CompileRequest { program: program.into(), parameters: vec![scalar()], replica_ordinals, ..Default::default() }
}

/// Gives the devices 1, 2, 3 and so on.
fn counting(executable: String, devices: usize) -> v1::ExecuteRequest {
    let argument = |number: usize| v1::Argument {
        r#type: Some(scalar()),
        source: Some(Source::Data(Bytes::copy_from_slice(&(number as f32).to_le_bytes()))),
    };
    v1::ExecuteRequest { executable, arguments: (1..=devices).map(argument).collect(), ..Default::default() }
}
