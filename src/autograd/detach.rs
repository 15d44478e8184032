//! What can come out of `no_grad`.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::{BuildHasher, Hash};

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Shape, Tensor, Var};

/// A value that [`no_grad`](super::no_grad()) can return. candle's own ops track their outputs even there, so every
/// tensor is detached on its way out.
///
/// Tensors, numbers and text have it, and so do results, options, tuples and collections of them. For a type of your
/// own, detach each field that may hold a tensor:
///
/// ```
/// # use candle_core::Tensor;
/// # use candle_layers::autograd::Detach;
/// struct Prediction {
///     logits: Tensor,
///     class: usize,
/// }
///
/// impl Detach for Prediction {
///     fn detached(self) -> Self {
///         Self { logits: self.logits.detach(), ..self }
///     }
/// }
/// ```
pub trait Detach {
    /// The same value, with no tracked tensor in it.
    #[must_use]
    fn detached(self) -> Self;
}

impl Detach for Tensor {
    fn detached(self) -> Self {
        self.detach()
    }
}

impl Detach for GradStore {
    fn detached(self) -> Self {
        let mut detached = Self::default();
        for &id in self.get_ids() {
            detached.insert_id(id, self.get_id(id).expect("it was listed").detach());
        }
        detached
    }
}

impl<T: Detach, E> Detach for Result<T, E> {
    fn detached(self) -> Self {
        self.map(T::detached)
    }
}

impl<T: Detach> Detach for Option<T> {
    fn detached(self) -> Self {
        self.map(T::detached)
    }
}

impl<T: Detach> Detach for Box<T> {
    fn detached(self) -> Self {
        Self::new((*self).detached())
    }
}

impl<T: Detach, const N: usize> Detach for [T; N] {
    fn detached(self) -> Self {
        self.map(T::detached)
    }
}

impl<T: Detach> Detach for Vec<T> {
    fn detached(self) -> Self {
        self.into_iter().map(T::detached).collect()
    }
}

impl<T: Detach> Detach for VecDeque<T> {
    fn detached(self) -> Self {
        self.into_iter().map(T::detached).collect()
    }
}

impl<K: Ord, T: Detach> Detach for BTreeMap<K, T> {
    fn detached(self) -> Self {
        self.into_iter().map(|(key, value)| (key, value.detached())).collect()
    }
}

impl<K: Eq + Hash, T: Detach, S: BuildHasher + Default> Detach for HashMap<K, T, S> {
    fn detached(self) -> Self {
        self.into_iter().map(|(key, value)| (key, value.detached())).collect()
    }
}

/// Tuples of each length, down to one.
macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        #[allow(non_snake_case, reason = "each field is named after its type")]
        impl<$first: Detach, $($rest: Detach),*> Detach for ($first, $($rest),*) {
            fn detached(self) -> Self {
                let ($first, $($rest),*) = self;
                ($first.detached(), $($rest.detached()),*)
            }
        }
        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H);

/// Types that hold no computed tensor.
macro_rules! unchanged {
    ($($type:ty),*) => {$(
        impl Detach for $type {
            fn detached(self) -> Self {
                self
            }
        }
    )*};
}

unchanged!((), bool, char, String, &str, std::time::Duration, std::path::PathBuf);
unchanged!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize, half::f16, half::bf16, f32, f64);
unchanged!(DType, Device, Shape, Var);

/// Any [`Detach`] type, or `!`, the result of a closure that never returns. It can't be named outside the crate.
#[diagnostic::on_unimplemented(
    message = "`no_grad` can't detach the tensors that `{Self}` may hold",
    note = "implement `candle_layers::autograd::Detach` for it, or return a tuple"
)]
pub trait Returned {
    fn untracked(self) -> Self;
}

impl<T: Detach> Returned for T {
    fn untracked(self) -> Self {
        self.detached()
    }
}

// Stable Rust can name `!` only like this, and a `Detach` for it would conflict with every user's.
impl Returned for <fn() -> ! as Function>::Output {
    fn untracked(self) -> Self {
        self
    }
}

pub trait Function {
    type Output;
}

impl<T> Function for fn() -> T {
    type Output = T;
}
