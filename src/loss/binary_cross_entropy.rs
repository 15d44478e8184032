//! The loss of independent yes-or-no answers.

use candle_core::{Result, Tensor, bail};

use super::reduction::Reduction;
use crate::autograd::{Op, Term};
use crate::backend::{Kernel, Launch};
use crate::config::options;
use crate::formula::{Map, Real, mul_or_zero};
use crate::ops::PairGradients;
use crate::tensor::check_same_dtype;

options! {
    /// The options of [`binary_cross_entropy_with_logits_with`].
    BCEWithLogitsOptions {
        /// How the elements' losses are combined.
        reduction: Reduction = Reduction::Mean,
    }
}

/// The mean of `−t·ln σ(x) − (1 − t)·ln σ(−x)`, for logits `x` and targets `t` of the same shape and dtype.
pub fn binary_cross_entropy_with_logits(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    binary_cross_entropy_with_logits_with(logits, targets, BCEWithLogitsOptions::default())
}

/// [`binary_cross_entropy_with_logits`], with options.
pub fn binary_cross_entropy_with_logits_with(
    logits: &Tensor,
    targets: &Tensor,
    options: BCEWithLogitsOptions,
) -> Result<Tensor> {
    const NAME: &str = "binary_cross_entropy_with_logits";
    const FORWARD: Kernel = Kernel::map::<Forward, _, _, _>();
    static BACKWARD: PairGradients = PairGradients::of::<Backward, 1>();

    if logits.shape() != targets.shape() {
        bail!("{NAME}: targets of shape {:?} don't fit logits of shape {:?}", targets.dims(), logits.dims())
    }
    check_same_dtype(NAME, ("input", logits), ("target", targets))?;
    let op = Op::new(NAME, &[logits, targets]);
    let logits = op.keep(logits);
    let targets = op.keep(targets);
    let dtype = logits.dtype();
    let reduction = options.reduction;
    let options = [reduction.scale(logits.elem_count())];
    let launch = Launch::new(NAME, &FORWARD, &logits).options(&options).read(&logits)?.read(&targets)?;
    let [losses] = launch.write(reduction.term_dtype(dtype)).run()?;

    let wanted = [0, 1].map(|input| op.wants(input).then_some(dtype));
    op.record(reduction.combine(losses, logits.shape(), dtype)?, move |grad| {
        let gradients = BACKWARD.run(NAME, [&logits, &targets, &grad], &options, wanted)?;
        Ok(gradients.map(|gradient| gradient.map(Term::from)).into())
    })
}

struct Forward;

impl Map<2, 1, 1> for Forward {
    #[inline(always)]
    fn apply<R: Real>([x, target]: [R; 2], [scale]: [R; 1]) -> [R; 1] {
        let wrong_side = R::select(x.less(0.0), target, R::from(1.0) - target);
        [(mul_or_zero(x.abs(), wrong_side) + x.neg_abs().softplus()) * scale]
    }
}

struct Backward;

impl Map<3, 2, 1> for Backward {
    #[inline(always)]
    fn apply<R: Real>([x, target, grad]: [R; 3], [scale]: [R; 1]) -> [R; 2] {
        // σ(x) − t, from the tail of the sigmoid, so that a confident and right answer keeps its small gradient.
        let tail = x.neg_abs().sigmoid();
        [
            R::select(x.less(0.0), tail - target, R::from(1.0) - target - tail) * (grad * scale),
            mul_or_zero(-x, grad * scale),
        ]
    }
}
