//! The loss of a choice among classes.

use candle_core::{Result, Tensor, bail};

use super::class_loss::{CrossEntropyOptions, LogitsGradient, Loss, Targets};
use crate::autograd::Op;
use crate::backend::{Kernel, Launch, mul};
use crate::config::Options;
use crate::ops::Wording;

const NAME: &str = "cross_entropy";

struct Classes;

impl Wording for Classes {
    const OP: &'static str = NAME;
    const INDEX: &'static str = "target";
    const CHOICES: &'static str = "classes";
}

/// The mean of `−log_softmax(logits)[target]`. See [`cross_entropy_with`].
pub fn cross_entropy(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    cross_entropy_with(logits, targets, CrossEntropyOptions::default())
}

/// Cross-entropy between logits of shape `(C)`, `(N, C)` or `(N, C, ...)` and integer class indices, whose shape
/// lacks the `C`. An index out of range is an error. Targets on a GPU are copied to the host to find one, except
/// within [`defer_checks`](crate::defer_checks).
pub fn cross_entropy_with(logits: &Tensor, targets: &Tensor, options: CrossEntropyOptions) -> Result<Tensor> {
    const FORWARD: Kernel = Kernel::rows::<Loss, _, _>();
    const BACKWARD: Kernel = Kernel::rows::<LogitsGradient, _, _>();

    let options = options.checked(NAME)?;
    let dim = usize::from(logits.rank() > 1);
    let other_dims = logits.dims().iter().enumerate().filter(|&(axis, _)| axis != dim).map(|(_, size)| size);
    if logits.rank() == 0 || !other_dims.eq(targets.dims()) {
        bail!("{NAME}: targets of shape {:?} don't fit logits of shape {:?}", targets.dims(), logits.dims())
    }
    let dtype = logits.dtype();
    let targets = Targets::new::<Classes>(targets, logits.dims()[dim], options, dtype, logits.device())?;

    let op = Op::new(NAME, &[logits]);
    let x = op.keep(logits);
    let wanted = targets.classes.unsqueeze(dim)?;
    let launch = Launch::new(NAME, &FORWARD, &x).along(dim)?.options(&targets.options);
    let [losses] = launch.read(&x)?.read(&wanted)?.row_results(targets.reduction.term_dtype(dtype)).run()?;

    op.record(targets.combine(losses, dtype)?, move |grad| {
        let grad = match &targets.correction {
            Some(factor) => mul(&grad, factor, factor.dtype())?.into_tensor(),
            None if grad.rank() == 0 => grad.into_tensor(),
            None => grad.unsqueeze(dim)?,
        };
        let launch = Launch::new(NAME, &BACKWARD, &x).along(dim)?.options(&targets.options);
        let [gradient] = launch.read(&x)?.read(&wanted)?.read(&grad)?.write(dtype).run()?;
        Ok(vec![Some(gradient.into())])
    })
}
