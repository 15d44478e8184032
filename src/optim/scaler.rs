//! Dynamic loss scaling.

use candle_core::{Result, Tensor, bail};

use super::accumulator::Accumulator;
use crate::config::{Checked, Fields, Json, Options, Setting, options, require, serde_by_setting};
use crate::ops;
use crate::tensor::compute_dtype;

const NAME: &str = "GradScaler";
/// The smallest normal f16. If gradients aren't finite even at this scale, scaling is not the cause.
const LEAST_SCALE: f64 = 1.0 / 16384.0;
const LARGEST_SCALE: f64 = f32::MAX as f64;

options! {
    /// The options of a [`GradScaler`].
    GradScalerOptions {
        /// The first scale.
        init_scale: f64 = 65536.0,
        /// What the scale is multiplied by after `growth_interval` steps without an overflow.
        growth_factor: f64 = 2.0,
        /// What it is multiplied by after an overflow.
        backoff_factor: f64 = 0.5,
        /// A number of steps.
        growth_interval: usize = 2000,
        /// Whether to scale at all, so that one loop serves every dtype.
        enabled: bool = true,
    }
    check {
        require!(init_scale > 0.0 && init_scale <= LARGEST_SCALE, init_scale, "more than 0, and finite in f32");
        require!(growth_factor > 1.0, growth_factor, "more than 1");
        require!(backoff_factor > 0.0 && backoff_factor < 1.0, backoff_factor, "between 0 and 1");
        require!(growth_interval > 0, growth_interval, "at least 1");
    }
}

/// PyTorch's `GradScaler`. It keeps f16 gradients from underflowing, by multiplying the loss by as much as they can
/// take.
///
/// ```
/// # use candle_core::{DType, Device, Module, Tensor};
/// # use candle_layers::{Generator, LinearOptions, loss::mse_loss};
/// use candle_layers::optim::{Accumulator, GradScaler, OptimizerConfig, SGDOptions};
///
/// # let model = LinearOptions::new(4, 4).build(DType::F16, &Device::Cpu, &mut Generator::new(0))?;
/// # let x = Tensor::ones((8, 4), DType::F16, &Device::Cpu)?;
/// # let mut optimiser = OptimizerConfig::new(SGDOptions::default()).build(&model)?;
/// let mut scaler = GradScaler::default();
/// let mut gradients = Accumulator::new(&model);
/// gradients.backward(&scaler.scale(&mse_loss(&model.forward(&x)?, &x)?)?)?;
/// if scaler.unscale(&mut gradients)? {
///     gradients.step(&mut optimiser)?;
/// }
/// gradients.zero_grad();
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct GradScaler {
    options: GradScalerOptions,
    scale: f64,
    /// The steps since the scale last changed.
    steps: usize,
}

impl GradScaler {
    /// A scaler at its first scale.
    pub fn new(options: GradScalerOptions) -> Result<Self> {
        let options = options.checked(NAME)?;
        Ok(Self { scale: options.init_scale, steps: 0, options })
    }

    /// The options.
    pub fn options(&self) -> &GradScalerOptions {
        &self.options
    }

    /// What the next loss is multiplied by.
    pub fn current_scale(&self) -> f64 {
        if self.options.enabled { self.scale } else { 1.0 }
    }

    /// `loss` times the scale, in f32 or f64. Run each micro-batch's backward pass from the result.
    pub fn scale(&self, loss: &Tensor) -> Result<Tensor> {
        if !self.options.enabled {
            return Ok(loss.clone());
        }
        ops::scale(loss, self.scale, compute_dtype(loss.dtype()))
    }

    /// Takes the scale out of `gradients` and adapts it. Call it once for each step, before clipping. It waits for a
    /// GPU.
    ///
    /// False means that they overflowed: skip the step. An overflow at a scale of 2⁻¹⁴ or less is an error.
    #[must_use = "a step whose gradients overflowed must be skipped"]
    pub fn unscale(&mut self, gradients: &mut Accumulator) -> Result<bool> {
        let GradScalerOptions { growth_factor, backoff_factor, growth_interval, enabled, .. } = self.options;
        if !enabled {
            return Ok(true);
        }
        if let Some(name) = gradients.find_overflow()? {
            if self.scale <= LEAST_SCALE {
                bail!("{NAME}: the gradient of {name} holds NaN or infinity even at a scale of {:e}", self.scale)
            }
            self.scale *= backoff_factor;
            self.steps = 0;
            return Ok(false);
        }
        gradients.scale(self.scale.recip())?;
        self.steps = self.steps.saturating_add(1);
        if self.steps >= growth_interval {
            self.steps = 0;
            if self.scale * growth_factor <= LARGEST_SCALE {
                self.scale *= growth_factor;
            }
        }
        Ok(true)
    }
}

impl Default for GradScaler {
    fn default() -> Self {
        Self::new(GradScalerOptions::default()).expect("the defaults are valid")
    }
}

/// The options' fields, and beside them the state.
impl Setting for GradScaler {
    fn read(json: Json) -> Checked<Self> {
        let mut fields = Fields::of_any(json)?;
        let scale = fields.optional("scale")?;
        let steps = fields.optional("steps")?.unwrap_or(0);
        let options = GradScalerOptions::read(fields.rest())?;
        let scale: f64 = scale.unwrap_or(options.init_scale);
        require!(scale > 0.0 && scale <= LARGEST_SCALE, scale, "more than 0, and finite in f32");
        Ok(Self { options, scale, steps })
    }

    fn write(&self) -> Json {
        self.options.write().with_fields([("scale".into(), self.scale.write()), ("steps".into(), self.steps.write())])
    }
}

serde_by_setting!(GradScaler);
