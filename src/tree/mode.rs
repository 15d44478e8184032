//! Training or evaluation.

use crate::autograd::TrainFlag;

/// The mode of a layer that stores one. Until it is set, the layer has that of the `Sequential` that calls it, and
/// otherwise trains.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mode {
    training: Option<bool>,
    /// How far this layer is below the one on which `train` or `eval` was called.
    pub(super) depth: usize,
}

impl Mode {
    pub(crate) fn is_training(self) -> bool {
        TrainFlag::current().resolve(self.training)
    }

    pub(crate) fn set(&mut self, training: bool) {
        *self = Self { training: Some(training), depth: 0 };
    }

    /// Whether `eval` was called on the layer that is `depth` above this one, or on a parent of that.
    pub(super) fn is_evaluation_from(self, depth: usize) -> bool {
        self.training == Some(false) && self.depth >= depth
    }
}

/// The [`Layer`] methods of a type whose `mode` field is a [`Mode`].
macro_rules! stored_mode {
    () => {
        fn own_mode(&self) -> Option<bool> {
            Some(self.mode.is_training())
        }

        fn set_own_mode(&mut self, training: bool) {
            self.mode.set(training);
        }

        fn stored_mode(&self) -> Option<$crate::tree::Mode> {
            Some(self.mode)
        }

        fn stored_mode_mut(&mut self) -> Option<&mut $crate::tree::Mode> {
            Some(&mut self.mode)
        }
    };
}
pub(crate) use stored_mode;
