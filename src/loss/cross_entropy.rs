//! The loss of a choice among classes.

use candle_core::{DType, Device, Result, Tensor, bail};

use super::reduction::Reduction;
use crate::autograd::Op;
use crate::backend::{Kernel, Launch};
use crate::config::{Options, options, require};
use crate::formula::{Real, Row, RowMap, pass};
use crate::ops::below_max;
use crate::tensor::transfer;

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
/// lacks the `C`. An index out of range is an error; finding one takes a copy of the targets to the host.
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
    let counted = count_targets(targets, class_count, ignore_index)?;
    let options = [label_smoothing, reduction.scale(counted), ignore_index as f64];

    let op = Op::new(NAME, &[logits]);
    let x = op.keep(logits);
    let wanted = transfer(&op.keep(targets), x.device())?.unsqueeze(dim)?;
    let spread = Vec::from_iter((dim..x.rank()).map(|axis| if axis == dim { class_count } else { 1 }));
    let classes = Tensor::from_iter((0..class_count).map(|class| class as f32), &Device::Cpu)?.reshape(spread)?;
    let classes = transfer(&classes, x.device())?;

    let launch = Launch::new(NAME, &FORWARD, &x).along(dim)?.options(&options);
    let [losses] =
        launch.read(&x)?.read(&classes)?.read(&wanted)?.row_results(reduction.term_dtype(x.dtype())).run()?;
    op.record(reduction.combine(losses, targets.shape(), x.dtype())?, move |grad| {
        let grad = if grad.rank() == 0 { grad.into_tensor() } else { grad.unsqueeze(dim)? };
        let launch = Launch::new(NAME, &BACKWARD, &x).along(dim)?.options(&options);
        let [gradient] = launch.read(&x)?.read(&classes)?.read(&wanted)?.read(&grad)?.write(x.dtype()).run()?;
        Ok(vec![Some(gradient.into())])
    })
}

/// How many targets are not ignored, if all of those are in range.
fn count_targets(targets: &Tensor, class_count: usize, ignore_index: i64) -> Result<usize> {
    const MAX_CLASSES: usize = 1 << f32::MANTISSA_DIGITS;
    if !targets.dtype().is_int() {
        bail!("cross_entropy: the targets must be integer class indices, but have dtype {}", targets.dtype().as_str())
    }
    if class_count > MAX_CLASSES {
        bail!("cross_entropy: {class_count} classes are more than the limit of {MAX_CLASSES}")
    }
    let indices = transfer(targets, &Device::Cpu)?.to_dtype(DType::I64)?.flatten_all()?.to_vec1::<i64>()?;
    let is_wrong = |&index: &i64| index != ignore_index && !(0..class_count as i64).contains(&index);
    if let Some(position) = indices.iter().position(is_wrong) {
        bail!(
            "cross_entropy: target {} (at position {position}) is out of range for {class_count} classes",
            indices[position]
        )
    }
    Ok(indices.iter().filter(|&&index| index != ignore_index).count())
}

/// An index too large to be exact in the kernel is out of range, and so must be the ignored one.
#[inline(always)]
fn is_ignored<R: Real>(target: R, ignore_index: R, class_count: R) -> R::Mask {
    target.equals(ignore_index) | target.less(0.0) | target.greater_eq(class_count)
}

struct Forward;

impl RowMap<3, 3> for Forward {
    const INTEGER_INPUTS: &[usize] = &[2];

    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 3>, [smoothing, scale, ignore_index]: [R; 3]) {
        let class_count = row.length();
        let max = pass!(row.max(|[x, ..]| x));
        let on_each = smoothing / class_count;
        let on_target = R::from(1.0) - smoothing + on_each;
        // Gaps are halved, because that between two finite logits can overflow.
        let [total, half_gap, ignored] = pass!(row.sums(|[x, class, target]| {
            let share = R::select(class.equals(target), on_target, on_each);
            let half_gap = R::select(share.equals(0.0), 0.0, below_max(x * 0.5, max * 0.5) * -share);
            let ignored = R::select(is_ignored(target, ignore_index, class_count), 1.0, 0.0);
            [below_max(x, max).scaled_exp(), half_gap, ignored]
        }));
        let half_loss = (total * R::UNSCALE).ln().mul_add(0.5, half_gap);
        row.finish(R::select(ignored.greater(0.0), 0.0, half_loss * (scale * 2.0)));
    }
}

struct Backward;

impl RowMap<4, 3> for Backward {
    const INTEGER_INPUTS: &[usize] = &[2];

    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 4>, [smoothing, scale, ignore_index]: [R; 3]) {
        let class_count = row.length();
        let max = pass!(row.max(|[x, ..]| x));
        let inverse = R::from(1.0) / pass!(row.sum_and_keep(|[x, ..]| below_max(x, max).scaled_exp()));
        let on_each = smoothing / class_count;
        let on_target = R::from(1.0) - smoothing + on_each;
        pass!(row.write(|[weight, class, target, grad]| {
            let share = R::select(class.equals(target), on_target, on_each);
            let gradient = (weight * inverse - share) * (grad * scale);
            ([R::select(is_ignored(target, ignore_index, class_count), 0.0, gradient)], [])
        }));
    }
}
