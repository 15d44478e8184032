//! Activations over a dimension.

use candle_core::{Result, Tensor, bail};

use super::declare::module;
use crate::config::options;
use crate::ops::{LOG_SOFTMAX, SOFTMAX};

macro_rules! over_a_dimension {
    ($(#[$doc:meta])* $name:ident, $function:ident, $options:ident, $kernels:ident, sign: $sign:literal) => {
        options! {
            #[doc = concat!("The options of [`", stringify!($name), "`] and [`", stringify!($function), "`].")]
            #[derive(Copy)]
            $options {
                /// The dimension to normalise, counted from the end if negative. With none, PyTorch's old rule
                /// applies: 0 for a rank of 0, 1 or 3, and otherwise 1.
                dim: Option<isize> as isize = None,
            }
        }

        module! {
            $(#[$doc])*
            #[derive(Default)]
            $name($options) => $function {}
        }

        $(#[$doc])*
        pub fn $function(x: &Tensor, options: $options) -> Result<Tensor> {
            let dim = options.dim.unwrap_or(if matches!(x.rank(), 0 | 1 | 3) { 0 } else { 1 });
            $kernels.apply(stringify!($function), x, dim, $sign)
        }
    };
}

over_a_dimension! {
    /// `eˣ / Σ eˣ` along a dimension. As in PyTorch, `-inf` masks an element, and a wholly masked row is NaN.
    Softmax, softmax, SoftmaxOptions, SOFTMAX, sign: 1.0
}

over_a_dimension! {
    /// `softmax(−x)`.
    Softmin, softmin, SoftminOptions, SOFTMAX, sign: -1.0
}

over_a_dimension! {
    /// `x − ln Σ eˣ` along a dimension.
    LogSoftmax, log_softmax, LogSoftmaxOptions, LOG_SOFTMAX, sign: 1.0
}

options! {
    /// The options of [`Softmax2d`] and [`softmax2d`]. There are none.
    #[derive(Copy)]
    Softmax2dOptions {}
}

module! {
    /// The softmax over the channels of `(C, H, W)` or `(N, C, H, W)`.
    #[derive(Default)]
    Softmax2d(Softmax2dOptions) => softmax2d {}
}

/// The softmax over the channels of `(C, H, W)` or `(N, C, H, W)`.
pub fn softmax2d(x: &Tensor, _: Softmax2dOptions) -> Result<Tensor> {
    if !matches!(x.rank(), 3 | 4) {
        bail!("softmax2d: the input must have rank 3 or 4, but has shape {:?}", x.dims())
    }
    SOFTMAX.apply("softmax2d", x, -3, 1.0)
}
