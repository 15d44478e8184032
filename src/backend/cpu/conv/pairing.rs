//! Convolutions in bf16 as ones of half the size, whose elements are [`Pairs`].
//!
//! The two of a pair are terms of one sum: neighbouring source channels, or for the weight's gradient, samples.

use candle_core::{DType, Result, Tensor};

use super::buffers;
use crate::backend::conv::shape::{ConvShape, Direction};
use crate::backend::cpu::pairs::Pairs;
use crate::backend::cpu::simd::InstructionSet;
use crate::backend::cpu::threads;
use crate::tensor::bytes::with_bytes;

const PAIRS_IN_A_TASK: usize = 1 << 14;

/// The shape in pairs of a pass in `direction`, if that is the faster way.
pub fn of_channels(shape: &ConvShape, direction: Direction, dtype: DType) -> Result<Option<(ConvShape, Pairs)>> {
    let [sources, targets] = shape.channels_in_a_group(direction);
    let mut halved = shape.clone();
    match direction {
        Direction::ToOutput => halved.in_channels /= 2,
        Direction::ToInput => halved.out_channels /= 2,
    }
    Ok(if_faster(targets, dtype)?.filter(|_| sources.is_multiple_of(2)).map(|pairs| (halved, pairs)))
}

/// The same for the weight's gradient.
pub fn of_samples(shape: &ConvShape, dtype: DType) -> Result<Option<(ConvShape, Pairs)>> {
    let halved = ConvShape { batch: shape.batch.div_ceil(2), ..shape.clone() };
    Ok(if_faster(shape.out_channels / shape.groups, dtype)?.filter(|_| shape.batch > 1).map(|pairs| (halved, pairs)))
}

fn if_faster(targets: usize, dtype: DType) -> Result<Option<Pairs>> {
    let instructions = InstructionSet::current()?;
    Ok(Pairs::if_faster(instructions).filter(|_| dtype == DType::BF16 && 4 * targets > instructions.lanes()))
}

/// Pairs the neighbours along `dim` of a contiguous tensor of bf16. An odd last one is paired with zero.
pub fn pack(tensor: &Tensor, dim: usize) -> Result<Tensor> {
    with_bytes(tensor, |bytes| pack_halves(bytemuck::cast_slice(bytes), tensor.dims().into(), dim))
}

fn pack_halves(halves: &[u16], mut dims: Vec<usize>, dim: usize) -> Result<Tensor> {
    let size = dims[dim];
    dims[dim] = size.div_ceil(2);
    let run_length: usize = dims[dim + 1..].iter().product();
    let count: usize = dims.iter().product();
    let (output, start) = buffers::output(dims)?;

    threads::parallel_for("convolution", count.div_ceil(PAIRS_IN_A_TASK), true, &|tasks| {
        for task in tasks {
            let mut at = task * PAIRS_IN_A_TASK;
            let end = count.min(at + PAIRS_IN_A_TASK);
            if run_length == 1 && size.is_multiple_of(2) {
                // SAFETY: each pair belongs to one task.
                unsafe { start.at(at).cast::<u16>().copy_from(halves[2 * at..2 * end].as_ptr(), 2 * (end - at)) };
                continue;
            }
            while at < end {
                let (run, within) = (at / run_length, at % run_length);
                let (outer, place) = (run / size.div_ceil(2), run % size.div_ceil(2) * 2);
                let length = (run_length - within).min(end - at);
                let neighbour = |place: usize| &halves[(outer * size + place) * run_length + within..][..length];
                // SAFETY: as above.
                let write =
                    |index: usize, pair: [u16; 2]| unsafe { start.at(at + index).cast::<[u16; 2]>().write(pair) };
                if place + 1 < size {
                    let both = neighbour(place).iter().zip(neighbour(place + 1));
                    both.enumerate().for_each(|(index, (&first, &second))| write(index, [first, second]));
                } else {
                    neighbour(place).iter().enumerate().for_each(|(index, &first)| write(index, [first, 0]));
                }
                at += length;
            }
        }
    })?;
    // SAFETY: the tasks cover the pairs.
    Ok(unsafe { output.assume_written() }.into_tensor())
}
