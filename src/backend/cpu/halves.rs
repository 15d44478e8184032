//! Converts runs of f16 and bf16 to and from f32.
//!
//! Each conversion takes two live, disjoint runs of one length. Plain loops are enough for the compiler to vectorise.

use std::slice;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::simd::{F32Vector, Vectorised};

pub struct WidenBf16(pub *const [u16], pub *mut [f32]);

impl Vectorised for WidenBf16 {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        // SAFETY: the caller gives two live, disjoint runs.
        for (half, wide) in unsafe { (*self.0).iter().zip(&mut *self.1) } {
            *wide = f32::from_bits(u32::from(*half) << 16);
        }
    }
}

pub struct NarrowBf16(pub *const [f32], pub *mut [u16]);

impl Vectorised for NarrowBf16 {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        // SAFETY: the caller gives two live, disjoint runs.
        for (wide, half) in unsafe { (*self.0).iter().zip(&mut *self.1) } {
            let bits = wide.to_bits();
            let rounded = if wide.is_nan() { bits | 1 << 22 } else { bits + 0x7fff + (bits >> 16 & 1) };
            *half = (rounded >> 16) as u16;
        }
    }
}

pub unsafe fn widen_f16(half: *const [u16], wide: *mut [f32]) {
    // SAFETY: the caller gives two live, disjoint runs.
    let (half, wide) = unsafe { (slice::from_raw_parts(half.cast::<f16>(), half.len()), &mut *wide) };
    let done = f16c::widen(half, wide);
    half[done..].convert_to_f32_slice(&mut wide[done..]);
}

pub unsafe fn narrow_f16(wide: *const [f32], half: *mut [u16]) {
    // SAFETY: the caller gives two live, disjoint runs.
    let (half, wide) = unsafe { (slice::from_raw_parts_mut(half.cast::<f16>(), half.len()), &*wide) };
    let done = f16c::narrow(wide, half);
    half[done..].convert_from_f32_slice(&wide[done..]);
}

/// On x86 `half` makes a call for every eight values. These convert what they can, and return how many.
#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use bytemuck::cast;
    use half::f16;

    pub fn widen(half: &[f16], wide: &mut [f32]) -> usize {
        #[target_feature(enable = "avx,f16c")]
        fn convert(half: &[[f16; 8]], wide: &mut [[f32; 8]]) -> usize {
            for (half, wide) in half.iter().zip(wide) {
                *wide = cast(_mm256_cvtph_ps(cast(*half)));
            }
            8 * half.len()
        }
        if is_x86_feature_detected!("f16c") {
            // SAFETY: the CPU has the feature.
            unsafe { convert(half.as_chunks().0, wide.as_chunks_mut().0) }
        } else {
            0
        }
    }

    pub fn narrow(wide: &[f32], half: &mut [f16]) -> usize {
        #[target_feature(enable = "avx,f16c")]
        fn convert(wide: &[[f32; 8]], half: &mut [[f16; 8]]) -> usize {
            for (wide, half) in wide.iter().zip(half) {
                *half = cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(*wide)));
            }
            8 * wide.len()
        }
        if is_x86_feature_detected!("f16c") {
            // SAFETY: the CPU has the feature.
            unsafe { convert(wide.as_chunks().0, half.as_chunks_mut().0) }
        } else {
            0
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod f16c {
    pub fn widen(_: &[half::f16], _: &mut [f32]) -> usize {
        0
    }

    pub fn narrow(_: &[f32], _: &mut [half::f16]) -> usize {
        0
    }
}
