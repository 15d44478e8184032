//! Convolutions. `⟨conv(input, weight), output⟩` is linear in each of the three tensors, so every gradient, of any
//! order, computes one of them from the other two.

use candle_core::{Result, Tensor};

use super::broadcast::sum_to;
use crate::autograd::{Op, Term, creates_graph};
use crate::backend::{ConvShape, Direction, channels_last, convolve, correlate};
use crate::tensor::Order;

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Input,
    Weight,
    Output,
}

/// The output from the input, or for a transposed convolution the reverse. The tensors must have `shape`'s sizes.
pub fn conv(
    shape: &ConvShape,
    direction: Direction,
    source: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let source_part = if direction == Direction::ToOutput { Part::Input } else { Part::Output };
    missing_part(shape, [(source_part, source), (Part::Weight, weight)], bias)
}

fn missing_part(shape: &ConvShape, known: [(Part, &Tensor); 2], bias: Option<&Tensor>) -> Result<Tensor> {
    let find = |wanted| known.iter().find(|(part, _)| *part == wanted).map(|(_, tensor)| *tensor);
    let (missing, values) = match [Part::Input, Part::Weight, Part::Output].map(find) {
        [Some(input), Some(weight), _] => (Part::Output, convolve(shape, Direction::ToOutput, input, weight, bias)?),
        [_, Some(weight), Some(output)] => (Part::Input, convolve(shape, Direction::ToInput, output, weight, bias)?),
        [Some(input), _, Some(output)] => (Part::Weight, correlate(shape, input, output)?),
        _ => unreachable!("two different parts are known"),
    };

    let inputs = Vec::from_iter(known.iter().map(|(_, tensor)| *tensor).chain(bias));
    let op = Op::new(shape.name, &inputs).twice_differentiable();
    // Each tensor is saved only if the other one needs a gradient.
    let save = |(part, tensor): (Part, &Tensor)| (part, op.save(tensor));
    let for_first = op.needs_grad(0).then(|| save(known[1]));
    let for_second = op.needs_grad(1).then(|| save(known[0]));
    let bias_needs_grad = op.needs_grad(2);
    let shape = shape.clone();
    op.record(values, move |grad| {
        let mut grad = grad.into_tensor();
        // Convert the layout once, for all three gradients.
        if missing != Part::Weight && !creates_graph() {
            grad = channels_last(&grad, grad.dtype())?;
        }
        let term = |(part, other): &(Part, Tensor)| missing_part(&shape, [(missing, &grad), (*part, other)], None);
        let by_first = for_first.as_ref().map(term).transpose()?;
        let by_second = for_second.as_ref().map(term).transpose()?;
        let by_bias = if bias_needs_grad { Some(sum_over_pixels(&grad)?) } else { None };
        let gradients = [by_first, by_second, by_bias].into_iter();
        Ok(gradients.map(|gradient| gradient.map(Term::made_by_op)).collect())
    })
}

fn sum_over_pixels(grad: &Tensor) -> Result<Tensor> {
    sum_to(&Order::ChannelsLast.stored_view(grad)?, &grad.dim(1)?.into(), grad.dtype())
}
