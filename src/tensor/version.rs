//! Whether a tensor still has the values that it had.
//!
//! candle's storage has no room for a version, so a table keeps one for each storage that someone may ask about.

use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex};

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, Storage, Tensor, TensorId};
use rustc_hash::{FxHashMap, FxHasher};

use super::bytes::bytes_of;
use super::identity::memory_address;
use super::locking::lock;

/// A point in time, on the clock by which candle numbers its tensors. So it orders candle's ops too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(usize);

impl Time {
    /// When `tensor` was made.
    pub fn of(tensor: &Tensor) -> Self {
        Self::of_id(tensor.id())
    }

    pub fn of_id(id: TensorId) -> Self {
        let mut time = Self::default();
        id.hash(&mut time);
        time
    }

    pub fn now() -> Self {
        Self::of(&Tensor::from_storage(Storage::Cpu(CpuStorage::U8(Vec::new())), (), BackpropOp::none(), false))
    }
}

/// A `TensorId` shows its number only to a hasher.
impl Hasher for Time {
    fn write_usize(&mut self, number: usize) {
        self.0 = number;
    }

    fn write(&mut self, _: &[u8]) {
        unreachable!("a TensorId is one usize")
    }

    fn finish(&self) -> u64 {
        self.0 as u64
    }
}

/// By address: each storage that has a [`Version`], and each that has been written and may be a variable's. An entry
/// that outlives its storage does no harm, because the next one at that address is newer than its last write.
static STORAGES: LazyLock<Mutex<FxHashMap<usize, Entry>>> = LazyLock::new(Mutex::default);

/// The latest of the entries' writes. It changes only while they are locked.
static LATEST_WRITE: AtomicUsize = AtomicUsize::new(0);

fn latest_write() -> Time {
    Time(LATEST_WRITE.load(Ordering::Acquire))
}

#[derive(Default)]
struct Entry {
    last_write: Time,
    versions: usize,
    may_be_variable: bool,
}

/// A write to a tensor's storage. Whatever lends out storage for writing makes one.
#[derive(Clone, Copy)]
pub struct Write {
    address: usize,
    may_be_variable: bool,
}

impl Write {
    /// The storage must not be locked yet.
    pub fn to(tensor: &Tensor) -> Self {
        Self { address: memory_address(tensor), may_be_variable: tensor.is_variable() }
    }

    /// For a tensor of the user's choice, which may be a view of a variable.
    pub fn to_any_view(tensor: &Tensor) -> Self {
        Self { may_be_variable: true, ..Self::to(tensor) }
    }

    /// Call it with the storage locked, so that no reader sees the new version with the old values.
    pub fn record(self) {
        let mut storages = lock(&STORAGES);
        if self.may_be_variable {
            storages.entry(self.address).or_default().may_be_variable = true;
        }
        if let Some(entry) = storages.get_mut(&self.address) {
            entry.last_write = Time::now();
            LATEST_WRITE.store(entry.last_write.0, Ordering::Release);
        }
    }
}

/// When this crate last wrote `variable`. If it never did, that is before the variable was made.
pub fn last_write(variable: &Tensor) -> Time {
    let address = memory_address(variable);
    lock(&STORAGES).get(&address).map_or(Time::default(), |entry| entry.last_write)
}

/// A tensor as it is now. Any write of ours to its storage, through any view, outdates it.
pub struct Version {
    tensor: Tensor,
    address: usize,
    /// It has every write up to this one.
    latest_write: Time,
    sample: Option<u64>,
}

impl Version {
    pub fn of(tensor: Tensor) -> Self {
        let address = memory_address(&tensor);
        let mut storages = lock(&STORAGES);
        storages.entry(address).or_default().versions += 1;
        Self { tensor, address, latest_write: latest_write(), sample: None }
    }

    /// On the CPU this one also notices a write of candle's, such as `Var::set`, if that changes a sampled element.
    pub fn sampled(tensor: Tensor) -> Self {
        let mut version = Self::of(tensor);
        version.sample = sample(&version.tensor);
        version
    }

    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    pub fn is_current(&self) -> bool {
        let is_written =
            latest_write() > self.latest_write && lock(&STORAGES)[&self.address].last_write > self.latest_write;
        !is_written && (self.sample.is_none() || self.sample == sample(&self.tensor))
    }
}

impl Drop for Version {
    fn drop(&mut self) {
        let mut storages = lock(&STORAGES);
        let Some(entry) = storages.get_mut(&self.address) else { return };
        entry.versions -= 1;
        if entry.versions == 0 && !entry.may_be_variable {
            storages.remove(&self.address);
        }
    }
}

/// A hash of some scattered elements, or of all if there are few. `None` on a GPU, which the host would wait for.
fn sample(tensor: &Tensor) -> Option<u64> {
    const SAMPLES: usize = 32;
    /// A prime, so that its multiples reach every element, and no row length keeps them in one column.
    const STEP: usize = 2_654_435_761;

    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { return None };
    let bytes = bytes_of(storage).ok()?;
    let size = tensor.dtype().size_in_bytes();
    let count = tensor.elem_count();
    let step = STEP.checked_rem(count)?;
    let is_contiguous = layout.is_contiguous();

    let mut hasher = FxHasher::default();
    let mut index = 0;
    for _ in 0..count.min(SAMPLES) {
        let offset = if is_contiguous { index } else { offset_of(index, layout.dims(), layout.stride()) };
        let start = (layout.start_offset() + offset) * size;
        hasher.write(bytes.get(start..start + size)?);
        index = if index + step < count { index + step } else { index + step - count };
    }
    Some(hasher.finish())
}

fn offset_of(mut index: usize, dims: &[usize], strides: &[usize]) -> usize {
    let mut offset = 0;
    for (size, stride) in dims.iter().zip(strides).rev() {
        offset += index % size * stride;
        index /= size;
    }
    offset
}
