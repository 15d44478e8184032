//! Trades channels for resolution, and back.

use std::ops::RangeInclusive;

use candle_core::{Result, Tensor};

use super::declare::{require_extents, stateless};
use super::outline::{Dims, Fitted, Outline, output_shape};
use crate::config::{Options, options};
use crate::ops::{permute, reshape};

options! {
    /// The options of a [`PixelShuffle`].
    #[derive(Copy)]
    PixelShuffleOptions(
        /// What the height and the width are multiplied by.
        upscale_factor: usize,
    ) {}
    check { require_extents!(upscale_factor, [upscale_factor].iter(), 1); }
}

options! {
    /// The options of a [`PixelUnshuffle`].
    #[derive(Copy)]
    PixelUnshuffleOptions(
        /// What the height and the width are divided by.
        downscale_factor: usize,
    ) {}
    check { require_extents!(downscale_factor, [downscale_factor].iter(), 1); }
}

stateless! {
    /// From `(…, channels · r², height, width)` to `(…, channels, height · r, width · r)`.
    PixelShuffle(PixelShuffleOptions)
}

stateless! {
    /// Undoes a [`PixelShuffle`].
    PixelUnshuffle(PixelUnshuffleOptions)
}

/// The forward pass of a [`PixelShuffle`].
pub fn pixel_shuffle(x: &Tensor, upscale_factor: usize) -> Result<Tensor> {
    PixelShuffleOptions::new(upscale_factor).checked("pixel_shuffle")?.apply(x)
}

/// The forward pass of a [`PixelUnshuffle`].
pub fn pixel_unshuffle(x: &Tensor, downscale_factor: usize) -> Result<Tensor> {
    PixelUnshuffleOptions::new(downscale_factor).checked("pixel_unshuffle")?.apply(x)
}

impl PixelShuffleOptions {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let output = output_shape("pixel_shuffle", x, self)?;
        let r = self.upscale_factor;
        let (planes, small) = (&output[..x.rank() - 2], &x.dims()[x.rank() - 2..]);
        let blocks = reshape(x, (planes.iter().product::<usize>(), r, r, small[0], small[1]))?;
        reshape(&permute(&blocks, (0, 3, 1, 4, 2))?, output)
    }
}

impl PixelUnshuffleOptions {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let output = output_shape("pixel_unshuffle", x, self)?;
        let r = self.downscale_factor;
        let (planes, small) = (&x.dims()[..x.rank() - 2], &output[x.rank() - 2..]);
        let blocks = reshape(x, (planes.iter().product::<usize>(), small[0], r, small[1], r))?;
        reshape(&permute(&blocks, (0, 2, 4, 1, 3))?, output)
    }
}

impl Outline for PixelShuffleOptions {
    fn ranks(&self) -> RangeInclusive<usize> {
        3..=usize::MAX
    }

    fn output_dims(&self, dims: Dims) -> Fitted<Dims> {
        let r = self.upscale_factor;
        rescaled(dims, [(1, r * r), (r, 1), (r, 1)])
    }
}

impl Outline for PixelUnshuffleOptions {
    fn ranks(&self) -> RangeInclusive<usize> {
        3..=usize::MAX
    }

    fn output_dims(&self, dims: Dims) -> Fitted<Dims> {
        let r = self.downscale_factor;
        rescaled(dims, [(r * r, 1), (1, r), (1, r)])
    }
}

/// `dims` with each of its last three sizes multiplied by a factor, and divided by a divisor.
fn rescaled(mut dims: Dims, ratios: [(usize, usize); 3]) -> Fitted<Dims> {
    let first = dims.len() - ratios.len();
    for (size, (factor, divisor)) in dims[first..].iter_mut().zip(ratios) {
        if let Some(odd) = size.filter(|size| !size.is_multiple_of(divisor)) {
            return Err(format!("the size {odd} is not a multiple of {divisor}"));
        }
        *size = size.map(|size| (size / divisor).saturating_mul(factor));
    }
    Ok(dims)
}
