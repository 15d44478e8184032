//! candle's tensors from below: back ends, dtypes, fresh buffers, transfers, and when two tensors are the same.

mod borrow;
pub(crate) mod bytes;
mod device;
mod dims;
mod dtype;
mod footprint;
mod fresh;
mod heirs;
mod identity;
mod nesting;
mod order;
mod pages;
mod scoped;
mod tally;
mod ties;
mod transfer;
mod unwritten;

pub(crate) use borrow::{StorageMut, with_storages_mut};
pub(crate) use bytes::{bytes_of, checksum};
pub(crate) use device::Backend;
pub(crate) use dims::{PerDim, check_size, contiguous_strides, resolve_dim, saturating_product};
pub(crate) use dtype::{check_float, check_same_device, check_same_dtype, compute_dtype, is_half};
pub(crate) use footprint::{Footprint, storage_order};
pub(crate) use fresh::{Fresh, zeros_on_host};
pub(crate) use heirs::{Heir, Watch, Watcher, record_heir};
pub(crate) use identity::storage_address;
pub(crate) use nesting::Nesting;
pub(crate) use order::Order;
pub(crate) use pages::reserve;
pub(crate) use scoped::with_value;
pub(crate) use tally::count;
pub use tally::{Tally, tally};
pub(crate) use ties::{Named, Tie, covers, ties};
pub(crate) use transfer::{convert, crc32_of, download, elements, increment, overwrite, transfer, upload};
pub(crate) use unwritten::Unwritten;
