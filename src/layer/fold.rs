//! An image as the columns of its patches, and back.

use std::ops::RangeInclusive;

use candle_core::{Result, Tensor};

use super::declare::{require_extents, stateless};
use super::outline::{Dims, Fitted, Outline, output_shape};
use super::pool::with_output_size;
use crate::backend::Slide;
use crate::config::{Options, PerAxis, options};
use crate::ops::{add_batch, add_patches, patches, reshape, unfit};

options! {
    /// The options of an [`Unfold`].
    #[derive(Copy)]
    UnfoldOptions(
        /// A patch's size.
        kernel_size: PerAxis<2> as impl Into<PerAxis<2>>,
    ) {
        /// How far apart a patch's elements lie.
        dilation: PerAxis<2> as impl Into<PerAxis<2>> = 1.into(),
        /// How many zeros are added at both ends.
        padding: PerAxis<2> as impl Into<PerAxis<2>> = 0.into(),
        /// How far apart the patches begin.
        stride: PerAxis<2> as impl Into<PerAxis<2>> = 1.into(),
    }
    check {
        require_extents!(kernel_size, 1);
        require_extents!(dilation, 1);
        require_extents!(padding, 0);
        require_extents!(stride, 1);
    }
}

options! {
    /// The options of a [`Fold`].
    #[derive(Copy)]
    FoldOptions(
        /// The image's height and width.
        output_size: PerAxis<2> as impl Into<PerAxis<2>>,
        /// A patch's size.
        kernel_size: PerAxis<2> as impl Into<PerAxis<2>>,
    ) {
        /// How far apart a patch's elements lie.
        dilation: PerAxis<2> as impl Into<PerAxis<2>> = 1.into(),
        /// How far the patches reach past both ends.
        padding: PerAxis<2> as impl Into<PerAxis<2>> = 0.into(),
        /// How far apart the patches begin.
        stride: PerAxis<2> as impl Into<PerAxis<2>> = 1.into(),
    }
    check {
        require_extents!(output_size, 1);
        UnfoldOptions { kernel_size, dilation, padding, stride }.check()?;
    }
}

stateless! {
    /// From `(batch, channels, height, width)` to `(batch, channels · kernel elements, patches)`: a column for each
    /// patch that a convolution would read. The batch may be left out.
    Unfold(UnfoldOptions)
}

stateless! {
    /// Puts the columns of an [`Unfold`] back in an image. Where patches overlap, they add up.
    Fold(FoldOptions)
}

/// The forward pass of an [`Unfold`], which is PyTorch's `F.unfold`. [`unfold`](crate::functional::unfold) is the
/// tensor's method.
#[doc(alias = "unfold")]
pub fn im2col(x: &Tensor, options: UnfoldOptions) -> Result<Tensor> {
    options.checked("im2col")?.apply(x)
}

/// The forward pass of a [`Fold`], which is PyTorch's `F.fold`.
#[doc(alias = "fold")]
pub fn col2im(x: &Tensor, options: FoldOptions) -> Result<Tensor> {
    options.checked("col2im")?.apply(x)
}

impl UnfoldOptions {
    fn taps(&self) -> usize {
        self.kernel_size.iter().product()
    }

    fn slides(&self, image: [usize; 2]) -> Fitted<[Slide; 2]> {
        let [down, across] = [0, 1].map(|axis| {
            let [kernel, stride, dilation, padding] =
                [self.kernel_size, self.stride, self.dilation, self.padding].map(|option| option[axis]);
            with_output_size(Slide { input: image[axis], output: 0, kernel, stride, dilation, padding }, axis, false)
        });
        Ok([down?, across?])
    }

    fn patch_count(&self, image: [usize; 2]) -> Fitted<usize> {
        self.slides(image).map(|[down, across]| down.output.saturating_mul(across.output))
    }

    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        const NAME: &str = "Unfold";
        let batched = &add_batch(NAME, x, 2)?;
        let output = output_shape(NAME, x, self)?;
        let slides = self.slides([batched.dim(2)?, batched.dim(3)?]).map_err(|cause| unfit(NAME, x, cause))?;
        reshape(&patches(NAME, batched, slides)?, output)
    }
}

impl FoldOptions {
    fn unfolding(&self) -> UnfoldOptions {
        let Self { kernel_size, dilation, padding, stride, .. } = *self;
        UnfoldOptions { kernel_size, dilation, padding, stride }
    }

    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        const NAME: &str = "Fold";
        let output = output_shape(NAME, x, self)?;
        let batched = &add_batch(NAME, x, 1)?;
        let slides = self.unfolding().slides(*self.output_size).map_err(|cause| unfit(NAME, x, cause))?;
        reshape(&add_patches(NAME, batched, slides)?, output)
    }
}

impl Outline for UnfoldOptions {
    fn ranks(&self) -> RangeInclusive<usize> {
        3..=4
    }

    fn output_dims(&self, dims: Dims) -> Fitted<Dims> {
        let (batch, &[channels, height, width]) = dims.split_last_chunk().expect("its rank was checked");
        let patches = height.zip(width).map(|image| self.patch_count(image.into())).transpose()?;
        Ok([batch, &[channels.map(|channels| channels.saturating_mul(self.taps())), patches]].concat())
    }
}

impl Outline for FoldOptions {
    fn ranks(&self) -> RangeInclusive<usize> {
        2..=3
    }

    fn output_dims(&self, dims: Dims) -> Fitted<Dims> {
        let (batch, &[rows, columns]) = dims.split_last_chunk().expect("its rank was checked");
        let (taps, patches) = (self.unfolding().taps(), self.unfolding().patch_count(*self.output_size)?);
        if let Some(rows) = rows.filter(|rows| !rows.is_multiple_of(taps)) {
            return Err(format!("its {rows} rows are not a multiple of the kernel's {taps} elements"));
        }
        if let Some(columns) = columns.filter(|&columns| columns != patches) {
            return Err(format!("an image of {:?} has {patches} patches, not {columns}", *self.output_size));
        }
        Ok([batch, &[rows.map(|rows| rows / taps)], &self.output_size.map(Some)].concat())
    }
}
