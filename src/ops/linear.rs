//! `x · weightᵀ + bias`.

use candle_core::{Result, Tensor, bail};

use super::broadcast::sum_to;
use super::matmul::product_term;
use super::views::{contiguous, reshape};
use super::weight::{input_term, save_weight};
use crate::autograd::{Op, Term};
use crate::backend::Weight;
use crate::tensor::{check_float, check_same_device, check_same_dtype};

/// `x · weightᵀ + bias` over the last dimension of `x`, for a `weight` of shape `(out_features, in_features)`.
pub fn linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    linear_by(x, &weight.into(), bias)
}

/// [`linear`], by a weight that may be quantised.
pub fn linear_by(x: &Tensor, weight: &Weight, bias: Option<&Tensor>) -> Result<Tensor> {
    let [out_features, in_features] = check_linear("linear", x, weight, bias)?;
    let batch = &x.dims()[..x.rank() - 1];
    let rows: usize = batch.iter().product();
    let out_shape = [batch, &[out_features]].concat();
    let x = &contiguous(x)?;

    // The weight is saved only for the input's gradient, and the input only for the weight's.
    let mut op = Op::new("linear", &[x, weight.tensor()])?.and(bias.as_slice())?;
    let for_x = op.needs_grad(0).then(|| save_weight(&mut op, weight));
    let for_weight = op.needs_grad(1).then(|| op.save(x));
    let y = weight.project(&reshape(&x.detach(), (rows, in_features))?, bias)?.with_shape(out_shape);

    let x_shape = x.shape().clone();
    let weight_shape = (out_features, in_features).into();
    op.record_with_context(y, move |context, grad| {
        let grad = reshape(&grad, (rows, out_features))?;
        let for_x = for_x.as_ref().filter(|_| context.wants(0));
        let for_weight = for_weight.as_ref().filter(|_| context.wants(1));
        let by_x = for_x.map(|weight| input_term(&grad, weight, &x_shape));
        let by_weight = for_weight.map(|x| product_term(&grad.t()?, &reshape(x, (rows, in_features))?, &weight_shape));
        let by_bias = context.wants(2).then(|| sum_to(&grad, &out_features.into(), grad.dtype()).map(Term::made_by_op));
        Ok(vec![by_x.transpose()?, by_weight.transpose()?, by_bias.transpose()?])
    })
}

/// Checks the shapes, dtypes and devices, and returns `out_features` and `in_features`.
pub fn check_linear(name: &str, x: &Tensor, weight: &Weight, bias: Option<&Tensor>) -> Result<[usize; 2]> {
    if x.dtype().is_float() && weight.dtype().is_int() {
        bail!("{name}: the weight has dtype {}; if it is quantised, use its layer", weight.dtype().as_str())
    }
    let Some(&width) = x.dims().last() else { bail!("{name}: the input must not be a scalar") };
    let &[out_features, in_features] = weight.dims() else {
        bail!("{name}: the weight must be a matrix, but has shape {:?}", weight.dims())
    };
    if in_features != width {
        bail!("{name}: in_features is {in_features}, but its input has {width} features (from shape {:?})", x.dims())
    }
    if let Some(bias) = bias.filter(|bias| bias.dims() != [out_features]) {
        bail!("{name}: out_features is {out_features}, but the bias has shape {:?}", bias.dims())
    }
    weight.check_input(name, "input", x)?;
    if let Some(bias) = bias {
        check_same_dtype(name, ("input", x), ("layer", bias))?;
        check_same_device(name, ("input", x), ("layer", bias))?;
    }
    check_float(name, x.dtype())?;
    Ok([out_features, in_features])
}
