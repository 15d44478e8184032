//! What a layer's options tell before anything is allocated.

use std::ops::RangeInclusive;

use crate::backend::MAX_EXTENT;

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

    /// The numbers of dimensions that an input may have.
    fn ranks(&self) -> RangeInclusive<usize>;

    /// The output's shape, for an input of one of those ranks.
    fn output_dims(&self, input: Dims) -> Fitted<Dims>;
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
