//! Rotary position embeddings. Each `_slow` function is its fast one, which here has a gradient.
//!
//! `cos` and `sin` have the shape `(positions, size / 2)`, or `(batch, positions, size / 2)`. They get a gradient too.

use candle_core::{D, Result, Tensor, bail};

pub use self::rope as rope_slow;
use crate::autograd::requires_grad;
use crate::ops::{
    Rotation, add, contiguous, expand, flatten_from, mul, narrow, reshape, squeeze, stack, sub, unsqueeze,
};

/// Which two of a head's elements turn together.
#[derive(Clone, Copy, PartialEq)]
enum Pairs {
    Halves,
    Neighbours,
}

/// Turns each element of a head's first half with its like in the second. `xs` is `(batch, heads, length, size)`.
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(xs, [cos, sin], 2, Pairs::Halves)
}

/// Turns pairs of neighbours. `xs` is `(batch, heads, length, size)`.
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(xs, [cos, sin], 2, Pairs::Neighbours)
}

/// [`rope_i`], by tables whose rows may have any shape.
pub fn rope_i_slow(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rope_i(x, &flatten_from(cos, 1)?, &flatten_from(sin, 1)?)
}

/// [`rope`] of `(batch, length, heads, size)`.
pub fn rope_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(xs, [cos, sin], 1, Pairs::Halves)
}

fn rotate(x: &Tensor, tables: [&Tensor; 2], length_dim: usize, pairs: Pairs) -> Result<Tensor> {
    let [cos, sin] = tables.map(|table| fitted(table, x, length_dim));
    let (cos, sin) = (cos?, sin?);
    if requires_grad(&cos) || requires_grad(&sin) {
        return composed(x, &cos, &sin, pairs);
    }
    contiguous(&Rotation::new(x, &cos, &sin, 0, pairs == Pairs::Neighbours)?.apply(x)?)
}

/// `table` with an element for each pair of `x`.
fn fitted(table: &Tensor, x: &Tensor, length_dim: usize) -> Result<Tensor> {
    let (batch, second, third, size) = x.dims4()?;
    let length = x.dim(length_dim)?;
    let fits = match *table.dims() {
        [positions, pairs] => positions >= length && 2 * pairs == size,
        [samples, positions, pairs] => samples == batch && positions >= length && 2 * pairs == size,
        _ => false,
    };
    if !fits {
        bail!("rope: a table of shape {:?} doesn't fit an input of shape {:?}", table.dims(), x.dims())
    }
    let rows = narrow(table, D::Minus2, 0, length)?;
    let heads_dim = rows.rank() - length_dim;
    expand(&unsqueeze(&rows, heads_dim)?, (batch, second, third, size / 2))
}

/// For tables that are learnt, since the fused op gives them no gradient.
fn composed(x: &Tensor, cos: &Tensor, sin: &Tensor, pairs: Pairs) -> Result<Tensor> {
    let (batch, second, third, half) = cos.dims4()?;
    let (split, pair_dim) = match pairs {
        Pairs::Halves => (reshape(x, (batch, second, third, 2, half))?, 3),
        Pairs::Neighbours => (reshape(x, (batch, second, third, half, 2))?, 4),
    };
    let part = |index| squeeze(&narrow(&split, pair_dim, index, 1)?, pair_dim);
    let (real, imaginary) = (part(0)?, part(1)?);
    let turned_real = sub(&mul(&real, cos)?, &mul(&imaginary, sin)?)?;
    let turned_imaginary = add(&mul(&real, sin)?, &mul(&imaginary, cos)?)?;
    reshape(&stack(&[turned_real, turned_imaginary], pair_dim)?, x.shape())
}
