//! A reference to a tensor that doesn't keep it alive. candle has none, though its tensors are counted.

use std::ops::Deref;
use std::sync::{Arc, Weak};

use candle_core::Tensor;

type Inner = <Tensor as Deref>::Target;

// A `Tensor` is a struct whose one field is an `Arc<Inner>`, in the version of candle that is pinned. A field that is
// as large as its struct can only start where the struct does.
const _: () = assert!(size_of::<Tensor>() == size_of::<Arc<Inner>>());

#[derive(Clone, Default)]
pub struct WeakTensor(Weak<Inner>);

impl WeakTensor {
    pub fn new(tensor: &Tensor) -> Self {
        // SAFETY: see above.
        let counted = unsafe { std::mem::transmute::<Tensor, Arc<Inner>>(tensor.clone()) };
        Self(Arc::downgrade(&counted))
    }

    pub fn upgrade(&self) -> Option<Tensor> {
        // SAFETY: see above.
        self.0.upgrade().map(|counted| unsafe { std::mem::transmute::<Arc<Inner>, Tensor>(counted) })
    }

    /// How many clones of the tensor there are.
    pub fn strong_count(&self) -> usize {
        self.0.strong_count()
    }
}
