//! What passes between a [`Trainable`](crate::Trainable) and the layers that its model's constructor makes.
//!
//! A layer's constructor takes only tensors, and the model hides its fields. So the two meet on the thread.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};

use candle_core::TensorId;

use crate::layer::Linear;
use crate::random::Stream;
use crate::tensor::{visit_value, with_value};

thread_local!(static CURRENT: Cell<Option<Construction>> = const { Cell::new(None) });

/// One run of a model's constructor.
#[derive(Default)]
pub struct Construction {
    /// The layers that have a LoRA adapter, by their weights.
    pub adapted: HashMap<TensorId, Linear>,
    /// What every `Dropout` draws from.
    pub stream: Stream,
    /// Whether a `BatchNorm` must leave its running statistics alone.
    pub borrows_statistics: bool,
    /// The weights that a `Linear` has taken.
    pub linear_weights: HashSet<TensorId>,
    /// The weights that an `Embedding` has taken.
    pub embedding_weights: HashSet<TensorId>,
}

impl Construction {
    /// The result of `constructor`, and what its layers have noted here.
    pub fn run<T>(self, constructor: impl FnOnce() -> T) -> (T, Self) {
        let (result, construction) = with_value(&CURRENT, Some(self), constructor);
        (result, construction.unwrap_or_default())
    }

    /// `None` outside a run.
    pub(super) fn with_current<T>(visit: impl FnOnce(&mut Self) -> T) -> Option<T> {
        visit_value(&CURRENT, visit)
    }
}
