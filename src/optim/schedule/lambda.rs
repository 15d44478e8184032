//! A user's own function of the step.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use super::rate::Rate;
use crate::config::{Checked, Fields, Json, Setting};

type Function = dyn Fn(usize) -> f64 + Send + Sync;

/// PyTorch's `LambdaLR`: the base rate times a function of the step.
///
/// As there, a save lacks the function. So set a resumed [`Run`](crate::optim::Run)'s schedule again; without it the
/// optimiser refuses to go on.
///
/// ```
/// use candle_layers::optim::{LambdaLROptions, Schedule};
///
/// let inverse_root = Schedule::new(LambdaLROptions::new(|step| (step as f64 + 1.0).powf(-0.5)))?;
/// assert_eq!(inverse_root.learning_rate(0.5, 3), 0.25);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone)]
pub struct LambdaLROptions {
    /// `None` if it was read from JSON. The wrapper keeps every `Schedule` `UnwindSafe`.
    lr_lambda: Option<Arc<AssertUnwindSafe<Box<Function>>>>,
}

impl LambdaLROptions {
    /// Takes the function, which must give the same factor whenever it gets the same step.
    pub fn new(lr_lambda: impl Fn(usize) -> f64 + Send + Sync + 'static) -> Self {
        Self { lr_lambda: Some(Arc::new(AssertUnwindSafe(Box::new(lr_lambda)))) }
    }
}

impl Rate for LambdaLROptions {
    fn rate(&self, base: f64, step: usize) -> f64 {
        self.lr_lambda.as_ref().map_or(f64::NAN, |function| base * (function.0)(step))
    }
}

impl Setting for LambdaLROptions {
    fn read(json: Json) -> Checked<Self> {
        Fields::new(json, &[]).map(|_| Self { lr_lambda: None })
    }

    fn write(&self) -> Json {
        Json::Object(Vec::new())
    }
}

/// Two are equal if one is a clone of the other.
impl PartialEq for LambdaLROptions {
    fn eq(&self, other: &Self) -> bool {
        self.lr_lambda.as_ref().map(Arc::as_ptr) == other.lr_lambda.as_ref().map(Arc::as_ptr)
    }
}

impl fmt::Debug for LambdaLROptions {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("LambdaLROptions").finish_non_exhaustive()
    }
}
