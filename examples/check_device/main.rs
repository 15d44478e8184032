//! Checks a GPU in three stages, each of which goes on past a failure, and ends with a report to paste into a bug.

#[path = "../../tests/common/mod.rs"]
mod checks;
#[path = "../common/mod.rs"]
mod common;
mod report;
mod timing;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use checks::bounds::Check;
use checks::roster::all_checks;
use checks::table::{Op, all_ops};
use clap::{Parser, ValueEnum};
use report::Findings;

const DEFAULT_DEVICE: &str = if cfg!(feature = "cuda") {
    "cuda"
} else if cfg!(feature = "metal") {
    "metal"
} else {
    "cpu"
};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Stage {
    /// Compile every kernel, and run nothing on the GPU
    Compile,
    /// Compare each op, forward and backward, and whole training steps with the CPU
    Compare,
    /// Time them, beside candle-nn and a plain copy
    Time,
}

/// Compiles every kernel for a device, compares its results with the CPU's, and times it.
#[derive(Parser)]
struct Args {
    /// Take only the ops and steps whose names contain this
    filter: Option<String>,
    /// cuda, metal or cpu
    #[arg(long, default_value = DEFAULT_DEVICE, value_parser = common::parse_device)]
    device: Device,
    /// The stages to run, with commas between them
    #[arg(long, value_delimiter = ',', default_value = "compile,compare,time")]
    stage: Vec<Stage>,
    /// The size of the timed tensor, in MiB
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..=8192))]
    mib: u16,
    /// Write the times to this JSON file, from which tests/pytorch/time_twins.py times PyTorch
    #[arg(long)]
    times: Option<PathBuf>,
}

impl Args {
    fn wants(&self, name: &str) -> bool {
        self.filter.as_ref().is_none_or(|part| name.to_lowercase().contains(&part.to_lowercase()))
    }

    fn dtypes(&self) -> impl Iterator<Item = DType> {
        checks::FLOATS.into_iter().filter(|&dtype| checks::computes_in(&self.device, dtype))
    }

    fn checks<'a>(&self, ops: &'a [Op]) -> Vec<Check<'a>> {
        let all = self.dtypes().flat_map(|dtype| all_checks(ops, dtype, self.device.is_metal()));
        all.filter(|check| self.wants(&check.name)).collect()
    }
}

fn compile(checks: &[Check], device: &Device) -> Findings {
    let mut findings = Findings::begin("compile");
    let outcomes = candle_layers::testing::compile_kernels(device, || {
        for check in checks {
            findings.attempt(&check.name, || check.run(&Device::Cpu));
        }
    });
    let kernels = outcomes.len();
    let compiled = outcomes.into_iter().filter_map(|outcome| findings.attempt("a kernel", || Ok(outcome?))).count();
    findings.end(if device.is_cpu() {
        "nothing to do on the CPU".into()
    } else {
        format!("{compiled} of {kernels} kernels compiled")
    })
}

fn compare(checks: &[Check], device: &Device) -> Findings {
    let mut findings = Findings::begin("compare");
    let shares = checks.iter().filter_map(|check| findings.attempt(&check.name, || check.compare(&check.run(device)?)));
    let shares: Vec<f64> = shares.collect();
    findings.end(format!(
        "{} of {} checks agree with the CPU; their sums take at most {:.0}% of a bound",
        shares.len(),
        checks.len(),
        100.0 * checks::largest(&shares)
    ))
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let ops = all_ops();
    let checks = args.checks(&ops);
    let is_timed = args.stage.contains(&Stage::Time);
    let names_a_timed_step = is_timed && timing::networks().iter().any(|(name, ..)| args.wants(name));
    ensure!(
        !checks.is_empty() || names_a_timed_step,
        "no name contains that; try `silu`, `layer_norm`, `adamw` or `step`"
    );
    ensure!(is_timed || args.times.is_none(), "`--times` needs the stage `time`");
    // Before the work, so that a wrong path doesn't waste it.
    let create = |path: &PathBuf| std::fs::File::create(path).with_context(|| path.display().to_string());
    let times_file = args.times.as_ref().map(create).transpose()?;

    let mut stages = Vec::new();
    let mut times = Vec::new();
    if args.stage.contains(&Stage::Compile) {
        stages.push(compile(&checks, &args.device));
    }
    if args.stage.contains(&Stage::Compare) {
        stages.push(compare(&checks, &args.device));
    }
    if is_timed {
        stages.push(timing::run(&args, &ops, &mut times));
    }
    report::print(&args.device, &stages);
    if let Some(file) = times_file {
        serde_json::to_writer(file, &times)?;
    }
    Ok(if stages.iter().all(Findings::passed) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
