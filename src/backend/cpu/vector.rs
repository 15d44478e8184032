//! What the CPU loops ask of a vector of lanes, whatever the instruction set.

use half::f16;

use crate::formula::{F32Lanes, Real};

/// Every vector's lane count divides this.
pub const MAX_LANES: usize = 32;

/// A [`Real`] that the CPU loops can load, store and reduce.
pub trait Vector: Real {
    type Element: Copy + Default;
    const LANES: usize;

    fn splat(value: Self::Element) -> Self;
    /// `first`, `first + 1` and so on.
    fn numbers_from(first: usize) -> Self;
    fn first(self) -> Self::Element;
    /// The sum of the lanes, in every lane.
    fn lane_sum(self) -> Self;
    /// The largest lane, in every lane. None may be NaN.
    fn lane_max(self) -> Self;

    /// The lanes of `self` below `count`, and `rest` in the others.
    fn keep_first(self, count: usize, rest: f64) -> Self;

    /// # Safety
    /// `LANES` elements must be readable.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn load(from: *const Self::Element) -> Self {
        // SAFETY: a vector is `LANES` elements and nothing else.
        unsafe { from.cast::<Self>().read_unaligned() }
    }

    /// # Safety
    /// `LANES` elements must be writable.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn store(self, to: *mut Self::Element) {
        // SAFETY: as for `load`.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }

    /// The first `count` lanes, which are at most `LANES`, and zeros in the others.
    ///
    /// # Safety
    /// `count` elements must be readable.
    unsafe fn load_first(from: *const Self::Element, count: usize) -> Self;

    /// Stores the first `count` lanes, which are at most `LANES`.
    ///
    /// # Safety
    /// `count` elements must be writable.
    unsafe fn store_first(self, to: *mut Self::Element, count: usize);
}

impl Vector for f64 {
    type Element = f64;
    const LANES: usize = 1;

    fn splat(value: f64) -> Self {
        value
    }

    fn numbers_from(first: usize) -> Self {
        first as f64
    }

    fn first(self) -> f64 {
        self
    }

    fn lane_sum(self) -> Self {
        self
    }

    fn lane_max(self) -> Self {
        self
    }

    fn keep_first(self, count: usize, rest: f64) -> Self {
        if count > 0 { self } else { rest }
    }

    unsafe fn load_first(from: *const f64, count: usize) -> Self {
        // SAFETY: passed on to the caller.
        if count > 0 { unsafe { from.read() } } else { 0.0 }
    }

    unsafe fn store_first(self, to: *mut f64, count: usize) {
        // SAFETY: passed on to the caller.
        unsafe { to.copy_from_nonoverlapping(&self, count) }
    }
}

/// A vector of f32 lanes.
pub trait F32Vector: Vector<Element = f32> + F32Lanes {
    /// `first`, `first + 1` and so on.
    fn counting_from(first: u32) -> Self::Bits;

    /// Loads `LANES` bf16 values, the even ones into the first half of the lanes. `store_bf16` undoes that order.
    ///
    /// # Safety
    /// That many must be readable.
    unsafe fn load_bf16(from: *const u16) -> Self;

    /// Rounds to nearest, ties to even. A NaN's low 16 bits must be zero, as they are if all inputs were bf16.
    ///
    /// # Safety
    /// `LANES` values must be writable.
    unsafe fn store_bf16(self, to: *mut u16);

    /// Loads integers that each hold two codes. The first half of the lanes has them shifted right by one of `shifts`,
    /// and the second half by the other, which gives the order of `load_bf16`.
    ///
    /// # Safety
    /// `LANES / 2` must be readable.
    unsafe fn load_pairs<P: Copy + Into<u32>>(from: *const P, shifts: [u32; 2]) -> Self::Bits;

    /// Stores lanes that are in the order of `load_bf16`, in that of their elements.
    ///
    /// # Safety
    /// `LANES` values must be writable.
    unsafe fn store_interleaved(self, to: *mut f32);

    /// The entries that the last four bits of each lane choose.
    fn look_up(table: &[f32; 16], indexes: Self::Bits) -> Self;

    /// # Safety
    /// `LANES` values must be readable.
    unsafe fn load_f16(from: *const f16) -> Self;

    /// Rounds to nearest, ties to even.
    ///
    /// # Safety
    /// `LANES` values must be writable.
    unsafe fn store_f16(self, to: *mut f16);
}

/// Code that is compiled once for each instruction set.
pub trait Vectorised {
    /// Must be `#[inline(always)]`.
    fn run<V: F32Vector>(self);
}

/// A vector's worth of a run: `count` elements from `start` on.
#[derive(Clone, Copy)]
pub struct Lanes {
    pub start: usize,
    pub count: usize,
}

/// Visits `start..end`. The visitor is inlined twice, so whole vectors pay nothing for the last, partial one.
#[inline(always)]
pub fn each_vector<V: Vector>(mut start: usize, end: usize, mut visit: impl FnMut(Lanes)) {
    while start + V::LANES <= end {
        visit(Lanes { start, count: V::LANES });
        start += V::LANES;
    }
    if start < end {
        visit(Lanes { start, count: (end - start).min(V::LANES - 1) });
    }
}
