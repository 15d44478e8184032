//! The padding layers.

use std::ops::RangeInclusive;

use candle_core::{Result, Tensor};

use super::declare::{aliases, for_axes, stateless};
use super::outline::{Dims, Fitted, Outline, output_shape};
use crate::backend::MAX_EXTENT;
use crate::config::{OneOrEach, options, require};
use crate::ops::{PadMode, pad};

/// Declares a layer and its options. `$mode` sees them as `$own`.
macro_rules! padding_layer {
    (
        $(#[$doc:meta])* $name:ident = $stem:literal, $options:ident $(($(#[$value_doc:meta])* $value:ident))?,
        |$own:pat_param| $mode:expr
    ) => {
        options! {
            #[doc = concat!("The options of a [`", stringify!($name), "`].")]
            $options<D>(
                /// One amount for all ends, or those before and after the last dimension, then the one before it, and
                /// so on. A negative one crops.
                padding: OneOrEach<isize> as impl Into<OneOrEach<isize>>,
                $($(#[$value_doc])* $value: f64,)?
            ) {}
            check {
                require!(padding.axes().is_none_or(|count| count == 2 * D), padding, "one number, or {}", 2 * D);
                let are_within_limit = padding.values().iter().all(|amount| amount.unsigned_abs() <= MAX_EXTENT);
                require!(are_within_limit, padding, "at most {MAX_EXTENT} in size");
            }
        }

        stateless! {
            $(#[$doc])*
            $name<D> = $stem($options)
        }

        impl<const D: usize> $options<D> {
            fn border(&self) -> Border {
                let $own = self;
                Border { amounts: (0..2 * D).map(|end| self.padding.along(end)).collect(), mode: $mode }
            }

            fn apply(&self, x: &Tensor) -> Result<Tensor> {
                let border = self.border();
                output_shape(for_axes!($stem, D), x, &border)?;
                pad(x, &border.amounts, border.mode)
            }
        }

        impl<const D: usize> Outline for $options<D> {
            fn ranks(&self) -> RangeInclusive<usize> {
                self.border().ranks()
            }

            fn output_dims(&self, dims: Dims) -> Fitted<Dims> {
                self.border().output_dims(dims)
            }
        }
    };
}

padding_layer! {
    /// Pads the last `D` dimensions with zeros.
    ZeroPadNd = "ZeroPad", ZeroPadNdOptions, |_| PadMode::Constant(0.0)
}

padding_layer! {
    /// Pads the last `D` dimensions with a number.
    ConstantPadNd = "ConstantPad", ConstantPadNdOptions(
        /// That number.
        value
    ), |options| PadMode::Constant(options.value)
}

padding_layer! {
    /// Pads `D` spatial axes with their mirror images, without the edge.
    ReflectionPadNd = "ReflectionPad", ReflectionPadNdOptions, |_| PadMode::Reflect
}

padding_layer! {
    /// Pads `D` spatial axes by repeating their edges.
    ReplicationPadNd = "ReplicationPad", ReplicationPadNdOptions, |_| PadMode::Replicate
}

padding_layer! {
    /// Pads each end of `D` spatial axes with the other end.
    CircularPadNd = "CircularPad", CircularPadNdOptions, |_| PadMode::Circular
}

aliases! {
    ZeroPadNd: ZeroPad1d, ZeroPad2d, ZeroPad3d;
    ZeroPadNdOptions: ZeroPad1dOptions, ZeroPad2dOptions, ZeroPad3dOptions;
    ConstantPadNd: ConstantPad1d, ConstantPad2d, ConstantPad3d;
    ConstantPadNdOptions: ConstantPad1dOptions, ConstantPad2dOptions, ConstantPad3dOptions;
    ReflectionPadNd: ReflectionPad1d, ReflectionPad2d, ReflectionPad3d;
    ReflectionPadNdOptions: ReflectionPad1dOptions, ReflectionPad2dOptions, ReflectionPad3dOptions;
    ReplicationPadNd: ReplicationPad1d, ReplicationPad2d, ReplicationPad3d;
    ReplicationPadNdOptions: ReplicationPad1dOptions, ReplicationPad2dOptions, ReplicationPad3dOptions;
    CircularPadNd: CircularPad1d, CircularPad2d, CircularPad3d;
    CircularPadNdOptions: CircularPad1dOptions, CircularPad2dOptions, CircularPad3dOptions;
}

/// The arguments of [`pad`].
struct Border {
    amounts: Vec<isize>,
    mode: PadMode,
}

impl Outline for Border {
    fn ranks(&self) -> RangeInclusive<usize> {
        let axes = self.amounts.len() / 2;
        if let PadMode::Constant(_) = self.mode { axes..=usize::MAX } else { axes + 1..=axes + 2 }
    }

    fn output_dims(&self, mut dims: Dims) -> Fitted<Dims> {
        for (size, ends) in dims.iter_mut().rev().zip(self.amounts.chunks(2)) {
            let Some(known) = *size else { continue };
            let padded = known.checked_add_signed(ends.iter().sum());
            *size = Some(padded.ok_or_else(|| format!("the amounts {ends:?} don't fit a size of {known}"))?);
        }
        Ok(dims)
    }
}
