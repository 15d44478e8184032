//! The layouts that candle's ops misread without an error. `docs/candle.md` lists the ops.

use candle_core::Tensor;

use super::dims::contiguous_strides;

/// Whether it has the strides of a new tensor. A contiguous one may have any in its dimensions of size 1, and candle's
/// products read them.
pub fn has_usual_strides(tensor: &Tensor) -> bool {
    *tensor.stride() == *contiguous_strides(tensor.dims())
}

/// Whether it is a stack of matrices that lie end to end, but not row by row. Beside a broadcast matrix, as in
/// `candle_nn::Linear`, candle's product takes such a stack for one tall matrix.
pub fn is_misread_by_matmul(tensor: &Tensor) -> bool {
    let ([batch @ .., rows, columns], [batch_strides @ .., row_stride, _]) = (tensor.dims(), tensor.stride()) else {
        return false;
    };
    let innermost = batch.iter().zip(batch_strides).rfind(|(size, _)| **size > 1);
    innermost.is_some_and(|(_, &stride)| stride == rows * columns && row_stride != columns)
}
