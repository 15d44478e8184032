//! Activations made of straight lines and parabolas. At a kink the slope is PyTorch's.

use candle_core::{Module, Result, Tensor};

use super::declare::{elementwise, module};
use crate::config::{options, require};
use crate::formula::{Real, leak, leaky, mul_or_zero};

options! {
    /// The options of [`Identity`]. There are none.
    #[derive(Copy)]
    IdentityOptions {}
}

module! {
    /// Returns its input.
    #[derive(Default)]
    Identity(IdentityOptions) {}
}

impl Module for Identity {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        Ok(x.clone())
    }
}

elementwise! {
    /// `max(x, 0)`.
    ReLU, relu, ReLUOptions {} + inplace;
    piecewise_linear = true;
    saves_output = true;
    value(x) { x.max(0.0) }
    backward(x, grad) { R::select(x.greater(0.0), grad, 0.0) }
}

elementwise! {
    /// `min(max(x, 0), 6)`.
    ReLU6, relu6, ReLU6Options {} + inplace;
    piecewise_linear = true;
    saves_output = true;
    value(x) { x.clamp(0.0, 6.0) }
    backward(x, grad) { R::select(x.greater(0.0) & x.less(6.0), grad, 0.0) }
}

elementwise! {
    /// `max(x, 0)²`, which Hugging Face configs call `relu2`.
    SquaredReLU, squared_relu, SquaredReLUOptions {};
    value(x) { x.max(0.0).square() }
    backward(x, grad) { R::select(x.greater(0.0), mul_or_zero(x, grad) * 2.0, 0.0) }
}

elementwise! {
    /// `x` if `x > 0`, and otherwise `negative_slope · x`.
    LeakyReLU, leaky_relu, LeakyReLUOptions {
        /// The slope at and below zero.
        negative_slope = 0.01,
    } + inplace;
    piecewise_linear = true;
    value(x) { leaky(x, negative_slope) }
    backward(x, grad) { leak(x, grad, negative_slope) }
}

elementwise! {
    /// `min(max(x, min_val), max_val)`. As in PyTorch, the function takes equal bounds and the module doesn't.
    Hardtanh, hardtanh, HardtanhOptions {
        /// The lowest output. It may be infinite.
        min_val = -1.0,
        /// The highest output. It may be infinite.
        max_val = 1.0,
    } + inplace;
    check { require!(min_val < max_val, min_val, "less than max_val ({max_val})"); }
    function_also_takes(options) { options.min_val == options.max_val }
    piecewise_linear = true;
    value(x) { x.clamp(min_val, max_val) }
    backward(x, grad) { R::select(x.greater(min_val) & x.less(max_val), grad, 0.0) }
}

#[inline(always)]
fn ramp<R: Real>(x: R) -> R {
    (x + 3.0).clamp(0.0, 6.0) / 6.0
}

elementwise! {
    /// `min(max(x + 3, 0), 6) / 6`.
    Hardsigmoid, hardsigmoid, HardsigmoidOptions {} + inplace;
    piecewise_linear = true;
    value(x) { ramp(x) }
    backward(x, grad) { R::select(x.abs().less(3.0), grad / 6.0, 0.0) }
}

elementwise! {
    /// `x · hardsigmoid(x)`.
    Hardswish, hardswish, HardswishOptions {} + inplace;
    value(x) { x.max(-3.0) * ramp(x) }
    backward(x, grad) { R::select(x.less_eq(-3.0), 0.0, R::select(x.less(3.0), (x + 1.5) / 3.0 * grad, grad)) }
}

elementwise! {
    /// 0 if `|x| ≤ lambd`, and otherwise `x`.
    Hardshrink, hardshrink, HardshrinkOptions {
        /// Half the width of the dead zone.
        lambd = 0.5,
    };
    piecewise_linear = true;
    value(x) { R::select(x.abs().less_eq(lambd), 0.0, x) }
    backward(x, grad) { R::select(x.abs().less_eq(lambd), 0.0, grad) }
}

elementwise! {
    /// `x` moved toward 0 by `lambd`, and no further than 0.
    Softshrink, softshrink, SoftshrinkOptions {
        /// Half the width of the dead zone.
        lambd = 0.5,
    };
    check { require!(lambd >= 0.0 && lambd.is_finite(), lambd, "finite and at least 0"); }
    piecewise_linear = true;
    value(x) { x - x.clamp(-lambd, lambd) }
    backward(x, grad) { R::select(x.abs().less_eq(lambd), 0.0, grad) }
}

elementwise! {
    /// `x` if `x > threshold`, and otherwise `value`.
    Threshold, threshold, ThresholdOptions(
        /// The largest input that is replaced.
        threshold,
        /// What replaces it.
        value,
    ) {} + inplace;
    piecewise_linear = true;
    value(x) { R::select(x.less_eq(threshold), value, x) }
    backward(x, grad) { R::select(x.less_eq(threshold), 0.0, grad) }
}
