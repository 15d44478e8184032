//! Gradients that can be differentiated in their turn.

use candle_core::{Result, Tensor, bail};

use super::gradient::Gradient;
use super::op::Op;
use super::outputs::base_of;
use super::partial::{PartialGraph, Reached};
use super::pass::Reach;
use super::scope::{candle_creates_graph, check_not_made_under_no_grad};
use crate::backend::filled;

const NAME: &str = "grad";

/// Why a gradient that went through one of candle's ops is an error to differentiate.
pub const THROUGH_CANDLE: &str = "this gradient went through one of candle's own ops, whose backward passes can't be \
    differentiated; between the input and the output use this crate's layers, losses and `functional`, whose `.chain()` \
    gives the same methods; or run the program with CANDLE_GRAD_DO_NOT_DETACH=1";

/// The gradient of the sum of `output` for each of `inputs`, as `torch.autograd.grad` gives it with `create_graph`.
///
/// The gradients are tracked, so a loss can be made of them, and `grad` can take their derivatives. Called under
/// [`no_grad`](super::no_grad()), on an output from outside it, they are not. Of this crate's ops only those
/// between the inputs and the output run, and the graph stays whole.
///
/// An input is a variable, or any tracked tensor. One that the output doesn't depend on is an error. So is
/// differentiating a gradient that went through one of candle's own ops, other than a view.
///
/// ```
/// # use candle_core::{Device, Var};
/// # use candle_layers::{autograd::grad, functional::mul};
/// let x = Var::new(2f32, &Device::Cpu)?;
/// let cube = mul(&mul(&x, &x)?, &x)?;
/// let [slope] = grad(&cube, [&x])?;
/// let [curvature] = grad(&slope, [&x])?;
/// assert_eq!((slope.to_scalar::<f32>()?, curvature.to_scalar::<f32>()?), (12.0, 12.0));
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn grad<const N: usize>(output: &Tensor, inputs: [&Tensor; N]) -> Result<[Tensor; N]> {
    Ok(gradients(output, &inputs)?.try_into().expect("there is one for each input"))
}

/// [`grad`], for any number of inputs, such as a model's [`parameters`](crate::Layer::parameters).
pub fn grad_many(output: &Tensor, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    gradients(output, &Vec::from_iter(inputs))
}

fn gradients(output: &Tensor, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    if let Some(index) = inputs.iter().position(|input| !input.track_op() || !input.dtype().is_float()) {
        bail!("{NAME}: input {index} is not a tracked float; make it a `Var` before the forward pass")
    }
    check_not_made_under_no_grad(NAME, output)?;
    let graph = PartialGraph::between(&[output], inputs, Reach::ThroughInputs)?;
    let seeds = vec![Gradient::of_loss(output)?];
    let crosses_candle_op = graph.crosses_candle_op()?;
    let reached = if crosses_candle_op { graph.run_through_candle(seeds)? } else { graph.run(seeds)? };

    let finish = |(index, (input, Reached { is_linked, gradient })): (usize, (&&Tensor, Reached))| match gradient {
        _ if !is_linked => {
            bail!(
                "{NAME}: the output doesn't depend on input {index}; the forward pass must read that very tensor, \
                 with no `detach`, `no_grad` or `GradStore` on the way"
            )
        }
        Some(gradient) if crosses_candle_op && !candle_creates_graph() => {
            Op::new(NAME, &[output])?.record_not_differentiable(&gradient, THROUGH_CANDLE)
        }
        gradient => tracked_copy(gradient, input),
    };
    inputs.iter().zip(reached).enumerate().map(finish).collect()
}

/// A contiguous copy, tied to `input` so that the gradient of a constant one is zero and not an error.
fn tracked_copy(gradient: Option<Tensor>, input: &Tensor) -> Result<Tensor> {
    let gradient = gradient.map_or_else(|| filled(0.0, input.shape(), input.dtype(), input.device()), Ok)?;
    // Not behind one of candle's ops, though. It would get zeros, which become NaN at an infinite slope.
    let tie = Some(input).filter(|input| !base_of(input).0.depends_on_candle_op());
    Op::new(NAME, &Vec::from_iter([&gradient].into_iter().chain(tie)))?.record_copy(&gradient)
}
