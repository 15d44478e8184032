//! A schedule: any curve, after any warm-up.

use candle_core::Result;

use super::curve::Curve;
use super::decay::ConstantRateOptions;
use super::plateau::PlateauState;
use super::rate::lerp;
use crate::config::{Checked, Fields, Json, Setting, require, serde_by_setting};

const NAME: &str = "Schedule";

/// The learning rate at each step. A step is whatever you count: a batch, or an epoch. By default the rate is constant.
///
/// In JSON, `warmup_steps`, `warmup_start_factor` and `min_factor` stand beside the [`Curve`]'s fields.
///
/// ```
/// use candle_layers::optim::Schedule;
///
/// let schedule: Schedule = serde_json::from_str(r#"{"type": "CosineAnnealingLR", "T_max": 90, "warmup_steps": 10}"#)?;
/// assert_eq!([5, 10, 100].map(|step| schedule.learning_rate(0.5, step)), [0.25, 0.5, 0.0]);
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Schedule {
    curve: Curve,
    warmup_steps: usize,
    warmup_start_factor: f64,
    min_factor: f64,
    state: PlateauState,
}

impl Schedule {
    /// A schedule with no warm-up.
    pub fn new(curve: impl Into<Curve>) -> Result<Self> {
        Self { curve: curve.into(), ..Self::default() }.checked()
    }

    /// Puts `steps` before the curve, in which the rate rises in a straight line from `start_factor` times the curve's
    /// first rate. The curve's own step 0 follows them, as in PyTorch's `SequentialLR`.
    pub fn warmup(self, steps: usize, start_factor: f64) -> Result<Self> {
        Self { warmup_steps: steps, warmup_start_factor: start_factor, ..self }.checked()
    }

    /// Keeps the curve from falling below this share of the base rate.
    pub fn min_factor(self, min_factor: f64) -> Result<Self> {
        Self { min_factor, ..self }.checked()
    }

    /// The curve.
    pub fn curve(&self) -> &Curve {
        &self.curve
    }

    /// The rate at `step` of a group whose base rate is `base_rate`. Step 0 is the first.
    pub fn learning_rate(&self, base_rate: f64, step: usize) -> f64 {
        let mut rate = self.curve.inner().rate(base_rate, step.saturating_sub(self.warmup_steps));
        if let Curve::ReduceLROnPlateau(plateau) = &self.curve {
            rate = plateau.reduced(rate, &self.state);
        }
        // Unlike `max`, this keeps a NaN.
        if rate < base_rate * self.min_factor {
            rate = base_rate * self.min_factor;
        }
        if step < self.warmup_steps {
            rate *= lerp(self.warmup_start_factor, 1.0, step as f64 / self.warmup_steps as f64);
        }
        rate
    }

    /// Tells `ReduceLROnPlateau` the latest metric, such as an epoch's held-out loss. Other curves take no notice.
    pub fn observe(&mut self, metric: f64) {
        if let Curve::ReduceLROnPlateau(plateau) = &self.curve {
            plateau.observe(metric, &mut self.state);
        }
    }

    /// The same schedule, before it observed any metric.
    #[must_use]
    pub fn restarted(&self) -> Self {
        Self { state: PlateauState::default(), ..self.clone() }
    }

    fn checked(self) -> Result<Self> {
        self.check().map_err(|error| error.of(NAME))?;
        Ok(self)
    }
}

impl Default for Schedule {
    fn default() -> Self {
        Self {
            curve: ConstantRateOptions::default().into(),
            warmup_steps: 0,
            warmup_start_factor: 0.0,
            min_factor: 0.0,
            state: PlateauState::default(),
        }
    }
}

impl Setting for Schedule {
    fn read(json: Json) -> Checked<Self> {
        let mut fields = Fields::of_any(json)?;
        let schedule = Self {
            warmup_steps: fields.optional("warmup_steps")?.unwrap_or_default(),
            warmup_start_factor: fields.optional("warmup_start_factor")?.unwrap_or_default(),
            min_factor: fields.optional("min_factor")?.unwrap_or_default(),
            state: fields.optional("state")?.unwrap_or_default(),
            curve: Curve::read(fields.rest())
                .map_err(|error| error.or_fields("warmup_steps, warmup_start_factor, min_factor"))?,
        };
        schedule.check().map(|()| schedule)
    }

    fn write(&self) -> Json {
        fn unless_default<T: Setting + Default + PartialEq>(name: &str, value: &T) -> Option<(String, Json)> {
            (*value != T::default()).then(|| (name.into(), value.write()))
        }
        let fields = [
            unless_default("warmup_steps", &self.warmup_steps),
            unless_default("warmup_start_factor", &self.warmup_start_factor),
            unless_default("min_factor", &self.min_factor),
            unless_default("state", &self.state),
        ];
        self.curve.write().with_fields(fields.into_iter().flatten())
    }

    fn check(&self) -> Checked {
        let Self { warmup_start_factor, min_factor, .. } = *self;
        require!((0.0..=1.0).contains(&warmup_start_factor), warmup_start_factor, "from 0 to 1");
        require!((0.0..=1.0).contains(&min_factor), min_factor, "from 0 to 1");
        self.curve.check()
    }
}

serde_by_setting!(Schedule);
