//! candle's tensors from below: dtypes, fresh buffers, transfers, and when two tensors are the same.

mod borrow;
pub(crate) mod bytes;
mod dims;
mod dtype;
mod fresh;
mod identity;
mod pages;
mod transfer;
mod unwritten;

pub(crate) use borrow::{StorageMut, with_storages_mut};
pub(crate) use bytes::{bytes_of, checksum};
pub(crate) use dims::{contiguous_strides, resolve_dim};
pub(crate) use dtype::{check_float, check_same_device, check_same_dtype, compute_dtype};
pub(crate) use fresh::Fresh;
pub(crate) use identity::storage_address;
pub(crate) use transfer::{convert, overwrite, transfer};
pub(crate) use unwritten::Unwritten;
