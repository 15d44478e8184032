//! Single-precision elementary functions, built from IEEE arithmetic and bit operations alone.
//!
//! The SIMD vectors run this code and the GPU tracer prints it, so every back end rounds alike. Polynomials
//! are minimax fits of the relative error, with coefficients that are exact in f32. [`Real`] states each
//! function's worst error, and `tests/suite/accuracy.rs` repeats it.

use std::f64::consts::{FRAC_1_PI, LN_2, LOG2_E, PI, TAU};
use std::ops::{BitAnd, BitOr, BitXor};

use super::real::{Decay, Real, polynomial};

/// 32-bit unsigned lanes.
pub trait Bits: Copy + From<u32> + BitAnd<Output = Self> + BitOr<Output = Self> + BitXor<Output = Self> {
    fn wrapping_add(self, other: impl Into<Self>) -> Self;
    fn wrapping_sub(self, other: impl Into<Self>) -> Self;
    fn shift_left(self, count: u32) -> Self;
    fn shift_right(self, count: u32) -> Self;
}

/// A [`Real`] made of f32 lanes, whose bits can be reached.
pub trait F32Lanes: Real {
    type Bits: Bits;

    fn to_bits(self) -> Self::Bits;
    fn from_bits(bits: Self::Bits) -> Self;
    /// A `select` whose `mask` seldom holds, so that a long `rare` can be skipped, and compiled once for all its callers.
    /// Mark the closure `#[inline(always)]`, as all SIMD code is.
    fn select_rare(mask: Self::Mask, rare: impl FnOnce() -> Self, usual: Self) -> Self;
}

/// Adding this rounds a small number to an integer, and leaves that integer in the low bits.
const ROUND: f64 = (3 << 22) as f64;
const EXPONENT_BIAS: f64 = 127.0;
/// From here on every float is whole.
const TWO_TO_23: f64 = (1 << 23) as f64;
const TWO_TO_64: f64 = (1u128 << 64) as f64;
const LN_2_HIGH: f64 = LN_2 as f32 as f64;
const PI_HIGH: f64 = PI as f32 as f64;
const PI_MIDDLE: f64 = (PI - PI_HIGH) as f32 as f64;

/// `(eʳ − 1 − r) / r²` for `|r| ≤ ln 2 / 2`.
const EXP: [f64; 5] = [0.49999997, 0.166665465, 0.0416674353, 0.00836626533, 0.00138706795];
/// `(ln(1 + f) − f) / f²` for `−¼ ≤ f ≤ ½`.
const LN: [f64; 9] =
    [-0.5, 0.333334506, -0.250001103, 0.19990848, -0.166468784, 0.1447763, -0.131639361, 0.10472551, -0.0451522693];
/// `(exp(z²)·erfc(z) / (1 − u) − 1) / u` in `u = z / (z + 2)`.
const ERFC: [f64; 8] =
    [-1.25675559, 0.486364216, 0.213481605, -0.111941941, -0.0423506238, -0.120059721, 0.165304273, -0.0519189015];
/// `Φ(−x)·exp(x² / 2)` as a quotient, from 0 to 14.6, past which `Φ(−x)` rounds to zero. The fit is closest near 0:
/// further out, rounding `x²` costs more. Both parts are scaled by ¾, since rounding is coarsest just above ½ and 1.
const TAIL_NUMERATOR: [f64; 4] = [0.375, 0.254030943, 0.0796335936, 0.0104307421];
const TAIL_DENOMINATOR: [f64; 5] = [0.75, 1.10647428, 0.66711992, 0.199314788, 0.0261544194];
/// `(sin r − r) / r³` in `r²`, for `|r| ≤ π / 2`.
const SIN: [f64; 5] = [-0.166666672, 0.00833335053, -0.000198430935, 2.76270612e-6, -2.55032884e-8];

/// Splits `x` into `n·ln 2 + r`, and returns `r` and `2^(n + shift)`, which must be a normal number.
#[inline(always)]
fn reduce<F: F32Lanes>(x: F, shift: F) -> (F, F) {
    let offset = shift + (ROUND + EXPONENT_BIAS);
    let rounded = x.mul_add(LOG2_E, offset);
    let n = rounded - offset;
    let r = n.mul_add(LN_2_HIGH - LN_2, n.mul_add(-LN_2_HIGH, x));
    (r, F::from_bits(rounded.to_bits().shift_left(23)))
}

#[inline(always)]
fn reduced_exp_m1<F: F32Lanes>(r: F) -> F {
    polynomial(r, &EXP).mul_add(r * r, r)
}

/// `eˣ · 2^shift`.
#[inline(always)]
fn shifted_exp<F: F32Lanes>(x: F, shift: F) -> F {
    let (r, power) = reduce(x, shift);
    reduced_exp_m1(r).mul_add(power, power)
}

#[inline(always)]
pub fn scaled_exp<F: F32Lanes>(x: F) -> F {
    shifted_exp(x.max(-F::FAR), F::from(64.0))
}

/// Scales in two steps, so that the result overflows or turns subnormal with one rounding.
#[inline(always)]
pub fn exp<F: F32Lanes>(x: F) -> F {
    let negative = x.less(0.0);
    shifted_exp(x.clamp(-F::FAR, 89.0), F::select(negative, 64.0, -64.0))
        * F::select(negative, 1.0 / TWO_TO_64, TWO_TO_64)
}

/// `(eˣ − 1) · scale` as `2ⁿ·(eʳ − 1) + (2ⁿ − 1)`, where `scale` is `2^shift`.
#[inline(always)]
fn shifted_exp_m1<F: F32Lanes>(x: F, shift: f64, scale: f64) -> F {
    let (r, power) = reduce(x, F::from(shift));
    reduced_exp_m1(r).mul_add(power, power - scale)
}

/// Works on half the result, because `2ⁿ` overflows just before `eˣ` does.
#[inline(always)]
pub fn exp_m1<F: F32Lanes>(x: F) -> F {
    shifted_exp_m1(x.clamp(-20.0, 89.0), -1.0, 0.5) * 2.0
}

/// `m / (m + 2)` with `m = e^(2|x|) − 1`.
#[inline(always)]
pub fn tanh<F: F32Lanes>(x: F) -> F {
    let m = shifted_exp_m1((x.abs() * 2.0).min(20.0), 0.0, 1.0);
    F::from_bits((m / (m + 2.0)).to_bits() | (x.to_bits() & F::Bits::from(1 << 31)))
}

/// The `k` that brings a normal `u > 0` into `[¾, 1½)·2ᵏ`: placed in an exponent field, and as a number.
#[inline(always)]
fn exponent<F: F32Lanes>(u: F) -> (F::Bits, F) {
    let field = u.to_bits().wrapping_sub(0.75f32.to_bits()) & F::Bits::from(0xff80_0000);
    let biased = field.wrapping_add(1f32.to_bits()).shift_right(23);
    (field, F::from_bits(biased | F::Bits::from((TWO_TO_23 as f32).to_bits())) - (TWO_TO_23 + EXPONENT_BIAS))
}

/// `ln u`, given `u = (1 + f)·2ᵏ`.
#[inline(always)]
fn logarithm<F: F32Lanes>(u: F, f: F, k: F) -> F {
    let regular = k.mul_add(LN_2_HIGH, polynomial(f, &LN).mul_add(f * f, k * (LN_2 - LN_2_HIGH)) + f);
    let special = F::select(u.equals(0.0), f64::NEG_INFINITY, F::select(u.less(0.0), f64::NAN, u));
    F::select(u.greater(0.0) & u.less(f64::INFINITY), regular, special)
}

/// The `f` and `k` of `x = (1 + f)·2ᵏ`, for any finite `x > 0`.
#[inline(always)]
fn fraction_and_exponent<F: F32Lanes>(x: F) -> (F, F) {
    let tiny = x.less(1.0 / TWO_TO_64);
    let normal = x * F::select(tiny, TWO_TO_64, 1.0);
    let (field, k) = exponent(normal);
    (F::from_bits(normal.to_bits().wrapping_sub(field)) - 1.0, k - F::select(tiny, 64.0, 0.0))
}

#[inline(always)]
pub fn ln<F: F32Lanes>(x: F) -> F {
    let (f, k) = fraction_and_exponent(x);
    logarithm(x, f, k)
}

/// `2ⁿ`, for a whole `n` of at most 126 in size.
#[inline(always)]
fn power_of_two<F: F32Lanes>(n: F) -> F {
    F::from_bits((n + (ROUND + EXPONENT_BIAS)).to_bits().shift_left(23))
}

/// `xʸ` for a finite `x > 0`, as `2ⁿ·eʳ`. Taking `n` from `y·k` before anything is rounded keeps the digits that
/// `exp(y·ln x)` would lose.
#[inline(always)]
fn positive_power<F: F32Lanes>(x: F, y: F) -> F {
    let (f, k) = fraction_and_exponent(x);
    // An infinity would give NaN beside a `k` of 0.
    let y = y.clamp(-1e30, 1e30);
    let past_f = polynomial(f, &LN) * (f * f);
    let n = (y * (past_f + f).mul_add(LOG2_E, k)).clamp(-252.0, 252.0) + ROUND - ROUND;
    let r = y.mul_add(past_f, y.mul_add(f, y.mul_add(k, -n) * LN_2)).clamp(-1.0, 1.0);
    let half = n.mul_add(0.5, ROUND) - ROUND;
    (reduced_exp_m1(r) + 1.0) * power_of_two(half) * power_of_two(n - half)
}

#[inline(always)]
fn is_whole<F: F32Lanes>(x: F) -> F::Mask {
    fraction(x).equals(0.0) & !x.is_nan()
}

#[inline(always)]
pub fn powf<F: F32Lanes>(x: F, y: F) -> F {
    let size = x.abs();
    let is_regular = size.greater(0.0) & size.less(f64::INFINITY);
    let at_an_end = F::select(y.less(0.0), F::from(1.0) / size, F::select(y.is_nan(), y, size));
    let power = F::select(is_regular, positive_power(size, y), at_an_end);
    let signed = F::from_bits(power.to_bits() | (x.to_bits() & F::Bits::from(1 << 31)));
    let power = F::select(is_whole(y) & !is_whole(y * 0.5), signed, power);
    let power = F::select(is_regular & x.less(0.0) & !is_whole(y), f64::NAN, power);
    F::select(y.equals(0.0) | x.equals(1.0), 1.0, power)
}

/// Forms `f = x·2⁻ᵏ + (2⁻ᵏ − 1)` from `x` itself, so the digits that `1 + x` drops are kept.
#[inline(always)]
pub fn ln_1p<F: F32Lanes>(x: F) -> F {
    let u = x + 1.0;
    let (field, k) = exponent(u);
    // 2⁻ᵏ itself may be subnormal.
    let quadruple = F::from_bits(F::Bits::from(4f32.to_bits()).wrapping_sub(field));
    logarithm(u, F::from_bits(x.to_bits().wrapping_sub(field)) + quadruple.mul_add(0.25, -1.0), k)
}

/// `exp(z²)·erfc(z)` for `z ≥ 0`.
#[inline(always)]
fn erfc_ratio<F: F32Lanes>(z: F) -> F {
    let u = z / (z + 2.0);
    let ratio = polynomial(u, &ERFC).mul_add(u, 1.0);
    (-u).mul_add(ratio, ratio)
}

#[inline(always)]
pub fn erfc<F: F32Lanes>(x: F) -> F {
    let tail = Decay::of(x * x).multiply(erfc_ratio(x.abs().min(12.0)));
    F::select(x.less(0.0), F::from(2.0) - tail, tail)
}

/// Plain Horner's rule, which near 0 rounds half as much as [`polynomial`] does.
#[inline(always)]
fn horner<F: F32Lanes>(x: F, coefficients: &[f64]) -> F {
    let highest = coefficients.len() - 1;
    let mut sum = F::from(coefficients[highest]);
    for degree in (0..highest).rev() {
        sum = sum.mul_add(x, coefficients[degree]);
    }
    sum
}

#[inline(always)]
pub fn scaled_normal_tail<F: F32Lanes>(x: F) -> F {
    // These are the steps of the density's `scaled_exp`, so a formula with both takes them once.
    let (r, power) = reduce((x.square() * -0.5).max(-F::FAR), F::from(64.0));
    let numerator = horner(x, &TAIL_NUMERATOR);
    // Multiplying before the exponential is whole spares a rounding.
    reduced_exp_m1(r).mul_add(numerator, numerator) * power / horner(x, &TAIL_DENOMINATOR)
}

/// The first 168 bits of `1 / 2π`, 24 at a time.
const TURNS_IN_A_RADIAN: [u32; 7] = [0x28be60, 0xdb9391, 0x054a7f, 0x09d5f4, 0x7d4d37, 0x7036d8, 0xa5664f];

/// `x` less the nearest whole number.
#[inline(always)]
fn fraction<F: F32Lanes>(x: F) -> F {
    let shift = F::select(x.less(0.0), -TWO_TO_23, TWO_TO_23);
    F::select(x.abs().less(TWO_TO_23), x - (x + shift - shift), 0.0)
}

/// A large `x` less its whole turns, by Payne and Hanek's method. Each product is exactly two floats.
#[inline(always)]
fn within_a_turn<F: F32Lanes>(x: F) -> F {
    // Scaled, so that the last bits are normal numbers.
    let x = x * (1.0 / TWO_TO_64);
    let mut scale = TWO_TO_64;
    let mut turns = F::from(0.0);
    for bits in TURNS_IN_A_RADIAN {
        scale /= (1 << 24) as f64;
        let factor = f64::from(bits) * scale;
        let product = x * factor;
        turns = fraction(fraction(turns + fraction(product)) + fraction(x.mul_add(factor, -product)));
    }
    turns * TAU
}

/// `sin(x + turn·π)` for `|x| ≤ 10⁵`, by subtracting the nearest multiple of π in three parts.
#[inline(always)]
fn moderate_sin<F: F32Lanes>(x: F, turn: f64) -> F {
    let rounded = x.mul_add(FRAC_1_PI, turn) + ROUND;
    let n = rounded - ROUND - turn;
    let r = n.mul_add(PI_HIGH + PI_MIDDLE - PI, n.mul_add(-PI_MIDDLE, n.mul_add(-PI_HIGH, x))).clamp(-2.0, 2.0);
    let sine = (polynomial(r * r, &SIN) * (r * r)).mul_add(r, r);
    F::from_bits(sine.to_bits() ^ rounded.to_bits().shift_left(31))
}

/// The same for an `x` of any size. The usual path has no branch before it, so a derivative's repeated sines can merge.
#[inline(always)]
fn shifted_sin<F: F32Lanes>(x: F, turn: f64) -> F {
    let is_large = x.abs().greater(1e5) & x.abs().less(f64::INFINITY);
    F::select_rare(
        is_large,
        #[inline(always)]
        move || moderate_sin(within_a_turn(x), turn),
        moderate_sin(x, turn),
    )
}

#[inline(always)]
pub fn sin<F: F32Lanes>(x: F) -> F {
    shifted_sin(x, 0.0)
}

#[inline(always)]
pub fn cos<F: F32Lanes>(x: F) -> F {
    shifted_sin(x, 0.5)
}
