//! Dropout of whole channels, and the dropout that suits SELU.

use std::ops::RangeInclusive;

use candle_core::{Result, Tensor};

use super::declare::{aliases, for_axes, seeded};
use super::outline::Outline;
use crate::activation::{DropoutFuncOptions, DropoutOptions};
use crate::backend::filled;
use crate::config::{options, require};
use crate::ops::{add, affine, mask, to_dtype, unfit, widen};
use crate::random::Stream;
use crate::tensor::{check_float, compute_dtype};

/// How far below zero SELU levels off.
const SELU_DEPTH: f64 = 1.758_099_340_847_376_6;

options! {
    /// The options of a [`DropoutNd`].
    #[derive(Copy)]
    DropoutNdOptions<D> {
        /// The chance that a channel is zeroed.
        p: f64 = 0.5,
        /// PyTorch's flag. It changes nothing here: the input is never overwritten.
        inplace: bool = false,
    }
    check { require!((0.0..=1.0).contains(&p), p, "from 0 to 1"); }
}

options! {
    /// The options of an [`AlphaDropout`].
    #[derive(Copy)]
    AlphaDropoutOptions {
        /// The chance that an element is dropped.
        p: f64 = 0.5,
        /// PyTorch's flag. It changes nothing here: the input is never overwritten.
        inplace: bool = false,
    }
    check { require!((0.0..=1.0).contains(&p), p, "from 0 to 1"); }
}

seeded! {
    /// In training, zeroes each channel of each sample with chance `p` and divides the others by `1 − p`.
    ///
    /// As in PyTorch, a [`Dropout2d`] takes the first two dimensions of any input as the batch and the channels. The
    /// others need `D` spatial sizes, and may lack the batch.
    DropoutNd<D> = "Dropout"(DropoutNdOptions)
}

seeded! {
    /// In training, sets each element to SELU's lowest value with chance `p`. It then scales and shifts all, so that
    /// a mean of 0 and a variance of 1 stay so.
    AlphaDropout(AlphaDropoutOptions)
}

aliases! {
    DropoutNd: Dropout1d, Dropout2d, Dropout3d;
    DropoutNdOptions: Dropout1dOptions, Dropout2dOptions, Dropout3dOptions;
}

/// One call of a [`Dropout1d`].
pub fn dropout1d(x: &Tensor, options: DropoutFuncOptions) -> Result<Tensor> {
    Dropout1d::once(x, options)
}

/// One call of a [`Dropout2d`].
pub fn dropout2d(x: &Tensor, options: DropoutFuncOptions) -> Result<Tensor> {
    Dropout2d::once(x, options)
}

/// One call of a [`Dropout3d`].
pub fn dropout3d(x: &Tensor, options: DropoutFuncOptions) -> Result<Tensor> {
    Dropout3d::once(x, options)
}

/// One call of an [`AlphaDropout`]. Unlike PyTorch's function, it trains by default, as the other dropouts do.
pub fn alpha_dropout(x: &Tensor, options: DropoutFuncOptions) -> Result<Tensor> {
    AlphaDropout::once(x, options)
}

impl<const D: usize> DropoutNdOptions<D> {
    fn apply(&self, x: &Tensor, stream: Option<&Stream>) -> Result<Tensor> {
        let name = for_axes!("dropout", D);
        let Some(stream) = stream.filter(|_| self.p > 0.0) else { return Ok(x.clone()) };
        check_float(name, x.dtype())?;
        if !self.ranks().contains(&x.rank()) {
            let needs = if D == 2 { "a batch and channels".into() } else { format!("channels and {D} spatial sizes") };
            return Err(unfit(name, x, format_args!("it needs {needs}")));
        }
        let first_spatial = if D == 2 { 2 } else { x.rank() - D };
        let mut dims = x.dims().to_vec();
        dims[first_spatial..].fill(1);
        let ones = filled(1.0, dims, compute_dtype(x.dtype()), x.device())?;
        let dropout = DropoutOptions::default().p(self.p).call(true, stream).expect("p is more than 0");
        mask(name, x, dropout.value(&ones)?.into_tensor())
    }
}

impl AlphaDropoutOptions {
    fn apply(&self, x: &Tensor, stream: Option<&Stream>) -> Result<Tensor> {
        let p = self.p;
        let Some(stream) = stream.filter(|_| p > 0.0) else { return Ok(x.clone()) };
        // Measured from SELU's lowest value, it is plain dropout.
        let heights = add(&widen("alpha_dropout", x)?, SELU_DEPTH)?;
        let dropped = DropoutOptions::default().p(p).call(true, stream).expect("p is more than 0").apply(&heights)?;
        let scale = ((1.0 - p) / (1.0 + p * SELU_DEPTH * SELU_DEPTH)).sqrt();
        to_dtype(&affine(&dropped, scale, -scale * SELU_DEPTH)?, x.dtype())
    }
}

impl<const D: usize> Outline for DropoutNdOptions<D> {
    fn ranks(&self) -> RangeInclusive<usize> {
        if D == 2 { 2..=usize::MAX } else { D + 1..=D + 2 }
    }
}

impl Outline for AlphaDropoutOptions {}
