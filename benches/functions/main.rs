//! Times each tensor function, forward and backward, beside PyTorch's, in three sizes and three layouts.

mod cell;
#[path = "../common/mod.rs"]
mod common;
mod functions;
mod operand;

use std::process::Command;

use anyhow::Result;
use candle_layers::functional as f;
use cell::Cell;
use clap::Parser;
use common::{Args, Peer, ROUNDS, Table, figure, geometric_mean, threads};
use functions::{FUNCTIONS, Function};
use operand::{Draws, Layout, Operand, Values};
use serde_json::json;

const SECONDS_FOR_A_CELL: f64 = 0.05;
/// Each size's name, and the side of its matrices.
const SIZES: [(&str, usize); 3] = [("1K", 32), ("1M", 1024), ("16M", 4096)];
const LAYOUTS: [(&str, Layout); 3] =
    [("contiguous", Layout::Contiguous), ("transposed", Layout::Transposed), ("broadcast", Layout::Broadcast)];

struct Contest {
    draws: Draws,
    pytorch: Option<Peer>,
}

impl Contest {
    /// Our seconds and PyTorch's for each cell. PyTorch gets all the cells at once, since each request ends in a pause.
    fn seconds(&mut self, cells: &[&Cell]) -> Result<Vec<[f64; 2]>> {
        let mut best = vec![[f64::NAN; 2]; cells.len()];
        for _ in 0..ROUNDS {
            for (cell, [ours, _]) in cells.iter().zip(&mut best) {
                *ours = ours.min(cell.seconds(SECONDS_FOR_A_CELL, &self.draws)?);
            }
            let Some(peer) = &mut self.pytorch else { continue };
            let answers = peer.ask(&json!({"cells": cells, "budget": SECONDS_FOR_A_CELL}))?;
            best.iter_mut().zip(answers).for_each(|([_, theirs], seconds)| *theirs = theirs.min(seconds));
        }
        Ok(best)
    }

    /// A figure for each layout and size: our speed over PyTorch's, or without it our microseconds.
    fn row(&mut self, function: &Function) -> Result<Vec<f64>> {
        let cells = LAYOUTS.map(|(_, layout)| SIZES.map(|(_, side)| function.cell(side, layout)));
        let cells = cells.as_flattened();
        let mut times = self.seconds(&Vec::from_iter(cells.iter().flatten()))?.into_iter();
        let figure = |[ours, theirs]: [f64; 2]| if self.pytorch.is_some() { theirs / ours } else { ours * 1e6 };
        Ok(cells.iter().map(|cell| cell.as_ref().and_then(|_| times.next()).map_or(f64::NAN, figure)).collect())
    }
}

fn compare_functions(args: &Args, contest: &mut Contest) -> Result<()> {
    let columns = LAYOUTS.map(|(layout, _)| SIZES.map(|(size, _)| format!("{layout}, {size}"))).concat();
    let heading = if args.python.is_some() { "× PyTorch's speed" } else { "ours, µs" };
    let mut table = Table::new(&Vec::from_iter([heading].into_iter().chain(columns.iter().map(String::as_str))));
    let mut speeds = Vec::new();
    for function in FUNCTIONS.iter().filter(|function| args.wants(function.name)) {
        let row = contest.row(function)?;
        table.row(function.name, &row);
        let cells = row.into_iter().zip(&columns).filter(|(speed, _)| args.python.is_some() && !speed.is_nan());
        speeds.extend(cells.map(|(speed, column)| (speed, format!("{}, {column}", function.name))));
    }
    if let Some((worst, cell)) = speeds.iter().min_by(|a, b| a.0.total_cmp(&b.0)) {
        let mean = figure(geometric_mean(speeds.iter().map(|(speed, _)| *speed)));
        table.line(format!("\nThe geometric mean is **{mean}**, and the worst cell {} ({cell}).", figure(*worst)));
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
    let cells = Vec::from_iter(cells.iter().filter(|cell| args.wants(cell.name)));
    if cells.is_empty() {
        return Ok(());
    }
    let mut table = Table::new(&["On 8 × 28 × 28 × 384", "ours, ms", "PyTorch, ms", "× its speed"]);
    for (cell, [ours, theirs]) in cells.iter().zip(contest.seconds(&cells)?) {
        table.row(cell.name, &[ours * 1e3, theirs * 1e3, theirs / ours]);
    }
    args.publish("functions on images", &table.0)
}

fn main() -> Result<()> {
    let args = Args::parse();
    let start = |python| Peer::start(Command::new(python).args(["benches/functions_peer.py", &threads().to_string()]));
    let mut pytorch = args.python.as_ref().map(start).transpose()?;
    // Nothing is timed while PyTorch is still starting.
    if let Some(peer) = &mut pytorch {
        peer.ask(&json!({"cells": []}))?;
    }
    let mut contest = Contest { draws: Draws::new()?, pytorch };
    compare_functions(&args, &mut contest)?;
    compare_on_images(&args, &mut contest)
}
