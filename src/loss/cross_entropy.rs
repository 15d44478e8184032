//! The loss of a choice among classes.

use candle_core::{Result, Tensor, bail};

use super::reduction::Reduction;
use super::targets::{Counted, Targets, is_ignored};
use crate::autograd::Op;
use crate::backend::{Kernel, Launch, mul};
use crate::config::{Options, options, require};
use crate::formula::{Real, Row, RowMap, pass};
use crate::ops::below_max;
use crate::tensor::{compute_dtype, transfer};

options! {
    /// The options of [`cross_entropy_with`].
    CrossEntropyOptions {
        /// A target that adds nothing to the loss, its gradient or the count of samples.
        ignore_index: i64 = -100,
        /// The share of each target that is spread evenly over all classes.
        label_smoothing: f64 = 0.0,
        /// How the samples' losses are combined.
        reduction: Reduction = Reduction::Mean,
    }
    check { require!((0.0..=1.0).contains(&label_smoothing), label_smoothing, "from 0 to 1"); }
}

/// The mean of `−log_softmax(logits)[target]`. See [`cross_entropy_with`].
pub fn cross_entropy(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    cross_entropy_with(logits, targets, CrossEntropyOptions::default())
}

/// Cross-entropy between logits of shape `(C)`, `(N, C)` or `(N, C, ...)` and integer class indices, whose shape
/// lacks the `C`. An index out of range is an error. Targets on a GPU are copied to the host to find one, except
/// within [`defer_checks`](crate::defer_checks).
pub fn cross_entropy_with(logits: &Tensor, targets: &Tensor, options: CrossEntropyOptions) -> Result<Tensor> {
    const NAME: &str = "cross_entropy";
    const FORWARD: Kernel = Kernel::rows::<Forward, _, _>();
    const BACKWARD: Kernel = Kernel::rows::<Backward, _, _>();

    let CrossEntropyOptions { ignore_index, label_smoothing, reduction } = options.checked(NAME)?;
    let dim = usize::from(logits.rank() > 1);
    let other_dims = logits.dims().iter().enumerate().filter(|&(axis, _)| axis != dim).map(|(_, size)| size);
    if logits.rank() == 0 || !other_dims.eq(targets.dims()) {
        bail!("{NAME}: targets of shape {:?} don't fit logits of shape {:?}", targets.dims(), logits.dims())
    }
    let class_count = logits.dims()[dim];
    let dtype = logits.dtype();
    let wide = compute_dtype(dtype);
    // Where only the device knows the count, the kernels take the mean over all targets, and that is then corrected.
    let (counted, correction) = match (Targets { indices: targets, class_count, ignore_index }).check_and_count(wide)? {
        Counted::OnHost(counted) => (counted, None),
        Counted::OnDevice { .. } if reduction != Reduction::Mean => (targets.elem_count(), None),
        Counted::OnDevice { all_over_counted } => {
            (targets.elem_count(), Some(transfer(&all_over_counted, logits.device())?))
        }
    };
    let options = [label_smoothing, reduction.scale(counted), ignore_index as f64];

    let op = Op::new(NAME, &[logits]);
    let x = op.keep(logits);
    let wanted = transfer(&op.keep(targets), x.device())?.unsqueeze(dim)?;
    let launch = Launch::new(NAME, &FORWARD, &x).along(dim)?.options(&options);
    let [losses] = launch.read(&x)?.read(&wanted)?.row_results(reduction.term_dtype(dtype)).run()?;
    let loss = match &correction {
        Some(factor) => mul(&reduction.combine(losses, targets.shape(), wide)?.into_tensor(), factor, dtype)?,
        None => reduction.combine(losses, targets.shape(), dtype)?,
    };

    op.record(loss, move |grad| {
        let grad = match &correction {
            Some(factor) => mul(&grad, factor, wide)?.into_tensor(),
            None if grad.rank() == 0 => grad.into_tensor(),
            None => grad.unsqueeze(dim)?,
        };
        let launch = Launch::new(NAME, &BACKWARD, &x).along(dim)?.options(&options);
        let [gradient] = launch.read(&x)?.read(&wanted)?.read(&grad)?.write(dtype).run()?;
        Ok(vec![Some(gradient.into())])
    })
}

struct Forward;

impl RowMap<3, 3> for Forward {
    const INTEGER_INPUTS: &[usize] = &[1];
    const NUMBERS_COLUMNS: bool = true;

    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 3>, [smoothing, scale, ignore_index]: [R; 3]) {
        let class_count = row.length();
        let max = pass!(row.max(|[x, ..]| x));
        let on_each = smoothing / class_count;
        let on_target = R::from(1.0) - smoothing + on_each;
        // Gaps are halved, because that between two finite logits can overflow.
        let [total, half_gap, ignored] = pass!(row.sums(|[x, target, class]| {
            let share = R::select(class.equals(target), on_target, on_each);
            let half_gap = R::select(share.equals(0.0), 0.0, below_max(x * 0.5, max * 0.5) * -share);
            let ignored = R::select(is_ignored(target, ignore_index, class_count), 1.0, 0.0);
            [below_max(x, max).scaled_exp(), half_gap, ignored]
        }));
        let half_loss = (total * R::UNSCALE).ln().mul_add(0.5, half_gap);
        row.finish([R::select(ignored.greater(0.0), 0.0, half_loss * (scale * 2.0))]);
    }
}

struct Backward;

impl RowMap<4, 3> for Backward {
    const INTEGER_INPUTS: &[usize] = &[1];
    const NUMBERS_COLUMNS: bool = true;

    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 4>, [smoothing, scale, ignore_index]: [R; 3]) {
        let class_count = row.length();
        let max = pass!(row.max(|[x, ..]| x));
        let inverse = R::from(1.0) / pass!(row.sum_and_keep(|[x, ..]| below_max(x, max).scaled_exp()));
        let on_each = smoothing / class_count;
        let on_target = R::from(1.0) - smoothing + on_each;
        pass!(row.write(|[weight, target, grad, class]| {
            let share = R::select(class.equals(target), on_target, on_each);
            let gradient = (weight * inverse - share) * (grad * scale);
            ([R::select(is_ignored(target, ignore_index, class_count), 0.0, gradient)], [])
        }));
    }
}
