//! Where a view's elements lie in the tensor that it is a view of, and so where its gradient goes.

use std::cmp::Reverse;

use candle_core::{Layout, Result, Shape, Tensor};

use crate::backend::{add_into_window, copy_window, dense, fresh_filled, reshaped, sum_to_shape};
use crate::tensor::{Footprint, Fresh, Order};

/// A window on a *base*, a tensor that fills its storage.
pub struct View {
    layout: Layout,
    /// As it is stored.
    base_shape: Shape,
    base_order: Order,
}

impl View {
    /// `None` if elements repeat other than by a broadcast, as those of overlapping windows do.
    pub fn new(layout: Layout, base_shape: Shape, base_order: Order) -> Option<Self> {
        let view = Self { layout, base_shape, base_order };
        let distinct = view.distinct();
        (distinct.dims().contains(&0) || !distinct.has_internal_overlap()).then_some(view)
    }

    pub fn base_order(&self) -> Order {
        self.base_order
    }

    /// False only if the two, which have one base, surely share no element.
    pub fn may_meet(&self, other: &Self) -> bool {
        Footprint::of(&self.layout).may_meet(&Footprint::of(&other.layout))
    }

    /// Whether it holds every element of the base once.
    pub fn is_rearrangement(&self) -> bool {
        let count = self.base_shape.elem_count();
        count > 0 && self.layout.shape().elem_count() == count && !self.is_broadcast()
    }

    /// The base's gradient, given that of a rearrangement. It is a copy only if `grad` doesn't lie as the view does.
    pub fn undo(&self, grad: &Tensor) -> Result<Tensor> {
        let mut slowest_first = Vec::from_iter(0..grad.rank());
        slowest_first.sort_by_key(|&dim| Reverse(self.layout.stride()[dim]));
        let mut stored = grad.permute(slowest_first)?;
        if stored.shape() != &self.base_shape {
            stored = reshaped(&stored, &self.base_shape)?;
        }
        Ok(self.base_order.logical_view(stored))
    }

    /// Zeros that lie as the base does, in the dtype of `like`.
    pub fn zeros(&self, like: &Tensor) -> Result<Fresh> {
        Ok(fresh_filled(0.0, self.base_shape.clone(), like.dtype(), like.device())?.stored_as(self.base_order))
    }

    /// Adds the view's gradient to `total`, which lies as the base does.
    pub fn add_into(&self, total: &Tensor, grad: &Tensor) -> Result<()> {
        let window = self.distinct();
        let total_as_stored = self.base_order.stored_view(total)?;
        if !self.is_broadcast() {
            return add_into_window(&total_as_stored, &window, grad);
        }
        add_into_window(&total_as_stored, &window, &sum_to_shape(grad, window.shape(), total.dtype())?.into_tensor())
    }

    /// A copy of the same view of `whole`, which has the base's shape and any layout.
    pub fn copy_from(&self, whole: &Tensor) -> Result<Fresh> {
        let stored = self.base_order.stored_view(&whole.detach())?;
        copy_window(&dense(&stored, whole.dtype())?, &self.layout)
    }

    fn is_broadcast(&self) -> bool {
        self.layout.dims().iter().zip(self.layout.stride()).any(|(&size, &stride)| size > 1 && stride == 0)
    }

    /// The layout with each broadcast dimension cut to one element.
    fn distinct(&self) -> Layout {
        let strides = self.layout.stride();
        let dims = self.layout.dims().iter().zip(strides);
        let dims = Vec::from_iter(dims.map(|(&size, &stride)| if stride == 0 { size.min(1) } else { size }));
        Layout::new(dims.into(), strides.into(), self.layout.start_offset())
    }
}
