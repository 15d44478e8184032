//! Compares every op on a GPU with the CPU, and times it beside candle-nn and a plain copy.

#[path = "../tests/common/mod.rs"]
mod checks;
mod common;

use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module, Tensor, Var};
use checks::table::{Input, Op, all_ops};
use checks::{LAYOUTS, Trial, largest, place, random};
use clap::Parser;

const COLUMNS: usize = 1024;
const DEFAULT_DEVICE: &str = if cfg!(feature = "cuda") {
    "cuda"
} else if cfg!(feature = "metal") {
    "metal"
} else {
    "cpu"
};

/// Compares every op on a device with the CPU, and prints its error, time and bandwidth.
#[derive(Parser)]
struct Args {
    /// Check only the ops whose names contain this
    filter: Option<String>,
    /// cuda, metal or cpu
    #[arg(long, default_value = DEFAULT_DEVICE, value_parser = common::parse_device)]
    device: Device,
    /// The size of the timed tensor, in MiB
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..=8192))]
    mib: u16,
}

/// The best mean of three batches, after a first call that compiles the kernels.
fn seconds<T>(device: &Device, call: impl Fn() -> candle_core::Result<T>) -> Result<f64> {
    let batch = |calls: u32| -> Result<f64> {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call().map(drop))?;
        device.synchronize()?;
        Ok(start.elapsed().as_secs_f64() / f64::from(calls))
    };
    batch(1)?;
    Ok(batch(5)?.min(batch(5)?).min(batch(5)?))
}

/// candle-nn's way to the same values, if it has one.
fn stock(name: &str, x: &[Tensor]) -> Option<candle_core::Result<Tensor>> {
    use candle_nn::{Activation, ops};
    let activation = match name.strip_prefix(r#"{"type": ""#).unwrap_or(name).trim_end_matches(['"', '}']) {
        "leaky_relu" => Activation::LeakyRelu(0.01),
        "elu" => Activation::Elu(1.0),
        "tanh" => return Some(x[0].tanh()),
        "hardtanh" => return Some(x[0].clamp(-1f32, 1f32)),
        r#"softmax", "dim": -1"# => return Some(ops::softmax_last_dim(&x[0])),
        "layer_norm" => return Some(ops::layer_norm(&x[0], &x[1], &x[2], 1e-5)),
        "rms_norm" => return Some(ops::rms_norm(&x[0], &x[1], 1e-6)),
        other => serde_json::from_value(other.into()).ok()?,
    };
    Some(activation.forward(&x[0]))
}

/// The largest difference from the CPU in any layout, relative to the largest value, and whether all are in bounds.
fn compare(op: &Op, device: &Device, dtype: DType) -> Result<(f64, bool)> {
    let (mut worst, mut passed) = (0f64, true);
    for trial in
        LAYOUTS.into_iter().flat_map(|layout| [[4, 5, 22], [2, 6, 528]].map(|shape| Trial::new(shape, dtype, layout)))
    {
        let (actual, expected) = (trial.run(op, device)?, trial.run(op, &Device::Cpu)?);
        for (actual, expected) in actual.iter().zip(&expected) {
            let differences: Vec<f64> = actual.iter().zip(expected).map(|(a, b)| a - b).collect();
            worst = worst.max(largest(&differences) / largest(expected));
        }
        passed &= trial.check(op, &actual, &expected).inspect_err(|error| eprintln!("{error:#}")).is_ok();
    }
    Ok((worst, passed))
}

fn bytes<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> f64 {
    tensors.into_iter().map(|tensor| (tensor.elem_count() * tensor.dtype().size_in_bytes()) as f64).sum()
}

fn report(op: &Op, large: &[Tensor; 2], copy_rate: f64) -> Result<bool> {
    let (device, dtype) = (large[0].device(), large[0].dtype());
    let (error, passed) = compare(op, device, dtype)?;
    let input = |(index, input): (usize, &Input)| match input {
        Input::Same => large[index].clone(),
        _ => place(&random(input.shape(large[0].dims()), index as u64), device, dtype),
    };
    let inputs: Vec<Tensor> = op.inputs.iter().enumerate().map(input).collect();
    let forward = seconds(device, || (op.run)(&inputs))?;
    let peer = match stock(op.name, &inputs) {
        Some(Ok(_)) => format!("{:.3}", 1e3 * seconds(device, || stock(op.name, &inputs).transpose())?),
        _ => "-".into(),
    };

    let variables: Vec<Tensor> =
        inputs.iter().map(|input| Ok(Var::from_tensor(input)?.into_inner())).collect::<Result<_>>()?;
    let (output, backward) = candle_layers::__isolate_backward(|| (op.run)(&variables))?;
    let grad = output.ones_like()?;
    let backward = seconds(device, || backward(&grad))?;
    let rate = bytes(inputs.iter().chain([&output])) / forward;
    println!(
        "{:4} {error:8.1e} {:9.3} {:7.0} {:6.0}% {peer:>10} {:9.3}  {}",
        if passed { "ok" } else { "FAIL" },
        forward * 1e3,
        rate / 1e9,
        100.0 * rate / copy_rate,
        backward * 1e3,
        op.name
    );
    Ok(passed)
}

fn main() -> Result<()> {
    let args = Args::parse();
    let ops: Vec<Op> =
        all_ops().into_iter().filter(|op| args.filter.as_ref().is_none_or(|part| op.name.contains(part))).collect();
    ensure!(!ops.is_empty(), "no op's name contains that");
    let mut failures = 0;
    for dtype in checks::FLOATS.into_iter().filter(|&dtype| dtype != DType::F64 || !args.device.is_metal()) {
        let rows = (usize::from(args.mib) << 20) / dtype.size_in_bytes() / COLUMNS / 64;
        let tile = |seed| {
            place(&random((1, 64, COLUMNS), seed), &args.device, dtype).broadcast_as((rows, 64, COLUMNS))?.contiguous()
        };
        let large = [tile(0)?, tile(1)?];
        // `Tensor::copy` only shares the buffer on Metal.
        let copy_rate = 2.0 * bytes(&large[..1]) / seconds(&args.device, || large[0].force_contiguous())?;
        println!(
            "\n{dtype:?} on {:?}, {} MiB: a plain copy moves {:.0} GB/s",
            args.device.location(),
            args.mib,
            copy_rate / 1e9
        );
        println!("        error  ours, ms    GB/s of copy  candle-nn  backward  op");
        for op in &ops {
            failures += usize::from(!report(op, &large, copy_rate)?);
        }
    }
    ensure!(failures == 0, "{failures} comparisons with the CPU failed");
    println!("\nevery op agrees with the CPU");
    Ok(())
}
