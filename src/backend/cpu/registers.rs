//! [`Real`] for SIMD registers.

use half::f16;
use pulp::Simd;

use super::vector::{F32Vector, MAX_LANES, Vector};
use super::{halves, lookup};
use crate::formula::{Bits, F32Lanes, Primitive, Real, math, operators};

/// pulp's proof that the CPU has `S`. Carrying it in each vector would leave no way to make a constant.
#[cfg_attr(optimised, inline(always))]
fn simd<S: Simd>() -> S {
    const { assert!(size_of::<S>() == 0) };
    // SAFETY: the token has no bytes, and the types below are used only where the CPU was found to have `S`.
    unsafe { std::mem::zeroed() }
}

// Each type is two registers: their interleaved instructions hide the latency of a long formula.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Floats<S: Simd>(S::f32s, S::f32s);
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Words<S: Simd>(S::u32s, S::u32s);
#[derive(Clone, Copy)]
pub struct Mask<S: Simd>(S::m32s, S::m32s);

/// For code that only a CPU with AVX-512 reaches.
#[cfg(target_arch = "x86_64")]
pub type Avx512Floats = Floats<pulp::x86::V4>;

/// Applies one of pulp's operations to both registers.
macro_rules! both {
    ($type:ident, $operation:ident, $($argument:expr),+) => {
        $type(simd::<S>().$operation($($argument.0),+), simd::<S>().$operation($($argument.1),+))
    };
}

operators!([S: Simd,] for Floats<S>: |a, b|
    Add::add => both!(Floats, add_f32s, a, b),
    Sub::sub => both!(Floats, sub_f32s, a, b),
    Mul::mul => both!(Floats, mul_f32s, a, b),
    Div::div => both!(Floats, div_f32s, a, b),
);
operators!([S: Simd,] for Words<S>: |a, b|
    BitAnd::bitand => both!(Words, and_u32s, a, b),
    BitOr::bitor => both!(Words, or_u32s, a, b),
    BitXor::bitxor => both!(Words, xor_u32s, a, b),
);
operators!([S: Simd,] for Mask<S>: |a, b|
    BitAnd::bitand => both!(Mask, and_m32s, a, b),
    BitOr::bitor => both!(Mask, or_m32s, a, b),
);

impl<S: Simd> std::ops::Not for Mask<S> {
    type Output = Self;

    #[cfg_attr(optimised, inline(always))]
    fn not(self) -> Self {
        both!(Mask, not_m32s, self)
    }
}

impl<S: Simd> std::ops::Neg for Floats<S> {
    type Output = Self;

    #[cfg_attr(optimised, inline(always))]
    fn neg(self) -> Self {
        both!(Floats, neg_f32s, self)
    }
}

impl<S: Simd> From<f64> for Floats<S> {
    #[cfg_attr(optimised, inline(always))]
    fn from(value: f64) -> Self {
        Self::splat(value as f32)
    }
}

impl<S: Simd> From<u32> for Words<S> {
    #[cfg_attr(optimised, inline(always))]
    fn from(value: u32) -> Self {
        let register = simd::<S>().splat_u32s(value);
        Self(register, register)
    }
}

impl<S: Simd> Bits for Words<S> {
    #[cfg_attr(optimised, inline(always))]
    fn wrapping_add(self, other: impl Into<Self>) -> Self {
        let other = other.into();
        both!(Words, add_u32s, self, other)
    }

    #[cfg_attr(optimised, inline(always))]
    fn wrapping_sub(self, other: impl Into<Self>) -> Self {
        let other = other.into();
        both!(Words, sub_u32s, self, other)
    }

    #[cfg_attr(optimised, inline(always))]
    fn shift_left(self, count: u32) -> Self {
        both!(Words, wrapping_dyn_shl_u32s, self, Self::from(count))
    }

    #[cfg_attr(optimised, inline(always))]
    fn shift_right(self, count: u32) -> Self {
        both!(Words, wrapping_dyn_shr_u32s, self, Self::from(count))
    }
}

impl<S: Simd> F32Lanes for Floats<S> {
    type Bits = Words<S>;

    #[cfg_attr(optimised, inline(always))]
    fn to_bits(self) -> Words<S> {
        both!(Words, transmute_u32s_f32s, self)
    }

    #[cfg_attr(optimised, inline(always))]
    fn from_bits(bits: Words<S>) -> Self {
        both!(Floats, transmute_f32s_u32s, bits)
    }

    #[cfg_attr(optimised, inline(always))]
    fn select_rare(mask: Mask<S>, rare: impl FnOnce() -> Self, usual: Self) -> Self {
        #[cold]
        #[inline(never)]
        fn out_of_line<S: Simd>(rare: impl FnOnce() -> Floats<S>) -> Floats<S> {
            // Out of line, the instruction set has to be turned on again.
            simd::<S>().vectorize(rare)
        }
        let holds_anywhere = Self::select(mask, 1.0, 0.0).lane_max().first() > 0.0;
        if holds_anywhere { Self::select(mask, out_of_line(rare), usual) } else { usual }
    }
}

macro_rules! from_math {
    ($($function:ident)*) => {$(
        #[cfg_attr(optimised, inline(always))]
        fn $function(self) -> Self {
            // The portable path needs no inlining to get its instructions, and is quicker to build without.
            #[inline(never)]
            fn shared<F: F32Lanes>(x: F) -> F {
                math::$function(x)
            }
            if const { S::IS_SCALAR } { shared(self) } else { math::$function(self) }
        }
    )*};
}

impl<S: Simd> Primitive for Floats<S> {
    const IS_F64: bool = false;

    from_math!(scaled_exp scaled_normal_tail);

    #[cfg_attr(optimised, inline(always))]
    fn neg_abs(self) -> Self {
        Self::from_bits(self.to_bits() | Words::from(1 << 31))
    }
}

impl<S: Simd> Floats<S> {
    /// x86's max and min are exactly a compare and a select. Other machines' differ about NaN.
    const X86: bool = cfg!(target_arch = "x86_64") && !S::IS_SCALAR;
}

impl<S: Simd> Real for Floats<S> {
    type Mask = Mask<S>;

    from_math!(exp exp_m1 ln ln_1p tanh erfc sin cos);

    #[cfg_attr(optimised, inline(always))]
    fn powf(self, exponent: impl Into<Self>) -> Self {
        // As in `from_math`.
        #[inline(never)]
        fn shared<F: F32Lanes>(x: F, y: F) -> F {
            math::powf(x, y)
        }
        if const { S::IS_SCALAR } { shared(self, exponent.into()) } else { math::powf(self, exponent.into()) }
    }

    #[cfg_attr(optimised, inline(always))]
    fn less(self, other: impl Into<Self>) -> Mask<S> {
        let other = other.into();
        both!(Mask, less_than_f32s, self, other)
    }

    #[cfg_attr(optimised, inline(always))]
    fn less_eq(self, other: impl Into<Self>) -> Mask<S> {
        let other = other.into();
        both!(Mask, less_than_or_equal_f32s, self, other)
    }

    #[cfg_attr(optimised, inline(always))]
    fn equals(self, other: impl Into<Self>) -> Mask<S> {
        let other = other.into();
        both!(Mask, equal_f32s, self, other)
    }

    #[cfg_attr(optimised, inline(always))]
    fn select(mask: Mask<S>, yes: impl Into<Self>, no: impl Into<Self>) -> Self {
        let (yes, no) = (yes.into(), no.into());
        both!(Floats, select_f32s, mask, yes, no)
    }

    #[cfg_attr(optimised, inline(always))]
    fn mul_add(self, factor: impl Into<Self>, addend: impl Into<Self>) -> Self {
        let (factor, addend) = (factor.into(), addend.into());
        both!(Floats, mul_add_f32s, self, factor, addend)
    }

    #[cfg_attr(optimised, inline(always))]
    fn abs(self) -> Self {
        both!(Floats, abs_f32s, self)
    }

    #[cfg_attr(optimised, inline(always))]
    fn sqrt(self) -> Self {
        both!(Floats, sqrt_f32s, self)
    }

    #[cfg_attr(optimised, inline(always))]
    fn max(self, other: impl Into<Self>) -> Self {
        let other = other.into();
        if Self::X86 { both!(Floats, max_f32s, other, self) } else { Self::select(self.less(other), other, self) }
    }

    #[cfg_attr(optimised, inline(always))]
    fn min(self, other: impl Into<Self>) -> Self {
        let other = other.into();
        if Self::X86 { both!(Floats, min_f32s, other, self) } else { Self::select(other.less(self), other, self) }
    }
}

/// 0, 1, 2 and so on, as integers and as floats.
const LANE_NUMBERS: &([u32; MAX_LANES], [f32; MAX_LANES]) = &{
    let mut numbers = ([0; MAX_LANES], [0.0; MAX_LANES]);
    let mut lane = 0;
    while lane < MAX_LANES {
        numbers.0[lane] = lane as u32;
        numbers.1[lane] = lane as f32;
        lane += 1;
    }
    numbers
};

impl<S: Simd> Vector for Floats<S> {
    type Element = f32;
    const LANES: usize = 2 * S::F32_LANES;

    #[cfg_attr(optimised, inline(always))]
    fn splat(value: f32) -> Self {
        let register = simd::<S>().splat_f32s(value);
        Self(register, register)
    }

    #[cfg_attr(optimised, inline(always))]
    fn first(self) -> f32 {
        bytemuck::cast_slice(&[self.0])[0]
    }

    #[cfg_attr(optimised, inline(always))]
    fn lane_sum(self) -> Self {
        Self::splat(simd::<S>().reduce_sum_f32s(simd::<S>().add_f32s(self.0, self.1)))
    }

    #[cfg_attr(optimised, inline(always))]
    fn lane_max(self) -> Self {
        Self::splat(simd::<S>().reduce_max_f32s(simd::<S>().max_f32s(self.0, self.1)))
    }

    #[cfg_attr(optimised, inline(always))]
    fn numbers_from(first: usize) -> Self {
        // SAFETY: there are `MAX_LANES` numbers.
        let lanes = unsafe { Self::load(LANE_NUMBERS.1.as_ptr()) };
        lanes + Self::splat(first as f32)
    }

    #[cfg_attr(optimised, inline(always))]
    fn keep_first(self, count: usize, rest: f64) -> Self {
        Self::select(Self::numbers_from(0).less(Self::splat(count as f32)), self, rest)
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: passed on to the caller.
        unsafe {
            if count == Self::LANES {
                return Self::load(from);
            }
            let (low, high) = std::slice::from_raw_parts(from, count).split_at(count.min(S::F32_LANES));
            Self(simd::<S>().partial_load_f32s(low), simd::<S>().partial_load_f32s(high))
        }
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: passed on to the caller. Masked-out lanes are not touched.
        unsafe {
            if count == Self::LANES {
                return self.store(to);
            }
            let low = count.min(S::F32_LANES);
            simd::<S>().mask_store_ptr_f32s(simd::<S>().mask_between_m32s(0, low as u32), to, self.0);
            let high = simd::<S>().mask_between_m32s(0, (count - low) as u32);
            simd::<S>().mask_store_ptr_f32s(high, to.add(low), self.1);
        }
    }
}

impl<S: Simd> F32Vector for Floats<S> {
    #[cfg_attr(optimised, inline(always))]
    fn counting_from(first: u32) -> Words<S> {
        // SAFETY: there are `MAX_LANES` numbers.
        unsafe { LANE_NUMBERS.0.as_ptr().cast::<Words<S>>().read_unaligned() }.wrapping_add(first)
    }

    // One register takes the even elements and the other the odd ones, which needs no shuffle.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn load_bf16(from: *const u16) -> Self {
        // SAFETY: one register of words is `LANES` halves.
        let pairs = unsafe { from.cast::<S::u32s>().read_unaligned() };
        let pairs = Words::<S>(pairs, pairs);
        Self::from_bits(Words(pairs.shift_left(16).0, (pairs & 0xffff_0000).1))
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn store_bf16(self, to: *mut u16) {
        let rounded = halves::rounded_to_bf16(self.to_bits());
        let pairs = simd::<S>().or_u32s(rounded.shift_right(16).0, (rounded & 0xffff_0000).1);
        // SAFETY: as for `load_bf16`.
        unsafe { to.cast::<S::u32s>().write_unaligned(pairs) }
    }

    // The compiler makes a few instructions of this loop, and of the next.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn load_pairs<P: Copy + Into<u32>>(from: *const P, [first, second]: [u32; 2]) -> Words<S> {
        let mut words = [0u32; MAX_LANES / 2];
        for lane in 0..S::F32_LANES {
            // SAFETY: passed on to the caller.
            words[lane] = unsafe { from.add(lane).read_unaligned() }.into();
        }
        // SAFETY: the array holds any register.
        let pairs = unsafe { words.as_ptr().cast::<S::u32s>().read_unaligned() };
        let pairs = Words::<S>(pairs, pairs);
        Words(pairs.shift_right(first).0, pairs.shift_right(second).1)
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn store_interleaved(self, to: *mut f32) {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the array holds any vector, and the caller has room for one.
        unsafe {
            self.store(lanes.as_mut_ptr());
            for lane in 0..S::F32_LANES {
                to.add(2 * lane).write(lanes[lane]);
                to.add(2 * lane + 1).write(lanes[S::F32_LANES + lane]);
            }
        }
    }

    #[cfg_attr(optimised, inline(always))]
    fn look_up(table: &[f32; 16], indexes: Words<S>) -> Self {
        // SAFETY: these types are used only where the CPU has `S`.
        unsafe { Self(lookup::look_up(table, indexes.0), lookup::look_up(table, indexes.1)) }
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn load_f16(from: *const f16) -> Self {
        // SAFETY: passed on to the caller. Both of x86's instruction sets have F16C.
        unsafe { Self(halves::load_f16(from), halves::load_f16(from.add(S::F32_LANES))) }
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn store_f16(self, to: *mut f16) {
        // SAFETY: as for `load_f16`.
        unsafe {
            halves::store_f16(self.0, to);
            halves::store_f16(self.1, to.add(S::F32_LANES));
        }
    }
}
