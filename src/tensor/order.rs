//! The order in which a new tensor's dimensions lie in memory.

use candle_core::{Device, Result, Tensor};

use super::device::Backend;
use super::dims::{PerDim, contiguous_strides};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    RowMajor,
    /// Dimension 1 varies fastest, so a vector holds the channels of one pixel. The rank is at least 2.
    ChannelsLast,
}

impl Order {
    /// The order in which to walk `tensor`.
    pub fn of(tensor: &Tensor) -> Self {
        if tensor.rank() > 2 && tensor.stride()[1] == 1 { Self::ChannelsLast } else { Self::RowMajor }
    }

    /// The order in which a convolution or a pool returns a result of this shape.
    ///
    /// With only one long axis, dropping the others would leave a stack of transposed matrices, which candle's product
    /// misreads.
    pub fn of_images(dims: &[usize], device: &Device) -> Self {
        let [_, channels, sizes @ ..] = dims else { return Self::RowMajor };
        let is_image = *channels > 1 && sizes.iter().filter(|&&size| size > 1).count() >= 2;
        if is_image && !Backend::of(device).ignores_strides() { Self::ChannelsLast } else { Self::RowMajor }
    }

    /// The order of an elementwise result in the shape of the first input: channels last if an input of that shape lies
    /// as a convolution would return it.
    pub fn inherited(inputs: &[&Tensor]) -> Self {
        let lies_as_images = |input: &&Tensor| {
            Self::of(input) == Self::ChannelsLast
                && input.dims() == inputs[0].dims()
                && Self::of_images(input.dims(), input.device()) == Self::ChannelsLast
                && Self::ChannelsLast.holds(input)
        };
        if inputs.iter().any(lies_as_images) { Self::ChannelsLast } else { Self::RowMajor }
    }

    /// Something of each dimension, from the slowest in memory to the fastest.
    pub fn stored(self, of_each: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let mut stored = Vec::from_iter(of_each);
        if self == Self::ChannelsLast {
            stored[1..].rotate_left(1);
        }
        stored
    }

    /// The reverse of [`Order::stored`].
    pub(super) fn logical(self, stored: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let mut logical = Vec::from_iter(stored);
        if self == Self::ChannelsLast {
            logical[1..].rotate_right(1);
        }
        logical
    }

    /// Those of a tensor with no gaps.
    pub fn strides(self, dims: &[usize]) -> PerDim {
        match self {
            Self::RowMajor => contiguous_strides(dims),
            Self::ChannelsLast => self.logical(contiguous_strides(&self.stored(dims.iter().copied()))).into(),
        }
    }

    /// Whether `tensor` lies in this order with no gaps.
    pub fn holds(self, tensor: &Tensor) -> bool {
        let mut dims = tensor.dims().iter().zip(tensor.stride()).zip(self.strides(tensor.dims()));
        dims.all(|((&size, &stride), dense)| size <= 1 || stride == dense)
    }

    /// `tensor` with its dimensions in this order.
    pub fn stored_view(self, tensor: &Tensor) -> Result<Tensor> {
        match self {
            Self::RowMajor => Ok(tensor.clone()),
            Self::ChannelsLast => tensor.permute(self.stored(0..tensor.rank())),
        }
    }

    /// The reverse of [`Order::stored_view`].
    pub fn logical_view(self, stored: Tensor) -> Tensor {
        match self {
            Self::RowMajor => stored,
            Self::ChannelsLast => stored.permute(self.logical(0..stored.rank())).expect("it permutes the dimensions"),
        }
    }
}
