//! The loss of a choice among classes.

use candle_core::{DType, Device, Result, Tensor, bail};

use super::reduction::Reduction;
use crate::autograd::record;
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
    const FORWARD: Kernel = Kernel::rows::<CrossEntropy, 3, 2>();
    const BACKWARD: Kernel = Kernel::rows::<CrossEntropy, 4, 2>();

    let CrossEntropyOptions { ignore_index, label_smoothing, reduction } = options.checked(NAME)?;
    let dim = usize::from(logits.rank() > 1);
    let other_dims = logits.dims().iter().enumerate().filter(|&(axis, _)| axis != dim).map(|(_, size)| size);
    if logits.rank() == 0 || !other_dims.eq(targets.dims()) {
        bail!("{NAME}: targets of shape {:?} don't fit logits of shape {:?}", targets.dims(), logits.dims())
    }
    let (class_count, dtype) = (logits.dims()[dim], logits.dtype());
    let (wanted, counted) = read_targets(targets, class_count, ignore_index)?;

    // The kernels take only floats, so classes travel as numbers.
    let upload =
        |values: Vec<f32>, shape: &[usize]| transfer(&Tensor::from_vec(values, shape, &Device::Cpu)?, logits.device());
    let wanted = upload(wanted, targets.dims())?.unsqueeze(dim)?;
    let spread = Vec::from_iter((dim..logits.rank()).map(|axis| if axis == dim { class_count } else { 1 }));
    let classes = upload((0..class_count).map(|class| class as f32).collect(), &spread)?;
    let (x, options) = (logits.detach(), [label_smoothing, reduction.scale(counted)]);

    let launch =
        Launch::new(NAME, &FORWARD, &x).along(dim)?.options(&options).read(&x)?.read(&classes)?.read(&wanted)?;
    let [losses] = launch.row_results(reduction.term_dtype(dtype)).run()?;
    record(NAME, &[logits], reduction.combine(losses, targets.shape(), dtype)?, move |_, grad| {
        let grad = if grad.rank() == 0 { grad.clone() } else { grad.unsqueeze(dim)? };
        let launch = Launch::new(NAME, &BACKWARD, &x).along(dim)?.options(&options).read(&x)?.read(&classes)?;
        let [gradient] = launch.read(&wanted)?.read(&grad)?.write(dtype).run()?;
        Ok(vec![Some(gradient.into_tensor())])
    })
}

/// Each target's class, or −1 if it is ignored, and how many are not.
fn read_targets(targets: &Tensor, class_count: usize, ignore_index: i64) -> Result<(Vec<f32>, usize)> {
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
    let classes = indices.iter().map(|&index| if index == ignore_index { -1.0 } else { index as f32 }).collect();
    Ok((classes, indices.iter().filter(|&&index| index != ignore_index).count()))
}

struct CrossEntropy;

impl RowMap<3, 2> for CrossEntropy {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 3>, [smoothing, scale]: [R; 2]) {
        let max = pass!(row.max(|[x, ..]| x));
        let (on_target, on_each) = (R::from(1.0) - smoothing, smoothing / row.length());
        // Gaps are halved, because that between two finite logits can overflow.
        let [total, half_gap, targets] = pass!(row.sums(|[x, class, target]| {
            let share = R::select(class.equals(target), on_target + on_each, on_each);
            let half_gap = R::select(share.equals(0.0), 0.0, below_max(x * 0.5, max * 0.5) * -share);
            [below_max(x, max).scaled_exp(), half_gap, target]
        }));
        let half_loss = (total * R::UNSCALE).ln().mul_add(0.5, half_gap);
        row.finish(R::select(targets.less(0.0), 0.0, half_loss * (scale * 2.0)));
    }
}

impl RowMap<4, 2> for CrossEntropy {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 4>, [smoothing, scale]: [R; 2]) {
        let max = pass!(row.max(|[x, ..]| x));
        let inverse = R::from(1.0) / pass!(row.sum_and_keep(|[x, ..]| below_max(x, max).scaled_exp()));
        let (on_target, on_each) = (R::from(1.0) - smoothing, smoothing / row.length());
        pass!(row.write(|[weight, class, target, grad]| {
            let share = R::select(class.equals(target), on_target + on_each, on_each);
            ([R::select(target.less(0.0), 0.0, (weight * inverse - share) * (grad * scale))], [])
        }));
    }
}
