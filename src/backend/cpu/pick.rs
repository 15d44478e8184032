//! Reads or writes one element of each row of a contiguous tensor.

use std::sync::Mutex;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use candle_core::{DType, Device, Result, Tensor, WithDType};

use super::threads;
use crate::tensor::bytes::with_bytes;
use crate::tensor::{contiguous, convert, lock, with_bytes_mut, zeroed};

const ROWS_IN_A_TASK: usize = 4096;

/// The tensor seen as `(blocks, choices, inner)`, where a row runs along the middle dimension.
#[derive(Clone, Copy)]
pub struct Spacing {
    pub choices: usize,
    pub inner: usize,
    /// The elements from one block to the next.
    pub block: usize,
}

pub struct Picker {
    /// Contiguous, and i64.
    indices: Tensor,
    ignored: i64,
    spacing: Spacing,
}

impl Picker {
    pub fn new(indices: &Tensor, ignored: i64, spacing: Spacing) -> Result<Self> {
        Ok(Self { indices: contiguous(&convert(indices, DType::I64)?)?, ignored, spacing })
    }

    /// The chosen elements of `x`, and zeros where none is.
    pub fn pick(&self, x: &Tensor) -> Result<Tensor> {
        match x.dtype() {
            DType::F64 => self.pick_as::<f64>(x),
            DType::F16 => self.pick_as::<half::f16>(x),
            DType::BF16 => self.pick_as::<half::bf16>(x),
            _ => self.pick_as::<f32>(x),
        }
    }

    /// Writes each row's value at its chosen place in `target`, which has their dtype and is not empty.
    pub fn place(&self, values: &Tensor, target: &Tensor) -> Result<()> {
        match target.dtype().size_in_bytes() {
            2 => self.place_as::<u16>(values, target),
            4 => self.place_as::<u32>(values, target),
            _ => self.place_as::<u64>(values, target),
        }
    }

    fn pick_as<T: WithDType + Pod + Default>(&self, x: &Tensor) -> Result<Tensor> {
        let mut picked = zeroed::<T>(self.indices.elem_count())?;
        with_bytes(x, |stored| {
            self.share_out(&mut picked, self.spacing.inner, |first_block, indices, picked| {
                let stored = &cast_slice::<_, T>(stored)[first_block * self.spacing.block..];
                self.each_chosen(indices, |row, offset| picked[row] = stored[offset]);
            })
        })?;
        Tensor::from_vec(picked, self.indices.shape(), &Device::Cpu)
    }

    fn place_as<T: Pod + Send>(&self, values: &Tensor, target: &Tensor) -> Result<()> {
        with_bytes(values, |values| {
            with_bytes_mut(target, |room| {
                self.share_out(cast_slice_mut::<_, T>(room), self.spacing.block, |first_block, indices, room| {
                    let values = &cast_slice::<_, T>(values)[first_block * self.spacing.inner..];
                    self.each_chosen(indices, |row, offset| room[offset] = values[row]);
                })
            })
        })
    }

    /// Calls `work` with the number of a task's first block, and with its part of the indices and of `output`.
    fn share_out<T: Send>(
        &self,
        output: &mut [T],
        elements_per_block: usize,
        work: impl Fn(usize, &[i64], &mut [T]) + Sync,
    ) -> Result<()> {
        let blocks_in_a_task = ROWS_IN_A_TASK.div_ceil(self.spacing.inner);
        with_bytes(&self.indices, |indices| {
            let indices = cast_slice(indices).chunks(blocks_in_a_task * self.spacing.inner);
            let outputs = output.chunks_mut(blocks_in_a_task * elements_per_block).map(Mutex::new);
            let parts = Vec::from_iter(indices.zip(outputs));
            threads::parallel_for("pick", parts.len(), true, &|tasks| {
                for task in tasks {
                    let (indices, output) = &parts[task];
                    work(task * blocks_in_a_task, indices, &mut lock(output));
                }
            })
        })
    }

    /// Calls `visit` with the number of each row that has a chosen element, and where that lies.
    fn each_chosen(&self, indices: &[i64], mut visit: impl FnMut(usize, usize)) {
        let Spacing { choices, inner, block } = self.spacing;
        let mut start = 0;
        let mut in_block = 0;
        for (row, &index) in indices.iter().enumerate() {
            if index != self.ignored && (0..choices as i64).contains(&index) {
                visit(row, start + index as usize * inner + in_block);
            }
            in_block += 1;
            if in_block == inner {
                start += block;
                in_block = 0;
            }
        }
    }
}
