//! candle's tensors from below: back ends, dtypes, fresh buffers, transfers, and when two tensors are the same.
//!
//! - [`Backend`] says which back end serves a device. [`upload`], [`download`] and [`transfer()`] make every copy
//!   between two.
//! - [`Unwritten`] is a buffer that a kernel has yet to fill. Filled, it is [`Fresh`], and can become a tensor.
//! - On Metal those come from a `pool` of our own. `wait` frees what a GPU has finished with. On the host,
//!   `heap` keeps freed pages for the next step.
//! - [`Order`] and [`Nesting`] choose a result's layout, and `handover` knows the layouts that candle misreads.
//! - [`read_storages`], [`with_storages_mut`] and `bytes` lend a tensor's storage. A [`Version`] tells whether it has
//!   been written since.
//! - [`storage_address`], [`Footprint`] and [`ties()`] tell which tensors share elements.
//! - [`parameters`] has a record of each parameter: who holds it, and its `history`, which shows a tie that was cut.

mod borrow;
pub(crate) mod bytes;
mod counts;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod device;
mod dims;
mod dtype;
mod footprint;
mod fresh;
mod handover;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod heap;
mod history;
mod identity;
mod locking;
#[cfg(feature = "metal")]
mod metal;
mod nesting;
mod order;
mod pages;
pub(crate) mod parameters;
#[cfg_attr(not(any(feature = "metal", feature = "testing")), expect(dead_code))]
pub mod pool;
mod scoped;
mod ties;
mod transfer;
mod unwritten;
mod version;
mod wait;
mod weak;

#[cfg(feature = "gpu")]
pub use borrow::capacity;
pub use borrow::{StorageMut, read_storages, with_bytes_mut, with_storages_mut};
pub use bytes::{bytes_of, checksum};
pub use counts::count;
#[cfg(feature = "testing")]
pub use counts::{Counts, counting, counts_so_far};
pub use device::Backend;
pub use dims::{
    PerDim, broadcast_shape, check_size, contiguous_strides, per_dim, resolve_dim, saturating_product, with_size,
};
pub use dtype::{
    check_finite_in, check_float, check_same_device, check_same_dtype, common_compute_dtype, compute_dtype, is_half,
};
pub use footprint::{Footprint, storage_order};
pub use fresh::{Fresh, zeros_on_host};
pub use handover::{has_usual_strides, is_misread_by_matmul};
pub use identity::storage_address;
pub use locking::lock;
pub use nesting::Nesting;
pub use order::Order;
pub use pages::{check_room, collected, reserve, zeroed};
pub use scoped::{visit_value, with_value};
pub use ties::{Named, Tie, covers, ties};
pub use transfer::{
    assign, check_room_like, contiguous, convert, crc32_of, download, elements, increment, overwrite, overwrite_from,
    transfer, upload, variable_from,
};
pub use unwritten::Unwritten;
pub use version::{Time, Version, last_write};
pub use wait::empty_cache;
