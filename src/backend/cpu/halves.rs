//! Converts f16 and bf16 to and from f32.
//!
//! Each conversion of runs takes two of one length, and fills the second.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{
    _MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph, _mm512_cvtph_ps, _mm512_cvtps_ph,
};
use std::mem::MaybeUninit;
use std::slice;

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::vector::{F32Vector, MAX_LANES, Vectorised};
use crate::formula::Bits;

/// A type that a loop can read as f32.
pub trait Widen: Copy + Default {
    /// # Safety
    /// A vector of them must be readable.
    unsafe fn load<V: F32Vector>(from: *const Self) -> V;

    /// As [`Vector::load_first`](super::vector::Vector::load_first).
    #[inline(always)]
    unsafe fn load_first<V: F32Vector>(from: *const Self, count: usize) -> V {
        // SAFETY: passed on to the caller, and the padded copy holds any vector.
        unsafe {
            if count == V::LANES {
                return Self::load(from);
            }
            let mut padded = [Self::default(); MAX_LANES];
            from.copy_to_nonoverlapping(padded.as_mut_ptr(), count);
            Self::load(padded.as_ptr())
        }
    }
}

impl Widen for f32 {
    #[inline(always)]
    unsafe fn load<V: F32Vector>(from: *const Self) -> V {
        // SAFETY: passed on to the caller.
        unsafe { V::load(from) }
    }

    #[inline(always)]
    unsafe fn load_first<V: F32Vector>(from: *const Self, count: usize) -> V {
        // SAFETY: passed on to the caller.
        unsafe { V::load_first(from, count) }
    }
}

impl Widen for f16 {
    #[inline(always)]
    unsafe fn load<V: F32Vector>(from: *const Self) -> V {
        // SAFETY: passed on to the caller.
        unsafe { V::load_f16(from) }
    }
}

impl Widen for bf16 {
    #[inline(always)]
    unsafe fn load<V: F32Vector>(from: *const Self) -> V {
        let mut wide = [0.0; MAX_LANES];
        // SAFETY: passed on to the caller, and the array holds any vector.
        unsafe {
            for lane in 0..V::LANES {
                wide[lane] = f32::from_bits(u32::from(from.add(lane).read().to_bits()) << 16);
            }
            V::load(wide.as_ptr())
        }
    }
}

/// A plain loop is enough for the compiler to vectorise.
pub struct WidenBf16<'a>(pub &'a [u16], pub &'a mut [MaybeUninit<f32>]);

impl Vectorised for WidenBf16<'_> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        for (half, wide) in self.0.iter().zip(self.1) {
            wide.write(f32::from_bits(u32::from(*half) << 16));
        }
    }
}

pub struct NarrowBf16<'a>(pub &'a [f32], pub &'a mut [MaybeUninit<u16>]);

impl Vectorised for NarrowBf16<'_> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        for (wide, half) in self.0.iter().zip(self.1) {
            let bits = wide.to_bits();
            let rounded = if wide.is_nan() { bits | 1 << 22 } else { bits + 0x7fff + (bits >> 16 & 1) };
            half.write((rounded >> 16) as u16);
        }
    }
}

/// Puts the nearest bf16, with ties to even, in the high half of each f32's bits.
#[cfg_attr(optimised, inline(always))]
pub fn rounded_to_bf16<B: Bits>(bits: B) -> B {
    bits.wrapping_add(0x7fff).wrapping_add(bits.shift_right(16) & B::from(1))
}

/// The reverse of bf16's [`Widen::load`], rounding to nearest.
///
/// # Safety
/// A vector of them must be writable.
#[inline(always)]
pub unsafe fn store_bf16_in_order<V: F32Vector>(value: V, to: *mut u16) {
    let bits = value.to_bits();
    let rounded = rounded_to_bf16(bits);
    // Rounding could carry a NaN into another value.
    let rounded = V::select(value.is_nan(), V::from_bits(bits | V::Bits::from(1 << 22)), V::from_bits(rounded));
    let mut words = [0u32; MAX_LANES];
    // SAFETY: passed on to the caller, and the array holds any vector.
    unsafe {
        rounded.store(words.as_mut_ptr().cast());
        for lane in 0..V::LANES {
            to.add(lane).write((words[lane] >> 16) as u16);
        }
    }
}

pub struct WidenF16<'a>(pub &'a [f16], pub &'a mut [MaybeUninit<f32>]);

impl Vectorised for WidenF16<'_> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        let mut halves = self.0.chunks_exact(V::LANES);
        let mut wides = self.1.chunks_exact_mut(V::LANES);
        for (half, wide) in halves.by_ref().zip(&mut wides) {
            // SAFETY: each chunk is a vector long.
            unsafe { V::load_f16(half.as_ptr()).store(wide.as_mut_ptr().cast()) };
        }
        for (half, wide) in halves.remainder().iter().zip(wides.into_remainder()) {
            wide.write(half.to_f32());
        }
    }
}

pub struct NarrowF16<'a>(pub &'a [f32], pub &'a mut [MaybeUninit<f16>]);

impl Vectorised for NarrowF16<'_> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        let mut wides = self.0.chunks_exact(V::LANES);
        let mut halves = self.1.chunks_exact_mut(V::LANES);
        for (wide, half) in wides.by_ref().zip(&mut halves) {
            // SAFETY: each chunk is a vector long.
            unsafe { V::load(wide.as_ptr()).store_f16(half.as_mut_ptr().cast()) };
        }
        for (wide, half) in wides.remainder().iter().zip(halves.into_remainder()) {
            half.write(f16::from_f32(*wide));
        }
    }
}

/// Fills a register of f32 lanes. On x86 `half` would make a call for every eight values.
///
/// # Safety
/// That many values must be readable, and the CPU must have such registers and F16C with them.
#[cfg_attr(optimised, inline(always))]
pub unsafe fn load_f16<Register: Pod>(from: *const f16) -> Register {
    // SAFETY: passed on to the caller.
    unsafe {
        match const { size_of::<Register>() / size_of::<f32>() } {
            #[cfg(target_arch = "x86_64")]
            16 => bytemuck::cast(_mm512_cvtph_ps(std::ptr::read_unaligned(from.cast()))),
            #[cfg(target_arch = "x86_64")]
            8 => bytemuck::cast(_mm256_cvtph_ps(std::ptr::read_unaligned(from.cast()))),
            lanes => {
                let mut wide = [Register::zeroed()];
                slice::from_raw_parts(from, lanes).convert_to_f32_slice(bytemuck::cast_slice_mut(&mut wide));
                wide[0]
            }
        }
    }
}

/// The reverse of [`load_f16`], rounding to nearest.
///
/// # Safety
/// As for that, with values that are writable.
#[cfg_attr(optimised, inline(always))]
pub unsafe fn store_f16<Register: Pod>(wide: Register, to: *mut f16) {
    // SAFETY: passed on to the caller.
    unsafe {
        match const { size_of::<Register>() / size_of::<f32>() } {
            #[cfg(target_arch = "x86_64")]
            16 => {
                std::ptr::write_unaligned(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(bytemuck::cast(wide)))
            }
            #[cfg(target_arch = "x86_64")]
            8 => {
                std::ptr::write_unaligned(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(bytemuck::cast(wide)))
            }
            lanes => {
                // `half` converts only into initialised memory.
                to.write_bytes(0, lanes);
                slice::from_raw_parts_mut(to, lanes).convert_from_f32_slice(bytemuck::cast_slice(&[wide]));
            }
        }
    }
}
