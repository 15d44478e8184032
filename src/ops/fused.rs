//! A run of linear layers and elementwise functions as one node of the graph.
//!
//! For each edge of its graph, candle allocates zeros and adds the gradient to them. Inside a run there are no edges.

use candle_core::{Result, Tensor, bail};

use super::unary::Unary;
use crate::autograd::{keeps_backward_graph, record};
use crate::backend::{matmul, product, stock_matmul, sum_columns};
use crate::tensor::{Fresh, check_float, check_same_dtype};

pub enum Stage {
    Linear { weight: Tensor, bias: Option<Tensor> },
    Unary(Unary),
}

impl Stage {
    fn parameters(&self) -> impl Iterator<Item = &Tensor> {
        let both = match self {
            Self::Linear { weight, bias } => [Some(weight), bias.as_ref()],
            Self::Unary(_) => [None, None],
        };
        both.into_iter().flatten()
    }
}

/// What the backward pass needs of one stage.
struct Visited {
    stage: Stage,
    /// The stage's input, as rows, unless no gradient depends on it.
    input: Option<Tensor>,
    /// Whether anything before the stage needs a gradient.
    passes_back: bool,
}

/// Applies `stages`, of which there is at least one, to the last dimension of `x`.
pub fn run(x: &Tensor, stages: Vec<Stage>) -> Result<Tensor> {
    let Some((&width, batch)) = x.dims().split_last() else { bail!("linear: the input must not be a scalar") };
    let out_width = stages.iter().try_fold(width, |width, stage| output_width(x, width, stage))?;
    let (rows, out_shape) = (batch.iter().product::<usize>(), [batch, &[out_width]].concat());
    if keeps_backward_graph() {
        return stages.iter().try_fold(x.reshape((rows, width))?, twice_differentiable)?.reshape(out_shape);
    }

    let parameters: Vec<Tensor> = stages.iter().flat_map(Stage::parameters).cloned().collect();
    let (mut visited, mut tracked) = (Vec::with_capacity(stages.len()), x.track_op());
    let mut output: Option<Fresh> = None;
    for stage in stages {
        let input = output.take().map_or_else(|| x.detach().reshape((rows, width)), |fresh| Ok(fresh.into_tensor()))?;
        let (result, keeps_input) = match &stage {
            Stage::Linear { weight, bias } => {
                (matmul(&input, &weight.detach().t()?, bias.as_ref())?, weight.track_op())
            }
            Stage::Unary(call) => (call.value(&input)?, tracked),
        };
        let passes_back = tracked;
        tracked |= stage.parameters().any(Tensor::track_op);
        visited.push(Visited { stage, input: keeps_input.then_some(input), passes_back });
        output = Some(result);
    }
    let Some(output) = output else { return Ok(x.clone()) };

    let (inputs, shape) = (Vec::from_iter(std::iter::once(x).chain(&parameters)), x.shape().clone());
    record("linear", &inputs, output.with_shape(out_shape), move |_, grad| {
        let (by_x, by_parameters) = backward(&visited, grad.reshape((rows, out_width))?)?;
        Ok(std::iter::once(by_x.map(|by_x| by_x.reshape(&shape)).transpose()?).chain(by_parameters).collect())
    })
}

/// Checks a stage against the `width` that reaches it.
fn output_width(x: &Tensor, width: usize, stage: &Stage) -> Result<usize> {
    let Stage::Linear { weight, bias } = stage else { return Ok(width) };
    let &[outputs, inputs] = weight.dims() else {
        bail!("linear: the weight must be a matrix, but has shape {:?}", weight.dims())
    };
    if inputs != width {
        bail!("linear: in_features is {inputs}, but its input has {width} features (from shape {:?})", x.dims())
    }
    if let Some(bias) = bias.as_ref().filter(|bias| bias.dims() != [outputs]) {
        bail!("linear: out_features is {outputs}, but the bias has shape {:?}", bias.dims())
    }
    for parameter in stage.parameters() {
        check_same_dtype("linear", ("input", x), ("layer", parameter))?;
        if !parameter.device().same_device(x.device()) {
            bail!(
                "linear: the input is on {:?} but the layer is on {:?}",
                x.device().location(),
                parameter.device().location()
            )
        }
    }
    check_float("linear", x.dtype())?;
    Ok(outputs)
}

/// The gradient of the input, and those of the parameters in order. It stops where nothing earlier needs one.
fn backward(visited: &[Visited], grad: Tensor) -> Result<(Option<Tensor>, Vec<Option<Tensor>>)> {
    let mut gradients = Vec::new();
    let (mut flowing, mut is_ours) = (Some(grad), false);
    for Visited { stage, input, passes_back } in visited.iter().rev() {
        let Some(grad) = flowing.take() else {
            gradients.extend(stage.parameters().map(|_| None));
            continue;
        };
        match (stage, input) {
            (Stage::Linear { weight, bias }, _) => {
                if let Some(bias) = bias {
                    gradients.push(bias.track_op().then(|| sum_columns(&grad, grad.dtype())).transpose()?);
                }
                gradients.push(input.as_ref().map(|input| product(&grad.t()?, input)).transpose()?);
                flowing = passes_back.then(|| product(&grad, &weight.detach())).transpose()?;
            }
            (Stage::Unary(call), Some(input)) if is_ours => {
                call.gradient_in_place(input, &grad)?;
                flowing = Some(grad);
            }
            (Stage::Unary(call), Some(input)) => flowing = Some(call.gradient(input, &grad)?.into_tensor()),
            (Stage::Unary(_), None) => {}
        }
        is_ours = true;
    }
    gradients.reverse();
    Ok((flowing, gradients))
}

/// The stage as ops whose backward passes are themselves in the graph.
fn twice_differentiable(x: Tensor, stage: &Stage) -> Result<Tensor> {
    match stage {
        Stage::Unary(call) => call.apply(&x, false),
        Stage::Linear { weight, bias } => stock_matmul(&x, &weight.t()?, bias.as_ref()),
    }
}
