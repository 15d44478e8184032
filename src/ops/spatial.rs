//! What the ops over one to three spatial axes share.

use std::fmt::Display;

use candle_core::{Error, Result, Tensor, bail};

use super::views::reshape;
use crate::backend::MAX_EXTENT;
use crate::tensor::check_float;

/// Runs `op` on `x` with a batch dimension, which an input with `axes` spatial ones may lack.
pub fn with_batch(name: &str, x: &Tensor, axes: usize, op: &dyn Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    remove_added_batch(op(&add_batch(name, x, axes)?)?, x)
}

/// Checks `x`, and gives it a batch of one if it has none.
pub fn add_batch(name: &str, x: &Tensor, axes: usize) -> Result<Tensor> {
    check_float(name, x.dtype())?;
    if !(1..=3).contains(&axes) {
        bail!("{name}: there must be 1, 2 or 3 spatial dimensions, not {axes}")
    }
    if !(axes + 1..=axes + 2).contains(&x.rank()) {
        let sizes = ["length", "height, width", "depth, height, width"][axes - 1];
        bail!("{name}: the input must be (batch, channels, {sizes}) or (channels, {sizes}), but is {:?}", x.dims())
    }
    if !x.dims()[x.rank() - axes..].iter().all(|size| (1..=MAX_EXTENT).contains(size)) {
        return Err(unfit(name, x, format_args!("each spatial size must be from 1 to {MAX_EXTENT}")));
    }
    if x.rank() == axes + 2 { Ok(x.clone()) } else { reshape(x, [&[1], x.dims()].concat()) }
}

/// The result `y`, without a batch if the input `x` had none.
pub fn remove_added_batch(y: Tensor, x: &Tensor) -> Result<Tensor> {
    if y.rank() > x.rank() { reshape(&y, &y.dims()[1..]) } else { Ok(y) }
}

/// The error for an input whose sizes are impossible.
pub fn unfit(name: &str, x: &Tensor, cause: impl Display) -> Error {
    Error::msg(format!("{name}: the input has shape {:?}, but {cause}", x.dims()))
}
