//! A linear layer with a low-rank update, as LoRA trains it.

use candle_core::{Result, Shape, Tensor, bail};

use super::arithmetic;
use super::broadcast::sum_to;
use super::dtype::to_dtype;
use super::linear::check_linear;
use super::matmul::{matmul, product_term, transposed};
use super::views::{contiguous, reshape};
use super::weight::{input_term, save_weight};
use crate::autograd::{Gradient, Op, Term, Terms, is_recording};
use crate::backend::{Weight, add_into, dense, plus_product, product, scaled, scaled_product};
use crate::tensor::{Backend, check_float, check_same_device, check_same_dtype};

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
pub fn updated_linear(x: &Tensor, weight: &Weight, bias: Option<&Tensor>, update: Update) -> Result<Tensor> {
    const NAME: &str = "linear with LoRA";
    let Update { input, down, up, scale } = update;
    let [out_features, in_features] = check_linear(NAME, x, weight, bias)?;
    check_factors(NAME, weight, down, up)?;
    let batch = &x.dims()[..x.rank() - 1];
    let rows: usize = batch.iter().product();
    let out_shape = [batch, &[out_features]].concat();
    let wide = down.dtype();

    let x_is_input = x.id() == input.id();
    let x = &contiguous(x)?;
    let input = if x_is_input { x } else { &contiguous(input)? };
    let as_rows = move |x: &Tensor| reshape(x, (rows, in_features));

    let mut op = Op::new(NAME, &Vec::from_iter([x, weight.tensor(), input, down, up].into_iter().chain(bias)))?;
    let weight = save_weight(&mut op, weight);
    let [down, up] = [down, up].map(|tensor| op.save(tensor));
    let for_weight = op.needs_grad(WEIGHT).then(|| op.save(x));
    let for_factors = (op.needs_grad(DOWN) || op.needs_grad(UP)).then(|| op.save(input));
    // Scaling the rank-sized intermediate is cheapest.
    let hidden = scaled_product(&as_rows(&input.detach())?, &down.detach().t()?, scale, wide)?;
    let y = weight.project_and_add(&as_rows(&x.detach())?, bias, [&hidden, &up.detach().t()?])?.with_shape(out_shape);

    let x_shape = x.shape().clone();
    op.record_with_context(y, move |context, grad| {
        let grad = reshape(&grad, (rows, out_features))?;
        let is_direct = Backend::of(grad.device()).is_gpu() && !is_recording();
        // A GPU's thin products read a half type where it lies. Otherwise it is widened, once for two products.
        let widened = |matrix: &Tensor| if is_direct { Ok(matrix.clone()) } else { to_dtype(matrix, wide) };
        let times = |left: &Tensor, right: &Tensor, scale: f64| match is_recording() {
            true => arithmetic::scale(&matmul(left, right)?, scale, wide),
            false => scaled_product(&left.detach(), &right.detach(), scale, wide),
        };
        let term = |left: &Tensor, right: &Tensor, shape: &Shape| match is_direct {
            true => times(left, right, 1.0).map(Term::made_by_op),
            false => product_term(left, right, shape),
        };
        let wide_grad = widened(&grad)?;
        let of_hidden = times(&wide_grad, &up, scale)?;

        let mut terms: Terms = Vec::from_iter((X..=BIAS).map(|_| None));
        if is_direct && x_is_input && context.wants(X) {
            let sum = plus_product(weight.project_back(&grad)?, &of_hidden, &down.detach())?;
            terms[X] = Some(Gradient::from(sum.with_shape(&x_shape)).into());
        } else {
            if context.wants(X) {
                terms[X] = Some(input_term(&grad, &weight, &x_shape)?);
            }
            if context.wants(INPUT) && wide == grad.dtype() {
                terms[INPUT] = Some(product_term(&of_hidden, &down, &x_shape)?);
            } else if context.wants(INPUT) {
                let by_input = to_dtype(&matmul(&of_hidden, &down)?, grad.dtype())?;
                terms[INPUT] = Some(Term::made_by_op(reshape(&by_input, &x_shape)?));
            }
        }
        if let Some(x) = for_weight.as_ref().filter(|_| context.wants(WEIGHT)) {
            terms[WEIGHT] = Some(product_term(&grad.t()?, &as_rows(x)?, weight.tensor().shape())?);
        }
        if let Some(input) = for_factors.as_ref().filter(|_| context.wants(DOWN)) {
            terms[DOWN] = Some(term(&of_hidden.t()?, &widened(&as_rows(input)?)?, down.shape())?);
        }
        if let Some(input) = for_factors.as_ref().filter(|_| context.wants(UP)) {
            // The forward pass's is untracked.
            let recorded = || times(&widened(&as_rows(input)?)?, &transposed(&down)?, scale);
            let hidden = if is_recording() { &recorded()? } else { &hidden };
            terms[UP] = Some(term(&wide_grad.t()?, hidden, up.shape())?);
        }
        if context.wants(BIAS) {
            terms[BIAS] = Some(Term::made_by_op(sum_to(&grad, &out_features.into(), grad.dtype())?));
        }
        Ok(terms)
    })
}

/// `weight + scale · up · down`, for untracked tensors and a weight in f32 or f64.
pub fn updated_weight(weight: &Tensor, down: &Tensor, up: &Tensor, scale: f64) -> Result<Tensor> {
    check_factors("merge", &weight.into(), down, up)?;
    let wide = weight.dtype();
    let update = product(&scaled(up, scale, wide)?.into_tensor(), &dense(down, wide)?)?;
    add_into(&update, weight).map(|()| update)
}

fn check_factors(name: &str, weight: &Weight, down: &Tensor, up: &Tensor) -> Result<()> {
    let (out_features, in_features) = Shape::from(weight.dims()).dims2()?;
    let rank = down.dim(0)?;
    if down.dims() != [rank, in_features] || up.dims() != [out_features, rank] {
        bail!("{name}: lora_A {:?} and lora_B {:?} don't fit the weight {:?}", down.dims(), up.dims(), weight.dims())
    }
    check_float(name, down.dtype())?;
    check_same_dtype(name, ("lora_A", down), ("lora_B", up))?;
    check_same_device(name, ("lora_A", down), ("lora_B", up))?;
    check_same_device(name, ("layer", weight.tensor()), ("adapter", down))
}
