//! The weight's gradient. A product's rows are taps and channels, and its terms are pixels.

use std::ops::Range;
use std::slice;

use candle_core::{Result, Tensor};

use super::buffers::{self, Shared};
use super::filters::{Columns, Filters, Strip};
use super::pass::{PARALLEL_FROM, PIXELS_IN_A_BLOCK};
use super::source::Source;
use crate::backend::conv::shape::{ConvShape, Direction};
use crate::backend::conv::sweep::{Phase, pixel_strides, share, unravel};
use crate::backend::cpu::microkernel::{Product, ROWS_IN_A_TILE, Start};
use crate::backend::cpu::pairs::Pairs;
use crate::backend::cpu::simd::InstructionSet;
use crate::backend::cpu::stage::Scratch;
use crate::backend::cpu::threads;
use crate::tensor::{Fresh, read_storages};

/// The blocks are summed in segments, side by side. That changes the order, so their number depends on the shape alone.
const MOST_SEGMENTS: usize = 32;
/// The elements of all segments' sums together.
const MOST_PARTIAL_SUMS: usize = 1 << 19;
const MOST_SUMS_IN_A_PART: usize = 1 << 19;
const TASKS_FOR_A_THREAD: usize = 4;
/// A lanewise product reads a whole vector of each pixel, and those must stay in the first-level cache for the next rows.
const PIXELS_IN_A_LANEWISE_STEP: usize = 48;

/// Both tensors are contiguous, with the channels as their last dimension. With `pairs`, each f32 element is two bf16.
pub fn correlate(shape: &ConvShape, input: &Tensor, output: &Tensor, pairs: Option<Pairs>) -> Result<Fresh> {
    let instructions = InstructionSet::current()?;
    let input_dims = shape.input_dims();
    let output_dims = shape.output_dims();
    let storages = read_storages(&[input, output]);
    let input = buffers::values(input, &storages[0], &input_dims)?;
    let output = buffers::values(output, &storages[1], &output_dims)?;
    let phase = Phase::all(shape, Direction::ToOutput)?.next().expect("toward the output there is one");
    let filters = Filters::new(shape, Direction::ToOutput, &phase, instructions, pairs);
    let phase = phase.cut(shape.name, PIXELS_IN_A_BLOCK, filters.pitch())?;

    let strip_count = filters.strip_count();
    let segment_length = strip_count * filters.strip_length();
    let most_segments = (MOST_PARTIAL_SUMS / segment_length).clamp(1, MOST_SEGMENTS.min(phase.block_count()));
    let segments = 1 << most_segments.ilog2();
    let tiles = filters.rows().div_ceil(ROWS_IN_A_TILE);
    // The strips of a part share each block's copy.
    let tasks_for_a_segment = (TASKS_FOR_A_THREAD * threads::count()).div_ceil(segments);
    let parts = tasks_for_a_segment.max(segment_length.div_ceil(MOST_SUMS_IN_A_PART)).min(strip_count);
    let bands = tasks_for_a_segment.div_ceil(parts).min(tiles);
    let step = if filters.columns == Columns::Targets { PIXELS_IN_A_BLOCK } else { PIXELS_IN_A_LANEWISE_STEP };
    let is_parallel = phase.pixels().saturating_mul(segment_length) >= PARALLEL_FROM;
    let (_owner, sums) = buffers::scratch(segments * segment_length)?;
    let sum_rows = Vec::from_iter((0..filters.rows()).map(|row| row * filters.width));

    threads::parallel_for(shape.name, segments * parts * bands, is_parallel, &|tasks| {
        let mut source = Source::new(input, &input_dims, &phase, &filters);
        let mut scratch = Scratch::new();
        for task in tasks {
            let [segment, part, band] = unravel(task, [segments, parts, bands]);
            let band = share(tiles, band, bands);
            let rows = band.start * ROWS_IN_A_TILE..filters.rows().min(band.end * ROWS_IN_A_TILE);
            let blocks = share(phase.block_count(), segment, segments);
            for (block, index) in
                blocks.clone().flat_map(|block| share(strip_count, part, parts).map(move |index| (block, index)))
            {
                let Strip { groups, channels } = filters.strip(index);
                source.move_to(block, groups);
                // A block's output pixels are consecutive.
                let (first, _) = phase.targets(&phase.block(block), pixel_strides(&output_dims));
                let pixels = output[first..].chunks(shape.out_channels).take(source.pixels.len());
                let strip = packed(pixels, channels, &filters, &mut scratch);
                let mut start = if block == blocks.start { Start::Zero } else { Start::Output };
                for (terms, strip) in source.pixels.chunks(step).zip(strip.chunks(step * filters.width)) {
                    filters.multiply(Product {
                        left: source.start,
                        rows: &source.terms[rows.clone()],
                        terms,
                        strip: strip.as_ptr(),
                        strip_stride: filters.width,
                        // The unused columns too, so that whole strips can be added up.
                        columns: filters.width,
                        start: std::mem::replace(&mut start, Start::Output),
                        output: sums.at(segment * segment_length + index * filters.strip_length()),
                        output_rows: &sum_rows[rows.clone()],
                    });
                }
            }
        }
    })?;
    // SAFETY: every segment has a block, so all its strips are written.
    unsafe { unpack(shape, &filters, sums, segments, is_parallel) }
}

/// Some channels of some pixels, as a strip.
fn packed<'a, 'b>(
    pixels: impl ExactSizeIterator<Item = &'b [f32]>,
    channels: Range<usize>,
    &Filters { columns, width, .. }: &Filters,
    scratch: &'a mut Scratch<f32>,
) -> &'a [f32] {
    let strip = scratch.values(pixels.len() * width);
    for (row, pixel) in strip.chunks_mut(width).zip(pixels) {
        if columns == Columns::Sources {
            row.fill(pixel[channels.start]);
        } else {
            row[..channels.len()].copy_from_slice(&pixel[channels.clone()]);
        }
    }
    strip
}

/// Adds up the segments, in the weight's own order.
///
/// # Safety
/// `sums` must hold the strips of each segment.
unsafe fn unpack(
    shape: &ConvShape,
    filters: &Filters,
    sums: Shared,
    segments: usize,
    is_parallel: bool,
) -> Result<Fresh> {
    let (gradient, start) = buffers::output(shape.weight_dims())?;
    let segment_length = filters.strip_count() * filters.strip_length();
    threads::parallel_for(shape.name, filters.strip_count(), is_parallel, &|strips| {
        for index in strips {
            let in_segment = |segment: usize| sums.at(segment * segment_length + index * filters.strip_length());
            // SAFETY: passed on to the caller. A strip belongs to one task, and an element of the weight to one strip.
            unsafe {
                let totals = slice::from_raw_parts_mut(in_segment(0), filters.strip_length());
                for segment in 1..segments {
                    let parts = slice::from_raw_parts(in_segment(segment), totals.len());
                    totals.iter_mut().zip(parts).for_each(|(total, part)| *total += part);
                }
                filters.each_weight(index, |in_strip, in_weight| start.at(in_weight).write(totals[in_strip]));
            }
        }
    })?;
    // SAFETY: the strips cover the weight.
    Ok(unsafe { gradient.assume_written() })
}
