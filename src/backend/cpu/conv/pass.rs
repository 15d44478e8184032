//! The output from the input, or the reverse. A product's rows are pixels, and its terms are taps and channels.

use candle_core::{Result, Tensor};

use super::buffers::{self, Shared};
use super::filters::{Columns, Filters, Strip};
use super::source::{Source, list_pixels};
use crate::backend::conv::shape::{ConvShape, Direction};
use crate::backend::conv::sweep::{Phase, pixel_strides, share};
use crate::backend::cpu::microkernel::{Product, Start};
use crate::backend::cpu::pairs::Pairs;
use crate::backend::cpu::simd::InstructionSet;
use crate::backend::cpu::stage::Scratch;
use crate::backend::cpu::threads;
use crate::backend::cpu::vector::{F32Vector, Vectorised};
use crate::tensor::{Fresh, Order, read_storages};

/// Enough to repay the fetching of a strip, and few enough for their sources to stay in the second-level cache.
pub const PIXELS_IN_A_BLOCK: usize = 448;
/// Below this many multiplications, one thread is faster.
pub const PARALLEL_FROM: usize = 1 << 18;
/// The part of a strip that all of a block's pixels read before the next.
const TERMS_IN_A_STEP: usize = 576;
const TASKS_FOR_A_THREAD: usize = 8;

/// `source` is contiguous, with the channels as its last dimension, and so is the result. `weight` is contiguous.
/// With `pairs`, each f32 element of those two is two bf16.
pub fn convolve(
    shape: &ConvShape,
    direction: Direction,
    source: &Tensor,
    weight: &Tensor,
    bias: Option<&[f32]>,
    pairs: Option<Pairs>,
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
        let filters = Filters::new(shape, direction, &phase, instructions, pairs);
        let phase = phase.cut(shape.name, PIXELS_IN_A_BLOCK, filters.pitch())?;
        let strip_count = filters.strip_count();
        let is_parallel = phase.pixels().saturating_mul(strip_count * filters.strip_length()) >= PARALLEL_FROM;
        // A strip that only one block reads is packed just before that, and never leaves the cache.
        let packed =
            (phase.block_count() > 1).then(|| pack_all(shape.name, &filters, weight, is_parallel)).transpose()?;
        // Where there are few blocks, threads share each one's strips.
        let parts = (TASKS_FOR_A_THREAD * threads::count()).div_ceil(phase.block_count()).min(strip_count);

        threads::parallel_for(shape.name, phase.block_count() * parts, is_parallel, &|tasks| {
            let mut source = Source::new(source, &source_dims, &phase, &filters);
            let mut output_rows = Vec::new();
            let mut of_sources = SumsOfSources::new(filters.width);
            let [mut own_strip, mut scratch] = [Scratch::new(), Scratch::new()];
            for task in tasks {
                let block = phase.block(task / parts);
                let (first, strides) = phase.targets(&block, target_strides);
                list_pixels(&mut output_rows, &block, first, strides);
                for index in share(strip_count, task % parts, parts) {
                    let Strip { groups, channels } = filters.strip(index);
                    source.move_to(task / parts, groups);
                    let strip = match &packed {
                        Some((_, strips)) => strips.at(index * filters.strip_length()),
                        None => {
                            let strip = own_strip.block(0, filters.strip_length());
                            // SAFETY: there is room for it.
                            unsafe { filters.pack(index, weight, strip, &mut scratch) };
                            strip
                        }
                    };
                    let product = Product {
                        left: source.start,
                        rows: &source.pixels[..],
                        terms: &source.terms[..],
                        strip,
                        strip_stride: filters.width,
                        columns: channels.len(),
                        start: Start::Bias(&bias[channels.clone()]),
                        output: target_start.at(channels.start),
                        output_rows: &output_rows,
                    };
                    if filters.columns == Columns::Sources {
                        of_sources.multiply(&filters, product, bias[channels.start]);
                    } else {
                        multiply_in_steps(&filters, &product);
                    }
                }
            }
        })?;
    }
    // SAFETY: the phases' blocks cover the pixels, and the strips the channels.
    Ok(unsafe { target.assume_written() })
}

fn multiply_in_steps(filters: &Filters, whole: &Product<&[usize]>) {
    let steps = whole.terms.len().div_ceil(TERMS_IN_A_STEP).max(1);
    for step in 0..steps {
        let terms = share(whole.terms.len(), step, steps);
        filters.multiply(Product {
            strip: whole.strip.wrapping_add(terms.start * whole.strip_stride),
            terms: &whole.terms[terms],
            start: if step == 0 { whole.start } else { Start::Output },
            ..*whole
        });
    }
}

/// Room for a vector of sums for each pixel of a block, where the columns are [`Columns::Sources`].
struct SumsOfSources {
    width: usize,
    sums: Scratch<f32>,
    rows: Vec<usize>,
}

impl SumsOfSources {
    fn new(width: usize) -> Self {
        Self { width, sums: Scratch::new(), rows: Vec::new() }
    }

    /// Runs a product into this room, and writes each pixel's total to the product's one column.
    fn multiply(&mut self, filters: &Filters, product: Product<&[usize]>, bias: f32) {
        let pixels = product.rows.len();
        self.rows.extend((self.rows.len()..pixels).map(|pixel| pixel * self.width));
        let sums = self.sums.values(pixels * self.width);
        let (output, output_rows) = (sums.as_mut_ptr(), &self.rows[..pixels]);
        multiply_in_steps(
            filters,
            &Product { columns: self.width, start: Start::Zero, output, output_rows, ..product },
        );
        filters.instructions.run(AddUpLanes { sums, bias, output: product.output, output_rows: product.output_rows });
    }
}

/// Whoever runs it vouches for the output, as for a [`Product`]'s.
struct AddUpLanes<'a> {
    sums: &'a [f32],
    bias: f32,
    output: *mut f32,
    output_rows: &'a [usize],
}

impl Vectorised for AddUpLanes<'_> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        for (sums, &row) in self.sums.chunks_exact(V::LANES).zip(self.output_rows) {
            // SAFETY: see the type.
            unsafe { self.output.add(row).write(V::load(sums.as_ptr()).lane_sum().first() + self.bias) };
        }
    }
}

/// The strips, one after another.
fn pack_all(name: &str, filters: &Filters, weight: &[f32], is_parallel: bool) -> Result<(Vec<f32>, Shared)> {
    let (owner, packed) = buffers::scratch(filters.strip_count() * filters.strip_length())?;
    threads::parallel_for(name, filters.strip_count(), is_parallel, &|strips| {
        let mut scratch = Scratch::new();
        for index in strips {
            // SAFETY: each strip belongs to one task.
            unsafe { filters.pack(index, weight, packed.at(index * filters.strip_length()), &mut scratch) };
        }
    })?;
    Ok((owner, packed))
}
