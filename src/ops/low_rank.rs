//! A linear layer with a low-rank update, as LoRA trains it.

use candle_core::{Result, Tensor, bail};

use super::arithmetic;
use super::broadcast::{contiguous_as, sum_to};
use super::linear::check_linear;
use super::matmul::{matmul, product_term};
use super::views::reshape;
use crate::autograd::{Op, Term, Terms};
use crate::backend::{add, dense, product, scaled, sum_of_products};
use crate::tensor::{check_float, check_same_device, check_same_dtype, compute_dtype};

// The op's inputs, in order.
const X: usize = 0;
const WEIGHT: usize = 1;
const INPUT: usize = 2;
const DOWN: usize = 3;
const UP: usize = 4;
const BIAS: usize = 5;

/// `scale · input · downᵀ · upᵀ`.
pub struct Update<'a> {
    /// The layer's input, after any dropout.
    pub input: &'a Tensor,
    pub down: &'a Tensor,
    pub up: &'a Tensor,
    pub scale: f64,
}

/// `x · weightᵀ + bias + update`, whose factors may be of a wider dtype than the rest. The CPU rounds the sum once.
pub fn updated_linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, update: Update) -> Result<Tensor> {
    const NAME: &str = "linear with LoRA";
    let Update { input, down, up, scale } = update;
    let out_features = check_linear(NAME, x, weight, bias)?;
    let in_features = weight.dim(1)?;
    check_factors(NAME, weight, down, up)?;
    let batch = &x.dims()[..x.rank() - 1];
    let rows: usize = batch.iter().product();
    let out_shape = [batch, &[out_features]].concat();
    let wide = down.dtype();

    let inputs = Vec::from_iter([x, weight, input, down, up].into_iter().chain(bias));
    let op = Op::new(NAME, &inputs).twice_differentiable();
    let x_rows = reshape(&op.save(x), (rows, in_features))?;
    let input_rows = reshape(&op.save(input), (rows, in_features))?;
    let [weight, down, up] = [weight, down, up].map(|tensor| op.save(tensor));
    // Scaling the rank-sized intermediate is cheapest.
    let hidden = arithmetic::scale(&matmul(&contiguous_as(&input_rows, wide)?, &down.t()?)?, scale, wide)?;
    let y = sum_of_products([&x_rows, &weight.t()?], bias, [&hidden, &up.t()?])?.with_shape(out_shape);

    let x_shape = x.shape().clone();
    let [x_needs_grad, input_needs_grad, up_needs_grad, bias_needs_grad] =
        [X, INPUT, UP, BIAS].map(|index| op.needs_grad(index));
    let for_weight = op.needs_grad(WEIGHT).then_some(x_rows);
    let for_down = op.needs_grad(DOWN).then_some(input_rows);
    op.record(y, move |grad| {
        let grad = reshape(&grad, (rows, out_features))?;
        let wide_grad = contiguous_as(&grad, wide)?;
        let of_hidden = arithmetic::scale(&matmul(&wide_grad, &up)?, scale, wide)?;

        let mut terms: Terms = Vec::from_iter((X..=BIAS).map(|_| None));
        if x_needs_grad {
            terms[X] = Some(product_term(&grad, &weight, &x_shape)?);
        }
        if let Some(x_rows) = &for_weight {
            terms[WEIGHT] = Some(product_term(&grad.t()?, x_rows, weight.shape())?);
        }
        if input_needs_grad && wide == grad.dtype() {
            terms[INPUT] = Some(product_term(&of_hidden, &down, &x_shape)?);
        } else if input_needs_grad {
            let by_input = contiguous_as(&matmul(&of_hidden, &down)?, grad.dtype())?;
            terms[INPUT] = Some(Term::made_by_op(reshape(&by_input, &x_shape)?));
        }
        if let Some(input_rows) = &for_down {
            terms[DOWN] = Some(product_term(&of_hidden.t()?, &contiguous_as(input_rows, wide)?, down.shape())?);
        }
        if up_needs_grad {
            terms[UP] = Some(product_term(&wide_grad.t()?, &hidden, up.shape())?);
        }
        if bias_needs_grad {
            terms[BIAS] = Some(Term::made_by_op(sum_to(&grad, &out_features.into(), grad.dtype())?));
        }
        Ok(terms)
    })
}

/// `weight + scale · up · down`, untracked and in the weight's dtype.
pub fn updated_weight(weight: &Tensor, down: &Tensor, up: &Tensor, scale: f64) -> Result<Tensor> {
    check_factors("merge", weight, down, up)?;
    let wide = compute_dtype(down.dtype());
    let up = scaled(&up.detach(), scale, wide)?.into_tensor();
    let update = product(&up, &dense(&down.detach(), wide)?)?;
    Ok(add(&weight.detach(), &update, weight.dtype())?.into_tensor())
}

fn check_factors(name: &str, weight: &Tensor, down: &Tensor, up: &Tensor) -> Result<()> {
    let (out_features, in_features) = weight.dims2()?;
    let rank = down.dim(0)?;
    if down.dims() != [rank, in_features] || up.dims() != [out_features, rank] {
        bail!("{name}: lora_A {:?} and lora_B {:?} don't fit the weight {:?}", down.dims(), up.dims(), weight.dims())
    }
    check_float(name, down.dtype())?;
    check_same_dtype(name, ("lora_A", down), ("lora_B", up))?;
    check_same_device(name, ("lora_A", down), ("lora_B", up))?;
    check_same_device(name, ("layer", weight), ("adapter", down))
}
