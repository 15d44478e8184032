//! Puts a max pool's outputs back where they came from.

use candle_core::{Result, Tensor, bail};

use super::declare::{aliases, for_axes, require_extents};
use crate::activation::module;
use crate::config::{PerAxis, options};
use crate::ops::{add_batch, reshape, unfit, unpool};
use crate::tensor::{check_size, saturating_product};

options! {
    /// The options of a [`MaxUnpoolNd`], which are those of its pool.
    #[derive(Copy)]
    MaxUnpoolNdOptions<D>(
        /// The window's size.
        kernel_size: PerAxis<D> as impl Into<PerAxis<D>>,
    ) {
        /// How far the window moved between outputs. With none, by its own size.
        stride: Option<PerAxis<D>> as impl Into<PerAxis<D>> => Some = None,
        /// How far the window reached past both ends.
        padding: PerAxis<D> as impl Into<PerAxis<D>> = 0.into(),
    }
    check {
        require_extents!(kernel_size, 1);
        require_extents!(stride, stride.iter().flat_map(|stride| stride.iter()), 1);
        require_extents!(padding, 0);
    }
}

module! {
    /// Puts each element at the index that [`forward_with_indices`](super::MaxPoolNd::forward_with_indices) gave for
    /// it, among zeros.
    MaxUnpoolNd<D>(MaxUnpoolNdOptions) {
        fn name(&self) -> String {
            for_axes!("MaxUnpool", D).into()
        }
    }
}

aliases! {
    MaxUnpoolNd: MaxUnpool1d, MaxUnpool2d, MaxUnpool3d;
    MaxUnpoolNdOptions: MaxUnpool1dOptions, MaxUnpool2dOptions, MaxUnpool3dOptions;
}

impl<const D: usize> MaxUnpoolNd<D> {
    /// The output, in the spatial sizes that the pool's windows cover.
    pub fn forward(&self, x: &Tensor, indices: &Tensor) -> Result<Tensor> {
        self.unpool(x, indices, None)
    }

    /// The output in the shape of the pool's input, which differs where the windows didn't reach its end.
    /// `output_size` is that shape, or its last `D` sizes.
    pub fn forward_with_output_size(&self, x: &Tensor, indices: &Tensor, output_size: &[usize]) -> Result<Tensor> {
        self.unpool(x, indices, Some(output_size))
    }

    fn unpool(&self, x: &Tensor, indices: &Tensor, output_size: Option<&[usize]>) -> Result<Tensor> {
        let name = for_axes!("max_unpool", D);
        add_batch(name, &x.detach(), D)?;
        if indices.shape() != x.shape() {
            return Err(unfit(name, x, format_args!("the indices have shape {:?}", indices.dims())));
        }
        let (planes, sizes) = x.dims().split_at(x.rank() - D);
        let wanted =
            output_size.map(|wanted| wanted.strip_prefix(planes).filter(|_| wanted.len() > D).unwrap_or(wanted));
        if wanted.is_some_and(|wanted| wanted.len() != D) {
            return Err(unfit(name, x, format_args!("output_size is {:?}", output_size.unwrap_or_default())));
        }

        let MaxUnpoolNdOptions { kernel_size, stride, padding } = self.options;
        let stride = stride.unwrap_or(kernel_size);
        let mut output = planes.to_vec();
        for axis in 0..D {
            let covered = ((sizes[axis] - 1) * stride[axis] + kernel_size[axis]).saturating_sub(2 * padding[axis]);
            let size = wanted.map_or(covered, |wanted| wanted[axis]);
            if size == 0 || size.abs_diff(covered) >= stride[axis] {
                bail!("{name}: the windows cover {covered} along spatial axis {axis}, so its size can't be {size}")
            }
            output.push(size);
        }
        check_size(&output)?;

        let plane_count = saturating_product(planes.iter().copied());
        let by_plane = |tensor| reshape(tensor, (plane_count, sizes.iter().product::<usize>()));
        let pixels = saturating_product(output[planes.len()..].iter().copied());
        reshape(&unpool(name, &by_plane(x)?, &by_plane(indices)?, pixels)?, output)
    }
}
