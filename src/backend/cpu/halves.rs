//! Converts runs of f16 and bf16 to and from f32.
//!
//! Each conversion takes two runs of one length, and fills the second. Plain loops are enough for the compiler to
//! vectorise.

use std::mem::MaybeUninit;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::vector::{F32Vector, Vectorised};

/// `half` converts only into initialised memory, so it fills this many values on the stack at a time.
const CHUNK: usize = 64;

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

pub fn widen_f16(half: &[f16], wide: &mut [MaybeUninit<f32>]) {
    let done = f16c::widen(half, wide);
    for (half, wide) in half[done..].chunks(CHUNK).zip(wide[done..].chunks_mut(CHUNK)) {
        let converted = &mut [0.0; CHUNK][..half.len()];
        half.convert_to_f32_slice(converted);
        wide.write_copy_of_slice(converted);
    }
}

pub fn narrow_f16(wide: &[f32], half: &mut [MaybeUninit<f16>]) {
    let done = f16c::narrow(wide, half);
    for (wide, half) in wide[done..].chunks(CHUNK).zip(half[done..].chunks_mut(CHUNK)) {
        let converted = &mut [f16::ZERO; CHUNK][..wide.len()];
        converted.convert_from_f32_slice(wide);
        half.write_copy_of_slice(converted);
    }
}

/// On x86 `half` makes a call for every eight values. These convert what they can, and return how many.
#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};
    use std::mem::MaybeUninit;

    use bytemuck::cast;
    use half::f16;

    pub fn widen(half: &[f16], wide: &mut [MaybeUninit<f32>]) -> usize {
        #[target_feature(enable = "avx,f16c")]
        fn convert(half: &[[f16; 8]], wide: &mut [[MaybeUninit<f32>; 8]]) -> usize {
            for (half, wide) in half.iter().zip(wide) {
                *wide = cast::<_, [f32; 8]>(_mm256_cvtph_ps(cast(*half))).map(MaybeUninit::new);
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

    pub fn narrow(wide: &[f32], half: &mut [MaybeUninit<f16>]) -> usize {
        #[target_feature(enable = "avx,f16c")]
        fn convert(wide: &[[f32; 8]], half: &mut [[MaybeUninit<f16>; 8]]) -> usize {
            for (wide, half) in wide.iter().zip(half) {
                let narrowed: [f16; 8] = cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(*wide)));
                *half = narrowed.map(MaybeUninit::new);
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
    use std::mem::MaybeUninit;

    pub fn widen(_: &[half::f16], _: &mut [MaybeUninit<f32>]) -> usize {
        0
    }

    pub fn narrow(_: &[f32], _: &mut [MaybeUninit<half::f16>]) -> usize {
        0
    }
}
