//! Hands contiguous tensors to the elementwise driver as one row.
//!
//! They need no geometry. On a thousand elements, working one out takes as long as all the rest.

use candle_core::{Device, Result, Storage, Tensor};

use super::body::Body;
use super::loops::Loops;
use super::map::run_row;
use super::simd::InstructionSet;
use crate::tensor::{Fresh, Unwritten, bytes_of, read_storages};

const MOST_INPUTS: usize = 2;

/// The one output of `loops`. `None` unless the inputs are contiguous, on the CPU, and of one shape and dtype.
///
/// # Safety
/// The formula must have these inputs and options, one output, and no draws.
pub unsafe fn map_contiguous(name: &str, loops: &Loops, options: &[f64], inputs: &[&Tensor]) -> Result<Option<Fresh>> {
    let first = inputs[0];
    let dtype = first.dtype();
    let length = first.elem_count();
    if inputs.len() > MOST_INPUTS || length == 0 {
        return Ok(None);
    }
    let instructions = InstructionSet::current()?;
    let Some(body) = Body::direct(loops, dtype, instructions) else { return Ok(None) };

    let mut span = body.span(options, inputs.len() + 1, instructions);
    let storages = read_storages(inputs);
    for (index, input) in inputs.iter().enumerate() {
        if input.dtype() != dtype || !input.dims().iter().eq(first.dims()) || !input.is_contiguous() {
            return Ok(None);
        }
        let Storage::Cpu(storage) = &*storages[index] else { return Ok(None) };
        let start = input.layout().start_offset() * dtype.size_in_bytes();
        let Some(bytes) = bytes_of(storage)?.get(start..start + length * dtype.size_in_bytes()) else {
            return Ok(None);
        };
        span.operands[index] = bytes.as_ptr().cast_mut().cast();
    }
    let mut output = Unwritten::new(first.shape().clone(), dtype, &Device::Cpu)?;
    let (start, _) = output.storage_mut().host_bytes().expect("it is on the CPU");
    span.operands[inputs.len()] = start.cast();

    // SAFETY: each operand has `length` elements, and the loop writes all of the output's.
    unsafe {
        run_row(name, body.run, &mut span, length, inputs.len())?;
        Ok(Some(output.assume_written()))
    }
}
