//! Checks of values on a GPU whose results are read later, so that a step never waits for the device.

use std::cell::Cell;

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::backend::{Kernel, Launch};
use crate::formula::{Map, Real};
use crate::tensor::{Backend, Fresh, elements, visit_value, with_value};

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
    let (result, scope) = with_value(&SCOPE, Some(Scope::default()), steps);
    // A fault came before any error that ended the steps, and may have caused it.
    scope.unwrap_or_default().report_fault()?;
    result
}

/// Whether a check of values on `device` should go to [`Check::defer`].
pub fn is_deferred(device: &Device) -> bool {
    Backend::of(device).is_gpu() && visit_value(&SCOPE, |_| ()).is_some()
}

/// One kind of check, and how to word its failure.
#[derive(Clone, Copy)]
pub struct Check {
    /// The op's name. Together with `limit`, it identifies the check.
    pub op: &'static str,
    /// What the message needs that the host knows, such as the number of classes.
    pub limit: usize,
    /// The message, from the limit and two details.
    pub describe: fn(usize, [f64; 2]) -> String,
}

impl Check {
    /// Takes scalars on one device. If `failed` is positive and nothing has failed before, `details` are recorded for
    /// the message.
    pub fn defer(self, failed: &Tensor, details: [&Tensor; 2]) -> Result<()> {
        match visit_value(&SCOPE, |scope| scope.record(self, failed, details)) {
            Some(result) => result,
            None => bail!("{}: a check can be put off only within `defer_checks`", self.op),
        }
    }
}

thread_local!(static SCOPE: Cell<Option<Scope>> = const { Cell::new(None) });

#[derive(Default)]
struct Scope {
    /// The distinct checks, and how often each was made.
    checks: Vec<(Check, usize)>,
    /// One for each device.
    faults: Vec<FirstFault>,
}

/// The first failed check on one device. Its scalars are updated in place, because on Metal each new long-lived tensor
/// could pin a large buffer of candle's pool.
struct FirstFault {
    /// One more than the check's index, or zero while none has failed.
    check: Tensor,
    call: Tensor,
    details: [Tensor; 2],
}

impl FirstFault {
    fn none(device: &Device) -> Result<Self> {
        let zero = || Fresh::zeros(().into(), DType::F32, device).map(Fresh::into_tensor);
        Ok(Self { check: zero()?, call: zero()?, details: [zero()?, zero()?] })
    }
}

impl Scope {
    fn record(&mut self, check: Check, failed: &Tensor, details: [&Tensor; 2]) -> Result<()> {
        const KERNEL: Kernel = Kernel::map::<KeepFirst, _, _, _>();
        let options = self.count(check).map(|number| number as f64);
        let fault = self.fault_on(failed.device())?;
        let launch = Launch::new(check.op, &KERNEL, failed).options(&options);
        let launch = launch.read(failed)?.read_all(details)?;
        let recorded = [&fault.check, &fault.call, &fault.details[0], &fault.details[1]];
        let [] = recorded.into_iter().try_fold(launch, Launch::update)?.run()?;
        Ok(())
    }

    /// Counts one call of `check`. Returns the check's number and how often its op has been called, both counted from
    /// 1.
    fn count(&mut self, check: Check) -> [usize; 2] {
        let known = self.checks.iter().position(|(known, _)| known.op == check.op && known.limit == check.limit);
        let index = known.unwrap_or(self.checks.len());
        if known.is_none() {
            self.checks.push((check, 0));
        }
        self.checks[index].1 += 1;
        let calls = self.checks.iter().filter(|(known, _)| known.op == check.op).map(|(_, calls)| calls).sum();
        [index + 1, calls]
    }

    fn fault_on(&mut self, device: &Device) -> Result<&FirstFault> {
        let known = self.faults.iter().position(|fault| fault.check.device().same_device(device));
        if known.is_none() {
            self.faults.push(FirstFault::none(device)?);
        }
        Ok(&self.faults[known.unwrap_or(self.faults.len() - 1)])
    }

    fn report_fault(self) -> Result<()> {
        let read = |scalar: &Tensor| Ok::<_, candle_core::Error>(elements::<f64>(scalar)?[0]);
        for FirstFault { check, call, details } in &self.faults {
            if let Some(index) = (read(check)? as usize).checked_sub(1) {
                let (Check { limit, describe, .. }, _) = self.checks[index];
                let message = describe(limit, [read(&details[0])?, read(&details[1])?]);
                bail!("{message}, in its call {} since `defer_checks` began", read(call)?)
            }
        }
        Ok(())
    }
}

struct KeepFirst;

impl Map<7, 4, 2> for KeepFirst {
    #[inline(always)]
    fn apply<R: Real>([failed, first, second, recorded @ ..]: [R; 7], [check, call]: [R; 2]) -> [R; 4] {
        let [recorded_check, recorded_call, recorded_first, recorded_second] = recorded;
        let is_first = failed.greater(0.0) & recorded_check.equals(0.0);
        [
            R::select(is_first, check, recorded_check),
            R::select(is_first, call, recorded_call),
            R::select(is_first, first, recorded_first),
            R::select(is_first, second, recorded_second),
        ]
    }
}
