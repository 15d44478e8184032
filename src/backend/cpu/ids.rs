//! Checks that ids are in range.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytemuck::{Pod, cast_slice};
use candle_core::{DType, Result, Tensor};

use super::simd::InstructionSet;
use super::threads;
use super::vector::{F32Vector, Vectorised};
use crate::tensor::bytes::with_bytes;
use crate::tensor::{contiguous, storage_order};

const IDS_IN_A_TASK: usize = 1 << 15;

/// Whether all of the integers `ids`, which are on the host, are from 0 to `count − 1`.
pub fn are_all_below(ids: &Tensor, count: usize) -> Result<bool> {
    let stored = match storage_order(ids) {
        Some(order) if !ids.is_contiguous() => ids.permute(order)?,
        _ => ids.clone(),
    };
    with_bytes(&contiguous(&stored)?, |bytes| match ids.dtype() {
        DType::U8 => scan::<u8>(bytes, count),
        DType::I16 => scan::<i16>(bytes, count),
        DType::U32 => scan::<u32>(bytes, count),
        DType::I32 => scan::<i32>(bytes, count),
        _ => scan::<i64>(bytes, count),
    })
}

fn scan<T: Pod + Sync + Ord + Into<i64>>(bytes: &[u8], count: usize) -> Result<bool> {
    let ids: &[T] = cast_slice(bytes);
    let instructions = InstructionSet::current()?;
    let fits = AtomicBool::new(true);
    threads::parallel_for("ids", ids.len().div_ceil(IDS_IN_A_TASK), true, &|tasks| {
        for task in tasks {
            let part = &ids[task * IDS_IN_A_TASK..ids.len().min((task + 1) * IDS_IN_A_TASK)];
            let mut bounds = [part[0]; 2];
            instructions.run(Bounds(part, &mut bounds));
            if bounds[0].into() < 0 || bounds[1].into() as usize >= count {
                fits.store(false, Relaxed);
            }
        }
    })?;
    Ok(fits.into_inner())
}

/// Widens the least and the most so far. A plain loop is enough for the compiler to vectorise.
struct Bounds<'a, T>(&'a [T], &'a mut [T; 2]);

impl<T: Copy + Ord> Vectorised for Bounds<'_, T> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        let [mut least, mut most] = *self.1;
        for &id in self.0 {
            least = least.min(id);
            most = most.max(id);
        }
        *self.1 = [least, most];
    }
}
