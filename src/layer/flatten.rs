//! Layers that only change the shape.

use std::ops::RangeInclusive;

use candle_core::{Result, Tensor};

use super::declare::stateless;
use super::outline::{Dims, Fitted, Outline, output_shape};
use crate::config::{Options, options, require};
use crate::ops::reshape;
use crate::tensor::saturating_product;

options! {
    /// The options of [`Flatten`].
    #[derive(Copy)]
    FlattenOptions {
        /// The first dimension to merge. A negative one counts from the end.
        start_dim: isize = 1,
        /// The last.
        end_dim: isize = -1,
    }
}

options! {
    /// The options of an [`Unflatten`].
    UnflattenOptions(
        /// The dimension to split. A negative one counts from the end.
        dim: isize,
        /// The sizes that it is split into. One may be −1, for whatever is left.
        unflattened_size: Vec<isize> as impl Into<Vec<isize>>,
    ) {}
    check {
        let holes = unflattened_size.iter().filter(|&&size| size < 0);
        let is_shape = !unflattened_size.is_empty() && matches!(holes.collect::<Vec<_>>()[..], [] | [-1]);
        require!(is_shape, unflattened_size, "one or more sizes, of which at most one is -1");
    }
}

stateless! {
    /// Merges some neighbouring dimensions into one: by default, all after the batch.
    #[derive(Default)]
    Flatten(FlattenOptions)
}

stateless! {
    /// Splits one dimension into several.
    Unflatten(UnflattenOptions)
}

/// The forward pass of a [`Flatten`].
pub fn flatten(x: &Tensor, options: FlattenOptions) -> Result<Tensor> {
    options.apply(x)
}

/// The forward pass of an [`Unflatten`].
pub fn unflatten(x: &Tensor, options: UnflattenOptions) -> Result<Tensor> {
    options.checked("unflatten")?.apply(x)
}

impl FlattenOptions {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        reshape(x, output_shape("flatten", x, self)?)
    }
}

impl UnflattenOptions {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        reshape(x, output_shape("unflatten", x, self)?)
    }
}

fn resolve_dim(field: &str, dim: isize, rank: usize) -> Fitted<usize> {
    let rank = rank as isize;
    if (-rank..rank).contains(&dim) { Ok(dim.rem_euclid(rank) as usize) } else { Err(format!("{field} is {dim}")) }
}

impl Outline for FlattenOptions {
    fn ranks(&self) -> RangeInclusive<usize> {
        0..=usize::MAX
    }

    fn output_dims(&self, mut dims: Dims) -> Fitted<Dims> {
        if dims.is_empty() {
            dims.push(Some(1));
        }
        let first = resolve_dim("start_dim", self.start_dim, dims.len())?;
        let last = resolve_dim("end_dim", self.end_dim, dims.len())?;
        if first > last {
            return Err(format!("start_dim ({}) comes after end_dim ({})", self.start_dim, self.end_dim));
        }
        let sizes: Option<Vec<usize>> = dims[first..=last].iter().copied().collect();
        dims.splice(first..=last, [sizes.map(saturating_product)]);
        Ok(dims)
    }
}

impl Outline for UnflattenOptions {
    fn ranks(&self) -> RangeInclusive<usize> {
        0..=usize::MAX
    }

    fn output_dims(&self, mut dims: Dims) -> Fitted<Dims> {
        let dim = resolve_dim("dim", self.dim, dims.len())?;
        let sizes = Vec::from_iter(self.unflattened_size.iter().map(|&size| usize::try_from(size).ok()));
        let known = saturating_product(sizes.iter().flatten().copied());
        let rest = dims[dim].and_then(|whole| whole.checked_div(known));
        if let Some(whole) = dims[dim] {
            let fits = if sizes.contains(&None) { known > 0 && whole.is_multiple_of(known) } else { whole == known };
            if !fits {
                return Err(format!("a size of {whole} can't be split into {:?}", self.unflattened_size));
            }
        }
        dims.splice(dim..=dim, sizes.into_iter().map(|size| size.or(rest)));
        Ok(dims)
    }
}
