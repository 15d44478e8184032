//! How the elements that a loop loads and stores lie in memory.

use candle_core::DType;
use half::bf16;

use super::halves::{Widen, store_bf16_in_order};
use super::vector::{F32Vector, Vector};

/// The methods are as safe as [`Vector::load`] and [`Vector::store`].
pub trait Format<V: Vector>: Copy {
    /// The size of an element.
    fn bytes(self) -> usize;
    unsafe fn load(self, start: *const V::Element, index: usize) -> V;
    unsafe fn store(self, start: *mut V::Element, index: usize, value: V);
}

#[derive(Clone, Copy)]
pub struct Plain;

impl<V: Vector> Format<V> for Plain {
    #[inline(always)]
    fn bytes(self) -> usize {
        size_of::<V::Element>()
    }

    #[inline(always)]
    unsafe fn load(self, start: *const V::Element, index: usize) -> V {
        // SAFETY: passed on to the caller.
        unsafe { V::load(start.add(index)) }
    }

    #[inline(always)]
    unsafe fn store(self, start: *mut V::Element, index: usize, value: V) {
        // SAFETY: passed on to the caller.
        unsafe { value.store(start.add(index)) }
    }
}

/// One loop serves both half types, which spares build time. The compiler splits a short loop in two, and in a long one
/// the branch costs nothing.
#[derive(Clone, Copy)]
pub struct Half {
    pub is_bf16: bool,
}

impl Half {
    /// Which of the elements that are loaded together lands in `lane`.
    #[inline(always)]
    pub fn element_in<V: F32Vector>(self, lane: usize) -> usize {
        let half = V::LANES / 2;
        if self.is_bf16 { 2 * (lane % half) + lane / half } else { lane }
    }
}

impl<V: F32Vector> Format<V> for Half {
    #[inline(always)]
    fn bytes(self) -> usize {
        2
    }

    #[inline(always)]
    unsafe fn load(self, start: *const f32, index: usize) -> V {
        // SAFETY: passed on to the caller.
        unsafe {
            let from = start.cast::<u16>().add(index);
            if self.is_bf16 { V::load_bf16(from) } else { V::load_f16(from.cast()) }
        }
    }

    #[inline(always)]
    unsafe fn store(self, start: *mut f32, index: usize, value: V) {
        // SAFETY: passed on to the caller.
        unsafe {
            let to = start.cast::<u16>().add(index);
            if self.is_bf16 { value.store_bf16(to) } else { value.store_f16(to.cast()) }
        }
    }
}

/// For an operand of f16, bf16 or f32 beside others of any of those. The lanes are in the order of the elements.
#[derive(Clone, Copy)]
pub struct Mixed(pub DType);

impl<V: F32Vector> Format<V> for Mixed {
    #[inline(always)]
    fn bytes(self) -> usize {
        self.0.size_in_bytes()
    }

    #[inline(always)]
    unsafe fn load(self, start: *const f32, index: usize) -> V {
        // SAFETY: passed on to the caller.
        unsafe {
            match self.0 {
                DType::F32 => V::load(start.add(index)),
                DType::BF16 => bf16::load(start.cast::<bf16>().add(index)),
                _ => V::load_f16(start.cast::<u16>().add(index).cast()),
            }
        }
    }

    #[inline(always)]
    unsafe fn store(self, start: *mut f32, index: usize, value: V) {
        // SAFETY: passed on to the caller.
        unsafe {
            match self.0 {
                DType::F32 => value.store(start.add(index)),
                DType::BF16 => store_bf16_in_order(value, start.cast::<u16>().add(index)),
                _ => value.store_f16(start.cast::<u16>().add(index).cast()),
            }
        }
    }
}
