//! Connectionist temporal classification.

use candle_core::{DType, Device, Result, Tensor, WithDType, bail};

use super::criterion::{AnyCriterion, named};
use super::reduction::Reduction;
use crate::config::{Options, options};
use crate::ops::{
    Lattice, PadMode, div, expand, gather, is_equal, masked_fill, neg, pad, reshape, unsqueeze, where_cond, widen,
};
use crate::tensor::{check_size, collected, convert, elements, upload};

const NAME: &str = "ctc_loss";

options! {
    /// The options of [`ctc_loss_with`].
    CTCOptions {
        /// The class that stands for no label.
        blank: usize = 0,
        /// How the samples' losses are combined. For the mean, each is first divided by its target's length.
        reduction: Reduction = Reduction::Mean,
        /// Whether a sample that is too short for its target has no loss, and not an infinite one.
        zero_infinity: bool = false,
    }
    check { reduction.check_plain()?; }
}

/// The negative logarithm of the probability of each target, summed over all ways to align it with its input.
///
/// `log_probs` is `(steps, batch, classes)`, usually from `log_softmax`, or `(steps, classes)` for one sample. `targets`
/// holds labels other than the blank, class 0: a padded row for each sample, or all in one vector. The host reads them,
/// so leave them on the CPU. Whatever lies past a length is ignored.
pub fn ctc_loss(
    log_probs: &Tensor,
    targets: &Tensor,
    input_lengths: &[usize],
    target_lengths: &[usize],
) -> Result<Tensor> {
    ctc_loss_with(log_probs, targets, input_lengths, target_lengths, CTCOptions::default())
}

/// [`ctc_loss`], with options.
pub fn ctc_loss_with(
    log_probs: &Tensor,
    targets: &Tensor,
    input_lengths: &[usize],
    target_lengths: &[usize],
    options: CTCOptions,
) -> Result<Tensor> {
    let CTCOptions { blank, reduction, zero_infinity } = options.checked(NAME)?;
    let batched = with_checked_batch(log_probs, [input_lengths, target_lengths], blank)?;
    let labels = labels_of(targets, target_lengths, batched.dim(2)?, blank)?;
    let mut losses = neg(&log_likelihoods(&batched, input_lengths, &labels, blank as i64)?)?;
    if zero_infinity {
        losses = masked_fill(&losses, &is_equal(&losses, f64::INFINITY)?, 0.0)?;
    }
    if reduction == Reduction::Mean {
        let lengths = table([labels.len(), 1], |sample, _| labels[sample].len().max(1) as f64, &losses)?;
        losses = div(&losses, reshape(&lengths, labels.len())?)?;
    }
    reduction.apply(&reshape(&losses, &log_probs.dims()[1..log_probs.rank() - 1])?, log_probs.dtype())
}

/// `log_probs` in f32 or f64, with a batch.
fn with_checked_batch(log_probs: &Tensor, lengths: [&[usize]; 2], blank: usize) -> Result<Tensor> {
    let shape = log_probs.dims();
    let batched = match shape {
        [_, _, _] => widen(NAME, log_probs)?,
        [_, _] => unsqueeze(&widen(NAME, log_probs)?, 1)?,
        _ => bail!("{NAME}: log_probs must be (steps, batch, classes) or (steps, classes), but is {shape:?}"),
    };
    let (steps, batch, classes) = batched.dims3()?;
    for (lengths, role) in lengths.iter().zip(["input_lengths", "target_lengths"]) {
        if lengths.len() != batch {
            bail!(
                "{NAME}: log_probs {shape:?} has a batch of {batch} after its steps, but there are {} {role}",
                lengths.len()
            )
        }
    }
    if let Some(length) = lengths[0].iter().find(|&&length| length > steps) {
        bail!("{NAME}: an input's length is {length}, but log_probs {shape:?} has {steps} steps")
    }
    if blank >= classes {
        bail!("{NAME}: blank is {blank}, but there are {classes} classes")
    }
    Ok(batched)
}

/// Each sample's target.
fn labels_of(targets: &Tensor, lengths: &[usize], classes: usize, blank: usize) -> Result<Vec<Vec<i64>>> {
    let all = integers("targets", targets)?;
    let total = lengths.iter().fold(0, |total: usize, &length| total.saturating_add(length));
    let row_length = match *targets.dims() {
        [rows, width] if rows == lengths.len() && lengths.iter().all(|&length| length <= width) => Some(width),
        [count] if count == total || (lengths.len() == 1 && count > total) => None,
        _ => bail!(
            "{NAME}: targets of shape {:?} hold neither a row for each of {} target_lengths, nor their sum of {total}",
            targets.dims(),
            lengths.len()
        ),
    };
    let mut labels = Vec::new();
    let mut start = 0;
    for (sample, &length) in lengths.iter().enumerate() {
        let own = &all[start..start + length];
        if let Some(label) = own.iter().find(|&&label| label == blank as i64 || !(0..classes as i64).contains(&label)) {
            bail!(
                "{NAME}: target {sample} has the label {label}, which must be one of {classes} classes, and not the blank ({blank})"
            )
        }
        labels.push(own.to_vec());
        start += row_length.unwrap_or(length);
    }
    Ok(labels)
}

/// A sample's states are its labels, with a blank before, between and after them.
fn log_likelihoods(log_probs: &Tensor, input_lengths: &[usize], labels: &[Vec<i64>], blank: i64) -> Result<Tensor> {
    let (steps, batch, _) = log_probs.dims3()?;
    let states = 2 * labels.iter().map(Vec::len).max().unwrap_or(0) + 1;
    let class_of = |sample: usize, state: usize| match labels[sample].get(state / 2) {
        Some(&label) if state % 2 == 1 => label,
        _ => blank,
    };
    let where_only = |is_so: &dyn Fn(usize, usize) -> bool| {
        table([batch, states], |sample, state| if is_so(sample, state) { 0.0 } else { f64::NEG_INFINITY }, log_probs)
    };
    let lattice = Lattice {
        starts: where_only(&|_, state| state == 0)?,
        ends: where_only(&|sample, state| state == 2 * labels[sample].len())?,
        skips: where_only(&|sample, state| state >= 2 && class_of(sample, state) != class_of(sample, state - 2))?,
    };

    // After its input, a path waits in its last blank at no cost. The one step that is added lets every path get there.
    let classes = expand(&table([batch, states], class_of, log_probs)?, (steps, batch, states))?;
    let emissions = pad(&gather(log_probs, &classes, 2)?, &[0, 0, 0, 0, 0, 1], PadMode::Constant(0.0))?;
    let is_running = table([steps + 1, batch], |step, sample| u8::from(step < input_lengths[sample]), log_probs)?;
    lattice.log_total(&where_cond(&is_running.unsqueeze(2)?, emissions, &lattice.ends)?)
}

/// A matrix that the host works out, on the device of `like`. Floats get its dtype.
fn table<T: WithDType>(dims: [usize; 2], value: impl Fn(usize, usize) -> T, like: &Tensor) -> Result<Tensor> {
    check_size(&dims)?;
    let [rows, columns] = dims;
    let values = collected((0..rows * columns).map(|index| value(index / columns, index % columns)))?;
    let dtype = if T::DTYPE == DType::F64 { like.dtype() } else { T::DTYPE };
    upload(&convert(&Tensor::from_vec(values, &dims, &Device::Cpu)?, dtype)?, like.device())
}

fn integers(role: &str, tensor: &Tensor) -> Result<Vec<i64>> {
    if !tensor.dtype().is_int() {
        bail!("{NAME}: the {role} must be integers, but have dtype {}", tensor.dtype().as_str())
    }
    elements(tensor)
}

impl AnyCriterion for CTCOptions {
    fn loss_of(&self, tensors: &[&Tensor]) -> Result<Tensor> {
        const NAMES: [&str; 4] = ["log_probs", "targets", "input_lengths", "target_lengths"];
        let tensors @ [log_probs, targets, ..] = named(NAMES, tensors)?;
        let lengths = |index: usize| -> Result<Vec<usize>> {
            let role = NAMES[index];
            let Ok(lengths) = integers(role, tensors[index])?.into_iter().map(usize::try_from).collect() else {
                bail!("{NAME}: the {role} must not be negative")
            };
            Ok(lengths)
        };
        ctc_loss_with(log_probs, targets, &lengths(2)?, &lengths(3)?, self.clone())
    }
}
