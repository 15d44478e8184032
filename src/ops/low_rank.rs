//! A linear layer with a low-rank update, as LoRA trains it.

use candle_core::{Result, Shape, Tensor, bail};

use super::linear::check_linear;
use crate::autograd::{Op, Term, Terms, prefers_stock_ops};
use crate::backend::{add, cast, dense, product, reshaped, scaled, stock_matmul, sum_columns, sum_of_products};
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
    if prefers_stock_ops() {
        let hidden = stock_matmul(&input.reshape((rows, in_features))?.to_dtype(wide)?, &down.t()?, None)?;
        let base = stock_matmul(&x.reshape((rows, in_features))?, &weight.t()?, bias)?;
        let sum = (base.to_dtype(wide)? + stock_matmul(&(hidden * scale)?, &up.t()?, None)?)?;
        return sum.to_dtype(x.dtype())?.reshape(out_shape);
    }

    let op = Op::new(NAME, &Vec::from_iter([x, weight, input, down, up].into_iter().chain(bias)));
    let x_rows = reshaped(&op.keep(x), (rows, in_features))?;
    let input_rows = reshaped(&op.keep(input), (rows, in_features))?;
    let [weight, down, up] = [weight, down, up].map(|tensor| op.keep(tensor));
    // The scale goes on the narrowest tensor.
    let hidden = scaled(&product(&dense(&input_rows, wide)?, &down.t()?)?, scale, wide)?.into_tensor();
    let y = sum_of_products([&x_rows, &weight.t()?], bias, [&hidden, &up.t()?])?.with_shape(out_shape);

    let x_shape = x.shape().clone();
    let [wants_x, wants_input, wants_up, wants_bias] = [X, INPUT, UP, BIAS].map(|index| op.wants(index));
    let for_weight = op.wants(WEIGHT).then_some(x_rows);
    let for_down = op.wants(DOWN).then_some(input_rows);
    op.record(y, move |grad| {
        let grad = reshaped(&grad, (rows, out_features))?;
        let wide_grad = dense(&grad, wide)?;
        let of_hidden = scaled(&product(&wide_grad, &up)?, scale, wide)?.into_tensor();
        let term = |left: Tensor, right: &Tensor, shape: &Shape| Term::Product {
            left,
            right: right.clone(),
            shape: shape.clone(),
        };

        let mut terms: Terms = Vec::from_iter((X..=BIAS).map(|_| None));
        if wants_x {
            terms[X] = Some(term(grad.clone(), &weight, &x_shape));
        }
        if let Some(x_rows) = &for_weight {
            terms[WEIGHT] = Some(term(grad.t()?, x_rows, weight.shape()));
        }
        if wants_input && wide == grad.dtype() {
            terms[INPUT] = Some(term(of_hidden.clone(), &down, &x_shape));
        } else if wants_input {
            terms[INPUT] = Some(cast(&product(&of_hidden, &down)?, grad.dtype())?.with_shape(&x_shape).into());
        }
        if let Some(input_rows) = &for_down {
            terms[DOWN] = Some(term(of_hidden.t()?, &dense(input_rows, wide)?, down.shape()));
        }
        if wants_up {
            terms[UP] = Some(term(wide_grad.t()?, &hidden, up.shape()));
        }
        if wants_bias {
            terms[BIAS] = Some(sum_columns(&grad, grad.dtype())?.into());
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
