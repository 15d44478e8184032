//! Times the matrix products of the benchmarks' networks beside the most that the machine can do.

mod common;

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_layers::testing::{matmul, with_bytes};
use clap::Parser;
use common::{Args, ROUNDS, Simd, Table, median_seconds, peak, random};

const SECONDS_IN_A_TURN: f64 = 0.05;

/// Each network's rows, and the inputs, the outputs and the number of each kind of its linear layers.
const NETWORKS: [(&str, usize, &[[usize; 3]]); 7] = [
    ("MLP, 128 wide, batch 64", 64, &[[64, 128, 1], [128, 128, 1], [128, 10, 1]]),
    ("MLP, 1024 wide, batch 256", 256, &[[784, 1024, 1], [1024, 1024, 1], [1024, 10, 1]]),
    ("MLP, 256 wide, batch 4096", 4096, &[[64, 256, 1], [256, 256, 2], [256, 10, 1]]),
    ("MLP, 128 wide, batch 8192", 8192, &[[128, 128, 6], [128, 10, 1]]),
    ("encoder, 2,048 tokens", 2048, &[[256, 768, 4], [256, 256, 4], [256, 1024, 4], [1024, 256, 4], [256, 10, 1]]),
    ("SmolLM2's blocks, 256 tokens", 256, SMOL_LM),
    ("SmolLM2's blocks, 1,024 tokens", 1024, SMOL_LM),
];
const SMOL_LM: &[[usize; 3]] = &[[576, 576, 2], [576, 192, 2], [576, 1536, 2], [1536, 576, 1]];

fn best_seconds(call: impl Fn() -> Result<()>) -> Result<f64> {
    (0..ROUNDS).try_fold(f64::INFINITY, |best, _| Ok(best.min(median_seconds(SECONDS_IN_A_TURN, &call)?)))
}

/// Those of a linear layer's output, its input's gradient, and its weight's.
fn seconds_each_way(rows: usize, inputs: usize, outputs: usize) -> Result<[f64; 3]> {
    let x = random((rows, inputs), DType::F32, 0)?;
    let weight = random((outputs, inputs), DType::F32, 1)?;
    let grad = random((rows, outputs), DType::F32, 2)?;
    let seconds = |a: &Tensor, b: &Tensor| best_seconds(|| Ok(matmul(a, b, None).map(drop)?));
    Ok([seconds(&x, &weight.t()?)?, seconds(&grad, &weight)?, seconds(&grad.t()?, &x)?])
}

/// The shares of the peak that a network's products reach each way, and all together.
fn shares_of_peak(rows: usize, layers: &[[usize; 3]], peak: f64) -> Result<[f64; 4]> {
    let mut at_peak = 0.0;
    let mut totals = [0.0; 3];
    for &[inputs, outputs, count] in layers {
        at_peak += (2 * count * rows * inputs * outputs) as f64 / peak;
        for (total, seconds) in totals.iter_mut().zip(seconds_each_way(rows, inputs, outputs)?) {
            *total += count as f64 * seconds;
        }
    }
    let [forward, by_input, by_weight] = totals;
    Ok([forward, by_input, by_weight, (forward + by_input + by_weight) / 3.0].map(|seconds| 100.0 * at_peak / seconds))
}

fn compare_with_peak(args: &Args) -> Result<()> {
    let mut peaks = vec![0.0; Simd::all().len()];
    let columns = Simd::headings(&["forward", "to the input", "to the weight", "all"]);
    let mut means = vec![0.0; columns.len()];
    let mut table = Table::new(&[vec!["% of the peak".into()], columns].concat());
    let networks = Vec::from_iter(NETWORKS.into_iter().filter(|(name, ..)| args.wants(name)));
    for &(name, rows, layers) in &networks {
        let mut shares = Vec::new();
        for (set, peak) in Simd::all().into_iter().zip(&mut peaks) {
            // The clock's speed drifts, so the peak is the highest yet.
            *peak = peak::operations_per_second(set).max(*peak);
            shares.extend(set.instructions.force(|| shares_of_peak(rows, layers, *peak))?);
        }
        table.row(name, &shares);
        means.iter_mut().zip(shares).for_each(|(mean, share)| *mean += share / networks.len() as f64);
    }
    table.row("**mean**", &means);
    let peaks =
        Simd::all().into_iter().zip(peaks).map(|(set, peak)| format!("{:.0} GFLOP/s on {}", peak / 1e9, set.name()));
    table.line(format!("\nThe peak is {}.", Vec::from_iter(peaks).join(", and ")));
    args.publish("products", &table.0)
}

/// Several weights take turns, so that none is still in a cache when it is read again.
fn compare_with_bandwidth(args: &Args) -> Result<()> {
    const WEIGHTS: usize = 8;
    const INPUTS: usize = 2048;
    const OUTPUTS: usize = 8192;
    let values = random((WEIGHTS, INPUTS * OUTPUTS), DType::F32, 0)?;
    let read = |set| with_bytes(&values, |bytes| Ok(peak::bytes_per_second(set, bytemuck::cast_slice(bytes))));
    let bandwidth = Simd::all().into_iter().try_fold(0.0, |best, set| read(set).map(|rate| rate.max(best)))?;

    let columns = Simd::headings(&["ms", "% of the bandwidth"]);
    let mut table = Table::new(&[vec!["One row times 2048 × 8192".into()], columns].concat());
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let values = values.to_dtype(dtype)?;
        let x = random((1, INPUTS), dtype, 1)?;
        let as_in_a_layer = |index| values.get(index)?.reshape((OUTPUTS, INPUTS))?.t();
        let row_major = |index| values.get(index)?.reshape((INPUTS, OUTPUTS));
        let layouts: [(_, &dyn Fn(_) -> _); 2] = [("as in `Linear`", &as_in_a_layer), ("row-major", &row_major)];
        for (layout, weight) in layouts {
            let weights: Vec<Tensor> = (0..WEIGHTS).map(weight).collect::<Result<_, _>>()?;
            let all = || weights.iter().try_for_each(|weight| Ok(matmul(&x, weight, None).map(drop)?));
            let bytes = (INPUTS * OUTPUTS * dtype.size_in_bytes()) as f64;
            let mut figures = Vec::new();
            for set in Simd::all() {
                let seconds = set.instructions.force(|| best_seconds(all))? / WEIGHTS as f64;
                figures.extend([seconds * 1e3, 100.0 * bytes / seconds / bandwidth]);
            }
            table.row(&format!("{}, {layout}", dtype.as_str()), &figures);
        }
    }
    table.line(format!("\nA loop that only reads has a bandwidth of {:.0} GB/s.", bandwidth / 1e9));
    args.publish("one row", &table.0)
}

fn main() -> Result<()> {
    let args = Args::parse();
    compare_with_peak(&args)?;
    if args.wants("one row") { compare_with_bandwidth(&args) } else { Ok(()) }
}
