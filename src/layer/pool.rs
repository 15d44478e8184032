//! Pools over one to three axes.

use std::ops::RangeInclusive;

use candle_core::{Result, Tensor};

use super::declare::{aliases, for_axes, functions, require_extents, stateless};
use super::outline::{Dims, Fitted, Outline, resize_axes};
use crate::backend::{Axis, Divisor, Rule, Slide};
use crate::config::{PerAxis, options, require};
use crate::ops::{add_batch, blend, remove_added_batch, unfit, window_max, window_max_with_indices, with_batch};

options! {
    /// The options of a [`MaxPoolNd`].
    #[derive(Copy)]
    MaxPoolNdOptions<D>(
        /// The window's size.
        kernel_size: PerAxis<D> as impl Into<PerAxis<D>>,
    ) {
        /// How far the window moves between outputs. With none, by its own size.
        stride: Option<PerAxis<D>> as impl Into<PerAxis<D>> => Some = None,
        /// How far the window may reach past both ends. It is at most half of `kernel_size`.
        padding: PerAxis<D> as impl Into<PerAxis<D>> = 0.into(),
        /// How far apart the window's elements lie.
        dilation: PerAxis<D> as impl Into<PerAxis<D>> = 1.into(),
        /// PyTorch's flag. It changes nothing here: `forward_with_indices` gives them.
        return_indices: bool = false,
        /// Whether a last window that doesn't fit whole still gives an output.
        ceil_mode: bool = false,
    }
    check {
        check_window(kernel_size, stride, padding)?;
        require_extents!(dilation, 1);
    }
}

options! {
    /// The options of an [`AvgPoolNd`].
    #[derive(Copy)]
    AvgPoolNdOptions<D>(
        /// The window's size.
        kernel_size: PerAxis<D> as impl Into<PerAxis<D>>,
    ) {
        /// How far the window moves between outputs. With none, by its own size.
        stride: Option<PerAxis<D>> as impl Into<PerAxis<D>> => Some = None,
        /// How many zeros are added at both ends. It is at most half of `kernel_size`.
        padding: PerAxis<D> as impl Into<PerAxis<D>> = 0.into(),
        /// Whether a last window that doesn't fit whole still gives an output.
        ceil_mode: bool = false,
        /// Whether those zeros count toward the divisor.
        count_include_pad: bool = true,
        /// What every sum is divided by instead. As in PyTorch, a pool over one axis has none.
        divisor_override: Option<i64> as i64 = None,
    }
    check {
        check_window(kernel_size, stride, padding)?;
        require!(divisor_override != Some(0), divisor_override, "other than 0");
        require!(divisor_override.is_none() || D > 1, divisor_override, "left out in one dimension");
    }
}

options! {
    /// The options of an [`AdaptiveAvgPoolNd`].
    #[derive(Copy)]
    AdaptiveAvgPoolNdOptions<D>(
        /// The output's size. With none, an axis keeps the input's.
        output_size: PerAxis<D, Option<usize>> as impl Into<PerAxis<D, Option<usize>>>,
    ) {}
    check { require_extents!(output_size, output_size.iter().flatten(), 0); }
}

options! {
    /// The options of an [`AdaptiveMaxPoolNd`].
    #[derive(Copy)]
    AdaptiveMaxPoolNdOptions<D>(
        /// The output's size. With none, an axis keeps the input's.
        output_size: PerAxis<D, Option<usize>> as impl Into<PerAxis<D, Option<usize>>>,
    ) {
        /// PyTorch's flag. It changes nothing here: `forward_with_indices` gives them.
        return_indices: bool = false,
    }
    check { require_extents!(output_size, output_size.iter().flatten(), 0); }
}

stateless! {
    /// The largest element of each window. At a tie the first gets the gradient, and NaN beats every number.
    MaxPoolNd<D> = "MaxPool"(MaxPoolNdOptions)
}

stateless! {
    /// The mean of each window.
    AvgPoolNd<D> = "AvgPool"(AvgPoolNdOptions)
}

stateless! {
    /// The means of windows that cover the input evenly, whatever its size.
    AdaptiveAvgPoolNd<D> = "AdaptiveAvgPool"(AdaptiveAvgPoolNdOptions)
}

stateless! {
    /// The largest elements of windows that cover the input evenly, whatever its size.
    AdaptiveMaxPoolNd<D> = "AdaptiveMaxPool"(AdaptiveMaxPoolNdOptions)
}

aliases! {
    AdaptiveMaxPoolNd: AdaptiveMaxPool1d, AdaptiveMaxPool2d, AdaptiveMaxPool3d;
    AdaptiveMaxPoolNdOptions: AdaptiveMaxPool1dOptions, AdaptiveMaxPool2dOptions, AdaptiveMaxPool3dOptions;
    MaxPoolNd: MaxPool1d, MaxPool2d, MaxPool3d;
    MaxPoolNdOptions: MaxPool1dOptions, MaxPool2dOptions, MaxPool3dOptions;
    AvgPoolNd: AvgPool1d, AvgPool2d, AvgPool3d;
    AvgPoolNdOptions: AvgPool1dOptions, AvgPool2dOptions, AvgPool3dOptions;
    AdaptiveAvgPoolNd: AdaptiveAvgPool1d, AdaptiveAvgPool2d, AdaptiveAvgPool3d;
    AdaptiveAvgPoolNdOptions: AdaptiveAvgPool1dOptions, AdaptiveAvgPool2dOptions, AdaptiveAvgPool3dOptions;
}

functions! {
    /// The forward pass of a [`MaxPoolNd`].
    max_pool1d, max_pool2d, max_pool3d(x: &Tensor), MaxPoolNdOptions
}

functions! {
    /// The forward pass of an [`AvgPoolNd`].
    avg_pool1d, avg_pool2d, avg_pool3d(x: &Tensor), AvgPoolNdOptions
}

functions! {
    /// The forward pass of an [`AdaptiveAvgPoolNd`].
    adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d(x: &Tensor), AdaptiveAvgPoolNdOptions
}

functions! {
    /// The forward pass of an [`AdaptiveMaxPoolNd`].
    adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d(x: &Tensor), AdaptiveMaxPoolNdOptions
}

impl<const D: usize> MaxPoolNd<D> {
    /// The output, and the indices that a [`MaxUnpoolNd`](super::MaxUnpoolNd) takes. Each is in u32, and counts the
    /// pixels of one channel, of which there may be 2²⁴.
    pub fn forward_with_indices(&self, x: &Tensor) -> Result<(Tensor, Tensor)> {
        pool_with_indices(for_axes!("max_pool", D), x, D, &|axis, input| self.options.axis(axis, input))
    }
}

impl<const D: usize> AdaptiveMaxPoolNd<D> {
    /// The output and its indices, as [`MaxPoolNd::forward_with_indices`] gives them.
    pub fn forward_with_indices(&self, x: &Tensor) -> Result<(Tensor, Tensor)> {
        let windows = self.options.windows();
        pool_with_indices(for_axes!("adaptive_max_pool", D), x, D, &|axis, input| windows.axis(axis, input))
    }
}

fn check_window<const D: usize>(
    kernel_size: PerAxis<D>,
    stride: Option<PerAxis<D>>,
    padding: PerAxis<D>,
) -> crate::config::Checked {
    let stride = stride.unwrap_or(kernel_size);
    require_extents!(kernel_size, 1);
    require_extents!(stride, 1);
    require!((0..D).all(|axis| padding[axis] <= kernel_size[axis] / 2), padding, "at most half of kernel_size");
    Ok(())
}

/// `slide` with the number of outputs that fit. With `ceil_mode` the last may reach further, but starts in the input.
pub(super) fn with_output_size(slide: Slide, axis: usize, ceil_mode: bool) -> Fitted<Slide> {
    let Slide { input, kernel, stride, dilation, padding, .. } = slide;
    let span = (kernel - 1) * dilation + 1;
    let padded = input + 2 * padding;
    let overhang = if ceil_mode { stride - 1 } else { 0 };
    let Some(travel) = (padded + overhang).checked_sub(span) else {
        return Err(format!("the window spans {span} along spatial axis {axis}, and the padded input only {padded}"));
    };
    let steps = travel / stride;
    let starts_outside = ceil_mode && steps * stride >= input + padding;
    Ok(Slide { output: steps + 1 - usize::from(starts_outside), ..slide })
}

/// From an axis's number and its size to its windows.
type AxisOf<'a> = &'a dyn Fn(usize, usize) -> Fitted<Axis>;

fn windows_of(name: &str, x: &Tensor, axes: usize, axis_of: AxisOf) -> Result<Vec<Axis>> {
    let sizes = x.dims()[x.rank() - axes..].iter().enumerate();
    sizes.map(|(axis, &input)| axis_of(axis, input).map_err(|cause| unfit(name, x, cause))).collect()
}

fn pool(
    name: &'static str,
    x: &Tensor,
    axes: usize,
    axis_of: AxisOf,
    op: fn(&'static str, &Tensor, Vec<Axis>) -> Result<Tensor>,
) -> Result<Tensor> {
    with_batch(name, x, axes, &|batched| op(name, batched, windows_of(name, x, axes, axis_of)?))
}

fn pool_with_indices(name: &'static str, x: &Tensor, axes: usize, axis_of: AxisOf) -> Result<(Tensor, Tensor)> {
    let batched = add_batch(name, x, axes)?;
    let (largest, indices) = window_max_with_indices(name, &batched, windows_of(name, x, axes, axis_of)?)?;
    Ok((remove_added_batch(largest, x)?, remove_added_batch(indices, x)?))
}

impl<const D: usize> MaxPoolNdOptions<D> {
    fn axis(&self, axis: usize, input: usize) -> Fitted<Axis> {
        let kernel = self.kernel_size[axis];
        let stride = self.stride.map_or(kernel, |stride| stride[axis]);
        let slide =
            Slide { input, output: 0, kernel, stride, dilation: self.dilation[axis], padding: self.padding[axis] };
        with_output_size(slide, axis, self.ceil_mode).map(Axis::from)
    }

    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        pool(for_axes!("max_pool", D), x, D, &|axis, input| self.axis(axis, input), window_max)
    }
}

impl<const D: usize> AvgPoolNdOptions<D> {
    fn axis(&self, axis: usize, input: usize) -> Fitted<Axis> {
        let kernel = self.kernel_size[axis];
        if D == 3 && kernel > input {
            return Err(format!("the window spans {kernel} along spatial axis {axis}, and the input only {input}"));
        }
        let stride = self.stride.map_or(kernel, |stride| stride[axis]);
        let slide = Slide { input, output: 0, kernel, stride, dilation: 1, padding: self.padding[axis] };
        let slide = with_output_size(slide, axis, self.ceil_mode)?;
        let divisor = match self.divisor_override {
            // The axes' divisors multiply.
            Some(divisor) => Divisor::Fixed(if axis == 0 { divisor as f64 } else { 1.0 }),
            None if self.count_include_pad => Divisor::Padded,
            None => Divisor::Inside,
        };
        Ok(Axis { rule: Rule::Average(slide, divisor), ..slide.into() })
    }

    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        pool(for_axes!("avg_pool", D), x, D, &|axis, input| self.axis(axis, input), blend)
    }
}

impl<const D: usize> AdaptiveAvgPoolNdOptions<D> {
    fn axis(&self, axis: usize, input: usize) -> Fitted<Axis> {
        Ok(Axis { input, output: self.output_size[axis].unwrap_or(input), rule: Rule::Adaptive })
    }

    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        pool(for_axes!("adaptive_avg_pool", D), x, D, &|axis, input| self.axis(axis, input), blend)
    }
}

impl<const D: usize> AdaptiveMaxPoolNdOptions<D> {
    fn windows(&self) -> AdaptiveAvgPoolNdOptions<D> {
        AdaptiveAvgPoolNdOptions::new(self.output_size)
    }

    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        pool(for_axes!("adaptive_max_pool", D), x, D, &|axis, input| self.windows().axis(axis, input), window_max)
    }
}

impl<const D: usize> Outline for MaxPoolNdOptions<D> {
    fn ranks(&self) -> RangeInclusive<usize> {
        D + 1..=D + 2
    }

    fn output_dims(&self, dims: Dims) -> Fitted<Dims> {
        resize_axes(dims, D, |axis, input| Ok(self.axis(axis, input)?.output))
    }
}

impl<const D: usize> Outline for AvgPoolNdOptions<D> {
    fn ranks(&self) -> RangeInclusive<usize> {
        D + 1..=D + 2
    }

    fn output_dims(&self, dims: Dims) -> Fitted<Dims> {
        resize_axes(dims, D, |axis, input| Ok(self.axis(axis, input)?.output))
    }
}

impl<const D: usize> Outline for AdaptiveAvgPoolNdOptions<D> {
    fn ranks(&self) -> RangeInclusive<usize> {
        D + 1..=D + 2
    }

    fn output_dims(&self, mut dims: Dims) -> Fitted<Dims> {
        for (size, wanted) in dims.iter_mut().rev().zip(self.output_size.iter().rev()) {
            *size = wanted.or(*size);
        }
        Ok(dims)
    }
}

impl<const D: usize> Outline for AdaptiveMaxPoolNdOptions<D> {
    fn ranks(&self) -> RangeInclusive<usize> {
        self.windows().ranks()
    }

    fn output_dims(&self, dims: Dims) -> Fitted<Dims> {
        self.windows().output_dims(dims)
    }
}
