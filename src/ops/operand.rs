//! What a function of several tensors takes after the first: a tensor or a number.

use std::cell::{Ref, RefMut};
use std::rc::Rc;
use std::sync::{Arc, MutexGuard, RwLockReadGuard, RwLockWriteGuard};

use candle_core::{Tensor, Var};

use crate::autograd::Gradient;

/// A tensor or a number.
///
/// A number is not rounded to a half type first: `mul(&x, 0.1)` multiplies by 0.1 in f32, as PyTorch does.
pub trait Operand {
    /// Only this crate can name the result, which seals the trait.
    #[doc(hidden)]
    fn argument(&self) -> Argument<'_>;
}

/// An [`Operand`] of any type, so that a function is compiled once.
#[derive(Clone, Copy)]
pub enum Argument<'a> {
    Tensor(&'a Tensor),
    Number(f64),
}

impl<'a> Argument<'a> {
    pub fn tensor(self) -> Option<&'a Tensor> {
        match self {
            Self::Tensor(tensor) => Some(tensor),
            Self::Number(_) => None,
        }
    }
}

impl Operand for Tensor {
    fn argument(&self) -> Argument<'_> {
        Argument::Tensor(self)
    }
}

impl Operand for Var {
    fn argument(&self) -> Argument<'_> {
        Argument::Tensor(self)
    }
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Operand for $number {
            fn argument(&self) -> Argument<'_> {
                Argument::Number(*self as f64)
            }
        }
    )*};
}

numbers!(f64, f32, u8, u32, i32, i64, usize);

macro_rules! pointers {
    ($($pointer:ty),*) => {$(
        impl<T: Operand + ?Sized> Operand for $pointer {
            fn argument(&self) -> Argument<'_> {
                (**self).argument()
            }
        }
    )*};
}

pointers!(&T, &mut T, Box<T>, Rc<T>, Arc<T>, Ref<'_, T>, RefMut<'_, T>);
pointers!(MutexGuard<'_, T>, RwLockReadGuard<'_, T>, RwLockWriteGuard<'_, T>);

impl Operand for Gradient {
    fn argument(&self) -> Argument<'_> {
        Argument::Tensor(self)
    }
}
