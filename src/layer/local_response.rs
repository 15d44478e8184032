//! AlexNet's norm over neighbouring channels.

use std::ops::RangeInclusive;

use candle_core::{Result, Tensor};

use super::declare::{require_extents, stateless};
use super::outline::{Outline, output_shape};
use crate::config::{Options, options};
use crate::ops::{PadMode, add, affine, mul, narrow, pad, powf, sqr, to_dtype, widen};

const NAME: &str = "local_response_norm";

options! {
    /// The options of a [`LocalResponseNorm`].
    #[derive(Copy)]
    LocalResponseNormOptions(
        /// How many channels the mean is over.
        size: usize,
    ) {
        /// The mean's factor.
        alpha: f64 = 1e-4,
        /// The exponent.
        beta: f64 = 0.75,
        /// What is added to the mean.
        k: f64 = 1.0,
    }
    check { require_extents!(size, [size].iter(), 1); }
}

stateless! {
    /// `x / (k + alpha · m)^beta`, where `m` is the mean square of the `size` channels around each. Those past the ends
    /// count as zeros.
    LocalResponseNorm(LocalResponseNormOptions)
}

/// The forward pass of a [`LocalResponseNorm`].
pub fn local_response_norm(x: &Tensor, options: LocalResponseNormOptions) -> Result<Tensor> {
    options.checked(NAME)?.apply(x)
}

impl LocalResponseNormOptions {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let Self { size, alpha, beta, k } = *self;
        let channels = output_shape(NAME, x, self)?[1];
        let wide = widen(NAME, x)?;
        let [before, after] = [size / 2, (size - 1) / 2].map(|reach| reach.min(channels));
        let amounts = [&vec![0; 2 * (x.rank() - 2)][..], &[before as isize, after as isize]].concat();
        let squares = pad(&sqr(&wide)?, &amounts, PadMode::Constant(0.0))?;
        let shifted = |shift| narrow(&squares, 1, shift, channels);
        let sums = (1..=before + after).try_fold(shifted(0)?, |sums, shift| add(&sums, shifted(shift)?))?;
        to_dtype(&mul(&wide, powf(&affine(&sums, alpha / size as f64, k)?, -beta)?)?, x.dtype())
    }
}

impl Outline for LocalResponseNormOptions {
    fn ranks(&self) -> RangeInclusive<usize> {
        3..=usize::MAX
    }
}
