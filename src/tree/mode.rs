//! Training or evaluation.

/// The mode of a layer that stores one. A new layer is in training mode.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Mode {
    evaluating: bool,
}

impl Mode {
    pub(crate) fn is_training(self) -> bool {
        !self.evaluating
    }

    pub(crate) fn set(&mut self, training: bool) {
        self.evaluating = !training;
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
