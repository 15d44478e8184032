//! The values of a quantised matrix, a vector at a time. Elements are numbered row after row.

use std::ops::Range;

use bytemuck::cast_slice;
use candle_core::{DType, Result, Storage};
use half::{bf16, f16};

use crate::backend::cpu::memory::bytes_in;
use crate::backend::cpu::simd::InstructionSet;
use crate::backend::cpu::vector::{F32Vector, Vectorised};
use crate::backend::job::Buffer;
use crate::backend::quantized::format::{Encoding, Format, NESTED_BLOCK_SIZE, NF4_VALUES};

/// A matrix whose parts stay borrowed.
pub struct Decoder<'a> {
    pub rows: usize,
    pub columns: usize,
    codes: &'a [u8],
    bits: usize,
    group_shift: u32,
    scales: Scales<'a>,
}

enum Scales<'a> {
    Affine { scales: Floats<'a>, biases: Floats<'a> },
    NF4(Absmax<'a>),
}

#[derive(Clone, Copy)]
enum Floats<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
    BF16(&'a [bf16]),
}

impl Floats<'_> {
    #[inline(always)]
    fn get(self, index: usize) -> f32 {
        match self {
            Self::F32(values) => values[index],
            // `to_f32` would be a call, to look for the instruction.
            Self::F16(values) => values[index].to_f32_const(),
            Self::BF16(values) => f32::from_bits(u32::from(values[index].to_bits()) << 16),
        }
    }
}

#[derive(Clone, Copy)]
enum Absmax<'a> {
    Plain(&'a [f32]),
    Nested { codes: &'a [u8], scales: &'a [f32], values: &'a [f32], offset: f32 },
}

impl Absmax<'_> {
    #[inline(always)]
    fn get(self, block: usize) -> f32 {
        match self {
            Self::Plain(values) => values[block],
            Self::Nested { codes, scales, values, offset } => {
                values[usize::from(codes[block])] * scales[block / NESTED_BLOCK_SIZE] + offset
            }
        }
    }
}

impl<'a> Decoder<'a> {
    /// The `parts` must have passed the encoding's check. Each lies in the storage at its place.
    pub fn new(name: &str, encoding: Encoding, parts: &[Buffer], storages: &[&'a Storage]) -> Result<Self> {
        let bytes = |index: usize| bytes_in(name, &parts[index], storages[index]);
        let floats = |index: usize| -> Result<_> {
            Ok(match parts[index].dtype {
                DType::F16 => Floats::F16(cast_slice(bytes(index)?)),
                DType::BF16 => Floats::BF16(cast_slice(bytes(index)?)),
                _ => Floats::F32(cast_slice(bytes(index)?)),
            })
        };
        let Encoding { format, dims: [rows, columns], nested_offset: offset } = encoding;
        let scales = match format {
            Format::Affine { .. } => Scales::Affine { scales: floats(1)?, biases: floats(2)? },
            Format::NF4 { double_quant: false, .. } => Scales::NF4(Absmax::Plain(cast_slice(bytes(1)?))),
            Format::NF4 { double_quant: true, .. } => {
                let (scales, values) = (cast_slice(bytes(3)?), cast_slice(bytes(4)?));
                Scales::NF4(Absmax::Nested { codes: bytes(1)?, scales, values, offset })
            }
        };
        let group_shift = format.group_size().ilog2();
        Ok(Self { rows, columns, codes: bytes(0)?, bits: format.bits(), group_shift, scales })
    }

    /// Writes a rectangle of the values to `block`, row after row.
    ///
    /// # Safety
    /// `block` must have room for it.
    pub unsafe fn unpack<T: Element>(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        block: *mut T,
        instructions: InstructionSet,
    ) {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        instructions.run(Unpack { decoder: self, rows, columns, block });
    }

    fn value(&self, at: usize) -> f32 {
        let group = at >> self.group_shift;
        match self.scales {
            Scales::Affine { scales, biases } => {
                let code = if self.bits == 8 { self.codes[at] } else { self.codes[at / 2] >> (at % 2 * 4) & 15 };
                f32::from(code) * scales.get(group) + biases.get(group)
            }
            Scales::NF4(absmax) => {
                let code = self.codes[at / 2] >> (4 - at % 2 * 4) & 15;
                NF4_VALUES[usize::from(code)] * absmax.get(group)
            }
        }
    }

    /// Calls `visit` on each vector of `elements`, which start and end on whole ones, with how far into them it is.
    /// The lanes are in the order of [`F32Vector::load_bf16`].
    ///
    /// The product and the sum are rounded apart, as MLX rounds them.
    #[inline(always)]
    pub fn for_each_vector<V: F32Vector>(&self, elements: Range<usize>, visit: impl FnMut(usize, V)) {
        assert!((elements.start | elements.end).is_multiple_of(V::LANES));
        assert!(elements.end * self.bits <= self.codes.len() * 8);
        let bytes = self.codes.as_ptr();
        // SAFETY: each vector's codes are among those that were just found to be in bounds.
        unsafe {
            match self.scales {
                Scales::Affine { scales, biases } if self.bits == 4 => self.by_groups(
                    elements,
                    #[inline(always)]
                    |group| [V::splat(scales.get(group)), V::splat(biases.get(group))],
                    #[inline(always)]
                    |at, [scale, bias]| {
                        as_floats::<V>(V::load_pairs(bytes.add(at / 2), [0, 4]) & 15.into()) * scale + bias
                    },
                    visit,
                ),
                Scales::Affine { scales, biases } => self.by_groups(
                    elements,
                    #[inline(always)]
                    |group| [V::splat(scales.get(group)), V::splat(biases.get(group))],
                    #[inline(always)]
                    |at, [scale, bias]| {
                        as_floats::<V>(V::load_pairs(bytes.add(at).cast::<u16>(), [0, 8]) & 255.into()) * scale + bias
                    },
                    visit,
                ),
                Scales::NF4(absmax) => self.by_groups(
                    elements,
                    #[inline(always)]
                    |block| V::splat(absmax.get(block)),
                    #[inline(always)]
                    |at, scale| V::look_up(&NF4_VALUES, V::load_pairs(bytes.add(at / 2), [4, 0])) * scale,
                    visit,
                ),
            }
        }
    }

    #[inline(always)]
    fn by_groups<V: F32Vector, S: Copy>(
        &self,
        elements: Range<usize>,
        scale_of: impl Fn(usize) -> S,
        values_at: impl Fn(usize, S) -> V,
        mut visit: impl FnMut(usize, V),
    ) {
        let mut at = elements.start;
        while at < elements.end {
            let group = at >> self.group_shift;
            let scale = scale_of(group);
            let end = elements.end.min((group + 1) << self.group_shift);
            while at < end {
                visit(at - elements.start, values_at(at, scale));
                at += V::LANES;
            }
        }
    }
}

/// Small integers as floats: they become the last bits of 2²³.
#[inline(always)]
fn as_floats<V: F32Vector>(codes: V::Bits) -> V {
    const BASE: f32 = (1 << 23) as f32;
    V::from_bits(codes | BASE.to_bits().into()) - V::splat(BASE)
}

/// What values are unpacked to.
pub trait Element: Sized {
    fn rounded(value: f32) -> Self;

    /// # Safety
    /// A vector of them must be writable.
    unsafe fn store<V: F32Vector>(values: V, to: *mut Self);
}

impl Element for f32 {
    fn rounded(value: f32) -> Self {
        value
    }

    #[inline(always)]
    unsafe fn store<V: F32Vector>(values: V, to: *mut Self) {
        // SAFETY: passed on to the caller.
        unsafe { values.store_interleaved(to) }
    }
}

impl Element for bf16 {
    fn rounded(value: f32) -> Self {
        Self::from_f32(value)
    }

    #[inline(always)]
    unsafe fn store<V: F32Vector>(values: V, to: *mut Self) {
        // A damaged scale can give a NaN whose low bits would carry.
        let values = V::select(values.equals(values), values, f64::NAN);
        // SAFETY: passed on to the caller.
        unsafe { values.store_bf16(to.cast()) }
    }
}

struct Unpack<'a, T> {
    decoder: &'a Decoder<'a>,
    rows: Range<usize>,
    columns: Range<usize>,
    block: *mut T,
}

impl<T: Element> Vectorised for Unpack<'_, T> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        let Self { decoder, rows, columns, block } = self;
        for (row, place) in rows.zip(0..) {
            let start = row * decoder.columns + columns.start;
            let end = start + columns.len();
            // NF4's rows can start anywhere in a block.
            let first = start.next_multiple_of(V::LANES).min(end);
            let last = first.max(end - end % V::LANES);
            // SAFETY: the caller of `unpack` has room for each of the row's elements.
            unsafe {
                let to = block.add(place * columns.len());
                for at in (start..first).chain(last..end) {
                    to.add(at - start).write(T::rounded(decoder.value(at)));
                }
                if first < last {
                    let to = to.add(first - start);
                    decoder.for_each_vector::<V>(
                        first..last,
                        #[inline(always)]
                        |offset, values| T::store(values, to.add(offset)),
                    );
                }
            }
        }
    }
}
