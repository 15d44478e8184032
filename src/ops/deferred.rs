//! Checks of values on a GPU whose results are read later, so that a step never waits for the device.

use std::cell::Cell;

use candle_core::{Device, Result, Tensor, bail};

use super::faults::{Check, Faults};
use super::step_checks::StepChecks;
use crate::tensor::{Backend, check_float, elements, visit_value, with_value};

const SINCE_DEFERRING: &str = "`defer_checks` began";

thread_local!(static DEFERRED: Cell<Option<Faults>> = const { Cell::new(None) });

/// Runs `steps` without waiting for a GPU to check values there. The first fault is the error when `steps` returns,
/// which takes one readback. On the CPU nothing is put off.
///
/// Until then a fault does no harm, and the steps go on:
///
/// | Fault | Meanwhile |
/// |---|---|
/// | a target of [`cross_entropy`](crate::loss::cross_entropy) or [`nll_loss`](crate::loss::nll_loss) is out of range | it counts as ignored |
/// | an id of an [`Embedding`](crate::Embedding), of [`gather`](crate::functional::gather) or of its kin is out of range | it reads zeros and writes nothing, and has no gradient |
/// | the norm in [`clip_norm_on_device`](crate::optim::Accumulator::clip_norm_on_device) isn't finite | all gradients are zero |
/// | a gradient in one of this crate's optimisers isn't finite | those elements' weights stay, and the others step. Muon, which mixes the elements, takes their running means instead |
/// | a value in [`binary_cross_entropy`](crate::loss::binary_cross_entropy) is outside 0 to 1 | it has no loss and no gradient |
/// | a variance in [`gaussian_nll_loss`](crate::loss::gaussian_nll_loss) is negative | it counts as `eps` |
///
/// More than 2²⁴ ids, or ids into more places, are still checked at once.
///
/// It holds for the calling thread. On Metal, candle keeps every upload until the next wait, so steps that upload their
/// batches should end the scope every few dozen steps.
///
/// ```
/// # use candle_core::{DType, Device, Module, Tensor};
/// # use candle_layers::optim::{AdamW, Optimizer};
/// # use candle_layers::{Generator, Layer, LinearOptions, defer_checks, loss::cross_entropy};
/// # let model = LinearOptions::new(4, 2).build(DType::F32, &Device::Cpu, &mut Generator::new(0))?;
/// # let batches = [(Tensor::ones((1, 4), DType::F32, &Device::Cpu)?, Tensor::new(&[1u32], &Device::Cpu)?)];
/// # let mut optimiser = AdamW::new_lr(model.trainable_variables(), 1e-3)?;
/// defer_checks(|| {
///     for (x, classes) in &batches {
///         optimiser.backward_step(&cross_entropy(&model.forward(x)?, classes)?)?;
///     }
///     Ok(())
/// })?;
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn defer_checks<T>(steps: impl FnOnce() -> Result<T>) -> Result<T> {
    // No step within will read those that wait for one.
    let pending = StepChecks::of_this_thread().map(|checks| checks.take()).unwrap_or_default();
    let (result, faults) = with_value(&DEFERRED, Some(pending), steps);
    // A fault came before any error that ended the steps, and may have caused it.
    faults.unwrap_or_default().read(&[], SINCE_DEFERRING)?;
    result
}

/// The values of some floats of one element, such as a loss and a norm. From a GPU they take one readback in all.
///
/// That reads the checks which have been put off too, and the first fault is the error. So a step that calls this last
/// within [`defer_checks`] waits only once.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # let [loss, norm] = [Tensor::new(2.5f32, &Device::Cpu)?, Tensor::new(0.5f32, &Device::Cpu)?];
/// let [loss, norm] = candle_layers::read_scalars([&loss, &norm])?;
/// assert_eq!([loss, norm], [2.5, 0.5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn read_scalars<const N: usize>(scalars: [&Tensor; N]) -> Result<[f64; N]> {
    for scalar in scalars {
        check_float("read_scalars", scalar.dtype())?;
        if scalar.elem_count() != 1 {
            bail!("read_scalars: a tensor must have one element, but has shape {:?}", scalar.dims())
        }
    }
    let values = match visit_value(&DEFERRED, |faults| faults.read(&scalars, SINCE_DEFERRING)) {
        Some(values) => values?,
        None => StepChecks::of_this_thread().unwrap_or_default().read(&scalars)?,
    };
    Ok(std::array::from_fn(|index| values[index]))
}

/// Whether a check of values on `device` should go to [`Check::defer`].
pub fn is_deferred(device: &Device) -> bool {
    Backend::of(device).is_gpu() && visit_value(&DEFERRED, |_| ()).is_some()
}

impl Check {
    /// Fails if the scalar `count` is positive, now or when `defer_checks` ends. It is the message's detail.
    pub fn refuse_any(self, count: &Tensor) -> Result<()> {
        if is_deferred(count.device()) {
            return self.defer(count, [count; 2]);
        }
        let count = elements::<f64>(count)?[0];
        if count > 0.0 {
            bail!("{}", (self.describe)(self.limit, [count; 2]))
        }
        Ok(())
    }

    /// See [`Faults::record`].
    pub fn defer(self, failed: &Tensor, details: [&Tensor; 2]) -> Result<()> {
        match visit_value(&DEFERRED, |faults| faults.record(self, failed, details)) {
            Some(result) => result,
            None => bail!("{}: a check can be put off only within `defer_checks`", self.op),
        }
    }
}
