//! Times the kernels beside candle-nn and PyTorch. Allocation is included.

mod common;

use std::hint::black_box;

use anyhow::Result;
use candle_core::{D, DType, Module, ModuleT, Tensor, Var};
use candle_layers::{Activation, LayerNorm, RMSNorm, autograd, swiglu_pair};
use clap::Parser;
use common::{Args, Side, Simd, Table, figure, geometric_mean, median_seconds, peak_memory_growth, random};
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
            "softmax down columns" => activation(json!({"type": "softmax", "dim": 0}))?,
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
            ("softmax down columns", _) => Box::new(|x| candle_nn::ops::softmax(x, 0)),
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

    /// Under each set.
    fn measure(&self, sides: &mut [Side]) -> Result<Vec<Times>> {
        let x = random(&self.shape[..], self.dtype, 0)?;
        let ours = self.call(self.ours()?, &x)?;
        let mode = format!("{:?}", self.mode);
        let request = json!({"op": self.op, "mode": mode, "dtype": self.dtype.as_str(), "shape": self.shape});

        // It can't be held to a set, and is far enough behind for one turn to do.
        let stock = self.stock()?.map(|op| median_seconds(BUDGET, self.call(op, &x)?)).transpose()?;
        let times = |[ours, pytorch]: [f64; 2]| Times { ours, pytorch, stock: stock.unwrap_or(f64::NAN) };
        Ok(Side::take_turns(sides, BUDGET, ours, request)?.into_iter().map(times).collect())
    }
}

/// In MiB, or NaN where the peak can't be reset.
fn extra_memory() -> Result<f64> {
    let x = Tensor::ones(10 << 24, DType::F32, &candle_core::Device::Cpu)?;
    // Otherwise the output would take pages that earlier rows have left.
    candle_layers::empty_cache(x.device())?;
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
        cell("bf16 1M, transposed", "leaky_relu", Mode::Transposed, DType::BF16, square),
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
    for op in ["swiglu", "softmax", "softmax down columns", "layer_norm", "rms_norm"] {
        cells.push(cell("4096 × 1024", op, Mode::Forward, f32, &[4096, 1024]));
        cells.push(cell("4096 × 1024, backward", op, Mode::Backward, f32, &[4096, 1024]));
    }
    cells
}

/// In seconds.
#[derive(Clone, Copy)]
struct Times {
    ours: f64,
    pytorch: f64,
    stock: f64,
}

impl Times {
    fn over_pytorch(&self) -> f64 {
        self.pytorch / self.ours
    }

    fn over_stock(&self) -> f64 {
        self.stock / self.ours
    }
}

/// Prints a row for each cell that is wanted, and gives those cells' times under each set.
fn measure(args: &Args, section: &str, cells: &[Cell], sides: &mut [Side]) -> Result<(Table, Vec<Vec<Times>>)> {
    let of_sets = Simd::headings(&["µs", "× PyTorch's speed"]);
    let mut table = Table::new(&[vec![section.into()], of_sets, vec!["× candle-nn's".into()]].concat());
    let mut by_set = vec![Vec::new(); sides.len()];
    for cell in cells.iter().filter(|cell| args.wants(&format!("{section} {}", cell.name))) {
        let times = cell.measure(sides)?;
        let figures = times.iter().flat_map(|times| [times.ours * 1e6, times.over_pytorch()]);
        table.row(&cell.name, &Vec::from_iter(figures.chain(times.last().map(Times::over_stock))));
        by_set.iter_mut().zip(times).for_each(|(all, times)| all.push(times));
    }
    Ok((table, by_set))
}

/// The speeds over PyTorch's in a whole grid, with a row for each op and dtype.
fn summary(pass: &str, by_set: &[Vec<Times>]) -> Table {
    let mut table = Table::new(
        &[vec![format!("{pass}, × PyTorch's speed")], Simd::headings(&SIZES.map(|(size, _)| size))].concat(),
    );
    let names = OPS.iter().flat_map(|op| DTYPES.map(|dtype| format!("{op} {}", dtype.as_str())));
    for (row, name) in names.enumerate() {
        let cells = by_set.iter().flat_map(|grid| &grid[row * SIZES.len()..][..SIZES.len()]);
        table.row(&name, &Vec::from_iter(cells.map(Times::over_pytorch)));
    }
    let mean = |(grid, set): (&Vec<Times>, Simd)| {
        format!("**{}** on {}", figure(geometric_mean(grid.iter().map(Times::over_pytorch))), set.name())
    };
    let means = Vec::from_iter(by_set.iter().zip(Simd::all()).map(mean));
    table.line(format!("\nThe geometric mean is {}.", means.join(", and ")));
    table
}

fn main() -> Result<()> {
    let args = Args::parse();
    let sides = &mut Side::all(&args, "benches/kernels_peer.py")?;
    for (pass, mode) in [("forward", Mode::Forward), ("backward", Mode::Backward)] {
        let (_, by_set) = measure(&args, pass, &grid(mode), sides)?;
        if args.filter.is_none() {
            args.publish(&format!("activations, {pass}"), &summary(pass, &by_set).0)?;
        }
    }

    let (mut table, _) = measure(&args, "others", &others(), sides)?;
    if args.wants("others memory") {
        let mib = extra_memory()?;
        table.line(format!("\nBeyond its 640 MiB output, SiLU on 160M elements adds {mib:.1} MiB to the peak memory."));
    }
    args.publish("others", &table.0)
}
