//! RReLU and Dropout, which draw for each element at each call in training.
//!
//! A draw depends on the seed, the call and the element's logical index. It is the same on every device, and the
//! backward pass makes it again instead of storing it.

use candle_core::{ModuleT, Result, Tensor};

use super::declare::module;
use super::piecewise::LeakyReLUOptions;
use crate::autograd::replayable_key;
use crate::config::{options, require};
use crate::formula::{Formula, Real, leak, leaky};
use crate::ops::{Unary, UnaryKernels};
use crate::random::Stream;

/// Declares a module with a stream. Its options have a method `call` that gives one call's formula.
macro_rules! random_module {
    ($(#[$doc:meta])* $name:ident($options:ident)) => {
        module! {
            $(#[$doc])*
            ///
            /// A new one has a seed from the system. [`with_seed`](Self::with_seed) and
            /// [`reset`](crate::Layer::reset) choose another. Clones share one stream, so they draw different numbers.
            #[derive(Default)]
            $name($options, stream: Stream) {
                fn stream(&self) -> Option<&Stream> {
                    Some(&self.stream)
                }

                fn stream_mut(&mut self) -> Option<&mut Stream> {
                    Some(&mut self.stream)
                }

                fn next_call(&self, training: bool) -> Option<Unary> {
                    self.options.call(training, &self.stream)
                }
            }
        }

        impl $name {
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

        impl ModuleT for $name {
            fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
                // A call that will fail must not advance the layer's random stream.
                let stream = if x.dtype().is_float() { &self.stream } else { &Stream::new(Some(0)) };
                match self.options.call(train, stream) {
                    Some(call) => call.apply(x),
                    None => Ok(x.clone()),
                }
            }
        }
    };
}

options! {
    /// The options of [`RReLU`].
    #[derive(Copy)]
    RReLUOptions {
        /// The smallest slope.
        lower: f64 = 1.0 / 8.0,
        /// The largest slope.
        upper: f64 = 1.0 / 3.0,
        /// PyTorch's flag. It changes nothing here: the input is never overwritten.
        inplace: bool = false,
    }
    check {
        require!(lower.is_finite(), lower, "finite");
        require!(upper.is_finite(), upper, "finite");
        require!(lower <= upper, lower, "at most upper ({upper})");
    }
}

options! {
    /// The options of [`rrelu`].
    #[derive(Copy)]
    RReLUFuncOptions {
        /// The smallest slope.
        lower: f64 = 1.0 / 8.0,
        /// The largest slope.
        upper: f64 = 1.0 / 3.0,
        /// Whether to draw the slopes, or to use their mean.
        training: bool = false,
        /// PyTorch's flag. It changes nothing here: the input is never overwritten.
        inplace: bool = false,
        /// The seed of the slopes. With none, each call takes a fresh one from the system.
        seed: Option<u64> as u64 = None,
    }
    check { RReLUOptions { lower, upper, inplace }.check()?; }
}

impl RReLUOptions {
    fn call(self, training: bool, stream: &Stream) -> Option<Unary> {
        const KERNELS: UnaryKernels = UnaryKernels::of::<RandomSlope, 3, true>();
        if !training {
            let mean_slope = self.lower.midpoint(self.upper);
            return Some(LeakyReLUOptions::default().negative_slope(mean_slope).unary());
        }
        let rng_key = replayable_key(|| stream.next_key());
        Some(Unary::with_kernels(&KERNELS, &[self.lower, self.upper - self.lower], rng_key))
    }
}

random_module! {
    /// `x` if `x > 0`, and otherwise `a · x`. In training each element draws its `a` from `U(lower, upper)` at each
    /// call. In evaluation `a` is their mean.
    RReLU(RReLUOptions)
}

/// One call of an [`RReLU`].
pub fn rrelu(x: &Tensor, options: RReLUFuncOptions) -> Result<Tensor> {
    let RReLUFuncOptions { lower, upper, training, inplace, seed } = options;
    RReLU { stream: Stream::new(seed), ..RReLU::new(RReLUOptions { lower, upper, inplace })? }.forward_t(x, training)
}

struct RandomSlope;

impl Formula<3> for RandomSlope {
    const NAME: &'static str = "rrelu";
    const OPTIONS: [&'static str; 3] = ["lower", "range", "draw"];
    const IS_PIECEWISE_LINEAR: bool = true;

    #[inline(always)]
    fn value<R: Real>(x: R, [lower, range, draw]: [R; 3]) -> R {
        leaky(x, draw.mul_add(range, lower))
    }

    #[inline(always)]
    fn backward<R: Real>(x: R, grad: R, [lower, range, draw]: [R; 3]) -> R {
        leak(x, grad, draw.mul_add(range, lower))
    }
}

options! {
    /// The options of [`Dropout`].
    #[derive(Copy)]
    DropoutOptions {
        /// The chance that an element is zeroed.
        p: f64 = 0.5,
        /// PyTorch's flag. It changes nothing here: the input is never overwritten.
        inplace: bool = false,
    }
    check { require!((0.0..=1.0).contains(&p), p, "from 0 to 1"); }
}

options! {
    /// The options of [`dropout`].
    #[derive(Copy)]
    DropoutFuncOptions {
        /// The chance that an element is zeroed.
        p: f64 = 0.5,
        /// Whether to drop anything.
        training: bool = true,
        /// PyTorch's flag. It changes nothing here: the input is never overwritten.
        inplace: bool = false,
        /// The seed of the mask. With none, each call takes a fresh one from the system.
        seed: Option<u64> as u64 = None,
    }
    check { DropoutOptions { p, inplace }.check()?; }
}

impl DropoutOptions {
    pub(crate) fn call(self, training: bool, stream: &Stream) -> Option<Unary> {
        const KERNELS: UnaryKernels = UnaryKernels::of::<RandomMask, 3, true>();
        if !training || self.p == 0.0 {
            return None;
        }
        let rng_key = replayable_key(|| stream.next_key());
        Some(Unary::with_kernels(&KERNELS, &[self.p, 1.0 / (1.0 - self.p)], rng_key))
    }
}

random_module! {
    /// In training, zeroes each element with chance `p` and divides the others by `1 − p`. No mask is stored.
    Dropout(DropoutOptions)
}

/// One call of a [`Dropout`].
pub fn dropout(x: &Tensor, options: DropoutFuncOptions) -> Result<Tensor> {
    let DropoutFuncOptions { p, training, inplace, seed } = options;
    Dropout { stream: Stream::new(seed), ..Dropout::new(DropoutOptions { p, inplace })? }.forward_t(x, training)
}

struct RandomMask;

impl Formula<3> for RandomMask {
    const NAME: &'static str = "dropout";
    const OPTIONS: [&'static str; 3] = ["p", "scale", "draw"];
    const IS_PIECEWISE_LINEAR: bool = true;

    #[inline(always)]
    fn value<R: Real>(x: R, options: [R; 3]) -> R {
        Self::backward(x, x, options)
    }

    #[inline(always)]
    fn backward<R: Real>(x: R, grad: R, [p, scale, draw]: [R; 3]) -> R {
        R::select(draw.less(p) & !x.is_nan(), 0.0, grad * scale)
    }
}
