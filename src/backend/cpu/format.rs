//! How the elements that a loop loads and stores lie in memory.

use super::vector::{F32Vector, Vector};

/// The methods are as safe as [`Vector::load`] and [`Vector::store`].
pub trait Format<V: Vector>: Copy {
    const BYTES: usize;

    unsafe fn load(self, start: *const V::Element, index: usize) -> V;
    unsafe fn store(self, start: *mut V::Element, index: usize, value: V);
}

#[derive(Clone, Copy)]
pub struct Plain;

impl<V: Vector> Format<V> for Plain {
    const BYTES: usize = size_of::<V::Element>();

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
    const BYTES: usize = 2;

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
