//! Smooth activations built on the sigmoid. Each needs one exponential, `e = e^-|x|`, which can't overflow.

use super::declare::elementwise;
use crate::config::require;
use crate::formula::{Decay, Real, mul_or_zero, polynomial};

elementwise! {
    /// `σ(x) = 1 / (1 + e⁻ˣ)`.
    Sigmoid, sigmoid, SigmoidOptions {};
    tabulated = Long;
    value(x) { x.sigmoid() }
    backward(x, grad) { grad * Decay::of(x).sigmoid_slope() }
}

elementwise! {
    /// `ln σ(x)`.
    LogSigmoid, logsigmoid, LogSigmoidOptions {};
    tabulated = VeryLong;
    value(x) { -(-x).softplus() }
    backward(x, grad) { grad * (-x).sigmoid() }
}

elementwise! {
    /// `ln(1 + e^(beta · x)) / beta`, and `x` where `beta · x > threshold`.
    Softplus, softplus, SoftplusOptions {
        /// How sharp the bend is.
        beta = 1.0,
        /// Where the function turns linear.
        threshold = 20.0,
    };
    check { require!(beta != 0.0, beta, "other than 0"); }
    value(x) {
        let z = mul_or_zero(x, beta);
        R::select(z.greater(threshold), x, R::select(z.greater(0.0), x, 0.0) + Decay::of(z).value().ln_1p() / beta)
    }
    backward(x, grad) {
        let z = R::select(x.equals(0.0) & beta.abs().equals(f64::INFINITY), 0.0, x * beta);
        // At the threshold itself the argument is a constant, which makes the second derivative PyTorch's 0.
        R::select(z.greater(threshold), grad, grad * R::select(z.less(threshold), z, threshold).sigmoid())
    }
}

/// Below this, softplus is `eˣ` even in f64. Its root is then taken in the exponent, where it doesn't underflow.
const PURELY_EXPONENTIAL: f64 = -40.0;

elementwise! {
    /// The square root of [`Softplus`], by which DeepSeek's routers score their experts.
    SqrtSoftplus, sqrt_softplus, SqrtSoftplusOptions {};
    tabulated = VeryLong;
    value(x) { root_of_softplus(x) }
    backward(x, grad) {
        let root = root_of_softplus(x);
        // The threshold is treated as in `Softplus`.
        let inner_slope = R::select(x.greater(20.0), 1.0, R::select(x.less(20.0), x, 20.0).sigmoid());
        grad * (R::select(x.less(PURELY_EXPONENTIAL), root, inner_slope / root) * 0.5)
    }
}

#[inline(always)]
fn root_of_softplus<R: Real>(x: R) -> R {
    R::select(x.less(PURELY_EXPONENTIAL), (x * 0.5).exp(), R::select(x.greater(20.0), x, x.softplus()).sqrt())
}

/// `x · σ(z)`, where `z` has the sign of `x` and at least its size.
#[inline(always)]
pub(super) fn self_gated<R: Real>(x: R, z: R) -> R {
    let decay = Decay::of(z);
    R::select(z.less(0.0), decay.multiply(x.max(-R::FAR)), x) / decay.one_plus()
}

/// The slope of [`self_gated`], `σ(z) + w · σ′(z)`, given `w = x · dz/dx`.
#[inline(always)]
pub(super) fn self_gated_slope<R: Real>(z: R, w: R) -> R {
    let decay = Decay::of(z);
    let w = w.clamp(-4.0 * R::FAR, 4.0 * R::FAR);
    let e = decay.value();
    let one_plus = decay.one_plus();
    R::select(z.less(0.0), decay.multiply(w + 1.0 + e), w.mul_add(e, one_plus)) / one_plus.square()
}

elementwise! {
    /// `x · σ(x)`, also called swish.
    SiLU, silu, SiLUOptions {} + inplace;
    tabulated = Long;
    value(x) { self_gated(x, x) }
    backward(x, grad) { grad * self_gated_slope(x, x) }
}

elementwise! {
    /// `x · tanh(softplus(x))`.
    Mish, mish, MishOptions {} + inplace;
    tabulated = VeryLong;
    value(x) {
        // The factor is e·(1 − q) below zero and 1 − q above, where q is rational in e and at most 0.4.
        let decay = Decay::of(x);
        let near = x.clamp(-R::FAR, R::FAR);
        let negative = x.less(0.0);
        let e = decay.value();
        let p = e.mul_add(e, e);
        let q = R::select(negative, p, e * e) / R::select(negative, p + e + 2.0, p + 0.5);
        let scaled = decay.scaled * near;
        R::select(negative, (-q).mul_add(scaled, scaled) * R::UNSCALE, (-q).mul_add(near, x))
    }
    backward(x, grad) {
        let decay = Decay::of(x);
        let near = x.clamp(-R::FAR, R::FAR);
        let negative = x.less(0.0);
        let e = decay.value();
        let bend = near * decay.one_plus() * 4.0;
        let denominator = R::select(negative, e.mul_add(e + 2.0, 2.0), (e * 2.0).mul_add(decay.one_plus(), 1.0));
        let below = decay.multiply((e + 2.0).mul_add(denominator, bend));
        let above = e.mul_add(2.0, 1.0).mul_add(denominator, bend * e * e);
        grad * (R::select(negative, below, above) / denominator.square())
    }
}

elementwise! {
    /// `tanh(x)`.
    Tanh, tanh, TanhOptions {};
    tabulated = Long;
    value(x) { x.tanh() }
    backward(x, grad) {
        let decay = Decay::of(x + x);
        grad * (decay.scaled * (4.0 * R::UNSCALE) / decay.one_plus().square())
    }
}

/// The Taylor series of `x³ / (x − tanh x)` in `x²`. For `|x| < 1` each term is under a twentieth of the last.
const TANHSHRINK: [f64; 13] = [
    3.0,
    1.2,
    -5.714285714285714e-3,
    2.5396825396825396e-4,
    -1.220366934652649e-5,
    5.987663130520274e-7,
    -2.9565127070796004e-8,
    1.4628107998789604e-9,
    -7.242506853242011e-11,
    3.586636415598148e-12,
    -1.7763094835693558e-13,
    8.79753476411459e-15,
    -4.357195939988105e-16,
];

elementwise! {
    /// `x − tanh(x)`.
    Tanhshrink, tanhshrink, TanhshrinkOptions {};
    tabulated = VeryLong;
    value(x) {
        // Neither form subtracts two close numbers.
        let series = polynomial(x * x, &TANHSHRINK[1..if R::IS_F64 { 13 } else { 6 }]).mul_add(x * x, TANHSHRINK[0]);
        let near = x * x * x / series;
        let far = (x.abs() * -2.0).sigmoid().mul_add(2.0, x.abs() - 1.0);
        R::select(x.abs().less(1.0), near, R::select(x.less(0.0), -far, far))
    }
    backward(x, grad) { grad * x.tanh().square() }
}

elementwise! {
    /// `x / (1 + |x|)`.
    Softsign, softsign, SoftsignOptions {};
    value(x) {
        let finite = x.clamp(-1e30, 1e30);
        finite / (finite.abs() + 1.0)
    }
    backward(x, grad) { grad * (R::from(1.0) / (x.abs() + 1.0)).square() }
}
