//! The order in which a new tensor's dimensions lie in memory.

use std::cell::RefCell;
use std::collections::VecDeque;

use candle_core::{Result, Tensor, TensorId};

use super::dims::{PerDim, contiguous_strides};

/// How many channels-last tensors a thread recognises as this crate's own. What is computed from a forgotten one
/// is contiguous, which costs time.
const REMEMBERED: usize = 64;

thread_local!(static RECENT: RefCell<VecDeque<TensorId>> = const { RefCell::new(VecDeque::new()) });

/// Whether it is remembered. One that stays in use is never forgotten.
fn recall(id: TensorId) -> bool {
    RECENT.with_borrow_mut(|recent| {
        let Some(place) = recent.iter().position(|&known| known == id) else { return false };
        recent.remove(place);
        recent.push_front(id);
        true
    })
}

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

    /// The order of an elementwise result, whose rank is the first input's.
    ///
    /// It follows only what this crate's convolutions and pools began. A caller who permuted a tensor may need a
    /// contiguous result, as many of candle's ops do.
    pub fn inherited(inputs: &[&Tensor]) -> Self {
        let began_here = |input: &&Tensor| {
            Self::of(input) == Self::ChannelsLast && input.rank() == inputs[0].rank() && recall(input.id())
        };
        if inputs.iter().any(began_here) { Self::ChannelsLast } else { Self::RowMajor }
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
    fn logical(self, stored: impl IntoIterator<Item = usize>) -> Vec<usize> {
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

    /// The reverse of [`Order::stored_view`]. [`Order::inherited`] recognises the result.
    pub fn logical_view(self, stored: Tensor) -> Tensor {
        if self == Self::RowMajor {
            return stored;
        }
        let view = stored.permute(self.logical(0..stored.rank())).expect("it is a permutation of the dimensions");
        RECENT.with_borrow_mut(|recent| {
            recent.truncate(REMEMBERED - 1);
            recent.push_front(view.id());
        });
        view
    }
}
