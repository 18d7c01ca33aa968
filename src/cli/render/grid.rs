//! Draws a slice as a grid of chips, one layer of z beside the next.

use anstyle::Style;
use itertools::Itertools;
use tpud_api::v1;
use tpud_core::topology::Shape;

use crate::convert::topology::position;

const BETWEEN_LAYERS: usize = 4;

pub struct Chips {
    bounds: Shape,
    host_shape: Shape,
    /// By chip id; absent for a chip that has no device of the type asked for.
    host_ids: Vec<Option<i32>>,
}

/// A line, and its width without the colours.
type Line = (String, usize);

fn terminal_width() -> usize {
    terminal_size::terminal_size().map_or(100, |(width, _)| width.0.into())
}

fn padded((text, style): &(String, Style), width: usize) -> String {
    format!("{style}{text}{style:#}{}", " ".repeat(width - text.chars().count()))
}

impl Chips {
    pub fn of(topology: &v1::GetTopologyResponse) -> Self {
        let shape = |bounds: Option<v1::Coordinates>| Shape(bounds.as_ref().and_then(position).unwrap_or_default());
        let bounds = shape(topology.chip_bounds);
        let host_shape = bounds.divided_by(shape(topology.host_bounds)).unwrap_or(bounds);
        let mut host_ids = vec![None; bounds.volume()];
        for device in &topology.devices {
            if let Some(host_id) = host_ids.get_mut(device.chip_id() as usize) {
                *host_id = device.host_id;
            }
        }
        Self { bounds, host_shape, host_ids }
    }

    pub fn count(&self) -> usize {
        self.host_ids.len()
    }

    /// `cell` gives a chip's text from its id. `roomy` spaces chips out and names each host.
    pub fn draw(&self, roomy: bool, cell: impl Fn(usize) -> (String, Style)) -> String {
        if self.count() == 0 {
            return String::new();
        }
        let cells = (0..self.count()).map(cell).collect_vec();
        let cell_width = cells.iter().map(|(text, _)| text.chars().count()).max().unwrap_or(0) + usize::from(roomy);
        if self.host_shape.0[0] > 8 {
            // A flat platform's row can be any length.
            let rows = cells.chunks((terminal_width() / cell_width).max(1));
            return rows
                .map(|row| row.iter().map(|cell| padded(cell, cell_width)).join("").trim_end().to_owned() + "\n")
                .collect();
        }

        let layers = (0..self.bounds.0[2]).map(|z| self.layer(z, roomy, &cells, cell_width)).collect_vec();
        let layer_width = layers.iter().flatten().map(|(_, width)| width + BETWEEN_LAYERS).max().unwrap_or(1);
        let side_by_side = |layers: &[Vec<Line>]| -> String {
            let row = |row: usize| {
                layers
                    .iter()
                    .map(|layer| &layer[row])
                    .map(|(text, width)| format!("{text}{}", " ".repeat(layer_width - width)))
                    .join("")
            };
            (0..layers[0].len()).map(|number| format!("{}\n", row(number).trim_end())).collect()
        };
        layers.chunks(((terminal_width() + BETWEEN_LAYERS) / layer_width).max(1)).map(side_by_side).join("\n")
    }

    fn layer(&self, z: usize, roomy: bool, cells: &[(String, Style)], cell_width: usize) -> Vec<Line> {
        let [width, depth, layers] = self.bounds.0;
        let [host_width, host_depth, _] = self.host_shape.0;
        let host_name = |id: Option<i32>| id.map(|id| format!("host {id}")).unwrap_or_default();
        let name_width = if roomy { host_name(self.host_ids.iter().copied().max().flatten()).len() + 1 } else { 0 };
        let block_width = (cell_width * host_width).max(name_width) + 1;
        let blocks = || (0..width).step_by(host_width);

        let mut lines = Vec::new();
        if layers > 1 {
            let title = format!("z={z}");
            lines.push((title.clone(), title.len()));
        }
        for y in 0..depth {
            let id = |x| self.bounds.rank([x, y, z]);
            if roomy && y % host_depth == 0 {
                let names = blocks().map(|x| format!("{:block_width$}", host_name(self.host_ids[id(x)]))).join("");
                lines.push((names, blocks().len() * block_width));
            }
            let block = |x: usize| {
                let chips = cells[id(x)..][..host_width].iter().map(|cell| padded(cell, cell_width));
                chips.collect::<String>() + &" ".repeat(block_width - cell_width * host_width)
            };
            lines.push((blocks().map(block).collect(), blocks().len() * block_width));
        }
        lines
    }
}
