//! Cross-entropy with a probability for each class as its target.

use candle_core::{Result, Shape, Tensor, bail};

use super::class_loss::{CrossEntropyOptions, along_classes, half_gap};
use super::pointwise::check_pair;
use super::weights::Weights;
use crate::autograd::Term;
use crate::backend::{Kernel, Launch, filled};
use crate::formula::{Real, Row, RowMap, mul_or_zero, pass};
use crate::ops::{LOG_SOFTMAX, add, below_max, fused_op, mask, mul, scale, sum_along};
use crate::tensor::saturating_product;

pub fn soft_cross_entropy(
    name: &'static str,
    logits: &Tensor,
    targets: &Tensor,
    options: &CrossEntropyOptions,
) -> Result<Tensor> {
    const FORWARD: Kernel = Kernel::rows_often_short::<Loss, _, _>();
    static BACKWARD: [Kernel; 2] =
        [Kernel::rows_often_short::<LogitsGradient, _, _>(), Kernel::rows::<TargetsGradient, _, _>()];

    let &CrossEntropyOptions { ref weight, ignore_index, label_smoothing, reduction } = options;
    check_pair(name, logits, targets)?;
    if ignore_index >= 0 {
        bail!("{name}: ignore_index is {ignore_index}, but targets that are probabilities have no index to ignore")
    }
    let dtype = logits.dtype();
    let dim = usize::from(logits.rank() > 1);
    let mut samples = logits.dims().to_vec();
    let class_count = samples.remove(dim);
    let weights = along_classes(&Weights::of_classes(weight, class_count, logits, name)?, logits.rank())?;
    let share = reduction.scale(saturating_product(samples.iter().copied()));
    let options = [1.0 - label_smoothing, label_smoothing / class_count as f64, share];

    let samples = Shape::from(samples);
    let shape = samples.clone();
    let op = fused_op(name, &[logits, targets, &weights], move |inputs| {
        Ok(vec![reduction.composed(&composed(name, inputs, dim, options)?, &shape)?])
    })?;
    let operands = [logits.clone(), targets.clone(), weights];
    let launch = Launch::new(name, &FORWARD, logits).along(dim)?.options(&options).read_all(&operands)?;
    let [losses] = launch.row_results(reduction.result_dtype(dtype)).run()?;

    let backward_kernels = [0, 1].map(|index| op.needs_grad(index).then_some(&BACKWARD[index]));
    op.record(reduction.combine(losses, &samples)?, move |grad| {
        let grad = if grad.rank() == 0 { grad.into_tensor() } else { grad.unsqueeze(dim)? };
        let term = |kernel| -> Result<Term> {
            let launch = Launch::new(name, kernel, &operands[0]).along(dim)?.options(&options);
            let [gradient] = launch.read_all(&operands)?.read(&grad)?.write(dtype).run()?;
            Ok(gradient.into())
        };
        backward_kernels.into_iter().map(|kernel| kernel.map(term).transpose()).collect()
    })
}

/// The samples' losses, from the kernels' operands and options, in ops that can be differentiated again.
fn composed(name: &'static str, operands: &[Tensor], dim: usize, options: [f64; 3]) -> Result<Tensor> {
    let [confidence, on_each, share] = options;
    let (logits, targets, weights) = (&operands[0], &operands[1], &operands[2]);
    let dtype = logits.dtype();
    let smoothed = add(&scale(targets, confidence, dtype)?, &filled(on_each, (), dtype, logits.device())?)?;
    let factors = mask(name, &scale(&smoothed, -share, dtype)?, weights.clone())?;
    sum_along(&mul(&LOG_SOFTMAX.apply(name, logits, dim as isize, 1.0)?, &factors)?, dim)
}

/// The target after smoothing, times its class's weight.
#[inline(always)]
fn target_weight<R: Real>(target: R, weight: R, [confidence, on_each, _]: [R; 3]) -> R {
    target.mul_add(confidence, on_each) * weight
}

struct Loss;

impl RowMap<3, 3> for Loss {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 3>, options @ [.., scale]: [R; 3]) {
        let max = pass!(row.max(|[x, ..]| x));
        let [total, half_gaps, total_weight] = pass!(row.sums(|[x, target, weight]| {
            let share = target_weight(target, weight, options);
            [below_max(x, max).scaled_exp(), half_gap(x, max, share), share]
        }));
        row.finish([(total * R::UNSCALE).ln().mul_add(total_weight * 0.5, half_gaps) * (scale * 2.0)]);
    }
}

struct LogitsGradient;

impl RowMap<4, 3> for LogitsGradient {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 4>, options @ [.., scale]: [R; 3]) {
        let [total_weight] = pass!(row.sums(|[_, target, weight, _]| [target_weight(target, weight, options)]));
        let max = pass!(row.max(|[x, ..]| x));
        let inverse = R::from(1.0) / pass!(row.sum_and_keep(|[x, ..]| below_max(x, max).scaled_exp()));
        pass!(row.write(|[exponential, target, weight, grad]| {
            ([(exponential * inverse * total_weight - target_weight(target, weight, options)) * (grad * scale)], [])
        }));
    }
}

struct TargetsGradient;

impl RowMap<4, 3> for TargetsGradient {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 4>, [confidence, _, scale]: [R; 3]) {
        let max = pass!(row.max(|[x, ..]| x));
        let [total] = pass!(row.sums(|[x, ..]| [below_max(x, max).scaled_exp()]));
        let log_total = (total * R::UNSCALE).ln();
        pass!(row.write(|[x, _, weight, grad]| {
            ([mul_or_zero(log_total - below_max(x, max), weight * confidence * (grad * scale))], [])
        }));
    }
}
