//! Times each tensor function, forward and backward, beside PyTorch's, in three sizes and three layouts.

mod cell;
#[path = "../common/mod.rs"]
mod common;
mod functions;
mod operand;

use anyhow::Result;
use candle_layers::functional as f;
use cell::Cell;
use clap::Parser;
use common::{Args, Side, Simd, Table, figure, geometric_mean};
use functions::{FUNCTIONS, Function};
use operand::{Draws, Layout, Operand, Values};
use serde_json::json;

const SECONDS_FOR_A_CELL: f64 = 0.02;
/// Each size's name, and the side of its matrices.
const SIZES: [(&str, usize); 3] = [("1K", 32), ("1M", 1024), ("16M", 4096)];
const LAYOUTS: [(&str, Layout); 3] =
    [("contiguous", Layout::Contiguous), ("transposed", Layout::Transposed), ("broadcast", Layout::Broadcast)];

struct Contest {
    draws: Draws,
    sides: Vec<Side>,
}

impl Contest {
    /// Our seconds and PyTorch's, under each set.
    fn seconds(&mut self, cell: &Cell) -> Result<Vec<[f64; 2]>> {
        Side::take_turns(&mut self.sides, SECONDS_FOR_A_CELL, cell.step(&self.draws)?, json!({"cell": cell}))
    }

    /// Prints a row for each of a function's cells, and gives their speeds over PyTorch's under each set.
    fn speeds(&mut self, function: &Function, cells: &mut Table) -> Result<Vec<Vec<Speed>>> {
        let mut by_set = vec![Vec::new(); self.sides.len()];
        for (layout_name, layout) in LAYOUTS {
            for (size, side) in SIZES {
                let Some(cell) = function.cell(side, layout) else { continue };
                let name = format!("{layout_name}, {size}");
                let seconds = self.seconds(&cell)?;
                cells.row(&format!("{}, {name}", function.name), &figures(&seconds));
                by_set
                    .iter_mut()
                    .zip(seconds)
                    .for_each(|(all, [ours, theirs])| all.push((theirs / ours, name.clone())));
            }
        }
        Ok(by_set)
    }
}

/// A cell's speed over PyTorch's, and its name.
type Speed = (f64, String);

fn table_of_times(heading: &str) -> Table {
    Table::new(&[vec![heading.into()], Simd::headings(&["ms", "× PyTorch's speed"])].concat())
}

fn figures(seconds: &[[f64; 2]]) -> Vec<f64> {
    seconds.iter().flat_map(|[ours, theirs]| [ours * 1e3, theirs / ours]).collect()
}

/// The geometric mean, and the worst cell.
fn summary(speeds: &[Speed]) -> String {
    let mean = figure(geometric_mean(speeds.iter().map(|(speed, _)| *speed)));
    let worst = speeds.iter().min_by(|a, b| a.0.total_cmp(&b.0));
    worst.map_or_else(String::new, |(speed, cell)| format!("{mean} | {} ({cell})", figure(*speed)))
}

fn compare_functions(args: &Args, contest: &mut Contest) -> Result<()> {
    let mut cells = table_of_times("Cell");
    let mut rows = Vec::new();
    let mut all = vec![Vec::new(); contest.sides.len()];
    for function in FUNCTIONS.iter().filter(|function| args.wants(function.name)) {
        let by_set = contest.speeds(function, &mut cells)?;
        for (all, speeds) in all.iter_mut().zip(&by_set) {
            all.extend(speeds.iter().map(|(speed, _)| (*speed, function.name.to_owned())));
        }
        rows.push((function.name, by_set));
    }
    rows.push(("**all**", all));

    let mut table = Table::new(&[vec!["× PyTorch's speed".into()], Simd::headings(&["mean", "worst"])].concat());
    for (name, by_set) in rows {
        table.line(format!("| {name} | {} |", Vec::from_iter(by_set.iter().map(|speeds| summary(speeds))).join(" | ")));
    }
    args.publish("functions", &table.0)
}

/// A reduction and a broadcast over several axes, as in a global response norm.
fn compare_on_images(args: &Args, contest: &mut Contest) -> Result<()> {
    let operand = |shape: &[usize]| Operand::new(Values::Signed, shape, Layout::Contiguous);
    let images = operand(&[8, 28, 28, 384]);
    let cells = [
        Cell::forward("sum over (1, 2), forward", |x| f::sum(&x[0], (1, 2)), vec![images.clone()]),
        Cell::new("mul by channel, forward and backward", |x| f::mul(&x[0], &x[1]), vec![images, operand(&[384])]),
    ];
    let mut table = table_of_times("On 8 × 28 × 28 × 384");
    for cell in cells.iter().filter(|cell| args.wants(cell.name)) {
        table.row(cell.name, &figures(&contest.seconds(cell)?));
    }
    args.publish("functions on images", &table.0)
}

fn main() -> Result<()> {
    let args = Args::parse();
    let mut contest = Contest { draws: Draws::new()?, sides: Side::all(&args, "benches/functions_peer.py")? };
    compare_functions(&args, &mut contest)?;
    compare_on_images(&args, &mut contest)
}
