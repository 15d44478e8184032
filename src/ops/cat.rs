//! Concatenation.

use candle_core::shape::Dim;
use candle_core::{Result, Tensor, bail};

use super::integers::is_portable;
use crate::autograd::{Gradient, Op};
use crate::backend::concatenate;
use crate::tensor::{download, upload};

/// The `tensors` one after another along `dim`. They must agree in their dtype and in all other dimensions.
pub fn cat(tensors: &[impl AsRef<Tensor>], dim: impl Dim) -> Result<Tensor> {
    let parts: Vec<&Tensor> = tensors.iter().map(AsRef::as_ref).collect();
    let Some(first) = parts.first() else { bail!("cat: there must be at least one tensor") };
    cat_along(&parts, dim.to_index(first.shape(), "cat")?)
}

fn cat_along(parts: &[&Tensor], dim: usize) -> Result<Tensor> {
    if !parts[0].dtype().is_float() {
        if is_portable(parts[0].dtype()) {
            return Tensor::cat(parts, dim);
        }
        let on_host: Vec<Tensor> = parts.iter().map(|part| download(part)).collect::<Result<_>>()?;
        return upload(&Tensor::cat(&on_host, dim)?, parts[0].device());
    }
    let whole = concatenate(parts, dim)?;

    let op = Op::new("cat", parts)?;
    let mut grad_ranges = Vec::with_capacity(parts.len());
    let mut start = 0;
    for (index, part) in parts.iter().enumerate() {
        let length = part.dim(dim)?;
        grad_ranges.push(op.needs_grad(index).then_some((start, length)));
        start += length;
    }
    op.record(whole, move |grad| {
        let part = |(start, length)| Ok(Gradient::shared(grad.narrow(dim, start, length)?).into());
        grad_ranges.iter().map(|range| range.map(part).transpose()).collect()
    })
}
