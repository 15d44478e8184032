//! When two tensors are the same.

use candle_core::{Storage, Tensor};

/// Equal for two live tensors exactly when they are views of one storage.
pub fn storage_address(tensor: &Tensor) -> usize {
    std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0) as usize
}
