//! Attention from ops that can be differentiated again. Unlike the fused passes, it holds all the scores at once.

use candle_core::{Result, Tensor};

use crate::autograd::Op;
use crate::backend::attention::{Attention, NAME};
use crate::backend::cast;
use crate::ops::arithmetic::{add, scale};
use crate::ops::broadcast::broadcast_to;
use crate::ops::dtype::to_dtype;
use crate::ops::mask::mask;
use crate::ops::matmul::{matmul, transposed};
use crate::ops::softmax::SOFTMAX;
use crate::ops::views::reshape;

/// `(..., heads, queries, keys)`, after dropout. `inputs` are the job's query, key, value and any mask, before
/// broadcasting, with their floats in f32 or f64.
pub fn weights(job: &Attention, inputs: &[Tensor]) -> Result<Tensor> {
    let dtype = job.compute_dtype();
    let queries = scale(&for_each_head(job, &inputs[0])?, job.scale, dtype)?;
    let products = matmul(&queries, &transposed(&for_each_head(job, &inputs[1])?)?)?;
    let mut scores = reshape(&products, job.dims_with(job.queries(), job.keys()))?;
    if let Some(bias) = inputs.get(3).filter(|mask| mask.dtype().is_float()) {
        scores = add(&scores, &to_dtype(bias, dtype)?)?;
    }

    // A hidden key has a weight of zero, and so the softmax's own derivatives pass it over.
    let values = Attention { dropout: None, ..job.clone() }.weights()?;
    let weights = SOFTMAX.record(Op::new(NAME, &[&scores])?, cast(&values, dtype)?, scores.rank() - 1, 1.0)?;
    if job.dropout.is_some() { mask(NAME, &weights, job.dropout_factors()?) } else { Ok(weights) }
}

/// `(..., heads, queries, value_size)`
pub fn output(job: &Attention, inputs: &[Tensor]) -> Result<Tensor> {
    let weights = reshape(&weights(job, inputs)?, (job.heads(), job.queries(), job.keys()))?;
    reshape(&matmul(&weights, &for_each_head(job, &inputs[2])?)?, job.output_dims())
}

/// A stack with one matrix of `x` for each of the query's heads, in all samples.
fn for_each_head(job: &Attention, x: &Tensor) -> Result<Tensor> {
    let (leading, matrix) = x.dims().split_at(x.rank() - 2);
    let (&own_heads, own_samples) = leading.split_last().unwrap_or((&1, &[]));
    let (&heads, samples) = job.query.dims()[..job.query.rank() - 2].split_last().expect("it has heads");
    let group = heads.checked_div(own_heads).unwrap_or(0);

    let grouped = reshape(x, [own_samples, &[own_heads, 1], matrix].concat())?;
    let repeated = broadcast_to(&grouped, &[samples, &[own_heads, group], matrix].concat().into(), x.dtype())?;
    reshape(&repeated, [&[job.heads()], matrix].concat())
}
