//! Gated linear units: `f(gate) · up` in one kernel, with no tensor in between.

use candle_core::{Result, Tensor};

use super::declare::{FormulaOf, module};
use super::gelu::{ExactGELU, GELUApproximation, GELUOptions, TanhGELU};
use super::piecewise::ReLU;
use super::sigmoid::{SiLU, Sigmoid};
use crate::config::options;
use crate::ops::Gate;

options! {
    /// The options of [`GLU`] and [`glu`].
    #[derive(Copy)]
    GLUOptions {
        /// The dimension to halve.
        dim: isize = -1,
    }
}

module! {
    /// `a · σ(b)`, where `a` is the first half along `dim` and `b` the second.
    #[derive(Default)]
    GLU(GLUOptions) => glu {}
}

/// `a · σ(b)`, where `a` is the first half along `dim` and `b` the second.
pub fn glu(x: &Tensor, options: GLUOptions) -> Result<Tensor> {
    SIGMOID.over_halves(x, options.dim, false)
}

macro_rules! gated_unit {
    (
        $formula:literal, $name:ident, $function:ident, $options:ident { $($extra:tt)* },
        |$bound:pat_param| $gate:expr
    ) => {
        options! {
            #[doc = concat!("The options of [`", stringify!($name), "`] and [`", stringify!($function), "`].")]
            #[derive(Copy)]
            $options {
                /// The dimension to halve.
                dim: isize = -1,
                /// Whether the gate is the first half, as in candle-nn and fused `gate_up` weights, or the second.
                gate_first: bool = true,
                $($extra)*
            }
        }

        module! {
            #[doc = concat!("`", $formula, "(gate) · up`, over the two halves of a tensor.")]
            #[derive(Default)]
            $name($options) => $function {}
        }

        #[doc = concat!("`", $formula, "(gate) · up`, over the two halves of `x`.")]
        pub fn $function(x: &Tensor, options: $options) -> Result<Tensor> {
            let $bound = options;
            $gate.over_halves(x, options.dim, options.gate_first)
        }
    };
}

gated_unit!("silu", SwiGLU, swiglu, SwiGLUOptions {}, |_| SILU);
gated_unit!("relu", ReGLU, reglu, ReGLUOptions {}, |_| RELU);
gated_unit!(
    "gelu",
    GeGLU,
    geglu,
    GeGLUOptions {
        /// The exact GELU, or its tanh approximation.
        approximate: GELUApproximation = GELUApproximation::None,
    },
    |options| gelu_gate(options.approximate)
);

/// `silu(gate) · up`, over two tensors of one shape.
pub fn swiglu_pair(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    SILU.over_pair(gate, up)
}

/// `relu(gate) · up`, over two tensors of one shape.
pub fn reglu_pair(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    RELU.over_pair(gate, up)
}

/// `gelu(gate) · up`, over two tensors of one shape.
pub fn geglu_pair(gate: &Tensor, up: &Tensor, options: GELUOptions) -> Result<Tensor> {
    gelu_gate(options.approximate).over_pair(gate, up)
}

/// `σ(gate) · up`, over two tensors of one shape.
pub fn glu_pair(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    SIGMOID.over_pair(gate, up)
}

static SIGMOID: Gate = Gate::of::<FormulaOf<Sigmoid>>("glu");
static SILU: Gate = Gate::of::<FormulaOf<SiLU>>("swiglu");
static RELU: Gate = Gate::of::<FormulaOf<ReLU>>("reglu");
static EXACT_GELU: Gate = Gate::of::<ExactGELU>("geglu");
static TANH_GELU: Gate = Gate::of::<TanhGELU>("geglu");

fn gelu_gate(approximate: GELUApproximation) -> &'static Gate {
    match approximate {
        GELUApproximation::None => &EXACT_GELU,
        GELUApproximation::Tanh => &TANH_GELU,
    }
}
