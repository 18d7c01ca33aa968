//! `tpud topology`.

use std::{fs, path::PathBuf, process::ExitCode};

use anyhow::Context;
use tpud_api::v1;
use tpud_core::text;

use super::{
    render::{self, grid},
    session::Session,
};

#[derive(Clone, Copy, clap::ValueEnum)]
enum CoreType {
    Tensor,
    EmbeddingV1,
    EmbeddingV2,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// A platform other than the one being leased
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    platform: String,
    #[arg(long, ignore_case = true, default_value = "tensor", value_name = "TYPE")]
    core_type: CoreType,
    /// Show just this device: its chip, host and ordinal
    #[arg(long, value_name = "ID", group = "part")]
    device: Option<i32>,
    /// Show just this host's devices
    #[arg(long, value_name = "ID", group = "part")]
    host: Option<i32>,
    /// Write TensorFlow's serialized TopologyProto to this file
    #[arg(long, value_name = "FILE", group = "part")]
    export: Option<PathBuf>,
}

pub async fn run(
    session: &Session,
    Arguments { platform, core_type, device, host, export }: Arguments,
) -> anyhow::Result<ExitCode> {
    let core_type = match core_type {
        CoreType::Tensor => v1::CoreType::TensorCore,
        CoreType::EmbeddingV1 => v1::CoreType::EmbeddingV1,
        CoreType::EmbeddingV2 => v1::CoreType::EmbeddingV2,
    }
    .into();
    let mut client = session.client.topology();
    if let Some(id) = device {
        let selector = Some(v1::get_device_request::Selector::DeviceId(id));
        let reply =
            client.get_device(v1::GetDeviceRequest { platform, core_type, selector, ..Default::default() }).await?;
        return session.print(reply.get_ref(), |reply| render::devices(reply.device.as_slice()));
    }
    if let Some(id) = host {
        let selector = Some(v1::get_host_request::Selector::HostId(id));
        let reply = client.get_host(v1::GetHostRequest { platform, core_type, selector }).await?;
        return session.print(reply.get_ref(), |reply| render::devices(&reply.devices));
    }
    if let Some(path) = export {
        let reply = client.export_topology(v1::ExportTopologyRequest { platform }).await?.into_inner();
        fs::write(&path, &reply.topology_proto).with_context(|| format!("cannot write {}", path.display()))?;
        return session.print(&reply, |_| format!("Wrote {}.", path.display()));
    }
    session.print(client.get_topology(v1::GetTopologyRequest { platform, core_type }).await?.get_ref(), describe)
}

fn wrapping_axes(topology: &v1::GetTopologyResponse) -> String {
    let Some(wraps) = topology.wraparound else { return "not known".to_owned() };
    let axes = [("x", wraps.x()), ("y", wraps.y()), ("z", wraps.z())];
    let wrapping: Vec<_> = axes.into_iter().filter(|&(_, wraps)| wraps).map(|(axis, _)| axis).collect();
    if wrapping.is_empty() { "none".to_owned() } else { wrapping.join(", ") }
}

fn describe(topology: &v1::GetTopologyResponse) -> String {
    let mut lines = vec![render::headline(topology)];
    if topology.flat {
        lines.push("This platform has no coordinates: its devices are shown as a row.".to_owned());
    } else {
        lines.push(format!(
            "{} a host, {} a chip. Wraparound: {}. This is host {}.",
            text::count(topology.chips_per_host() as usize, "chip"),
            text::count(topology.devices_per_chip() as usize, "device"),
            wrapping_axes(topology),
            topology.local_host_id(),
        ));
    }
    if !topology.assumed.is_empty() {
        lines.push(format!("Assumed, not measured: {}.", text::printable(&topology.assumed.join("; "))));
    }
    let chips = grid::Chips::of(topology);
    lines.push(format!("\nChip ids by host:\n{}", chips.draw(true, |id| (id.to_string(), Default::default()))));
    lines.join("\n")
}
