//! A user's own op, with a backward pass written by hand.

use std::sync::Arc;

use candle_core::{Result, Tensor, bail};

use super::gradient::{Gradient, Term, Terms};
use super::node::Context;
use super::op::Op;
use super::scope::{is_recording, requires_grad};
use crate::backend::cast_in;
use crate::tensor::{Order, check_float, check_same_device};

type Backward = dyn Fn(&[Tensor], &Tensor, &Tensor) -> Result<Vec<Option<Tensor>>> + Send + Sync;

/// An op with a backward pass of your own, like a `torch.autograd.Function`.
///
/// `forward` computes the output from untracked inputs, by any means. It must capture no tracked tensor. `backward` takes the inputs, the output and its
/// gradient, and gives each input's gradient, or `None` for zeros. One of another shape, dtype or device is an error.
/// If `backward` is written in this crate's functions, the op has higher derivatives too.
///
/// The op keeps its inputs and a copy of its output.
///
/// ```
/// # use candle_core::{Device, Var};
/// # use candle_layers::autograd::{backward, custom_op};
/// let x = Var::new(&[0.4f32, 1.7], &Device::Cpu)?;
/// // Rounds, and lets the gradient straight through.
/// let y = custom_op("round", [&x], |[x]| x.round(), |_, _, grad| Ok([Some(grad.clone())]))?;
/// assert_eq!(y.to_vec1::<f32>()?, [0.0, 2.0]);
/// assert_eq!(backward(&y)?.get(&x).unwrap().to_vec1::<f32>()?, [1.0, 1.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn custom_op<const N: usize>(
    name: &'static str,
    inputs: [&Tensor; N],
    forward: impl FnOnce([&Tensor; N]) -> Result<Tensor>,
    backward: impl Fn([&Tensor; N], &Tensor, &Tensor) -> Result<[Option<Tensor>; N]> + Send + Sync + 'static,
) -> Result<Tensor> {
    let mut op = Op::new(name, &inputs)?;
    let saved = inputs.map(|input| op.save(input));
    let output = forward(inputs.map(Tensor::detach).each_ref())?;
    if requires_grad(&output) {
        bail!("{name}: the forward closure read a tracked tensor, which would get no gradient; pass it as an input")
    }
    let backward: Arc<Backward> = Arc::new(move |inputs, output, grad| {
        backward(std::array::from_fn(|i| &inputs[i]), output, grad).map(Vec::from)
    });
    CustomOp { name, inputs: saved.into(), backward }.record(op, &output)
}

#[derive(Clone)]
struct CustomOp {
    name: &'static str,
    inputs: Vec<Tensor>,
    backward: Arc<Backward>,
}

impl CustomOp {
    fn record(self, op: Op, output: &Tensor) -> Result<Tensor> {
        if !op.needs_any_grad() {
            return Ok(output.detach());
        }
        check_float(self.name, output.dtype())?;
        for (_, input) in self.inputs.iter().enumerate().filter(|&(index, _)| op.needs_grad(index)) {
            check_same_device(self.name, ("input", input), ("output", output))?;
        }
        // The output may be an input, or a tensor that the caller goes on to write.
        let values = cast_in(Order::inherited(&[output]), output, output.dtype())?;
        op.record_saving_output(values, move |context, grad| self.terms(context, &grad))
    }

    fn terms(&self, context: &Context, grad: &Tensor) -> Result<Terms> {
        let gradients = if is_recording() {
            // The gradients may depend on the inputs through the output, so that is tracked again.
            let output = self.clone().record(Op::on_edges(self.name, context.inputs.into()), context.output())?;
            (self.backward)(&self.inputs, &output, grad)?
        } else {
            let inputs = Vec::from_iter(self.inputs.iter().map(Tensor::detach));
            (self.backward)(&inputs, context.output(), &grad.detach())?
        };
        let term = |(index, gradient)| context.wants(index).then(|| self.term(index, gradient)).transpose();
        gradients.into_iter().enumerate().map(term).collect()
    }

    fn term(&self, index: usize, gradient: Option<Tensor>) -> Result<Term> {
        let Some(gradient) = gradient else { return Ok(Term::Zero) };
        let input = &self.inputs[index];
        let fits = gradient.shape() == input.shape() && gradient.dtype() == input.dtype();
        if !fits || !gradient.device().same_device(input.device()) {
            let [has, got] = [input, &gradient].map(|tensor| {
                format!(
                    "shape {:?} and dtype {} on {:?}",
                    tensor.dims(),
                    tensor.dtype().as_str(),
                    tensor.device().location()
                )
            });
            bail!("{}: input {index} has {has}, but the backward pass gave it a gradient of {got}", self.name)
        }
        // The user's code may hold it too.
        Ok(Gradient::shared(gradient).into())
    }
}
