//! Draws the README's loss curve, from the file that `tests/pytorch/check_programs.py` writes.

mod common;

use anyhow::{Context, Result};
use common::plot::{self, Panel};

fn main() -> Result<()> {
    let path = std::env::args().nth(1).context("usage: plot_losses FILE")?;
    let lines = serde_json::from_str(&common::read_text(path.as_ref())?)?;
    let panel = Panel { title: "A bidirectional LSTM reads lines of digits".into(), axes: ["step", "CTC loss"], lines };
    plot::draw("docs/images/loss.svg", &[panel], 1, (640, 260))
}
