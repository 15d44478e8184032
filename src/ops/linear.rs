//! `x · weightᵀ + bias`.

use candle_core::{Result, Tensor, bail};

use crate::autograd::{Op, Term, prefers_stock_ops};
use crate::backend::{matmul, reshaped, stock_matmul, sum_columns};
use crate::tensor::{check_float, check_same_device, check_same_dtype};

/// Applies a `weight` of shape `(out_features, in_features)` to the last dimension of `x`.
pub fn linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let out_features = check_linear("linear", x, weight, bias)?;
    let in_features = weight.dim(1)?;
    let batch = &x.dims()[..x.rank() - 1];
    let rows: usize = batch.iter().product();
    let out_shape = [batch, &[out_features]].concat();
    if prefers_stock_ops() {
        return stock_matmul(&x.reshape((rows, in_features))?, &weight.t()?, bias)?.reshape(out_shape);
    }

    let op = Op::new("linear", &Vec::from_iter([x, weight].into_iter().chain(bias)));
    let x_rows = reshaped(&op.keep(x), (rows, in_features))?;
    let weight = op.keep(weight);
    let y = matmul(&x_rows, &weight.t()?, bias)?.with_shape(out_shape);

    // Each of the two gradients reads only the other tensor.
    let x_shape = x.shape().clone();
    let weight_shape = weight.shape().clone();
    let for_x = op.wants(0).then_some(weight);
    let for_weight = op.wants(1).then_some(x_rows);
    let wants_bias = op.wants(2);
    op.record(y, move |grad| {
        let grad = reshaped(&grad, (rows, out_features))?;
        let transposed = grad.t()?;
        let by_x = for_x.clone().map(|right| Term::Product { left: grad.clone(), right, shape: x_shape.clone() });
        let by_weight =
            for_weight.clone().map(|right| Term::Product { left: transposed, right, shape: weight_shape.clone() });
        let by_bias = if wants_bias { Some(Term::from(sum_columns(&grad, grad.dtype())?)) } else { None };
        Ok(vec![by_x, by_weight, by_bias])
    })
}

/// Gives `out_features`.
pub fn check_linear(name: &str, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<usize> {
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
    for parameter in std::iter::once(weight).chain(bias) {
        check_same_dtype(name, ("input", x), ("layer", parameter))?;
        check_same_device(name, ("input", x), ("layer", parameter))?;
    }
    check_float(name, x.dtype())?;
    Ok(out_features)
}
