//! The mode of the call that this thread is in. candle's `ModuleT` drops its flag at every `Module`, so the layers
//! below one read it here.

use std::cell::Cell;

use crate::tensor::with_value;

thread_local!(static CURRENT: Cell<TrainFlag> = const { Cell::new(TrainFlag::Default(true)) });

/// Whether to train.
#[derive(Clone, Copy)]
pub enum TrainFlag {
    /// The caller asked for evaluation, which holds for every layer.
    Evaluation,
    /// It holds for the layers that have never been put in a mode.
    Default(bool),
}

impl TrainFlag {
    /// That of a call of `forward_t`. Training overrides no layer's own mode: a teacher that a closure has captured
    /// must not start to drop, or to move its statistics.
    pub fn given(train: bool) -> Self {
        if train { Self::Default(true) } else { Self::Evaluation }
    }

    pub fn current() -> Self {
        CURRENT.get()
    }

    pub fn scope<T>(self, call: impl FnOnce() -> T) -> T {
        with_value(&CURRENT, self, call).0
    }

    /// The mode of a layer that has this one `stored`.
    pub fn resolve(self, stored: Option<bool>) -> bool {
        match self {
            Self::Evaluation => false,
            Self::Default(training) => stored.unwrap_or(training),
        }
    }
}
