//! The exponential linear units.

use super::declare::elementwise;
use crate::config::require;
use crate::formula::{Real, leak};

const SELU_ALPHA: f64 = 1.673_263_242_354_377_2;
const SELU_SCALE: f64 = 1.050_700_987_355_480_5;

/// `x` below zero, and a constant 0 from there on: the second derivative at the kink is then 0, as in PyTorch.
#[inline(always)]
fn negative_part<R: Real>(x: R) -> R {
    R::select(x.less(0.0), x, 0.0)
}

elementwise! {
    /// `x` if `x > 0`, and otherwise `alpha · (eˣ − 1)`.
    ELU, elu, ELUOptions {
        /// How far below zero the output levels off.
        alpha = 1.0,
    } + inplace;
    value(x) { R::select(x.greater(0.0), x, leak(x, x.exp_m1(), alpha)) }
    backward(x, grad) { leak(x, grad, leak(x, negative_part(x).exp(), alpha)) }
}

elementwise! {
    /// `1.0507 · elu(x)` with `alpha = 1.6733`, which keeps a unit variance from layer to layer.
    SELU, selu, SELUOptions {} + inplace;
    value(x) { R::select(x.greater(0.0), x * SELU_SCALE, x.exp_m1() * (SELU_SCALE * SELU_ALPHA)) }
    backward(x, grad) {
        grad * R::select(x.greater(0.0), SELU_SCALE, negative_part(x).exp() * (SELU_SCALE * SELU_ALPHA))
    }
}

elementwise! {
    /// `x` if `x > 0`, and otherwise `alpha · (e^(x / alpha) − 1)`.
    CELU, celu, CELUOptions {
        /// How far below zero the output levels off.
        alpha = 1.0,
    } + inplace;
    check { require!(alpha != 0.0, alpha, "other than 0"); }
    value(x) {
        // As alpha grows without bound, the function becomes the identity.
        R::select(x.less(0.0) & alpha.abs().less(f64::INFINITY), (x / alpha).exp_m1() * alpha, x)
    }
    backward(x, grad) { leak(x, grad, R::select(x.less(0.0), x / alpha, 0.0).exp()) }
}
