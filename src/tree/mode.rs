//! Training or evaluation.

use crate::autograd::TrainFlag;

/// The mode of a layer that stores one. Until it is set, the layer has that of the `Sequential` that calls it, and
/// otherwise trains.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Mode {
    training: Option<bool>,
}

impl Mode {
    pub(crate) fn is_training(self) -> bool {
        TrainFlag::current().resolve(self.training)
    }

    pub(crate) fn set(&mut self, training: bool) {
        self.training = Some(training);
    }
}

/// The two [`Layer`] methods of a type whose `mode` field is a [`Mode`].
macro_rules! stored_mode {
    () => {
        fn own_mode(&self) -> Option<bool> {
            Some(self.mode.is_training())
        }

        fn set_own_mode(&mut self, training: bool) {
            self.mode.set(training);
        }
    };
}
pub(crate) use stored_mode;
