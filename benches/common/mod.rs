//! Timing, memory, and the tables in the docs.

#![allow(dead_code, unused_imports, reason = "each benchmark uses a part")]

pub mod comparison;
pub mod encoder;
pub mod peak;
mod peer;
mod simd;
pub mod turns;

use std::borrow::Borrow;
use std::time::Instant;

use anyhow::Result;
use candle_core::{DType, Device, Shape, Tensor};
use candle_layers::{Generator, Init, NormalOptions};
use clap::Parser;
pub use {peer::Peer, simd::Side, simd::Simd};

const PAGE: &str = "docs/performance.md";
/// Contenders take turns this many times, and each keeps its best median.
pub const ROUNDS: usize = 3;

#[derive(Parser)]
pub struct Args {
    /// Run only the rows whose names contain this.
    pub filter: Option<String>,
    /// A Python that has PyTorch, to time it too.
    #[arg(long)]
    pub python: Option<String>,
    /// Rewrite the tables in docs/performance.md.
    #[arg(long, requires = "python", conflicts_with = "filter")]
    pub write: bool,
    /// Run one contender in this process, so that its peak memory can be told apart.
    #[arg(long, hide = true)]
    pub child: Option<String>,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

impl Args {
    pub fn wants(&self, name: &str) -> bool {
        self.filter.as_ref().is_none_or(|filter| name.contains(filter))
    }

    /// With `--write`, [publishes](publish) `text`.
    pub fn publish(&self, name: &str, text: &str) -> Result<()> {
        if self.write { publish(name, text) } else { Ok(()) }
    }
}

/// Puts `text` between the page's two `<!-- name -->` lines.
pub fn publish(name: &str, text: &str) -> Result<()> {
    let (page, marker) = (std::fs::read_to_string(PAGE)?, format!("<!-- {name} -->\n"));
    let [before, _, after] = page.split(&marker).collect::<Vec<_>>()[..] else {
        anyhow::bail!("{PAGE} must have two lines that read {marker}")
    };
    Ok(std::fs::write(PAGE, [before, text, after].join(&marker))?)
}

pub fn threads() -> usize {
    candle_core::utils::barrier_pool().n_workers() + 1
}

pub fn random(shape: impl Into<Shape>, dtype: DType, seed: u64) -> Result<Tensor> {
    Ok(Init::Normal(NormalOptions::default()).sample(shape, dtype, &Device::Cpu, &mut Generator::new(seed))?)
}

/// The median time of a call, over batches of at least a millisecond. `peer.py` times PyTorch the same way.
pub fn median_seconds(budget: f64, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut batch = |calls: u32| -> Result<f64> {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        Ok(start.elapsed().as_secs_f64())
    };
    batch(1)?;
    let mut calls = 1;
    while batch(calls)? < 1e-3 {
        calls *= 2;
    }
    let mut times = Vec::new();
    while times.len() < 3 || times.iter().sum::<f64>() < budget {
        times.push(batch(calls)?);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2] / f64::from(calls))
}

/// A figure of this process from Linux's `/proc/self/status`, such as `VmHWM`, in MiB. NaN elsewhere.
pub fn memory_mib(key: &str) -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib = status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().nth(1)?.parse::<f64>().ok());
    kib.map_or(f64::NAN, |kib| kib / 1024.0)
}

/// The result of `work`, and the MiB by which it raised the peak resident size. NaN where the peak can't be reset.
pub fn peak_memory_growth<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let was_reset = std::fs::write("/proc/self/clear_refs", "5").is_ok();
    let before = memory_mib("VmRSS");
    let result = work()?;
    Ok((result, if was_reset { memory_mib("VmHWM") - before } else { f64::NAN }))
}

pub fn geometric_mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let logs: Vec<f64> = values.into_iter().map(f64::ln).collect();
    (logs.iter().sum::<f64>() / logs.len() as f64).exp()
}

/// Three significant digits, or a dash for a figure that wasn't measured.
pub fn figure(value: f64) -> String {
    if !value.is_finite() {
        return "–".into();
    }
    format!("{value:.*}", (2.0 - value.abs().log10().floor()).clamp(0.0, 3.0) as usize)
}

/// A Markdown table that prints its rows as they come.
pub struct Table(pub String);

impl Table {
    pub fn new(columns: &[impl Borrow<str>]) -> Self {
        let mut table = Self(String::new());
        println!();
        table.line(format!("| {} |", columns.join(" | ")));
        table.line(format!("|---|{}", "---:|".repeat(columns.len() - 1)));
        table
    }

    pub fn row(&mut self, name: &str, values: &[f64]) {
        self.line(format!("| {name} | {} |", values.iter().copied().map(figure).collect::<Vec<_>>().join(" | ")));
    }

    pub fn line(&mut self, line: String) {
        println!("{line}");
        self.0 += &(line + "\n");
    }
}
