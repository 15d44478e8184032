//! An output layer and its cross-entropy together, a chunk of samples at a time.

use std::ops::Range;
use std::sync::Mutex;

use candle_core::{Module, Result, Tensor, bail};

use super::class_loss::{ClassLoss, CrossEntropyOptions};
use super::cross_entropy::cross_entropy_with;
use super::reduction::Reduction;
use crate::autograd::{Gradient, Term};
use crate::backend::{Launch, Weight, add_into, concatenate, filled, mul, mul_into, reshaped};
use crate::backend::{add_large_product_into, flat_indices, sum_columns};
use crate::config::Options;
use crate::layer::Linear;
use crate::ops::{IndexNames, check_linear, fused_op, linear, linear_by, reshape, save_weight};
use crate::tensor::{Backend, Fresh, compute_dtype, lock, parameters};

const NAME: &str = "linear_cross_entropy";
/// Each chunk reads the whole weight, so smaller chunks would be slow.
const FEWEST_IN_A_CHUNK: usize = 128;

/// The mean cross-entropy of the logits `input · weightᵀ`. See [`linear_cross_entropy_with`].
pub fn linear_cross_entropy(input: &Tensor, weight: &Tensor, targets: &Tensor) -> Result<Tensor> {
    linear_cross_entropy_with(input, weight, None, targets, CrossEntropyOptions::default())
}

/// [`cross_entropy_with`](super::cross_entropy_with) of the logits `input · weightᵀ + bias`, which never exist whole.
///
/// `input` has the shape `(..., features)`, `weight` has `(classes, features)`, and `targets` has the input's without
/// the features. The weight may be an [`Embedding`](crate::Embedding)'s.
///
/// A mean or a sum computes its gradients along with the loss, so evaluate under [`no_grad`](crate::autograd::no_grad).
pub fn linear_cross_entropy_with(
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    targets: &Tensor,
    options: CrossEntropyOptions,
) -> Result<Tensor> {
    if parameters::has_adapter(weight) {
        bail!("{NAME}: the weight's layer has a LoRA adapter, which this would leave out; use `head_cross_entropy`")
    }
    if weight.dtype().is_int() {
        bail!("{NAME}: the weight has dtype {}; if it is quantised, use `head_cross_entropy`", weight.dtype().as_str())
    }
    fused(input, &weight.into(), bias, targets, options)
}

/// [`linear_cross_entropy`] of a whole layer, whose weight may be [quantised](crate::quant). If it has a
/// [LoRA](crate::lora) adapter, the logits do exist whole.
pub fn head_cross_entropy(input: &Tensor, head: &Linear, targets: &Tensor) -> Result<Tensor> {
    head_cross_entropy_with(input, head, targets, CrossEntropyOptions::default())
}

/// [`head_cross_entropy`], with options.
pub fn head_cross_entropy_with(
    input: &Tensor,
    head: &Linear,
    targets: &Tensor,
    options: CrossEntropyOptions,
) -> Result<Tensor> {
    if head.active_adapter().is_none() {
        return fused(input, head.stored_weight(), head.bias(), targets, options);
    }
    let [classes, _] = check_operands(input, head.stored_weight(), head.bias(), targets)?;
    let samples = targets.elem_count();
    let logits = reshape(&head.forward(input)?, (samples, classes))?;
    let is_reduced = options.reduction != Reduction::None;
    let loss = cross_entropy_with(&logits, &reshape(targets, samples)?, options)?;
    if is_reduced { Ok(loss) } else { reshape(&loss, targets.shape()) }
}

/// Gives the numbers of classes and of features.
fn check_operands(input: &Tensor, weight: &Weight, bias: Option<&Tensor>, targets: &Tensor) -> Result<[usize; 2]> {
    let dims = check_linear(NAME, input, weight, bias)?;
    if input.dims()[..input.rank() - 1] != *targets.dims() {
        bail!("{NAME}: targets of shape {:?} don't fit an input of shape {:?}", targets.dims(), input.dims())
    }
    Ok(dims)
}

fn fused(
    input: &Tensor,
    weight: &Weight,
    bias: Option<&Tensor>,
    targets: &Tensor,
    options: CrossEntropyOptions,
) -> Result<Tensor> {
    let options = options.checked(NAME)?;
    let [class_count, features] = check_operands(input, weight, bias, targets)?;
    let loss = ClassLoss::new::<Head>(targets, class_count, input, &options)?;

    let inputs = Vec::from_iter([input, weight.tensor()].into_iter().chain(bias));
    let samples = loss.targets.classes.elem_count();
    let rows = (samples, features);
    let classes = flat_indices(&loss.targets.classes)?.unsqueeze(1)?;
    let held = (loss.clone(), classes.clone(), weight.clone());
    let mut op = fused_op(NAME, &inputs, move |inputs| {
        let (loss, classes, weight) = &held;
        let x = reshape(&inputs[0], rows)?;
        let logits = match weight {
            Weight::Float(_) => linear(&x, &inputs[1], inputs.get(2))?,
            Weight::Quantized(_) => linear_by(&x, &weight.computing_in(x.dtype()), inputs.get(2))?,
        };
        Ok(vec![loss.composed(NAME, &logits, classes, 1)?])
    })?;
    loss.save_in(&mut op);
    let head = Head {
        x: reshaped(&input.detach(), rows)?,
        weight: save_weight(&mut op, weight).detach(),
        bias: bias.map(Tensor::detach),
        classes,
        loss,
        needs_grad: [0, 1, 2].map(|index| op.needs_grad(index)),
    };
    // A mean or a sum sends the same gradient to every sample, so the inputs' gradients can be computed now, up to a
    // factor, while the logits are at hand.
    let precomputes = head.needs_grad.contains(&true) && head.loss.targets.reduction != Reduction::None;
    let (losses, precomputed) = if precomputes {
        let (losses, sums) = head.losses_and_sums(None)?;
        (losses, Some(sums))
    } else {
        (head.losses()?, None)
    };

    let loss = head.loss.targets.combine(losses)?;
    let shapes = Vec::from_iter(inputs.iter().map(|input| input.shape().clone()));
    let precomputed = Mutex::new(precomputed);
    op.record(loss, move |grad| {
        // The first backward pass overwrites the precomputed sums, so a second pass computes them again.
        let precomputed = lock(&precomputed).take();
        let mut terms = Vec::new();
        for (gradient, shape) in head.gradients(precomputed, &grad)?.into_iter().zip(&shapes) {
            let gradient = gradient.map(|gradient| gradient.reshape(shape)).transpose()?;
            terms.push(gradient.map(|gradient| Term::from(Gradient::exclusive(gradient))));
        }
        Ok(terms)
    })
}

/// The gradients of the input, the weight and the bias, where they are needed.
type Sums = [Option<Tensor>; 3];

struct Head {
    /// With a row for each sample.
    x: Tensor,
    weight: Weight,
    bias: Option<Tensor>,
    /// A column.
    classes: Tensor,
    loss: ClassLoss,
    /// In the order of [`Sums`].
    needs_grad: [bool; 3],
}

impl IndexNames for Head {
    const OP: &'static str = NAME;
    const INDEX: &'static str = "target";
    const CHOICES: &'static str = "classes";
}

fn rows(matrix: &Tensor, rows: &Range<usize>) -> Result<Tensor> {
    matrix.narrow(0, rows.start, rows.len())
}

impl Head {
    /// Ranges of samples, of nearly equal lengths. There is at least one.
    fn chunks(&self) -> impl Iterator<Item = Range<usize>> {
        let samples = self.classes.elem_count();
        let fitting = Backend::of(self.x.device()).logits_in_a_chunk() / self.weight.dims()[0].max(1);
        let count = samples.div_ceil(fitting.max(FEWEST_IN_A_CHUNK)).max(1);
        (0..count).map(move |index| samples * index / count..samples * (index + 1) / count)
    }

    fn logits(&self, chunk: &Range<usize>) -> Result<Tensor> {
        self.weight.project_unrounded(&rows(&self.x, chunk)?, self.bias.as_ref())
    }

    fn losses(&self) -> Result<Fresh> {
        let dtype = self.loss.targets.reduction.result_dtype(self.x.dtype());
        let mut parts = Vec::new();
        for chunk in self.chunks() {
            let logits = self.logits(&chunk)?;
            let classes = rows(&self.classes, &chunk)?;
            let launch = Launch::new(NAME, &self.loss.kernels.loss, &logits).options(&self.loss.options);
            let [losses] =
                launch.read(&logits)?.read(&classes)?.read_all(&self.loss.weights)?.row_results(dtype).run()?;
            parts.push(losses.into_tensor());
        }
        concatenate(&Vec::from_iter(&parts), 0)
    }

    /// The losses, and the unrounded gradients of the sum of the samples' whole losses, each times its row of
    /// `factors`.
    fn losses_and_sums(&self, factors: Option<&Tensor>) -> Result<(Fresh, Sums)> {
        let dtype = compute_dtype(self.x.dtype());
        let zeros = |like: Option<&Tensor>, is_wanted: bool| {
            like.filter(|_| is_wanted).map(|like| filled(0.0, like.shape(), dtype, like.device())).transpose()
        };
        let by_x = zeros(Some(&self.x), self.needs_grad[0])?;
        let by_weight = zeros(Some(self.weight.tensor()), self.needs_grad[1])?;
        let by_bias = zeros(self.bias.as_ref(), self.needs_grad[2])?;
        let mut parts = Vec::new();
        for chunk in self.chunks() {
            let logits = self.logits(&chunk)?;
            let classes = rows(&self.classes, &chunk)?;
            let launch = Launch::new(NAME, &self.loss.kernels.loss_and_slopes, &logits).options(&self.loss.options);
            let [losses] =
                launch.update(&logits)?.read(&classes)?.read_all(&self.loss.weights)?.row_results(dtype).run()?;
            parts.push(losses.into_tensor());

            let slopes = logits;
            if let Some(factors) = factors {
                mul_into(&slopes, &rows(factors, &chunk)?)?;
            }
            if let Some(sum) = &by_x {
                self.weight.project_back_into(&rows(sum, &chunk)?, &slopes)?;
            }
            if let Some(sum) = &by_weight {
                add_large_product_into(sum, &slopes.t()?, &rows(&self.x, &chunk)?)?;
            }
            if let Some(sum) = &by_bias {
                add_into(sum, &sum_columns(&slopes, dtype)?.into_tensor())?;
            }
        }
        Ok((concatenate(&Vec::from_iter(&parts), 0)?, [by_x, by_weight, by_bias]))
    }

    fn gradients(&self, precomputed: Option<Sums>, grad: &Tensor) -> Result<Sums> {
        let dtype = self.x.dtype();
        let factor = filled(self.loss.targets.share, (), compute_dtype(dtype), grad.device())?;
        let mut of_samples = None;
        if self.loss.targets.reduction == Reduction::None {
            of_samples = Some(reshaped(grad, self.classes.shape())?);
        } else {
            mul_into(&factor, grad)?;
            if let Some(correction) = &self.loss.targets.correction {
                mul_into(&factor, correction)?;
            }
        }
        let sums = match precomputed {
            Some(sums) => sums,
            None => self.losses_and_sums(of_samples.as_ref())?.1,
        };
        let finish = |sum: Tensor| -> Result<Tensor> {
            if sum.dtype() == dtype {
                mul_into(&sum, &factor).map(|()| sum)
            } else {
                Ok(mul(&sum, &factor, dtype)?.into_tensor())
            }
        };
        let [by_x, by_weight, by_bias] = sums.map(|sum| sum.map(finish).transpose());
        Ok([by_x?, by_weight?, by_bias?])
    }
}
