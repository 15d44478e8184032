//! Convolutions. `⟨conv(input, weight), output⟩` is linear in each of the three tensors, so every gradient, of any
//! order, computes one of them from the other two.

use candle_core::{Result, Tensor};

use super::broadcast::sum_to;
use crate::autograd::{Op, Term, requires_grad};
use crate::backend::{ConvShape, Direction, channels_last, convolve, correlate, in_image_order};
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
    let inputs = Vec::from_iter(known.iter().map(|(_, tensor)| *tensor).chain(bias));
    let mut op = Op::new(shape.name, &inputs)?;
    // Each tensor is saved only if the other one needs a gradient.
    let others = [0, 1].map(|index| {
        let (part, other) = known[1 - index];
        op.needs_grad(index).then(|| (part, op.save(other)))
    });

    let find = |wanted| known.iter().find(|(part, _)| *part == wanted).map(|(_, tensor)| *tensor);
    let (missing, values) = match [Part::Input, Part::Weight, Part::Output].map(find) {
        [Some(input), Some(weight), _] => (Part::Output, convolve(shape, Direction::ToOutput, input, weight, bias)?),
        [_, Some(weight), Some(output)] => (Part::Input, convolve(shape, Direction::ToInput, output, weight, bias)?),
        [Some(input), _, Some(output)] => (Part::Weight, correlate(shape, input, output)?),
        _ => unreachable!("two different parts are known"),
    };

    let shape = shape.clone();
    op.record_with_context(in_image_order(values, inputs[0])?, move |context, grad| {
        let mut grad = grad.into_tensor();
        // Convert the layout once, for all three gradients.
        if missing != Part::Weight && !requires_grad(&grad) {
            grad = channels_last(&grad, grad.dtype())?;
        }
        let term = |(part, other): &(Part, Tensor)| missing_part(&shape, [(missing, &grad), (*part, other)], None);
        let by_known = |index: usize| others[index].as_ref().filter(|_| context.wants(index)).map(term).transpose();
        let by_bias = context.wants(2).then(|| sum_over_pixels(&grad)).transpose()?;
        Ok([by_known(0)?, by_known(1)?, by_bias].map(|gradient| gradient.map(Term::made_by_op)).into())
    })
}

fn sum_over_pixels(grad: &Tensor) -> Result<Tensor> {
    sum_to(&Order::ChannelsLast.stored_view(grad)?, &grad.dim(1)?.into(), grad.dtype())
}
