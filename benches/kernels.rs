//! Times the kernels beside candle-nn, PyTorch and a threaded copy. Allocation is included.

mod common;
#[path = "../examples/common/plot.rs"]
mod plot;

use std::hint::black_box;
use std::sync::Mutex;

use anyhow::Result;
use candle_core::{D, DType, Module, ModuleT, Tensor, Var};
use candle_layers::{Activation, LayerNorm, RMSNorm, autograd, swiglu_pair};
use clap::Parser;
use common::{Args, Peer, ROUNDS, Table, figure, geometric_mean, median_seconds, peak_memory_growth, random};
use serde_json::json;

const OPS: [&str; 6] = ["leaky_relu", "hardtanh", "silu", "gelu", "mish", "tanh"];
const DTYPES: [DType; 2] = [DType::F32, DType::BF16];
const SIZES: [(&str, usize); 4] = [("1K", 1 << 10), ("64K", 1 << 16), ("1M", 1 << 20), ("16M", 1 << 24)];
const BUDGET: f64 = 0.08;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    Forward,
    /// The backward kernels alone.
    Backward,
    /// The forward pass, and then `autograd::backward`.
    Autograd,
    /// The forward pass, and then candle's `backward()`.
    StockAutograd,
    Transposed,
}

struct Cell {
    name: String,
    op: &'static str,
    mode: Mode,
    dtype: DType,
    shape: Vec<usize>,
}

type Op = Box<dyn Fn(&Tensor) -> candle_core::Result<Tensor>>;
type Call = Box<dyn FnMut() -> Result<()>>;

impl Cell {
    fn other_input(&self, shape: &[usize]) -> Result<Tensor> {
        let values = random(shape, self.dtype, 1)?;
        Ok(if self.mode == Mode::Backward { Var::from_tensor(&values)?.into_inner() } else { values })
    }

    fn ours(&self) -> Result<Op> {
        let weight = || self.other_input(&self.shape[1..]);
        let module = |module: Box<dyn ModuleT>| -> Op { Box::new(move |x| module.forward_t(x, true)) };
        let activation = |json| anyhow::Ok(module(Box::new(serde_json::from_value::<Activation>(json)?)));
        Ok(match self.op {
            "swiglu" => {
                let up = self.other_input(&self.shape)?;
                Box::new(move |x| swiglu_pair(x, &up))
            }
            "layer_norm" => module(Box::new(LayerNorm::new(weight()?, weight()?, 1e-5))),
            "rms_norm" => module(Box::new(RMSNorm::new(weight()?, 1e-5))),
            "softmax" => activation(json!({"type": "softmax", "dim": -1}))?,
            op => activation(json!(op))?,
        })
    }

    /// candle-nn's fastest way to the same values, if it has one.
    fn stock(&self) -> Result<Option<Op>> {
        let other = |shape| self.other_input(shape);
        Ok(Some(match (self.op, self.mode) {
            (_, Mode::Backward | Mode::Autograd) | ("rrelu", _) => return Ok(None),
            ("leaky_relu", _) => Box::new(|x| candle_nn::ops::leaky_relu(x, 0.01)),
            ("hardtanh", _) => Box::new(|x| x.clamp(-1f32, 1f32)),
            ("silu", _) => Box::new(candle_nn::ops::silu),
            ("gelu", _) => Box::new(Tensor::gelu_erf),
            ("mish", _) => Box::new(candle_nn::ops::mish),
            ("tanh", _) => Box::new(Tensor::tanh),
            ("softmax", _) => Box::new(candle_nn::ops::softmax_last_dim),
            ("swiglu", _) => {
                let up = other(&self.shape)?;
                Box::new(move |x| x.silu()? * &up)
            }
            ("layer_norm", _) => {
                let norm = candle_nn::LayerNorm::new(other(&self.shape[1..])?, other(&self.shape[1..])?, 1e-5);
                Box::new(move |x| norm.forward(x))
            }
            _ => {
                let norm = candle_nn::RmsNorm::new(other(&self.shape[1..])?, 1e-5);
                Box::new(move |x| norm.forward(x))
            }
        }))
    }

    fn call(&self, op: Op, x: &Tensor) -> Result<Call> {
        fn timed<T>(call: impl Fn() -> candle_core::Result<T> + 'static) -> Call {
            Box::new(move || Ok(call().map(black_box).map(drop)?))
        }
        let x = match self.mode {
            Mode::Backward | Mode::Autograd | Mode::StockAutograd => Var::from_tensor(x)?.into_inner(),
            Mode::Transposed => x.transpose(D::Minus1, D::Minus2)?,
            _ => x.clone(),
        };
        Ok(match self.mode {
            Mode::Backward => {
                let grad = random(x.shape(), self.dtype, 2)?;
                let (_, backward) = candle_layers::testing::isolate_backward(move || op(&x))?;
                timed(move || backward(&grad))
            }
            Mode::Autograd => timed(move || autograd::backward(&op(&x)?)),
            Mode::StockAutograd => timed(move || op(&x)?.backward()),
            _ => timed(move || op(&x)),
        })
    }

    fn measure(&self, peer: &mut Option<Peer>) -> Result<Times> {
        let x = random(&self.shape[..], self.dtype, 0)?;
        let stock = self.stock()?.map(|op| self.call(op, &x)).transpose()?;
        let copy = (self.mode == Mode::Forward).then(|| copy(x.elem_count() * self.dtype.size_in_bytes()));
        let mut calls = [(0, Some(self.call(self.ours()?, &x)?)), (3, copy), (1, stock)];
        let mode = format!("{:?}", self.mode);
        let request =
            json!({"op": self.op, "mode": mode, "dtype": self.dtype.as_str(), "shape": self.shape, "budget": BUDGET});

        let mut best = [f64::NAN; 4];
        for _ in 0..ROUNDS {
            for (column, call) in &mut calls {
                if let Some(call) = call {
                    best[*column] = best[*column].min(median_seconds(BUDGET, call)?);
                }
            }
            if let Some(peer) = peer {
                best[2] = best[2].min(peer.ask(&request)?[0]);
            }
        }
        Ok(best.map(|seconds| seconds * 1e6))
    }
}

/// The physical limit: the threads copy their shares into a new buffer, on huge pages where there are any.
fn copy(bytes: usize) -> Call {
    let source = vec![1u8; bytes];
    let share = if bytes < 1 << 17 { bytes } else { bytes.div_ceil(common::threads()) };
    Box::new(move || {
        let mut target = Vec::<u8>::with_capacity(bytes);
        #[cfg(target_os = "linux")]
        if bytes >= 2 << 20 {
            // SAFETY: advice changes no contents.
            unsafe {
                libc::madvise(
                    target.as_mut_ptr().map_addr(|address| address & !4095).cast(),
                    bytes,
                    libc::MADV_HUGEPAGE,
                )
            };
        }
        let shares = Mutex::new(target.spare_capacity_mut().chunks_mut(share).zip(source.chunks(share)));
        let work = |_| {
            let next = shares.lock().unwrap().next();
            // In pieces, because the C library copies a large block with an instruction that is slow on some chips.
            let pieces = next.into_iter().flat_map(|(to, from)| to.chunks_mut(2048).zip(from.chunks(2048)));
            pieces.for_each(|(to, from)| _ = black_box(to.write_copy_of_slice(from)));
        };
        if share == bytes {
            work(0)
        } else {
            candle_core::utils::barrier_pool().execute(work)
        }
        Ok(())
    })
}

/// In MiB, or NaN where the peak can't be reset.
fn extra_memory() -> Result<f64> {
    let x = Tensor::ones(10 << 24, DType::F32, &candle_core::Device::Cpu)?;
    let (y, mib) = peak_memory_growth(|| Ok(candle_layers::silu(&x, Default::default())?))?;
    Ok(mib - (y.elem_count() * 4 / (1 << 20)) as f64)
}

fn grid(mode: Mode) -> Vec<Cell> {
    let pairs = OPS.into_iter().flat_map(|op| DTYPES.map(|dtype| (op, dtype)));
    let cell = |op, dtype: DType, (size, count)| Cell {
        name: format!("{op} {} {size}", dtype.as_str()),
        op,
        mode,
        dtype,
        shape: vec![count],
    };
    pairs.flat_map(|(op, dtype)| SIZES.map(|size| cell(op, dtype, size))).collect()
}

fn others() -> Vec<Cell> {
    let cell = |name: &str, op, mode, dtype, shape: &[usize]| Cell {
        name: format!("{op} {name}"),
        op,
        mode,
        dtype,
        shape: shape.into(),
    };
    let (square, f32) = (&[1024, 1024], DType::F32);
    let mut cells = vec![
        cell("1M, transposed", "leaky_relu", Mode::Transposed, f32, square),
        cell("1M, transposed", "silu", Mode::Transposed, f32, square),
        cell("1M, training", "rrelu", Mode::Forward, f32, square),
        cell("160M", "silu", Mode::Forward, f32, &[10 << 24]),
    ];
    for (name, mode, dtype) in [
        ("f16 1M", Mode::Forward, DType::F16),
        ("f16 1M, backward", Mode::Backward, DType::F16),
        ("1M, forward and `autograd::backward`", Mode::Autograd, f32),
        ("1M, forward and `Tensor::backward`", Mode::StockAutograd, f32),
    ] {
        cells.extend(["leaky_relu", "silu", "gelu"].map(|op| cell(name, op, mode, dtype, square)));
    }
    for op in ["swiglu", "softmax", "layer_norm", "rms_norm"] {
        cells.push(cell("4096 × 1024", op, Mode::Forward, f32, &[4096, 1024]));
        cells.push(cell("4096 × 1024, backward", op, Mode::Backward, f32, &[4096, 1024]));
    }
    cells
}

/// Microseconds for ours, candle-nn, PyTorch and the copy.
type Times = [f64; 4];

fn over_pytorch([ours, _, pytorch, _]: &Times) -> f64 {
    pytorch / ours
}

fn over_stock([ours, stock, ..]: &Times) -> f64 {
    stock / ours
}

/// Prints a row for each cell that is wanted.
fn measure(args: &Args, section: &str, cells: &[Cell], peer: &mut Option<Peer>) -> Result<(Table, Vec<Times>)> {
    let mut table = Table::new(&[section, "ours, µs", "candle-nn", "PyTorch", "copy", "× candle-nn", "× PyTorch"]);
    let mut all_times = Vec::new();
    for cell in cells.iter().filter(|cell| args.wants(&format!("{section} {}", cell.name))) {
        let times = cell.measure(peer)?;
        table.row(&cell.name, &[&times[..], &[over_stock(&times), over_pytorch(&times)]].concat());
        all_times.push(times);
    }
    Ok((table, all_times))
}

/// The speeds over PyTorch's in two whole grids, with a row for each op and dtype.
fn summary(forward: &[Times], backward: &[Times]) -> Table {
    let sizes = SIZES.map(|(size, _)| size);
    let mut table =
        Table::new(&[&["× PyTorch's speed", "forward, 1K"], &sizes[1..], &["backward, 1K"], &sizes[1..]].concat());
    let names = OPS.iter().flat_map(|op| DTYPES.map(|dtype| format!("{op} {}", dtype.as_str())));
    for ((name, forward), backward) in names.zip(forward.chunks(SIZES.len())).zip(backward.chunks(SIZES.len())) {
        table.row(&name, &Vec::from_iter(forward.iter().chain(backward).map(over_pytorch)));
    }
    let mean = |grid: &[Times], speed: fn(&Times) -> f64| figure(geometric_mean(grid.iter().map(speed)));
    table.line(format!(
        "\nThe geometric means are **{}** forward and **{}** backward. Forward, we have {} times candle-nn's speed.",
        mean(forward, over_pytorch),
        mean(backward, over_pytorch),
        mean(forward, over_stock),
    ));
    table
}

/// One for each dtype of a whole grid.
fn panels(pass: &str, grid: &[Times]) -> [plot::Panel; 2] {
    std::array::from_fn(|dtype| {
        let line = |(op, of_op): (&str, &[Times])| {
            let cells = of_op[dtype * SIZES.len()..].iter().zip(SIZES);
            let points = cells.map(|(times, (_, count))| (f64::from(count.ilog2()), over_pytorch(times).log2()));
            (op.to_owned(), points.collect())
        };
        plot::Panel {
            title: format!("{pass}, {}", DTYPES[dtype].as_str()),
            axes: ["log₂ elements", "log₂ speed over PyTorch's"],
            lines: OPS.into_iter().zip(grid.chunks(DTYPES.len() * SIZES.len())).map(line).collect(),
        }
    })
}

fn main() -> Result<()> {
    let args = Args::parse();
    let mut peer = args.python.as_deref().map(Peer::pytorch).transpose()?;
    let (_, forward) = measure(&args, "forward", &grid(Mode::Forward), &mut peer)?;
    let (_, backward) = measure(&args, "backward", &grid(Mode::Backward), &mut peer)?;
    if [forward.len(), backward.len()] == [OPS.len() * DTYPES.len() * SIZES.len(); 2] {
        args.publish("activations", &summary(&forward, &backward).0)?;
    }
    if args.write {
        let panels = Vec::from_iter(panels("forward", &forward).into_iter().chain(panels("backward", &backward)));
        plot::draw("docs/images/kernels.svg", &panels, 2, (440, 320))?;
    }

    let (mut table, _) = measure(&args, "others", &others(), &mut peer)?;
    if args.wants("others memory") {
        let mib = extra_memory()?;
        table.line(format!("\nBeyond its 640 MiB output, SiLU on 160M elements adds {mib:.1} MiB to the peak memory."));
    }
    args.publish("others", &table.0)
}
