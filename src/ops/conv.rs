//! Convolutions. Input, weight and output are bound by one form that is linear in each, so every gradient, of any order,
//! is one of the three from the other two.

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
    third_part(shape, [(source_part, source), (Part::Weight, weight)], bias)
}

fn third_part(shape: &ConvShape, known: [(Part, &Tensor); 2], bias: Option<&Tensor>) -> Result<Tensor> {
    let find = |wanted| known.iter().find(|(part, _)| *part == wanted).map(|(_, tensor)| *tensor);
    let (third, values) = match [Part::Input, Part::Weight, Part::Output].map(find) {
        [Some(input), Some(weight), _] => (Part::Output, convolve(shape, Direction::ToOutput, input, weight, bias)?),
        [_, Some(weight), Some(output)] => (Part::Input, convolve(shape, Direction::ToInput, output, weight, bias)?),
        [Some(input), _, Some(output)] => (Part::Weight, correlate(shape, input, output)?),
        _ => unreachable!("two different parts are known"),
    };

    let inputs = Vec::from_iter(known.iter().map(|(_, tensor)| *tensor).chain(bias));
    let op = Op::new(shape.name, &inputs).twice_differentiable();
    // Each of the two gradients reads only the other tensor.
    let keep = |(part, tensor): (Part, &Tensor)| (part, op.save(tensor));
    let for_first = op.needs_grad(0).then(|| keep(known[1]));
    let for_second = op.needs_grad(1).then(|| keep(known[0]));
    let wants_bias = op.needs_grad(2);
    let shape = shape.clone();
    op.record(values, move |grad| {
        let mut grad = grad.into_tensor();
        // Once, for all the terms.
        if third != Part::Weight && !creates_graph() {
            grad = channels_last(&grad, grad.dtype())?;
        }
        let term = |(part, other): &(Part, Tensor)| third_part(&shape, [(third, &grad), (*part, other)], None);
        let by_first = for_first.as_ref().map(term).transpose()?;
        let by_second = for_second.as_ref().map(term).transpose()?;
        let by_bias = if wants_bias { Some(sum_over_pixels(&grad)?) } else { None };
        let gradients = [by_first, by_second, by_bias].into_iter();
        Ok(gradients.map(|gradient| gradient.map(Term::made_by_op)).collect())
    })
}

fn sum_over_pixels(grad: &Tensor) -> Result<Tensor> {
    sum_to(&Order::ChannelsLast.stored_view(grad)?, &grad.dim(1)?.into(), grad.dtype())
}
