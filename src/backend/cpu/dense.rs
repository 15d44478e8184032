//! The shortest way through an elementwise kernel, for contiguous tensors of one shape and dtype.
//!
//! On a thousand elements, working out a launch's geometry takes several times as long as its loop.

use candle_core::{Device, Result, Storage, Tensor};

use super::body::Body;
use super::loops::{Loop, Loops, Span};
use super::map::{DIRECT_TILE, PARALLEL_FROM};
use super::simd::InstructionSet;
use super::stage::CACHE_LINE;
use super::threads;
use super::vector::MAX_LANES;
use crate::tensor::{Fresh, Unwritten, bytes_of, count, is_half};

const MOST_INPUTS: usize = 2;

/// The one output of `loops`, or `None` if the inputs need a launch.
///
/// # Safety
/// The formula must have these inputs and options, one output, and no draws.
pub unsafe fn map(name: &str, loops: &Loops, options: &[f64], inputs: &[&Tensor]) -> Result<Option<Fresh>> {
    let first = inputs[0];
    let dtype = first.dtype();
    let is_like_first = |input: &&Tensor| input.dtype() == dtype && input.shape() == first.shape();
    let is_dense = inputs.iter().all(|input| input.is_contiguous()) && inputs.iter().all(is_like_first);
    if !is_dense || inputs.len() > MOST_INPUTS || first.elem_count() < MAX_LANES {
        return Ok(None);
    }
    let length = first.elem_count();
    let instructions = InstructionSet::current()?;
    let Some(body) = Body::direct(loops, dtype, instructions) else { return Ok(None) };

    let mut span = body.span(options, inputs.len() + 1, instructions);
    let mut guards = [const { None }; MOST_INPUTS];
    for (index, input) in inputs.iter().enumerate() {
        let storage = guards[index].insert(input.storage_and_layout().0);
        let Some(elements) = contiguous_bytes(input, storage)? else { return Ok(None) };
        span.operands[index] = elements.as_ptr().cast_mut().cast();
    }
    let mut output = Unwritten::new(first.shape().clone(), dtype, &Device::Cpu)?;
    let (start, _) = output.storage_mut().host_bytes().expect("it is on the CPU");
    span.operands[inputs.len()] = start.cast();
    count(|tally| {
        tally.launches += 1;
        tally.half_roundings += usize::from(is_half(dtype));
    });

    // SAFETY: each operand has `length` elements, and the run writes all of the output's.
    unsafe {
        Run { body: body.run, span }.over(name, length)?;
        Ok(Some(output.assume_written()))
    }
}

fn contiguous_bytes<'a>(tensor: &Tensor, storage: &'a Storage) -> Result<Option<&'a [u8]>> {
    let size = tensor.dtype().size_in_bytes();
    match (storage, tensor.layout().contiguous_offsets()) {
        (Storage::Cpu(storage), Some((start, end))) => Ok(bytes_of(storage)?.get(start * size..end * size)),
        _ => Ok(None),
    }
}

/// A span whose last operand is the output, which overlaps no input.
struct Run {
    body: Loop<f32>,
    span: Span<f32>,
}

// SAFETY: it is only addresses, and `over` gives each element to one thread at a time.
unsafe impl Sync for Run {}

impl Run {
    /// The ends are covered by whole vectors, which may compute some elements a second time.
    unsafe fn over(&self, name: &str, length: usize) -> Result<()> {
        let lead = if length < PARALLEL_FROM { 0 } else { self.elements_before_a_cache_line() };
        let middle = (length - lead) / MAX_LANES * MAX_LANES;
        // SAFETY: every part is within `length`, and each tile belongs to one task.
        unsafe {
            // On this thread, before the middle that they overlap. `spread` turns a formula's panic into an error.
            threads::spread(name, 1, false, &|_| {
                if lead > 0 {
                    self.part(0, MAX_LANES);
                }
                if lead + middle < length {
                    self.part(length - MAX_LANES, MAX_LANES);
                }
            })?;
            threads::spread(name, middle.div_ceil(DIRECT_TILE), length >= PARALLEL_FROM, &|tiles| {
                for first in tiles.map(|tile| tile * DIRECT_TILE) {
                    self.part(lead + first, DIRECT_TILE.min(middle - first));
                }
            })
        }
    }

    /// Those of the output. From there on, no store straddles two lines.
    fn elements_before_a_cache_line(&self) -> usize {
        let output = self.span.operands[self.span.operand_count - 1];
        output.addr().wrapping_neg() % CACHE_LINE / self.span.dtype.size_in_bytes()
    }

    unsafe fn part(&self, first: usize, columns: usize) {
        let mut span = Span { columns, ..self.span };
        for operand in &mut span.operands[..=MOST_INPUTS] {
            *operand = operand.wrapping_byte_add(first * self.span.dtype.size_in_bytes());
        }
        // SAFETY: passed on to the caller.
        unsafe { (self.body)(&span) }
    }
}
