//! An elementwise kernel over operands that broadcast, whose results may be reduced as they are computed.

use candle_core::{DType, Result, Shape, Tensor};

use super::basic::{CAST, cast, fresh_filled};
use super::job::{Combine, TERMS_IN_A_CHUNK};
use super::kernel::Kernel;
use super::launch::Launch;
use crate::tensor::{Fresh, Order, compute_dtype, with_size};

/// A pass takes the last of the axes, until they have this many terms. So a large matrix is reduced one axis at a time,
/// which is fast however it lies.
const ENOUGH_TERMS: usize = 128;

/// The results of a kernel with one output, which are not computed yet.
#[derive(Clone, Copy)]
pub struct Mapped<'a> {
    pub name: &'static str,
    pub kernel: &'static Kernel,
    pub operands: &'a [&'a Tensor],
    pub options: &'a [f64],
    /// What the operands broadcast to.
    pub shape: &'a Shape,
}

impl<'a> Mapped<'a> {
    /// The elements of `x` themselves.
    pub fn identity(name: &'static str, x: &'a &'a Tensor) -> Self {
        Self { name, kernel: &CAST, operands: std::slice::from_ref(x), options: &[], shape: x.shape() }
    }

    /// The sums over each dimension that `shape` lacks or has as 1. If there is none, the results themselves.
    pub fn sum_to(self, shape: &Shape, dtype: DType) -> Result<Fresh> {
        self.reduce_to(shape, Combine::Sum, 1.0, dtype)
    }

    /// Like [`sum_to`](Self::sum_to), for any reduction, and with each result divided by `divisor` before it is rounded.
    /// Over no terms the result is 0.
    pub fn reduce_to(self, shape: &Shape, combine: Combine, divisor: f64, dtype: DType) -> Result<Fresh> {
        let first = self.operands[0];
        let like = if first.shape() == self.shape { first } else { &first.detach().broadcast_as(self.shape)? };
        let launch = Launch::new(self.name, self.kernel, like).options(self.options);
        let launch = launch.read_all(self.operands.iter().copied())?;
        if shape == self.shape && divisor == 1.0 {
            let order = Order::inherited(&[&[like], self.operands].concat());
            return launch.write_in(order, dtype).run().map(|[results]| results);
        }
        if like.dims().contains(&0) {
            return fresh_filled(0.0 / divisor, shape.clone(), dtype, like.device());
        }

        let axes = self.first_axes(shape);
        let terms: usize = axes.iter().map(|&axis| like.dims()[axis]).product();
        if terms >= ENOUGH_TERMS
            && let Some(axis) = self.repeated_axis(shape)
        {
            return self.reduce_once_along(axis, shape, combine, divisor, dtype);
        }
        let is_last = terms <= TERMS_IN_A_CHUNK && like.elem_count() / terms == shape.elem_count();
        if is_last {
            return Ok(launch.run_reduced(&axes, combine, divisor, dtype)?.with_shape(shape));
        }
        let in_f64 = self.operands.iter().any(|operand| operand.dtype() == DType::F64);
        let wide = if in_f64 { DType::F64 } else { compute_dtype(dtype) };
        let partials = launch.run_reduced(&axes, combine, 1.0, wide)?.into_tensor();
        Mapped::identity(self.name, &&partials).reduce_to(shape, combine, divisor, dtype)
    }

    /// An axis of `shape` along which every operand is broadcast, as the gradient of a sum is.
    fn repeated_axis(self, shape: &Shape) -> Option<usize> {
        (0..shape.rank()).find(|&axis| {
            let repeats = |operand: &&Tensor| {
                let own = (axis + operand.rank()).checked_sub(shape.rank());
                own.is_none_or(|own| operand.dims()[own] == 1 || operand.stride()[own] == 0)
            };
            shape.dims()[axis] > 1 && self.operands.iter().all(repeats)
        })
    }

    /// The results along such an axis are equal, so only the first is computed.
    fn reduce_once_along(
        self,
        axis: usize,
        shape: &Shape,
        combine: Combine,
        divisor: f64,
        dtype: DType,
    ) -> Result<Fresh> {
        let own_axis = axis + self.shape.rank() - shape.rank();
        let first_slice = |operand: &&Tensor| operand.detach().broadcast_as(self.shape)?.narrow(own_axis, 0, 1);
        let slices: Vec<Tensor> = self.operands.iter().map(first_slice).collect::<Result<_>>()?;
        let slice = Mapped { operands: &Vec::from_iter(&slices), shape: slices[0].shape(), ..self };
        let first = slice.reduce_to(&with_size(shape.dims(), axis, 1).into(), combine, divisor, dtype)?;
        cast(&first.into_tensor().broadcast_as(shape)?, dtype)
    }

    /// The axes of the first pass, in order.
    fn first_axes(self, shape: &Shape) -> Vec<usize> {
        let wanted = shape.dims().iter().rev().chain(std::iter::repeat(&1));
        let mut axes = Vec::new();
        let mut terms = 1;
        for ((axis, &size), &wanted) in self.shape.dims().iter().enumerate().rev().zip(wanted) {
            if size != wanted && terms < ENOUGH_TERMS {
                axes.insert(0, axis);
                terms *= size;
            }
        }
        axes
    }
}
