//! The lengths of vectors, and functions of their directions.

use candle_core::shape::{Dim, Dims};
use candle_core::{DType, Result, Tensor, bail};

use super::arithmetic::{add, common_shape, mul_as, sub};
use super::axes::Axes;
use super::dtype::{to_dtype, widen};
use super::extremes::extreme_over;
use super::map::Function;
use super::math::{abs, sign};
use super::quotient::division;
use super::shapes::expand;
use crate::formula::{Elementwise, Real, mul_or_zero, power_slope};
use crate::tensor::{check_float, compute_dtype};

/// The Euclidean length of all elements, as a scalar. Its gradient at 0 is 0.
pub fn norm(x: &Tensor) -> Result<Tensor> {
    norm_over(x, 2.0, &Axes::all("norm", x))
}

/// `(Σ |x|ᵒʳᵈ)^(1 / ord)` over `dims`, as `torch.linalg.vector_norm` gives it. An `ord` of 0 counts the elements that
/// aren't 0, and ±∞ gives the largest or the smallest size.
pub fn vector_norm(x: &Tensor, ord: f64, dims: impl Dims) -> Result<Tensor> {
    norm_over(x, ord, &Axes::new("vector_norm", x, dims)?)
}

/// [`vector_norm`], which keeps those dimensions with a size of 1.
pub fn vector_norm_keepdim(x: &Tensor, ord: f64, dims: impl Dims) -> Result<Tensor> {
    norm_over(x, ord, &Axes::keepdim("vector_norm_keepdim", x, dims)?)
}

fn norm_over(x: &Tensor, ord: f64, axes: &Axes) -> Result<Tensor> {
    let name = axes.name;
    let (dtype, wide) = (x.dtype(), compute_dtype(x.dtype()));
    check_float(name, dtype)?;
    if ord.is_nan() || (ord < 0.0 && axes.terms == 0) {
        bail!("{name}: shape {:?} has no norm of order {ord} along those dims", x.dims())
    }
    if ord.is_infinite() {
        return extreme_over(&abs(x)?, axes, ord.signum());
    }
    let sum = |terms: Function, dtype| terms.sum(&[x], &axes.kept, dtype);
    axes.finish(match ord {
        0.0 | 1.0 => sum(Function::new::<Size, _, _>([ord]), dtype)?,
        2.0 => length(x, axes, 0.0, dtype)?,
        _ => {
            let total = sum(Function::new::<PowerOfSize, _, _>([ord]), wide)?;
            Function::new::<PowerOfSize, _, _>([ord.recip()]).map(&[&total], dtype)?
        }
    })
}

/// The Euclidean lengths, or `least` where that is more.
fn length(x: &Tensor, axes: &Axes, least: f64, dtype: DType) -> Result<Tensor> {
    let squares = Function::new::<Square, _, _>([]).sum(&[x], &axes.kept, compute_dtype(dtype))?;
    Function::new::<Root, _, _>([least]).map(&[&squares], dtype)
}

/// `x` over its Euclidean length along `dim`, or over 1e-12 if that is more.
pub fn normalize(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    const NAME: &str = "normalize";
    directions(x, &Axes::keepdim(NAME, x, dim)?, 1e-12, x.dtype())
}

fn directions(x: &Tensor, axes: &Axes, least: f64, dtype: DType) -> Result<Tensor> {
    check_float(axes.name, x.dtype())?;
    // The two terms of the gradient nearly cancel, so a half type must not round them apart.
    let x = to_dtype(x, compute_dtype(dtype))?;
    division().map(&[&x, &length(&x, axes, least, x.dtype())?], dtype)
}

/// The cosine of the angle between `a` and `b` along `dim` of the shape to which they broadcast. A length counts as at
/// least 1e-8.
pub fn cosine_similarity(a: &Tensor, b: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let shape = common_shape(COSINE, a, b)?;
    cosine_along(a, b, dim.to_index(&shape, COSINE)?, 1e-8)
}

const COSINE: &str = "cosine_similarity";

/// [`cosine_similarity`], in which a length counts as at least `eps`.
pub fn cosine_along(a: &Tensor, b: &Tensor, dim: usize, eps: f64) -> Result<Tensor> {
    check_float(COSINE, a.dtype())?;
    let shape = common_shape(COSINE, a, b)?;
    let (dims, dim) = (shape.dims(), dim.to_index(&shape, COSINE)?);
    let wide = compute_dtype(a.dtype());
    let with_length = |x: &Tensor| {
        // It is broadcast along `dim` alone, which changes its length.
        let mut own = [&vec![1; dims.len() - x.rank()], x.dims()].concat();
        own[dim] = dims[dim];
        let x = expand(&to_dtype(x, wide)?, own)?;
        length(&x, &Axes::keepdim(COSINE, &x, dim)?, eps, wide).map(|length| (x, length))
    };
    let axes = Axes::new(COSINE, &a.detach().broadcast_as(dims)?, dim)?;
    let ((wide_a, a_length), (wide_b, b_length)) = (with_length(a)?, with_length(b)?);
    let products = mul_as(&wide_a, &wide_b, &axes.kept, wide)?;
    axes.finish(division().map(&[&division().map(&[&products, &a_length], wide)?, &b_length], a.dtype())?)
}

/// The `p`-norms of `a − b + eps` along the last dimension, which stays with a size of 1. They are in f32 or f64.
pub fn distances(name: &'static str, a: &Tensor, b: &Tensor, p: f64, eps: f64) -> Result<Tensor> {
    common_shape(name, a, b)?;
    let differences = add(&sub(&widen(name, a)?, widen(name, b)?)?, eps)?;
    let last = Vec::from_iter(differences.rank().checked_sub(1));
    norm_over(&differences, p, &Axes::keepdim(name, &differences, last)?)
}

struct Square;

impl Elementwise<1> for Square {
    const NAME: &str = "norm";

    #[inline(always)]
    fn value<R: Real>([x]: [R; 1], _: [R; 0]) -> R {
        x * x
    }

    #[inline(always)]
    fn backward<R: Real>(_: usize, [x]: [R; 1], grad: R, _: [R; 0]) -> R {
        mul_or_zero(grad, x * 2.0)
    }
}

/// A square root, or `least` where that is more. Its slope at 0 is 0.
struct Root;

impl Elementwise<1, 1> for Root {
    const NAME: &str = "norm";

    #[inline(always)]
    fn value<R: Real>([x]: [R; 1], [least]: [R; 1]) -> R {
        x.sqrt().max(least)
    }

    #[inline(always)]
    fn backward<R: Real>(_: usize, [x]: [R; 1], grad: R, [least]: [R; 1]) -> R {
        R::select(x.sqrt().less_eq(least), 0.0, grad * 0.5 / x.sqrt())
    }
}

/// `|x|`, or for an order of 0 whether `x` isn't 0.
struct Size;

impl Elementwise<1, 1> for Size {
    const NAME: &str = "vector_norm";
    const IS_PIECEWISE_LINEAR: bool = true;

    #[inline(always)]
    fn value<R: Real>([x]: [R; 1], [ord]: [R; 1]) -> R {
        R::select(ord.equals(0.0), R::select(x.equals(0.0), 0.0, 1.0), x.abs())
    }
}

/// `|x|ᵖ`, with slope 0 at 0.
struct PowerOfSize;

impl Elementwise<1, 1> for PowerOfSize {
    const NAME: &str = "vector_norm";

    #[inline(always)]
    fn value<R: Real>([x]: [R; 1], [p]: [R; 1]) -> R {
        x.abs().powf(p)
    }

    #[inline(always)]
    fn backward<R: Real>(_: usize, [x]: [R; 1], grad: R, [p]: [R; 1]) -> R {
        R::select(x.equals(0.0), 0.0, mul_or_zero(grad, power_slope(x.abs(), p) * sign(x)))
    }
}
