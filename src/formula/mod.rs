//! The numbers that kernels are written against, and the shapes of formula. It knows no device and no tensor.
//!
//! - [`Real`] is the number type: a SIMD vector, an `f64`, a dual number, or a line of GPU code.
//! - [`Map`] is a formula over elements, and [`RowMap`] one over rows. [`Formula`] is a function of one number, of
//!   which [`Derivative`] makes maps, and [`Elementwise`] one of several.
//! - `math` has the elementary functions in f32, and `noise` the counter-based generator.
//! - `leak` and `weight` are parts that several formulas share.

mod derivative;
mod dual;
mod elementwise;
mod leak;
mod map;
pub(crate) mod math;
pub(crate) mod noise;
mod real;
mod weight;

pub use derivative::{Derivative, Formula};
pub use dual::Dual;
pub use elementwise::Elementwise;
pub(crate) use elementwise::{HIGHER_OPTIONS, HigherPartial, MAX_FORMULA_OPTIONS, Partial, Value};
pub use leak::{leak, leaky};
pub(crate) use map::pass;
pub use map::{MAX_ROW_RESULTS, Map, OneOutput, Row, RowMap};
pub use math::{Bits, F32Lanes};
pub use noise::{threefry, uniform, words};
pub use real::Real;
pub(crate) use real::{
    Decay, Primitive, exponent_slope, mul_or_zero, operators, polynomial, power_slope, scaled_normal_density,
};
pub use weight::{attention_weight, lowest_score, share_of, weighted};
