//! The mode of the call that this thread is in. candle's `ModuleT` drops its flag at every `Module`, so the layers
//! below one read it here.

use std::cell::Cell;

use crate::tensor::with_value;

thread_local!(static CURRENT: Cell<TrainFlag> = const { Cell::new(TrainFlag::Default(true)) });

/// Whether to train.
#[derive(Clone, Copy)]
pub enum TrainFlag {
    /// The caller gave it, so it holds for every layer.
    Given(bool),
    /// It holds for the layers that have never been put in a mode.
    Default(bool),
}

impl TrainFlag {
    pub fn current() -> Self {
        CURRENT.get()
    }

    pub fn scope<T>(self, call: impl FnOnce() -> T) -> T {
        with_value(&CURRENT, self, call).0
    }

    /// The mode of a layer that has this one `stored`.
    pub fn resolve(self, stored: Option<bool>) -> bool {
        match self {
            Self::Given(training) => training,
            Self::Default(training) => stored.unwrap_or(training),
        }
    }
}
