//! What the ops of a linear layer do with its weight, whether that is quantised or not.

use candle_core::{Result, Shape, Tensor};

use super::matmul::product_term;
use super::views::reshape;
use crate::autograd::{Op, Term};
use crate::backend::{QuantizedWeight, Weight};

/// [`Op::save`], for each of its tensors.
pub fn save_weight(op: &mut Op, weight: &Weight) -> Weight {
    for tensor in weight.tensors() {
        op.save(tensor);
    }
    weight.clone()
}

/// `grad · weight` in `shape`: the term of a linear layer's input.
pub fn input_term(grad: &Tensor, weight: &Weight, shape: &Shape) -> Result<Term> {
    match weight {
        Weight::Float(values) => product_term(grad, values, shape),
        Weight::Quantized(weight) => reshape(&quantized_product(grad, weight, false)?, shape).map(Term::made_by_op),
    }
}

/// `x · weight`, or `x · weightᵀ`. Each is the other's gradient.
fn quantized_product(x: &Tensor, weight: &QuantizedWeight, is_transposed: bool) -> Result<Tensor> {
    let mut op = Op::new("linear", &[x])?;
    save_weight(&mut op, &Weight::Quantized(weight.clone()));
    let product = match is_transposed {
        true => weight.project(&x.detach(), None, x.dtype())?,
        false => weight.project_back(&x.detach(), x.dtype())?,
    };
    let weight = weight.clone();
    op.record(product, move |grad| Ok(vec![Some(Term::made_by_op(quantized_product(&grad, &weight, !is_transposed)?))]))
}
