//! Waits for a GPU, and frees the memory that only a wait can.

#![allow(clippy::disallowed_methods, reason = "this is where the rest of the crate waits")]

use std::cell::Cell;

use candle_core::{Device, Result};

use super::counts::count;
use super::pool::PAGE_BYTES;

/// Before the pooled uploads pass this size, the host waits for the device, which frees those that were dropped.
const MOST_POOLED_BYTES: usize = 64 << 20;

/// Gives the system the memory that `device` keeps for new tensors, as `torch.mps.empty_cache` and
/// `torch.cuda.empty_cache` do. It waits for the device. On the CPU, only Linux with glibc keeps any.
///
/// Call it when a large model has been dropped, and something else needs the room. Do so before the device is dropped.
pub fn empty_cache(device: &Device) -> Result<()> {
    wait_for(device)?;
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => super::cuda::release_freed_memory(device),
        #[cfg(feature = "metal")]
        Device::Metal(device) => super::metal::empty_pool(device),
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        Device::Cpu => {
            super::heap::release();
            Ok(())
        }
        _ => Ok(()),
    }
}

/// Returns when `device` has finished all its work, with an error if any of that has failed.
pub(super) fn wait_for(device: &Device) -> Result<()> {
    with_uploaded_bytes(device, |bytes| *bytes = 0)?;
    match device {
        #[cfg(feature = "metal")]
        Device::Metal(device) => super::metal::wait_for(device),
        _ => device.synchronize(),
    }
}

/// For a device that [pools uploads](super::Backend::pools_uploads).
pub(super) fn make_room_for_upload(device: &Device, bytes: usize) -> Result<()> {
    let bytes = bytes.max(PAGE_BYTES);
    if with_uploaded_bytes(device, |pooled| *pooled + bytes > MOST_POOLED_BYTES)? {
        count(|counts| counts.waits_to_free_uploads += 1);
        wait_for(device)?;
    }
    with_uploaded_bytes(device, |pooled| {
        *pooled += bytes;
        count(|counts| counts.most_pooled_bytes = counts.most_pooled_bytes.max(*pooled));
    })
}

fn with_uploaded_bytes<T>(device: &Device, visit: impl FnOnce(&mut usize) -> T) -> Result<T> {
    // A simulated device belongs to one thread.
    thread_local!(static SIMULATED: Cell<usize> = const { Cell::new(0) });
    match device {
        #[cfg(feature = "metal")]
        Device::Metal(device) => super::metal::with_memory(device, |memory| Ok(visit(&mut memory.uploaded_bytes))),
        _ => {
            let mut bytes = SIMULATED.get();
            let result = visit(&mut bytes);
            SIMULATED.set(bytes);
            Ok(result)
        }
    }
}
