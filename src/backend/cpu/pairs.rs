//! The microkernel on bf16, for AMD's Zen 4 and later. One instruction multiplies two pairs in each lane, and adds both
//! products to an f32 sum. It takes subnormal numbers for zero.
//!
//! A pair of terms has the size of an f32, and travels as one.

use super::microkernel::{Offsets, Product};
use super::simd::InstructionSet;

/// Proof that the CPU has the instruction.
#[derive(Clone, Copy)]
pub struct Pairs(());

#[cfg(target_arch = "x86_64")]
impl Pairs {
    /// `None` unless pairs are faster than f32.
    pub fn if_faster(instructions: InstructionSet) -> Option<Self> {
        // Intel's chips have the instruction too, but by its published timings they multiply f32 faster.
        static IS_FAST: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
            let vendor = raw_cpuid::CpuId::new().get_vendor_info();
            is_x86_feature_detected!("avx512bf16") && vendor.is_some_and(|vendor| vendor.as_str() == "AuthenticAMD")
        });
        (matches!(instructions, InstructionSet::Avx512(_)) && *IS_FAST).then_some(Self(()))
    }

    /// Runs a product whose left side and strip hold pairs.
    pub fn run(self, product: &Product<impl Offsets>) {
        // SAFETY: `self` is the proof.
        unsafe { run_with_avx512(product) }
    }
}

#[cfg(not(target_arch = "x86_64"))]
impl Pairs {
    pub fn if_faster(_: InstructionSet) -> Option<Self> {
        None
    }

    pub fn run(self, _: &Product<impl Offsets>) {
        unreachable!("only x86 has pairs")
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512bf16,avx512dq,avx512vl")]
fn run_with_avx512(product: &Product<impl Offsets>) {
    use std::arch::x86_64::{__m512, __m512bh, _mm512_dpbf16_ps};
    use std::mem::transmute;

    use super::registers::Avx512Floats;

    product.run_by::<Avx512Floats>(|left, right, sums| {
        // SAFETY: a vector is two registers, which may hold any bits.
        unsafe {
            let left = transmute::<Avx512Floats, [__m512bh; 2]>(left);
            let right = transmute::<Avx512Floats, [__m512bh; 2]>(right);
            let sums = transmute::<Avx512Floats, [__m512; 2]>(sums);
            let sums = [_mm512_dpbf16_ps(sums[0], left[0], right[0]), _mm512_dpbf16_ps(sums[1], left[1], right[1])];
            transmute::<[__m512; 2], Avx512Floats>(sums)
        }
    });
}
