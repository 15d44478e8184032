//! When two tensors lie in one storage. Whether they are one weight is for `ties.rs` to say.

use candle_core::{Storage, Tensor};

/// Equal for two live tensors exactly when they are views of one storage.
pub fn storage_address(tensor: &Tensor) -> usize {
    std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0) as usize
}

/// Equal for two live tensors exactly when a write to one's storage is a write to the other's. On Metal, candle's
/// `copy` shares its source's buffer.
pub fn memory_address(tensor: &Tensor) -> usize {
    match &*tensor.storage_and_layout().0 {
        #[cfg(feature = "metal")]
        Storage::Metal(storage) => std::ptr::from_ref(storage.buffer()).addr(),
        storage => std::ptr::from_ref(storage).addr(),
    }
}
