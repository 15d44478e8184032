//! Resizing by interpolation.

use std::ops::RangeInclusive;

use candle_core::{Result, Tensor};

use super::declare::{require_extents, stateless};
use super::outline::{Dims, Fitted, Outline, resize_axes};
use crate::backend::{Axis, MAX_EXTENT, Rule, Stretch};
use crate::config::{OneOrEach, Options, choice, options, require};
use crate::ops::{blend, unfit, with_batch};

choice! {
    /// How an [`Upsample`] finds the values between its input's.
    UpsampleMode, "mode" {
        /// The element at or before the output's corner.
        Nearest = "nearest",
        /// The element under the output's centre.
        NearestExact = "nearest-exact",
        /// Linear, along one axis.
        Linear = "linear",
        /// Linear, along two.
        Bilinear = "bilinear",
        /// Cubic, along two.
        Bicubic = "bicubic",
        /// Linear, along three.
        Trilinear = "trilinear",
        /// The means of an adaptive pool.
        Area = "area",
    }
}

impl UpsampleMode {
    /// The number of axes of a mode that interpolates. The others take any.
    fn axes(self) -> Option<usize> {
        match self {
            Self::Linear => Some(1),
            Self::Bilinear | Self::Bicubic => Some(2),
            Self::Trilinear => Some(3),
            Self::Nearest | Self::NearestExact | Self::Area => None,
        }
    }

    fn fits<T: Copy>(self, values: Option<&OneOrEach<T>>) -> bool {
        let allowed = self.axes().map_or(1..=3, |axes| axes..=axes);
        values.and_then(OneOrEach::axes).is_none_or(|listed| allowed.contains(&listed))
    }
}

options! {
    /// The options of an [`Upsample`]. Give either `size` or `scale_factor`.
    UpsampleOptions {
        /// The output's spatial sizes.
        size: Option<OneOrEach<usize>> as impl Into<OneOrEach<usize>> => Some = None,
        /// What the input's are multiplied by, and then rounded down.
        scale_factor: Option<OneOrEach<f64>> as impl Into<OneOrEach<f64>> => Some = None,
        /// How to interpolate.
        mode: UpsampleMode = UpsampleMode::Nearest,
        /// For the linear and cubic modes: whether the centres of the corner pixels line up, or else their edges.
        align_corners: Option<bool> as bool = None,
        /// Whether to interpolate by the ratio of the rounded sizes, and not by `scale_factor`.
        recompute_scale_factor: Option<bool> as bool = None,
    }
    check {
        require!(size.is_some() != scale_factor.is_some(), size, "given exactly when scale_factor is not");
        require_extents!(size, size.iter().flat_map(OneOrEach::values), 1);
        let mut factors = scale_factor.iter().flat_map(OneOrEach::values);
        require!(factors.all(|factor| *factor > 0.0 && factor.is_finite()), scale_factor, "finite and more than 0");
        require!(align_corners.is_none() || mode.axes().is_some(), align_corners, "left out in the mode {mode}");
        let recomputes = recompute_scale_factor == Some(true);
        require!(!recomputes || size.is_none(), recompute_scale_factor, "left out with a size");
        require!(mode.fits(size.as_ref()), size, "one number, or one for each axis of the mode {mode}");
        require!(mode.fits(scale_factor.as_ref()), scale_factor, "one number, or one for each axis of the mode {mode}");
    }
}

stateless! {
    /// Resizes the one to three spatial axes of an input that has a batch and channels. It can shrink them too.
    Upsample(UpsampleOptions)
}

/// The forward pass of an [`Upsample`].
pub fn interpolate(x: &Tensor, options: UpsampleOptions) -> Result<Tensor> {
    options.checked("interpolate")?.apply(x)
}

impl UpsampleOptions {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        const NAME: &str = "upsample";
        let ranks = self.ranks();
        if !ranks.contains(&x.rank()) {
            let axes = if ranks.start() == ranks.end() { (ranks.start() - 2).to_string() } else { "1 to 3".into() };
            return Err(unfit(NAME, x, format_args!("these options need a batch, channels and {axes} spatial sizes")));
        }
        with_batch(NAME, x, x.rank() - 2, &|x| {
            let axes = x.dims()[2..].iter().enumerate().map(|(axis, &input)| self.axis(axis, input));
            blend(NAME, x, axes.collect::<Fitted<_>>().map_err(|cause| unfit(NAME, x, cause))?)
        })
    }

    fn axis(&self, axis: usize, input: usize) -> Fitted<Axis> {
        let factor = self.scale_factor.as_ref().map(|factors| factors.along(axis));
        let scaled = (input as f64 * factor.unwrap_or(1.0)) as usize;
        let output = self.size.as_ref().map_or(scaled, |sizes| sizes.along(axis));
        if !(1..=MAX_EXTENT).contains(&output) {
            return Err(format!("the output would have a size of {output} along spatial axis {axis}"));
        }
        let factor = factor.filter(|_| self.recompute_scale_factor != Some(true));
        let scale = factor.map_or(input as f64 / output as f64, f64::recip);
        let stretch = match self.align_corners {
            Some(true) => Stretch { scale: (input - 1) as f64 / (output - 1).max(1) as f64, offset: 0.0 },
            _ => Stretch { scale, offset: 0.5 * scale - 0.5 },
        };
        let rule = match self.mode {
            UpsampleMode::Nearest => Rule::Nearest { scale, shift: 0.0 },
            UpsampleMode::NearestExact => Rule::Nearest { scale, shift: 0.5 },
            UpsampleMode::Area => Rule::Adaptive,
            UpsampleMode::Bicubic => Rule::Cubic(stretch),
            // PyTorch copies such an axis, whatever the factor.
            _ if output == input => Rule::Linear(Stretch { scale: 1.0, offset: 0.0 }),
            _ => Rule::Linear(stretch),
        };
        Ok(Axis { input, output, rule })
    }
}

impl Outline for UpsampleOptions {
    fn ranks(&self) -> RangeInclusive<usize> {
        let axes_of_size = self.size.as_ref().and_then(OneOrEach::axes);
        let axes_of_factor = self.scale_factor.as_ref().and_then(OneOrEach::axes);
        match axes_of_size.or(axes_of_factor).or(self.mode.axes()) {
            Some(axes) => axes + 2..=axes + 2,
            None => 3..=5,
        }
    }

    fn output_dims(&self, mut dims: Dims) -> Fitted<Dims> {
        let axes = dims.len() - 2;
        let Some(size) = &self.size else {
            return resize_axes(dims, axes, |axis, input| Ok(self.axis(axis, input)?.output));
        };
        for axis in 0..axes {
            dims[2 + axis] = Some(size.along(axis));
        }
        Ok(dims)
    }
}
