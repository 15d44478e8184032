//! The output from the input, or the reverse. A product's rows are pixels, and its terms are taps and channels.

use candle_core::{Result, Tensor};

use super::buffers::{self, Shared};
use super::filters::{Filters, Strip};
use super::source::{Source, list_pixels};
use crate::backend::conv::shape::{ConvShape, Direction};
use crate::backend::conv::sweep::{Phase, pixel_strides, share};
use crate::backend::cpu::microkernel::{Product, Start};
use crate::backend::cpu::simd::InstructionSet;
use crate::backend::cpu::threads;
use crate::tensor::{Fresh, Order, read_storages};

/// Enough to repay the fetching of a strip, and few enough for their sources to stay in the second-level cache.
pub const PIXELS_IN_A_BLOCK: usize = 448;
/// Below this many multiplications, one thread is faster.
pub const PARALLEL_FROM: usize = 1 << 18;
/// The part of a strip that all of a block's pixels read before the next.
const TERMS_IN_A_STEP: usize = 576;
const TASKS_FOR_A_THREAD: usize = 8;

/// `source` is contiguous, with the channels as its last dimension, and so is the result. `weight` is contiguous.
pub fn convolve(
    shape: &ConvShape,
    direction: Direction,
    source: &Tensor,
    weight: &Tensor,
    bias: Option<&[f32]>,
) -> Result<Fresh> {
    let instructions = InstructionSet::current()?;
    let [source_dims, target_dims] = shape.source_and_target_dims(direction);
    let storages = read_storages(&[source, weight]);
    let source = buffers::values(source, &storages[0], &source_dims)?;
    let weight = buffers::values(weight, &storages[1], &shape.weight_dims())?;
    let bias = bias.map_or_else(|| vec![0.0; target_dims[1]], Vec::from);
    let target_strides = pixel_strides(&target_dims);
    let (target, target_start) = buffers::output(Order::ChannelsLast.stored(target_dims))?;

    for phase in Phase::all(shape, direction)? {
        let phase = phase.cut(shape.name, PIXELS_IN_A_BLOCK, source_dims[1] / shape.groups)?;
        let filters = Filters::new(shape, direction, &phase, instructions);
        let strip_count = filters.strip_count();
        let is_parallel = phase.pixels().saturating_mul(strip_count * filters.strip_length()) >= PARALLEL_FROM;
        let (_owner, packed) = pack(shape.name, &filters, weight, is_parallel)?;
        // Where there are few blocks, threads share each one's strips.
        let parts = (TASKS_FOR_A_THREAD * threads::count()).div_ceil(phase.block_count()).min(strip_count);
        let steps = filters.rows().div_ceil(TERMS_IN_A_STEP).max(1);

        threads::parallel_for(shape.name, phase.block_count() * parts, is_parallel, &|tasks| {
            let mut source = Source::new(source, &source_dims, &phase, filters.sources);
            let mut output_rows = Vec::new();
            for task in tasks {
                let block = phase.block(task / parts);
                let (first, strides) = phase.targets(&block, target_strides);
                list_pixels(&mut output_rows, &block, first, strides);
                for index in share(strip_count, task % parts, parts) {
                    let Strip { group, channels } = filters.strip(index);
                    source.move_to(task / parts, group);
                    for step in 0..steps {
                        let terms = share(filters.rows(), step, steps);
                        instructions.run(Product {
                            left: source.start,
                            rows: &source.pixels[..],
                            strip: packed.at(index * filters.strip_length() + terms.start * filters.width),
                            terms: &source.terms[terms],
                            strip_stride: filters.width,
                            columns: channels.len(),
                            start: if step == 0 { Start::Bias(&bias[channels.clone()]) } else { Start::Output },
                            output: target_start.at(channels.start),
                            output_rows: &output_rows,
                        });
                    }
                }
            }
        })?;
    }
    // SAFETY: the phases' blocks cover the pixels, and the strips the channels.
    Ok(unsafe { target.assume_written() })
}

/// The strips, one after another, with zeros in the columns that they don't use.
fn pack(name: &str, filters: &Filters, weight: &[f32], is_parallel: bool) -> Result<(Vec<f32>, Shared)> {
    let (owner, packed) = buffers::scratch(filters.strip_count() * filters.strip_length())?;
    threads::parallel_for(name, filters.strip_count(), is_parallel, &|strips| {
        for index in strips {
            let strip = packed.at(index * filters.strip_length());
            // SAFETY: each strip belongs to one task, and the places are within it.
            unsafe {
                if filters.strip(index).channels.len() < filters.width {
                    strip.write_bytes(0, filters.strip_length());
                }
                filters.each_weight(index, |in_strip, in_weight| strip.add(in_strip).write(weight[in_weight]));
            }
        }
    })?;
    Ok((owner, packed))
}
