//! What the user sees. Of several ranks, only the first speaks.

use std::fmt::Display;
use std::io::{Write, stderr, stdout};

use anyhow::Result;
use candle_layers::parallel::World;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

#[derive(Clone)]
pub struct Console {
    bars: MultiProgress,
    is_silent: bool,
}

impl Console {
    pub fn new(world: &World) -> Self {
        let is_silent = world.rank() != 0;
        let target = if is_silent { ProgressDrawTarget::hidden() } else { ProgressDrawTarget::stderr() };
        Self { bars: MultiProgress::with_draw_target(target), is_silent }
    }

    /// A line of results, on stdout.
    pub fn print(&self, line: impl Display) {
        self.write(stdout(), line);
    }

    /// A line about the work, on stderr.
    pub fn note(&self, line: impl Display) {
        self.write(stderr(), line);
    }

    /// A bar that shows on a terminal, until it is dropped.
    pub fn bar(&self, length: u64, template: &str) -> Result<ProgressBar> {
        let bar = ProgressBar::with_draw_target(Some(length), ProgressDrawTarget::hidden());
        let bar = bar.with_style(ProgressStyle::with_template(template)?).with_finish(ProgressFinish::AndClear);
        Ok(self.bars.add(bar))
    }

    fn write(&self, mut stream: impl Write, line: impl Display) {
        if !self.is_silent {
            // A closed pipe is no reason to lose a run.
            let _ = self.bars.suspend(|| writeln!(stream, "{line}"));
        }
    }
}

/// The number, and the noun with an `s` if it needs one.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
