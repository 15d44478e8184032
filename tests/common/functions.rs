//! Cases for the tensor functions. `tests/pytorch/function_cases.py` has the twin of each row.

use std::ops::Index;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use candle_layers::functional as f;
use serde::Deserialize;

use super::bounds::Tolerance;
use super::maker::Maker;
use super::{Layout, answer};

type Outputs = candle_core::Result<Vec<Tensor>>;
type Row = (&'static str, Tolerance, fn(&Call) -> Outputs);

const EXACT: Tolerance = Tolerance::Exact;
/// The forward or the backward pass may sum, as it does for an operand that is broadcast.
const SUMS: Tolerance = Tolerance::SHORT_OP;

/// Evaluates an expression with an operand as the number or the tensor that it is.
macro_rules! with {
    ($name:ident = $operand:expr, $call:expr) => {
        match $operand {
            Operand::Number($name) => $call,
            Operand::Tensor(ref $name) => $call,
        }
    };
}

#[rustfmt::skip]
pub const FUNCTIONS: &[Row] = &[
    ("neg", EXACT, |c| one(f::neg(&c[0]))),
    ("abs", EXACT, |c| one(f::abs(&c[0]))),
    ("sqr", EXACT, |c| one(f::sqr(&c[0]))),
    ("sqrt", EXACT, |c| one(f::sqrt(&c[0]))),
    ("recip", EXACT, |c| one(f::recip(&c[0]))),
    ("exp", EXACT, |c| one(f::exp(&c[0]))),
    ("log", EXACT, |c| one(f::log(&c[0]))),
    ("sin", EXACT, |c| one(f::sin(&c[0]))),
    ("cos", EXACT, |c| one(f::cos(&c[0]))),
    ("erf", EXACT, |c| one(f::erf(&c[0]))),
    ("rsqrt", EXACT, |c| one(f::rsqrt(&c[0]))),
    ("log1p", EXACT, |c| one(f::log1p(&c[0]))),
    ("expm1", EXACT, |c| one(f::expm1(&c[0]))),
    ("powf", EXACT, |c| one(f::powf(&c[0], c.with.exponent))),
    ("affine", EXACT, |c| one(f::affine(&c[0], c.with.mul, c.with.add))),
    // There and back, so that the result has the case's dtype.
    ("to_dtype", EXACT, |c| one(f::to_dtype(&f::to_dtype(&c[0], DType::BF16)?, c.dtype))),

    ("add", SUMS, |c| one(with!(y = c.operands[1], f::add(&c[0], y)))),
    ("sub", SUMS, |c| one(with!(y = c.operands[1], f::sub(&c[0], y)))),
    ("mul", SUMS, |c| one(with!(y = c.operands[1], f::mul(&c[0], y)))),
    ("div", SUMS, |c| one(with!(y = c.operands[1], f::div(&c[0], y)))),
    ("pow", SUMS, |c| one(with!(y = c.operands[1], f::pow(&c[0], y)))),
    ("maximum", SUMS, |c| one(with!(y = c.operands[1], f::maximum(&c[0], y)))),
    ("minimum", SUMS, |c| one(with!(y = c.operands[1], f::minimum(&c[0], y)))),
    ("clamp", SUMS, |c| one(with!(low = c.operands[1], with!(high = c.operands[2], f::clamp(&c[0], low, high))))),
    ("where_cond", SUMS, |c| one(with!(a = c.operands[1], with!(b = c.operands[2], f::where_cond(&c[0], a, b))))),
    ("masked_fill", SUMS, |c| one(with!(value = c.operands[2], f::masked_fill(&c[0], &c[1], value)))),

    ("matmul", SUMS, |c| one(f::matmul(&c[0], &c[1]))),
    ("linear", SUMS, |c| one(f::linear(&c[0], &c[1], c.tensors().get(2).copied()))),
    ("einsum", Tolerance::SeveralOps, |c| one(f::einsum(&c.with.equation, &c.tensors()))),

    ("sum", SUMS, |c| one(f::sum(&c[0], c.dims()))),
    ("sum_keepdim", SUMS, |c| one(f::sum_keepdim(&c[0], c.dims()))),
    ("mean", SUMS, |c| one(f::mean(&c[0], c.dims()))),
    ("mean_keepdim", SUMS, |c| one(f::mean_keepdim(&c[0], c.dims()))),
    ("var", SUMS, |c| one(f::var(&c[0], c.dims()))),
    ("var_keepdim", SUMS, |c| one(f::var_keepdim(&c[0], c.dims()))),
    ("log_sum_exp", SUMS, |c| one(f::log_sum_exp(&c[0], c.dims()))),
    ("max", EXACT, |c| one(f::max(&c[0], c.dims()))),
    ("max_keepdim", EXACT, |c| one(f::max_keepdim(&c[0], c.dims()))),
    ("min", EXACT, |c| one(f::min(&c[0], c.dims()))),
    ("min_keepdim", EXACT, |c| one(f::min_keepdim(&c[0], c.dims()))),
    ("sum_all", SUMS, |c| one(f::sum_all(&c[0]))),
    ("mean_all", SUMS, |c| one(f::mean_all(&c[0]))),
    ("norm", SUMS, |c| one(f::norm(&c[0]))),
    ("max_all", EXACT, |c| one(f::max_all(&c[0]))),
    ("min_all", EXACT, |c| one(f::min_all(&c[0]))),
    ("vector_norm", SUMS, |c| one(f::vector_norm(&c[0], c.with.ord, c.dims()))),
    ("vector_norm_keepdim", SUMS, |c| one(f::vector_norm_keepdim(&c[0], c.with.ord, c.dims()))),
    ("cumsum", SUMS, |c| one(f::cumsum(&c[0], c.with.dim))),
    ("normalize", SUMS, |c| one(f::normalize(&c[0], c.with.dim))),
    ("cosine_similarity", SUMS, |c| one(f::cosine_similarity(&c[0], &c[1], c.with.dim))),

    ("gather", SUMS, |c| one(f::gather(&c[0], &c[1], c.with.dim))),
    ("index_select", SUMS, |c| one(f::index_select(&c[0], &c[1], c.with.dim))),
    ("scatter", EXACT, |c| one(f::scatter(&c[0], &c[1], &c[2], c.with.dim))),
    ("scatter_add", SUMS, |c| one(f::scatter_add(&c[0], &c[1], &c[2], c.with.dim))),
    ("index_add", SUMS, |c| one(f::index_add(&c[0], &c[1], &c[2], c.with.dim))),
    ("sort_last_dim", EXACT, |c| two(f::sort_last_dim(&c[0], c.with.ascending))),
    ("topk", EXACT, |c| two(f::topk(&c[0], c.with.count, c.with.dim))),
    ("one_hot", EXACT, |c| one(f::one_hot(&c[0], c.with.count, c.dtype))),

    ("contiguous", EXACT, |c| one(f::contiguous(&c[0]))),
    ("t", EXACT, |c| one(f::t(&c[0]))),
    ("flatten_all", EXACT, |c| one(f::flatten_all(&c[0]))),
    ("flatten_from", EXACT, |c| one(f::flatten_from(&c[0], c.with.dim))),
    ("flatten_to", EXACT, |c| one(f::flatten_to(&c[0], c.with.dim))),
    ("squeeze", EXACT, |c| one(f::squeeze(&c[0], c.with.dim))),
    ("unsqueeze", EXACT, |c| one(f::unsqueeze(&c[0], c.with.dim))),
    ("permute", EXACT, |c| one(f::permute(&c[0], c.dims()))),
    ("flip", EXACT, |c| one(f::flip(&c[0], c.dims()))),
    ("transpose", EXACT, |c| one(f::transpose(&c[0], c.dims()[0], c.dims()[1]))),
    ("reshape", EXACT, |c| one(f::reshape(&c[0], c.sizes()))),
    ("expand", SUMS, |c| one(f::expand(&c[0], c.sizes()))),
    ("repeat", SUMS, |c| one(f::repeat(&c[0], c.sizes()))),
    ("narrow", EXACT, |c| one(f::narrow(&c[0], c.with.dim, c.with.start, c.with.count))),
    ("roll", EXACT, |c| one(f::roll(&c[0], c.with.shift, c.with.dim))),
    ("unfold", SUMS, |c| one(f::unfold(&c[0], c.with.dim, c.with.count, c.with.step))),
    ("cat", EXACT, |c| one(f::cat(&c.tensors(), c.with.dim))),
    ("stack", EXACT, |c| one(f::stack(&c.tensors(), c.with.dim))),
    ("chunk", EXACT, |c| f::chunk(&c[0], c.with.count, c.with.dim)),
    ("split", EXACT, |c| f::split(&c[0], c.sizes(), c.with.dim)),
    ("tril", EXACT, |c| one(f::tril(&c[0], c.with.diagonal))),
    ("triu", EXACT, |c| one(f::triu(&c[0], c.with.diagonal))),
    ("pad", SUMS, |c| one(f::pad(&c[0], &c.with.pads, c.pad_mode()))),
];

fn one(output: candle_core::Result<Tensor>) -> Outputs {
    Ok(vec![output?])
}

fn two(outputs: candle_core::Result<(Tensor, Tensor)>) -> Outputs {
    Ok(<[_; 2]>::from(outputs?).into())
}

/// What a row is called with. Indexing it gives an operand that is a tensor.
pub struct Call {
    operands: Vec<Operand>,
    with: Options,
    dtype: DType,
}

enum Operand {
    Number(f64),
    Tensor(Tensor),
}

impl Call {
    fn tensors(&self) -> Vec<&Tensor> {
        let is_tensor = |index: &usize| matches!(self.operands[*index], Operand::Tensor(_));
        (0..self.operands.len()).filter(is_tensor).map(|index| &self[index]).collect()
    }

    fn dims(&self) -> &[usize] {
        &self.with.dims
    }

    fn sizes(&self) -> &[usize] {
        &self.with.sizes
    }

    fn pad_mode(&self) -> f::PadMode {
        match self.with.mode.as_str() {
            "constant" => f::PadMode::Constant(self.with.value),
            "reflect" => f::PadMode::Reflect,
            "replicate" => f::PadMode::Replicate,
            "circular" => f::PadMode::Circular,
            other => panic!("{other:?} is not a pad mode"),
        }
    }
}

impl Index<usize> for Call {
    type Output = Tensor;

    fn index(&self, index: usize) -> &Tensor {
        match &self.operands[index] {
            Operand::Tensor(tensor) => tensor,
            Operand::Number(_) => panic!("operand {index} must be a tensor"),
        }
    }
}

/// Each function reads those that it has.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    dim: usize,
    dims: Vec<usize>,
    sizes: Vec<usize>,
    count: usize,
    start: usize,
    step: usize,
    shift: i32,
    diagonal: isize,
    exponent: f64,
    mul: f64,
    add: f64,
    #[serde(deserialize_with = "number_or_infinity")]
    ord: f64,
    ascending: bool,
    equation: String,
    pads: Vec<isize>,
    mode: String,
    value: f64,
}

/// JSON has no infinities, so they are strings.
fn number_or_infinity<'de, D: serde::Deserializer<'de>>(json: D) -> Result<f64, D::Error> {
    let text = serde_json::Value::deserialize(json)?.to_string();
    text.trim_matches('"').parse().map_err(serde::de::Error::custom)
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Input {
    /// From 0.25 up.
    Positive(Vec<usize>),
    /// Whole numbers from −2 to 1, so that many are equal.
    Tied(Vec<usize>),
    Mask(Vec<usize>),
    Ids {
        shape: Vec<usize>,
        below: usize,
        expanded: Option<Vec<usize>>,
    },
    #[serde(untagged)]
    Any(Vec<usize>),
    #[serde(untagged)]
    Number(f64),
    /// The name of some special values, which are stored with PyTorch's answers.
    #[serde(untagged)]
    Special(String),
}

impl Input {
    fn make(&self, maker: &mut Maker) -> Result<Operand> {
        let mut tracked = |shape, change: fn(Tensor) -> candle_core::Result<Tensor>| {
            let values = change(maker.next(shape))?;
            maker.track(&values)
        };
        let made = match self {
            Self::Number(number) => return Ok(Operand::Number(*number)),
            Self::Any(shape) => tracked(shape, Ok)?,
            Self::Positive(shape) => tracked(shape, |values| values.abs()? + 0.25)?,
            Self::Tied(shape) => tracked(shape, |values| values.floor())?,
            Self::Special(name) => maker.track(&answer(&format!("special/{name}")))?,
            Self::Mask(shape) => maker.indices(shape, 2)?.to_dtype(DType::U8)?,
            Self::Ids { shape, below, .. } => maker.indices(shape, *below)?,
        };
        let stored = if made.elem_count() == 0 { made } else { maker.layout.store(&made)? };
        Ok(Operand::Tensor(match self {
            Self::Ids { expanded: Some(shape), .. } => stored.broadcast_as(&shape[..])?,
            _ => stored,
        }))
    }
}

/// The options stay JSON until the case runs, so that a failure prints only those that were given.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Case {
    pub function: String,
    pub inputs: Vec<Input>,
    #[serde(default)]
    options: serde_json::Map<String, serde_json::Value>,
}

impl std::fmt::Debug for Case {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{} of {:?} with {}", self.function, self.inputs, serde_json::Value::from(self.options.clone()))
    }
}

#[derive(Deserialize)]
struct Stored {
    cases: Vec<Case>,
    edges: Vec<Case>,
}

fn stored() -> Stored {
    serde_json::from_str(include_str!("../data/functions.json")).unwrap()
}

pub fn cases() -> Vec<Case> {
    stored().cases
}

/// The cases whose inputs are special values.
pub fn edge_cases() -> Vec<Case> {
    stored().edges
}

impl Case {
    fn row(&self) -> &'static Row {
        FUNCTIONS.iter().find(|row| row.0 == self.function).unwrap_or_else(|| panic!("{} has no row", self.function))
    }

    pub fn tolerance(&self) -> Tolerance {
        self.row().1
    }

    /// The outputs, and then the gradient of each input.
    pub fn run(&self, device: &Device, dtype: DType, layout: Layout, seed: u64) -> Result<Vec<Tensor>> {
        let mut maker = Maker::new(device, dtype, layout, seed);
        let outputs = self.outputs(&mut maker)?;
        maker.with_gradients(outputs)
    }

    pub fn outputs(&self, maker: &mut Maker) -> Result<Vec<Tensor>> {
        Ok(self.inputs_and_outputs(maker)?.1)
    }

    /// Numbers are left out of the inputs.
    pub fn inputs_and_outputs(&self, maker: &mut Maker) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
        let operands = self.inputs.iter().map(|input| input.make(maker)).collect::<Result<_>>()?;
        let with = serde_json::from_value(self.options.clone().into()).context("the case's options")?;
        let call = Call { operands, with, dtype: maker.dtype };
        Ok((call.tensors().into_iter().cloned().collect(), self.row().2(&call)?))
    }
}
