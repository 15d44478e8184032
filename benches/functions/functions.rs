//! The functions, each with its operands. `functions_peer.py` has PyTorch's under the same names.

use candle_core::{DType, Result, Tensor};
use candle_layers::functional::{self as f, PadMode};

use crate::cell::{Call, Cell};
use crate::operand::{Layout, Operand, Values};

/// Products of larger matrices would take minutes, so they get as many elements in a stack of small ones.
const LARGEST_PRODUCT: usize = 1024;
const STACKED_SIDE: usize = 64;

/// What a function takes in one place. In a broadcast cell, the last place holds one row.
#[derive(Clone, Copy)]
enum Place {
    /// A matrix, to whose shape a row must be expanded.
    Matrix(Values),
    /// A matrix, or a row that the function itself broadcasts.
    MatrixOrRow(Values),
    /// A vector as long as a row.
    Vector(Values),
    /// A factor of a product, which may be a stack.
    Factor,
    /// One matrix of such a stack.
    Weight,
}

use Place::{Factor, Weight};

const X: Place = Place::Matrix(Values::Signed);
const POSITIVE: Place = Place::Matrix(Values::Positive);
const Y: Place = Place::MatrixOrRow(Values::Signed);
const POSITIVE_Y: Place = Place::MatrixOrRow(Values::Positive);
const MASK: Place = Place::MatrixOrRow(Values::Mask);
const IDS: Place = Place::Matrix(Values::Ids);
const PERMUTATIONS: Place = Place::Matrix(Values::Permutations);
const ROW_IDS: Place = Place::Vector(Values::Ids);
const BIAS: Place = Place::Vector(Values::Signed);

pub struct Function {
    pub name: &'static str,
    places: &'static [Place],
    call: Call,
}

impl Function {
    /// `None` where the function has nothing to do.
    pub fn cell(&self, side: usize, layout: Layout) -> Option<Cell> {
        if self.name == "contiguous" && layout == Layout::Contiguous {
            return None;
        }
        let is_stacked = side > LARGEST_PRODUCT && self.places.iter().any(|place| matches!(place, Factor));
        let shape = match is_stacked {
            true => vec![(side / STACKED_SIDE).pow(2), STACKED_SIDE, STACKED_SIDE],
            false => vec![side, side],
        };
        let (matrix, row) = (&shape[shape.len() - 2..], &shape[shape.len() - 1..]);
        let operand = |(index, &place): (usize, &Place)| {
            let is_last = index + 1 == self.places.len();
            let layout = if layout == Layout::Broadcast && !is_last { Layout::Contiguous } else { layout };
            match place {
                Place::MatrixOrRow(values) if layout == Layout::Broadcast => {
                    Operand::new(values, row, Layout::Contiguous)
                }
                Place::Matrix(values) | Place::MatrixOrRow(values) => Operand::new(values, matrix, layout),
                Place::Vector(values) => Operand::new(values, row, Layout::Contiguous),
                Factor => Operand::new(Values::Signed, &shape, layout),
                Weight => Operand::new(Values::Signed, matrix, layout),
            }
        };
        Some(Cell::new(self.name, self.call, self.places.iter().enumerate().map(operand).collect()))
    }
}

const fn row(name: &'static str, places: &'static [Place], call: Call) -> Function {
    Function { name, places, call }
}

fn einsum(factors: &[Tensor]) -> Result<Tensor> {
    f::einsum(if factors[0].rank() == 2 { "ij,kj->ik" } else { "bij,bkj->bik" }, factors)
}

/// A reduction runs along the last axis, and its `_keepdim` form along the first, so that both are timed.
pub const FUNCTIONS: &[Function] = &[
    row("neg", &[X], |x| f::neg(&x[0])),
    row("abs", &[X], |x| f::abs(&x[0])),
    row("sqr", &[X], |x| f::sqr(&x[0])),
    row("sqrt", &[POSITIVE], |x| f::sqrt(&x[0])),
    row("rsqrt", &[POSITIVE], |x| f::rsqrt(&x[0])),
    row("recip", &[POSITIVE], |x| f::recip(&x[0])),
    row("exp", &[X], |x| f::exp(&x[0])),
    row("expm1", &[X], |x| f::expm1(&x[0])),
    row("log", &[POSITIVE], |x| f::log(&x[0])),
    row("log1p", &[POSITIVE], |x| f::log1p(&x[0])),
    row("sin", &[X], |x| f::sin(&x[0])),
    row("cos", &[X], |x| f::cos(&x[0])),
    row("erf", &[X], |x| f::erf(&x[0])),
    row("powf", &[POSITIVE], |x| f::powf(&x[0], 1.7)),
    row("affine", &[X], |x| f::affine(&x[0], 1.5, 0.5)),
    row("to_dtype", &[X], |x| f::to_dtype(&x[0], DType::BF16)),
    row("contiguous", &[X], |x| f::contiguous(&x[0])),
    row("add", &[X, Y], |x| f::add(&x[0], &x[1])),
    row("sub", &[X, Y], |x| f::sub(&x[0], &x[1])),
    row("mul", &[X, Y], |x| f::mul(&x[0], &x[1])),
    row("div", &[X, POSITIVE_Y], |x| f::div(&x[0], &x[1])),
    row("pow", &[POSITIVE, Y], |x| f::pow(&x[0], &x[1])),
    row("maximum", &[X, Y], |x| f::maximum(&x[0], &x[1])),
    row("minimum", &[X, Y], |x| f::minimum(&x[0], &x[1])),
    row("clamp by numbers", &[X], |x| f::clamp(&x[0], -1.0, 1.0)),
    row("clamp by tensors", &[X, Y, POSITIVE_Y], |x| f::clamp(&x[0], &x[1], &x[2])),
    row("where_cond", &[MASK, X, Y], |x| f::where_cond(&x[0], &x[1], &x[2])),
    row("masked_fill", &[X, MASK], |x| f::masked_fill(&x[0], &x[1], 0.5)),
    row("matmul", &[Factor, Factor], |x| f::matmul(&x[0], &x[1])),
    row("linear", &[Weight, BIAS, Factor], |x| f::linear(&x[2], &x[0], Some(&x[1]))),
    row("einsum", &[Factor, Factor], einsum),
    row("sum", &[X], |x| f::sum(&x[0], 1)),
    row("sum_keepdim", &[X], |x| f::sum_keepdim(&x[0], 0)),
    row("sum_all", &[X], |x| f::sum_all(&x[0])),
    row("mean", &[X], |x| f::mean(&x[0], 1)),
    row("mean_keepdim", &[X], |x| f::mean_keepdim(&x[0], 0)),
    row("mean_all", &[X], |x| f::mean_all(&x[0])),
    row("max", &[X], |x| f::max(&x[0], 1)),
    row("max_keepdim", &[X], |x| f::max_keepdim(&x[0], 0)),
    row("max_all", &[X], |x| f::max_all(&x[0])),
    row("min", &[X], |x| f::min(&x[0], 1)),
    row("min_keepdim", &[X], |x| f::min_keepdim(&x[0], 0)),
    row("min_all", &[X], |x| f::min_all(&x[0])),
    row("var", &[X], |x| f::var(&x[0], 1)),
    row("var_keepdim", &[X], |x| f::var_keepdim(&x[0], 0)),
    row("norm", &[X], |x| f::norm(&x[0])),
    row("vector_norm", &[X], |x| f::vector_norm(&x[0], 2.0, 1)),
    row("vector_norm_keepdim", &[X], |x| f::vector_norm_keepdim(&x[0], 2.0, 0)),
    row("log_sum_exp", &[X], |x| f::log_sum_exp(&x[0], 1)),
    row("cumsum", &[X], |x| f::cumsum(&x[0], 1)),
    row("normalize", &[X], |x| f::normalize(&x[0], 1)),
    row("cosine_similarity", &[X, Y], |x| f::cosine_similarity(&x[0], &x[1], 1)),
    row("gather", &[IDS, X], |x| f::gather(&x[1], &x[0], 1)),
    row("index_select", &[ROW_IDS, X], |x| f::index_select(&x[1], &x[0], 0)),
    row("scatter", &[X, PERMUTATIONS, X], |x| f::scatter(&x[0], &x[1], &x[2], 1)),
    row("scatter_add", &[X, IDS, X], |x| f::scatter_add(&x[0], &x[1], &x[2], 1)),
    row("index_add", &[X, ROW_IDS, X], |x| f::index_add(&x[0], &x[1], &x[2], 0)),
    row("sort_last_dim", &[X], |x| Ok(f::sort_last_dim(&x[0], true)?.0)),
    row("topk", &[X], |x| Ok(f::topk(&x[0], 8, 1)?.0)),
    row("cat", &[X, X], |x| f::cat(x, 1)),
    row("stack", &[X, X], |x| f::stack(x, 0)),
    row("repeat", &[X], |x| f::repeat(&x[0], (2, 1))),
    row("flip", &[X], |x| f::flip(&x[0], &[1])),
    row("roll", &[X], |x| f::roll(&x[0], 5, 1)),
    row("unfold", &[X], |x| f::unfold(&x[0], 1, 4, 2)),
    row("tril", &[X], |x| f::tril(&x[0], 0)),
    row("triu", &[X], |x| f::triu(&x[0], 0)),
    row("pad, constant", &[X], |x| f::pad(&x[0], &[2, 2], PadMode::Constant(0.0))),
    row("pad, reflect", &[X], |x| f::pad(&x[0], &[2, 2], PadMode::Reflect)),
    row("pad, replicate", &[X], |x| f::pad(&x[0], &[2, 2], PadMode::Replicate)),
    row("pad, circular", &[X], |x| f::pad(&x[0], &[2, 2], PadMode::Circular)),
];
