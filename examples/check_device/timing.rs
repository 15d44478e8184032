//! The last stage: times each op and whole training steps.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_layers::defer_checks;
use candle_layers::optim::ParamsAdamW;
use candle_layers::testing::{compile_kernels, counting, isolate_backward};
use serde_json::{Value, json};

use crate::Args;
use crate::report::Findings;
use crate::shared::step::{Trainer, layer_norm_and_gelu, network};
use crate::shared::table::{Input, Op, Sums};
use crate::shared::{Layout, Trial, place, random};

const COLUMNS: usize = 1024;
const ROWS_IN_A_PLANE: usize = 64;
const MAX_NORM: f64 = 1.0;
/// Small, so that the one batch isn't learnt, which would fill the gradients with subnormals.
const LEARNING_RATE: f64 = 1e-6;

/// Each timed step's name, batch and model.
fn networks() -> [(&'static str, usize, Value); 3] {
    let encoder = |width| {
        let layer = json!({"type": "transformer_encoder_layer", "d_model": width, "nhead": 4, "dim_feedforward": 4 * width, "dropout": 0});
        vec![layer]
    };
    [
        ("a training step, two encoder layers", 2048, network(&[64, 256, 256, 10], encoder)),
        ("a training step, SiLU", 4096, network(&[64, 256, 256, 256, 10], |_| vec![json!("silu")])),
        (
            "a training step, LayerNorm and GELU",
            8192,
            network(&[128, 128, 128, 128, 128, 128, 128, 10], layer_norm_and_gelu),
        ),
    ]
}

/// The measurements so far. Their file is whole after each, in case the run is stopped.
pub struct Records {
    path: Option<PathBuf>,
    records: Vec<Value>,
}

impl Records {
    pub fn new(path: Option<PathBuf>) -> Result<Self> {
        let records = Self { path, records: Vec::new() };
        records.write()?;
        Ok(records)
    }

    fn push(&mut self, record: Value) -> Result<()> {
        self.records.push(record);
        self.write()
    }

    fn write(&self) -> Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        std::fs::write(path, serde_json::to_vec(&self.records)?).with_context(|| path.display().to_string())
    }
}

fn wanted_ops<'a>(args: &Args, ops: &'a [Op]) -> Vec<&'a Op> {
    let multiplies = |op: &Op| matches!(op.sums, Sums::Products(_) | Sums::Chain);
    ops.iter().filter(|op| args.wants(op.name) && !(args.without_products && multiplies(op))).collect()
}

fn wanted_networks(args: &Args) -> Vec<(&'static str, usize, Value)> {
    networks().into_iter().filter(|(name, ..)| args.wants(name) && !args.without_products).collect()
}

pub fn has_work(args: &Args, ops: &[Op]) -> bool {
    !wanted_ops(args, ops).is_empty() || !wanted_networks(args).is_empty()
}

/// Adds a record of each measurement to `times`. The steps come first, as they say the most.
pub fn run(args: &Args, ops: &[Op], times: &mut Records) -> Findings {
    let mut findings = Findings::begin("time");
    let mut summary = Vec::new();
    #[cfg(feature = "cuda")]
    findings.attempt("the memory pool", || keep_freed_memory(&args.device));
    for (name, batch, config) in wanted_networks(args) {
        let line = findings.attempt(name, || time_step(name, batch, &config, &args.device, times));
        summary.extend(line.inspect(|line| println!("{line}")));
    }

    let ops = wanted_ops(args, ops);
    // Small tensors take the same kernels. A failure shows again when its op is timed.
    compile_kernels(&args.device, || {
        for (dtype, op) in args.dtypes().flat_map(|dtype| ops.iter().map(move |op| (dtype, op))) {
            drop(Trial::new([2, ROWS_IN_A_PLANE, 64], dtype, Layout::Contiguous).run(op, &Device::Cpu));
        }
    });
    for dtype in args.dtypes().filter(|_| !ops.is_empty()) {
        let Some(bench) = findings.attempt(&format!("a copy in {dtype:?}"), || Bench::new(args, dtype)) else {
            continue;
        };
        println!("\n{dtype:?}, {} MiB: a plain copy moves {:.0} GB/s", args.mib, bench.copy_rate / 1e9);
        println!(" ours, ms    GB/s  % of copy  candle-nn, ms  backward, ms  op");
        let timed = ops.iter().filter_map(|op| findings.attempt(op.name, || bench.time(op, times)));
        let mut shares: Vec<f64> = timed.collect();
        shares.sort_by(f64::total_cmp);
        if let Some(median) = shares.get(shares.len() / 2) {
            summary.push(format!(
                "{dtype:?}: the median op has {median:.0}% of a copy's {:.0} GB/s",
                bench.copy_rate / 1e9
            ));
        }
    }
    println!();
    findings.end(summary.join("\n  "))
}

/// By default CUDA unmaps freed memory at each wait, which would take longer than the ops. PyTorch keeps its own too.
#[cfg(feature = "cuda")]
fn keep_freed_memory(device: &Device) -> Result<()> {
    use candle_core::cuda::cudarc::driver::{result, sys};

    let Device::Cuda(device) = device else { return Ok(()) };
    let context = device.cuda_stream().context().clone();
    if !context.has_async_alloc() {
        return Ok(());
    }
    let mut threshold = u64::MAX;
    // SAFETY: the device is open, and this attribute is a u64.
    unsafe {
        let pool = result::device::get_default_mem_pool(context.cu_device())?;
        let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        Ok(result::mem_pool::set_attribute(pool, attribute, (&raw mut threshold).cast())?)
    }
}

/// The time of one more call. A wait makes candle give back its idle buffers, so each batch begins by allocating; the
/// difference between a long batch and a short one leaves that out. `time_twins.py` times PyTorch the same way.
fn seconds<T>(device: &Device, mut call: impl FnMut() -> candle_core::Result<T>) -> candle_core::Result<f64> {
    const SHORTEST_BATCH: f64 = 0.005;
    let mut batch = |calls: u32| -> candle_core::Result<f64> {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call().map(drop))?;
        device.synchronize()?;
        Ok(start.elapsed().as_secs_f64())
    };
    // It compiles the kernels.
    batch(1)?;
    let mut calls = 2;
    while batch(calls)? < SHORTEST_BATCH {
        calls *= 2;
    }
    let short = batch(calls)?.min(batch(calls)?);
    let long = batch(4 * calls)?.min(batch(4 * calls)?);
    // Noise can swallow the difference.
    Ok(if long > short { (long - short) / f64::from(3 * calls) } else { long / f64::from(4 * calls) })
}

fn bytes<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> f64 {
    tensors.into_iter().map(|tensor| (tensor.elem_count() * tensor.dtype().size_in_bytes()) as f64).sum()
}

struct Bench {
    large: [Tensor; 2],
    /// In bytes a second, read and written.
    copy_rate: f64,
}

impl Bench {
    fn new(args: &Args, dtype: DType) -> Result<Self> {
        let planes = (usize::from(args.mib) << 20) / dtype.size_in_bytes() / COLUMNS / ROWS_IN_A_PLANE;
        let tiled = |seed| {
            let plane = place(&random((1, ROWS_IN_A_PLANE, COLUMNS), seed), &args.device, dtype);
            plane.broadcast_as((planes, ROWS_IN_A_PLANE, COLUMNS))?.contiguous()
        };
        let large = [tiled(0)?, tiled(1)?];
        // `Tensor::copy` only shares the buffer on Metal.
        let copy_rate = 2.0 * bytes(&large[..1]) / seconds(&args.device, || large[0].force_contiguous())?;
        Ok(Self { large, copy_rate })
    }

    /// Prints the op's row, and gives its forward bandwidth in percent of the copy's.
    fn time(&self, op: &Op, times: &mut Records) -> Result<f64> {
        let device = self.large[0].device();
        let dtype = self.large[0].dtype();
        let input = |(index, input): (usize, &Input)| match input {
            Input::Same => self.large[index % 2].clone(),
            _ => place(&random(input.shape(self.large[0].dims()), index as u64), device, dtype),
        };
        let inputs: Vec<Tensor> = op.inputs.iter().enumerate().map(input).collect();
        let forward = defer_checks(|| seconds(device, || (op.run)(&inputs)))?;
        let peer = match stock(op.name, &inputs) {
            Some(Ok(_)) => format!("{:.3}", 1e3 * seconds(device, || stock(op.name, &inputs).transpose())?),
            _ => "-".into(),
        };

        let variables: Vec<Tensor> =
            inputs.iter().map(|input| Ok(Var::from_tensor(input)?.into_inner())).collect::<Result<_>>()?;
        let (output, backward) = isolate_backward(|| (op.run)(&variables))?;
        let grad = output.ones_like()?;
        let backward = seconds(device, || backward(&grad))?;

        let rate = bytes(inputs.iter().chain([&output])) / forward;
        let share = 100.0 * rate / self.copy_rate;
        println!(
            "{:9.3} {:7.0} {share:10.0} {peer:>14} {:13.3}  {}",
            forward * 1e3,
            rate / 1e9,
            backward * 1e3,
            op.name
        );
        let shapes = Vec::from_iter(inputs.iter().map(Tensor::dims));
        times.push(json!({"name": op.name, "dtype": dtype.as_str(), "shapes": shapes, "forward": forward, "backward": backward}))?;
        Ok(share)
    }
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

/// A line about one step in f32: the forward pass, cross-entropy, the backward pass, clipping and AdamW.
fn time_step(name: &str, batch: usize, config: &Value, device: &Device, times: &mut Records) -> Result<String> {
    let params = ParamsAdamW { lr: LEARNING_RATE, ..ParamsAdamW::default() };
    let mut trainer = Trainer::new(config, params, device, DType::F32, 0)?;
    let features = config["layers"][0]["in_features"].as_u64().unwrap_or_default() as usize;
    let x = place(&random((batch, features), 0), device, DType::F32);
    let targets = Tensor::from_iter((0..batch).map(|row| (row % 10) as u32), device)?;

    let mut step = || trainer.step(&x, &targets, MAX_NORM);
    let (time, counts) = defer_checks(|| Ok((seconds(device, &mut step)?, counting(step).1)))?;
    times.push(json!({"name": name, "config": config, "shape": x.dims(), "lr": LEARNING_RATE, "max_norm": MAX_NORM, "step": time}))?;
    Ok(format!("{name}: {:.3} ms, {} launches, {} readbacks", time * 1e3, counts.launches, counts.readbacks))
}
