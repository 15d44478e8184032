//! Losses. Each is a mean, in the dtype of its input.

use candle_core::{Result, Tensor, bail};

use crate::loss::{self, CrossEntropyOptions, HuberOptions, NLLOptions, Reduction};
use crate::ops::{div, padding_id, to_dtype};

/// The mean of `−inp[target]`, for log-probabilities `(batch, classes)`. As in candle, a target of `u32::MAX` adds 0.
pub fn nll(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    over_batch("nll", inp, target, |ignored| {
        loss::nll_loss_with(inp, target, NLLOptions::default().ignore_index(ignored).reduction(Reduction::Sum))
    })
}

/// [`nll`] of the log-softmax of `inp`.
pub fn cross_entropy(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    over_batch("cross_entropy", inp, target, |ignored| {
        let options = CrossEntropyOptions::default().ignore_index(ignored).reduction(Reduction::Sum);
        loss::cross_entropy_with(inp, target, options)
    })
}

/// `sum` takes the target to ignore.
fn over_batch(name: &str, inp: &Tensor, target: &Tensor, sum: impl FnOnce(i64) -> Result<Tensor>) -> Result<Tensor> {
    let (&[batch, _], [_]) = (inp.dims(), target.dims()) else {
        bail!("{name}: the input {:?} must be (batch, classes), and the target {:?} (batch)", inp.dims(), target.dims())
    };
    to_dtype(&div(&sum(padding_id(target.dtype()))?, batch as f64)?, inp.dtype())
}

/// The mean of `(inp − target)²`.
pub fn mse(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    to_dtype(&loss::mse_loss(inp, target)?, inp.dtype())
}

/// The mean of `−target · ln σ(inp) − (1 − target) · ln(1 − σ(inp))`, which is finite at any logit.
pub fn binary_cross_entropy_with_logit(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    to_dtype(&loss::binary_cross_entropy_with_logits(inp, target)?, inp.dtype())
}

/// The mean of `d² / 2` where `|d| ≤ delta`, and of `delta · (|d| − delta / 2)` elsewhere, for `d = inp − target`.
pub fn huber(inp: &Tensor, target: &Tensor, delta: f64) -> Result<Tensor> {
    to_dtype(&loss::huber_loss_with(inp, target, HuberOptions::default().delta(delta))?, inp.dtype())
}
