//! The Gaussian error linear unit, its two approximations, and its kin.

use std::f64::consts::{FRAC_2_SQRT_PI, SQRT_2};

use candle_core::{Result, Tensor};

use super::declare::{elementwise, module};
use super::sigmoid::{self_gated, self_gated_slope};
use crate::backend::FormulaLength;
use crate::config::{choice, options};
use crate::formula::{Formula, Real, scaled_normal_density};
use crate::ops::{Unary, UnaryKernels};

choice! {
    /// Which function a [`GELU`] computes.
    GELUApproximation, "approximation" {
        /// `x · Φ(x)`, where Φ is the normal distribution function.
        None = "none",
        /// `x/2 · (1 + tanh(√(2/π) · (x + 0.044715 x³)))`.
        Tanh = "tanh",
    }
}

options! {
    /// The options of [`GELU`] and [`gelu`].
    #[derive(Copy)]
    GELUOptions {
        /// The exact function, or its tanh approximation.
        approximate: GELUApproximation = GELUApproximation::None,
    }
}

impl GELUOptions {
    fn unary(self) -> Unary {
        let kernels = match self.approximate {
            GELUApproximation::None => const { &UnaryKernels::tabulated::<ExactGELU>(FormulaLength::VeryLong) },
            GELUApproximation::Tanh => const { &UnaryKernels::tabulated::<TanhGELU>(FormulaLength::Long) },
        };
        Unary::with_kernels(kernels, &[], 0)
    }
}

module! {
    /// `x · Φ(x)`, where Φ is the normal distribution function, or its tanh approximation.
    #[derive(Default)]
    GELU(GELUOptions) => gelu {
        fn next_call(&self, _: bool) -> Option<Unary> {
            Some(self.options.unary())
        }
    }
}

/// `x · Φ(x)`, where Φ is the normal distribution function, or its tanh approximation.
pub fn gelu(x: &Tensor, options: GELUOptions) -> Result<Tensor> {
    options.unary().apply(x)
}

/// From the tail `Φ(−|x|)`, because `1 + erf` cancels to nothing for negative `x`.
pub(super) struct ExactGELU;

/// `|x|`, clamped at the point where the tail has rounded to zero.
#[inline(always)]
fn distance<R: Real>(x: R) -> R {
    (-x.neg_abs()).min((2.0 * R::FAR).sqrt())
}

impl Formula for ExactGELU {
    const NAME: &'static str = "gelu";
    const OPTIONS: [&'static str; 0] = [];

    #[inline(always)]
    fn value<R: Real>(x: R, _: [R; 0]) -> R {
        let distance = distance(x);
        (distance * distance.scaled_normal_tail()).mul_add(-R::UNSCALE, x.max(0.0))
    }

    #[inline(always)]
    fn backward<R: Real>(x: R, grad: R, _: [R; 0]) -> R {
        let distance = distance(x);
        let on_the_left =
            (-distance).mul_add(scaled_normal_density(distance), distance.scaled_normal_tail()) * R::UNSCALE;
        grad * R::select(x.less(0.0), on_the_left, R::from(1.0) - on_the_left)
    }
}

/// As `x · σ(2u)`, because `1 + tanh u` cancels too.
pub(super) struct TanhGELU;

const LINEAR: f64 = FRAC_2_SQRT_PI * SQRT_2;
const CUBIC: f64 = LINEAR * 0.044715;

impl Formula for TanhGELU {
    const NAME: &'static str = "gelu";
    const OPTIONS: [&'static str; 0] = [];

    #[inline(always)]
    fn value<R: Real>(x: R, _: [R; 0]) -> R {
        self_gated(x, x * x.square().mul_add(CUBIC, LINEAR))
    }

    #[inline(always)]
    fn backward<R: Real>(x: R, grad: R, _: [R; 0]) -> R {
        let x = x.clamp(-R::FAR, R::FAR);
        grad * self_gated_slope(x * x.square().mul_add(CUBIC, LINEAR), x * x.square().mul_add(3.0 * CUBIC, LINEAR))
    }
}

elementwise! {
    /// [`GELU`], clamped to at most 10 for the sake of quantisation. It is Hugging Face's `gelu_10`.
    GELU10, gelu_10, GELU10Options {};
    // Not tabulated: past 10 even an infinite `grad` gives 0, which no slope would.
    value(x) { R::select(x.greater(10.0), 10.0, ExactGELU::value(x, [])) }
    backward(x, grad) { R::select(x.greater(10.0), 0.0, ExactGELU::backward(x, grad, [])) }
}

#[expect(clippy::approx_constant, reason = "`transformers` rounds it so")]
const LAPLACE_MEAN: f64 = 0.707_107;
const LAPLACE_DEVIATION: f64 = 0.282_095;

/// `(x − mean) / deviation`. Each constant comes in two parts, since rounding them to f32 would cost 2 ULP of Φ.
#[inline(always)]
fn laplace_score<R: Real>(x: R) -> R {
    const MEAN_HIGH: f64 = LAPLACE_MEAN as f32 as f64;
    const SLOPE: f64 = 1.0 / LAPLACE_DEVIATION;
    const SLOPE_HIGH: f64 = SLOPE as f32 as f64;

    let offset = x.clamp(-R::FAR, R::FAR) - MEAN_HIGH;
    let correction = offset.mul_add(SLOPE - SLOPE_HIGH, (MEAN_HIGH - LAPLACE_MEAN) * SLOPE);
    offset.mul_add(SLOPE_HIGH, correction)
}

elementwise! {
    /// `Φ((x − 0.707107) / 0.282095)`, which MEGA has in its attention.
    Laplace, laplace, LaplaceOptions {};
    tabulated = VeryLong;
    value(x) {
        let score = laplace_score(x);
        let tail = distance(score).scaled_normal_tail() * R::UNSCALE;
        R::select(score.less(0.0), tail, R::from(1.0) - tail)
    }
    backward(x, grad) {
        let density = scaled_normal_density(distance(laplace_score(x)));
        grad * (density / LAPLACE_DEVIATION * R::UNSCALE)
    }
}

elementwise! {
    /// `x · σ(1.702 x)`, the approximation of GELU that CLIP uses.
    QuickGELU, quick_gelu, QuickGELUOptions {};
    tabulated = Long;
    value(x) { self_gated(x, x * 1.702) }
    backward(x, grad) { grad * self_gated_slope(x * 1.702, x * 1.702) }
}
