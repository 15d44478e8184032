//! Dropout of whole channels.

use std::ops::RangeInclusive;

use candle_core::{DType, Device, ModuleT, Result, Tensor};

use super::outline::{Dims, Fitted, Outline};
use crate::activation::{DropoutFuncOptions, DropoutOptions, module};
use crate::backend::filled;
use crate::config::{options, require};
use crate::ops::{mask, unfit};
use crate::random::{Generator, Stream};
use crate::tensor::{check_float, compute_dtype};

options! {
    /// The options of [`Dropout2d`].
    #[derive(Copy)]
    Dropout2dOptions {
        /// The chance that a channel is zeroed.
        p: f64 = 0.5,
        /// PyTorch's flag. It changes nothing here: the input is never overwritten.
        inplace: bool = false,
    }
    check { require!((0.0..=1.0).contains(&p), p, "from 0 to 1"); }
}

module! {
    /// In training, zeroes each channel of each sample with chance `p` and divides the others by `1 − p`. As in
    /// PyTorch, those are always the first two dimensions.
    ///
    /// It is seeded as a [`Dropout`](crate::Dropout) is.
    #[derive(Default)]
    Dropout2d(Dropout2dOptions, stream: Stream) {
        fn stream(&self) -> Option<&Stream> {
            Some(&self.stream)
        }

        fn stream_mut(&mut self) -> Option<&mut Stream> {
            Some(&mut self.stream)
        }
    }
}

impl Dropout2dOptions {
    /// A new layer, whose seed comes from `generator`.
    pub fn build(&self, _: DType, _: &Device, generator: &mut Generator) -> Result<Dropout2d> {
        Ok(Dropout2d { stream: generator.stream(), ..Dropout2d::new(*self)? })
    }
}

impl Dropout2d {
    /// The same module, drawing from the start of this seed's stream.
    #[must_use]
    pub fn with_seed(self, seed: u64) -> Self {
        Self { stream: Stream::new(Some(seed)), ..self }
    }

    /// The forward pass in the mode that [`train`](crate::Layer::train) or [`eval`](crate::Layer::eval) stored.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_t(x, self.mode.is_training())
    }
}

impl ModuleT for Dropout2d {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        const NAME: &str = "dropout2d";
        let p = self.options.p;
        if !train || p == 0.0 {
            return Ok(x.clone());
        }
        check_float(NAME, x.dtype())?;
        if x.rank() < 2 {
            return Err(unfit(NAME, x, "it needs a batch and channels"));
        }
        let mut dims = x.dims().to_vec();
        dims[2..].fill(1);
        let ones = filled(1.0, dims, compute_dtype(x.dtype()), x.device())?;
        let dropout = DropoutOptions::default().p(p).call(true, &self.stream).expect("p is more than 0");
        mask(NAME, x, dropout.value(&ones)?.into_tensor())
    }
}

/// One call of a [`Dropout2d`].
pub fn dropout2d(x: &Tensor, options: DropoutFuncOptions) -> Result<Tensor> {
    let DropoutFuncOptions { p, training, inplace, seed } = options;
    Dropout2d { stream: Stream::new(seed), ..Dropout2d::new(Dropout2dOptions { p, inplace })? }.forward_t(x, training)
}

impl Outline for Dropout2dOptions {
    fn ranks(&self) -> RangeInclusive<usize> {
        2..=usize::MAX
    }

    fn output_dims(&self, dims: Dims) -> Fitted<Dims> {
        Ok(dims)
    }
}
