//! Checks a GPU in four stages, each of which goes on past a failure, and ends with a report to paste into a bug.

#[path = "../common/mod.rs"]
mod common;
mod part;
mod report;
#[path = "../../tests/common/mod.rs"]
mod shared;
mod timing;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use candle_core::{DType, Device};
use candle_layers::testing::compile_kernels;
use clap::{Parser, ValueEnum};
use part::Part;
use report::Findings;
use shared::bounds::Check;
use shared::checks::{kernel_checks, model_checks};
use shared::table::all_ops;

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
    /// Compare each op, forward and backward, with the CPU
    Compare,
    /// Compare the loss and gradients of an MLP, a convolutional net and a small Llama, and training steps, with the
    /// CPU
    Models,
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
    #[arg(long, value_delimiter = ',', default_value = "compile,compare,models,time")]
    stage: Vec<Stage>,
    /// The size of the timed tensor, in MiB
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..=8192))]
    mib: u16,
    /// Write the times to this JSON file, from which tests/pytorch/time_twins.py times PyTorch
    #[arg(long)]
    times: Option<PathBuf>,
    /// Time nothing that multiplies matrices
    #[arg(long)]
    without_products: bool,
    /// Take one of several equal parts of the checks, such as 3/16, so that processes can share them
    #[arg(long, default_value = "1/1")]
    part: Part,
    /// Print each check that passes too
    #[arg(long)]
    verbose: bool,
}

impl Args {
    fn wants(&self, name: &str) -> bool {
        self.filter.as_ref().is_none_or(|part| name.to_lowercase().contains(&part.to_lowercase()))
    }

    fn dtypes(&self) -> impl Iterator<Item = DType> {
        shared::FLOATS.into_iter().filter(|&dtype| shared::computes_in(&self.device, dtype))
    }

    /// Those of `checks_in` each dtype that are wanted.
    fn checks<'a>(&self, checks_in: impl Fn(DType, bool) -> Vec<Check<'a>>) -> Vec<Check<'a>> {
        let all = self.dtypes().flat_map(|dtype| checks_in(dtype, self.device.is_metal()));
        self.part.of(all.filter(|check| self.wants(&check.name)).collect())
    }
}

fn compile(checks: &[&Check], device: &Device) -> Findings {
    let mut findings = Findings::begin("compile");
    let outcomes = compile_kernels(device, || {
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

fn compare(stage: &'static str, checks: &[Check], args: &Args) -> Findings {
    let mut findings = Findings::begin(stage);
    if !args.stage.contains(&Stage::Compile) {
        // Launches would compile them one by one. A kernel that fails here fails again at its check.
        compile_kernels(&args.device, || checks.iter().for_each(|check| drop(check.run(&Device::Cpu))));
    }
    let mut shares = Vec::new();
    for check in checks {
        let Some(share) = findings.attempt(&check.name, || check.compare(&check.run(&args.device)?)) else { continue };
        if args.verbose {
            println!("ok {:3.0}% of its bound: {}", 100.0 * share, check.name);
        }
        shares.push(share);
    }
    findings.end(format!(
        "{} of {} checks agree with the CPU; their sums take at most {:.0}% of a bound",
        shares.len(),
        checks.len(),
        100.0 * shared::largest(&shares)
    ))
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let runs = |stage| args.stage.contains(&stage);
    let ops = all_ops();
    let of_kernels = args.checks(|dtype, flushes| kernel_checks(&ops, dtype, flushes));
    let of_models = args.checks(model_checks);
    let all = Vec::from_iter(of_kernels.iter().chain(&of_models));
    let has_work = |stage: &Stage| match stage {
        Stage::Compile => !all.is_empty(),
        Stage::Compare => !of_kernels.is_empty(),
        Stage::Models => !of_models.is_empty(),
        Stage::Time => timing::has_work(&args, &ops),
    };
    let stages =
        Vec::from_iter(Stage::value_variants().iter().copied().filter(|stage| runs(*stage) && has_work(stage)));
    ensure!(
        !stages.is_empty(),
        "no check of these stages has that name; try `silu` in `compare`, or `llama` in `models`"
    );
    ensure!(runs(Stage::Time) || args.times.is_none(), "`--times` needs the stage `time`");
    // Before the work, so that a wrong path doesn't waste it.
    let mut times = timing::Records::new(args.times.clone())?;

    let run = |stage| match stage {
        Stage::Compile => compile(&all, &args.device),
        Stage::Compare => compare("compare", &of_kernels, &args),
        Stage::Models => compare("models", &of_models, &args),
        Stage::Time => timing::run(&args, &ops, &mut times),
    };
    let findings = Vec::from_iter(stages.into_iter().map(run));
    report::print(&args.device, &findings);
    Ok(if findings.iter().all(Findings::passed) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
