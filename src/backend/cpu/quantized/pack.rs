//! Quantises floats to MLX's affine format, with the codes, scales and biases that MLX itself chooses.

use std::sync::Mutex;

use candle_core::{DType, Device, Result, Tensor};

use crate::backend::cpu::draws::{Draws, OVERRUN};
use crate::backend::cpu::matrices::Matrices;
use crate::backend::cpu::simd::InstructionSet;
use crate::backend::cpu::stage::Scratch;
use crate::backend::cpu::threads;
use crate::backend::cpu::vector::{F32Vector, Vectorised};
use crate::backend::quantized::format::Encoding;
use crate::tensor::{convert, elements, lock, read_storages, zeroed};

const NAME: &str = "quantize";
const LARGEST_GROUP: usize = 128;

/// The scales and biases of an earlier matrix, for the groups that still fit them. Those round at random.
pub struct Grid<'a> {
    pub scales: &'a Tensor,
    pub biases: &'a Tensor,
    pub seed: u64,
}

/// The codes, the scales and the biases of a matrix on the CPU. It must not be empty, and the encoding must fit it.
pub fn pack(values: &Tensor, encoding: Encoding, earlier: Option<Grid>) -> Result<[Tensor; 3]> {
    let instructions = InstructionSet::current()?;
    let [rows, columns] = encoding.dims;
    let (bits, group_size) = (encoding.format.bits(), encoding.format.group_size());
    let (words, groups) = (columns * bits / 32, columns / group_size);
    let mut codes = zeroed::<u32>(rows * words)?;
    let (mut scales, mut biases) = match &earlier {
        Some(grid) => (elements::<f32>(grid.scales)?, elements::<f32>(grid.biases)?),
        None => (zeroed(rows * groups)?, zeroed(rows * groups)?),
    };
    let seed = earlier.as_ref().map(|grid| grid.seed);

    let storages = read_storages(&[values]);
    let source = Matrices::reading(NAME, values, &storages[0])?;
    let of_groups = scales.chunks_mut(groups).zip(biases.chunks_mut(groups));
    let unpacked_rows = Mutex::new(codes.chunks_mut(words).zip(of_groups).enumerate());
    // Each thread takes rows until none is left.
    threads::parallel_for(NAME, threads::count(), true, &|_| {
        let (mut wide, mut draws) = (Scratch::new(), Scratch::new());
        let next_row = || lock(&unpacked_rows).next();
        while let Some((row, (codes, (scales, biases)))) = next_row() {
            let values = wide.values(columns);
            // SAFETY: the row is in bounds, and there is room for it.
            unsafe { source.matrix(0).with_rows(row..row + 1).gather(values.as_mut_ptr(), instructions) };
            let draws = seed.map(|key| {
                let draws = draws.values(columns + OVERRUN);
                instructions.run(Draws { key, first: (row * columns) as u64, length: columns, to: draws.as_mut_ptr() });
                &*draws
            });
            instructions.run(Row { values, draws, bits, codes: bytemuck::cast_slice_mut(codes), scales, biases });
        }
    })?;
    drop(storages);

    let stored = earlier.map_or(values.dtype(), |grid| grid.scales.dtype());
    let stored = if stored == DType::F64 { DType::F32 } else { stored };
    let rounded = |values| convert(&Tensor::from_vec(values, (rows, groups), &Device::Cpu)?, stored);
    Ok([Tensor::from_vec(codes, (rows, words), &Device::Cpu)?, rounded(scales)?, rounded(biases)?])
}

struct Row<'a> {
    values: &'a [f32],
    /// With these, the scales and the biases start as the earlier ones.
    draws: Option<&'a [f32]>,
    bits: usize,
    codes: &'a mut [u8],
    scales: &'a mut [f32],
    biases: &'a mut [f32],
}

impl Vectorised for Row<'_> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        let Self { values, draws, bits, codes, scales, biases } = self;
        let size = values.len() / scales.len();
        let top_code = ((1 << bits) - 1) as f32;
        for (group, packed) in codes.chunks_exact_mut(size * bits / 8).enumerate() {
            let values = &values[group * size..][..size];
            let range = range_of::<V>(values);
            let is_on_grid = |value: f32| (-0.5..=top_code + 0.5).contains(&((value - biases[group]) / scales[group]));
            let draws = draws.filter(|_| range.into_iter().all(is_on_grid));
            if draws.is_none() {
                (scales[group], biases[group]) = fitted_grid(range, top_code);
            }

            let mut codes = [0u8; LARGEST_GROUP];
            for place in 0..size {
                let exact = (values[place] - biases[group]) / scales[group];
                let moved = draws.map_or(exact, |draws| exact + (draws[group * size + place] - 0.5));
                // Adding 2²³ rounds to the nearest integer, and leaves it in the last bits.
                codes[place] = (moved.clamp(0.0, top_code) + (1 << 23) as f32).to_bits() as u8;
            }
            if bits == 8 {
                packed.copy_from_slice(&codes[..size]);
            } else {
                packed.iter_mut().zip(codes.as_chunks().0).for_each(|(byte, [low, high])| *byte = low | high << 4);
            }
        }
    }
}

/// The least and the largest of a whole number of vectors.
#[inline(always)]
fn range_of<V: F32Vector>(values: &[f32]) -> [f32; 2] {
    let (mut least, mut largest) = (V::splat(f32::INFINITY), V::splat(f32::NEG_INFINITY));
    for vector in values.chunks_exact(V::LANES) {
        // SAFETY: the chunk is a vector long.
        let vector = unsafe { V::load(vector.as_ptr()) };
        (least, largest) = (least.min(vector), largest.max(vector));
    }
    [-(-least).lane_max().first(), largest.lane_max().first()]
}

/// The scale and the bias of a group. Code 0 is the end of its range that lies further from zero, and the scale is
/// stretched so that some code is zero exactly.
#[inline(always)]
fn fitted_grid([least, largest]: [f32; 2], top_code: f32) -> (f32, f32) {
    const SMALLEST_STEP: f32 = 1e-7;
    let step = ((largest - least) / top_code).max(SMALLEST_STEP);
    let (edge, scale) = if least.abs() > largest.abs() { (least, step) } else { (largest, -step) };
    let steps_to_edge = (edge / scale).round_ties_even();
    if steps_to_edge == 0.0 { (scale, 0.0) } else { (edge / steps_to_edge, edge) }
}
