//! What a layer's options tell before anything is allocated.

use std::ops::RangeInclusive;

use candle_core::Tensor;

use crate::activation::{Activation, DropoutOptions};
use crate::backend::MAX_EXTENT;
use crate::ops::unfit;
use crate::tree::Layer;

/// A shape, some of whose sizes may not be known.
pub type Dims = Vec<Option<usize>>;

/// The error is a clause that follows "the input has this shape, but".
pub type Fitted<T> = Result<T, String>;

/// Lets a config's size and shapes be checked before its layers are built.
pub trait Outline {
    /// The elements of the parameters and the running statistics.
    fn stored_elements(&self) -> usize {
        0
    }

    /// How many recurrent or transformer layers it stacks. Each has tensors of its own, however small.
    fn stacked_layers(&self) -> usize {
        0
    }

    /// The numbers of dimensions that an input may have.
    fn ranks(&self) -> RangeInclusive<usize> {
        0..=usize::MAX
    }

    /// The output's shape, for an input of one of those ranks.
    fn output_dims(&self, input: Dims) -> Fitted<Dims> {
        Ok(input)
    }
}

/// Refuses a number of dimensions that `outline` doesn't take.
pub fn check_rank(outline: &dyn Outline, rank: usize) -> Fitted<()> {
    let (least, most) = outline.ranks().into_inner();
    match rank {
        _ if rank < least => Err(format!("it takes at least {least} dimensions")),
        _ if rank > most => Err(format!("it takes at most {most} dimensions")),
        _ => Ok(()),
    }
}

/// The output's shape, or the error of the layer called `name`.
pub fn output_shape(name: &str, x: &Tensor, outline: &dyn Outline) -> candle_core::Result<Vec<usize>> {
    let input = x.dims().iter().copied().map(Some).collect();
    let output = check_rank(outline, x.rank()).and_then(|()| outline.output_dims(input));
    Ok(output.map_err(|cause| unfit(name, x, cause))?.into_iter().flatten().collect())
}

impl Outline for DropoutOptions {}

impl Outline for Activation {
    fn stored_elements(&self) -> usize {
        self.parameters().iter().chain(&self.buffers()).map(Tensor::elem_count).sum()
    }

    fn output_dims(&self, dims: Dims) -> Fitted<Dims> {
        match self {
            Self::GLU(unit) => halve(dims, unit.options().dim),
            Self::SwiGLU(unit) => halve(dims, unit.options().dim),
            Self::GeGLU(unit) => halve(dims, unit.options().dim),
            Self::ReGLU(unit) => halve(dims, unit.options().dim),
            _ => Ok(dims),
        }
    }
}

fn halve(mut dims: Dims, dim: isize) -> Fitted<Dims> {
    let rank = dims.len() as isize;
    if !(-rank..rank).contains(&dim) {
        return Err(format!("it has no dim {dim}"));
    }
    let size = &mut dims[dim.rem_euclid(rank) as usize];
    if let Some(odd) = size.filter(|size| !size.is_multiple_of(2)) {
        return Err(format!("dim {dim} must have an even size, not {odd}"));
    }
    *size = size.map(|size| size / 2);
    Ok(dims)
}

/// `dims` with each known one of its last `axes` sizes replaced. `resize` takes the axis and the size.
pub fn resize_axes(mut dims: Dims, axes: usize, resize: impl Fn(usize, usize) -> Fitted<usize>) -> Fitted<Dims> {
    let first = dims.len() - axes;
    for (axis, size) in dims[first..].iter_mut().enumerate() {
        let Some(known) = *size else { continue };
        if !(1..=MAX_EXTENT).contains(&known) {
            return Err(format!("each spatial size must be from 1 to {MAX_EXTENT}"));
        }
        *size = Some(resize(axis, known)?);
    }
    Ok(dims)
}

/// Refuses `channels` if they are known and differ from the option called `field`. Afterwards they are known.
pub fn expect_channels(channels: &mut Option<usize>, field: &str, wanted: usize) -> Fitted<()> {
    match channels.replace(wanted) {
        Some(given) if given != wanted => Err(format!("{field} is {wanted}, not {given}")),
        _ => Ok(()),
    }
}

/// [`expect_channels`] for the last dimension.
pub fn expect_features(dims: &mut Dims, field: &str, wanted: usize) -> Fitted<()> {
    match dims.last_mut() {
        Some(features) => expect_channels(features, field, wanted),
        None => Err("it takes no scalar".into()),
    }
}
