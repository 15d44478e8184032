//! The method that serves every case: a chunk of queries at a time, around a library's matrix products.
//!
//! The heads that share a key head are stacked, so a chunk's scores are `(key_heads, group · queries, keys)`.

use std::ops::Range;

use candle_core::{D, Result, Tensor};

use super::formulas::{Dropped, MaskToBias, ScoresGradient, Weights};
use super::job::{Attention, Chunk, Gradients, NAME, QUERIES_IN_A_CHUNK};
use crate::backend::basic::{SCALED, add_into, arange, cast, concatenate, dense, filled};
use crate::backend::kernel::Kernel;
use crate::backend::launch::Launch;
use crate::backend::matmul::products::stacked_product;
use crate::backend::sums::sum_to_shape;
use crate::tensor::{Backend, Fresh};

/// The gradient that a backward pass starts from.
#[derive(Clone, Copy)]
pub enum Upstream<'a> {
    OfOutput(&'a Tensor),
    OfWeights(&'a Tensor),
}

/// An attention that has scores, with what all its chunks read.
pub struct Chunked<'a> {
    job: &'a Attention,
    /// As [`as_factor`] gives it.
    key: Tensor,
    /// A column that numbers a chunk's queries.
    numbers: Tensor,
    /// The bias if there is no mask.
    zero: Tensor,
}

fn rows(tensor: &Tensor, rows: &Range<usize>) -> Result<Tensor> {
    tensor.narrow(D::Minus2, rows.start, rows.len())
}

/// A chunk's part of a tensor that broadcasts to the scores.
fn part(tensor: &Tensor, chunk: &Chunk) -> Result<Tensor> {
    let mut part = tensor.clone();
    for (dim, range) in [(D::Minus2, &chunk.queries), (D::Minus1, &chunk.keys)] {
        if part.dim(dim)? > 1 {
            part = part.narrow(dim, range.start, range.len())?;
        }
    }
    Ok(part)
}

/// The key or the value, for products. A GPU needs a dense stack of rank 3, in the dtype that attention computes in. The
/// CPU reads a cache where it lies.
fn as_factor(job: &Attention, heads: &Tensor) -> Result<Tensor> {
    let size = heads.dim(D::Minus1)?;
    if Backend::of(heads.device()).is_gpu() {
        return dense(heads, job.compute_dtype())?.reshape((job.key_heads(), job.keys(), size));
    }
    // With any other layout, a product would sum in another order.
    let has_rows = matches!(*heads.stride(), [.., row_stride, 1] if size > 1 && row_stride >= size);
    if has_rows { Ok(heads.clone()) } else { dense(heads, heads.dtype()) }
}

impl<'a> Chunked<'a> {
    pub fn new(job: &'a Attention) -> Result<Self> {
        let dtype = job.compute_dtype();
        let device = job.query.device();
        let zero = filled(0.0, (), dtype, device)?;
        let numbers = arange(job.queries().min(QUERIES_IN_A_CHUNK), dtype, device)?.unsqueeze(1)?;
        let key = as_factor(job, &job.key)?;
        Ok(Self { job, key, numbers, zero })
    }

    /// As [`Attention::output_nesting`] stores it.
    pub fn output(&self) -> Result<Fresh> {
        let value = as_factor(self.job, &self.job.value)?;
        let nesting = self.job.output_nesting();
        let mut outputs = Vec::new();
        for chunk in self.job.chunks() {
            let weights = self.weights(&chunk, &self.scaled_queries(&chunk)?)?;
            self.drop_some(&chunk, &weights)?;
            let output = stacked_product(&weights, &rows(&value, &chunk.keys)?)?;
            outputs.push(nesting.stored_view(&self.unstacked(&chunk, &output)?)?);
        }
        concatenate(&Vec::from_iter(&outputs), nesting.places()[self.job.query.rank() - 2])
    }

    /// Adds the weights, after dropout, to `(..., heads, queries, keys)`.
    pub fn add_weights_into(&self, whole: &Tensor) -> Result<()> {
        for chunk in self.job.chunks() {
            let weights = self.weights(&chunk, &self.scaled_queries(&chunk)?)?;
            self.drop_some(&chunk, &weights)?;
            add_into(&part(whole, &chunk)?, &self.unstacked(&chunk, &weights)?)?;
        }
        Ok(())
    }

    /// Adds what dropout multiplies each weight by to `(..., heads, queries, keys)`.
    pub fn add_dropout_factors_into(&self, whole: &Tensor) -> Result<()> {
        for chunk in self.job.chunks() {
            let part = part(whole, &chunk)?;
            let factors = filled(1.0, part.shape(), part.dtype(), part.device())?;
            self.drop_some(&chunk, &factors)?;
            add_into(&part, &factors)?;
        }
        Ok(())
    }

    pub fn add_gradients_into(&self, sums: &Gradients, upstream: Upstream) -> Result<()> {
        const SCORES_GRADIENT: Kernel = Kernel::rows::<ScoresGradient, _, _>();
        let job = self.job;
        let value = as_factor(self.job, &self.job.value)?;
        for chunk in job.chunks() {
            let queries = self.scaled_queries(&chunk)?;
            let weights = self.weights(&chunk, &queries)?;
            let (by_output, by_weights) = match upstream {
                Upstream::OfOutput(grad) => {
                    let grad = self.stacked(cast(&rows(grad, &chunk.queries)?, job.compute_dtype())?)?;
                    let by_weights = stacked_product(&grad, &rows(&value, &chunk.keys)?.t()?)?;
                    (Some(grad), by_weights)
                }
                Upstream::OfWeights(grad) => (None, self.stacked(cast(&part(grad, &chunk)?, job.compute_dtype())?)?),
            };
            self.drop_some(&chunk, &by_weights)?;
            let [] = Launch::new(NAME, &SCORES_GRADIENT, &weights).read(&weights)?.update(&by_weights)?.run()?;
            let by_scores = by_weights;

            if let (Some(sum), Some(by_output)) = (&sums.value, by_output) {
                self.drop_some(&chunk, &weights)?;
                self.add_for_keys(sum, &chunk, &weights, &by_output)?;
            }
            if let Some(sum) = &sums.key {
                self.add_for_keys(sum, &chunk, &by_scores, &queries)?;
            }
            if let Some(sum) = &sums.mask {
                let part = part(sum, &chunk)?;
                let term = sum_to_shape(&self.unstacked(&chunk, &by_scores)?, part.shape(), part.dtype())?;
                add_into(&part, &term.into_tensor())?;
            }
            if let Some(sum) = &sums.query {
                let term = self.scaled(&stacked_product(&by_scores, &rows(&self.key, &chunk.keys)?)?)?;
                add_into(&rows(sum, &chunk.queries)?, &self.unstacked(&chunk, &term.into_tensor())?)?;
            }
        }
        Ok(())
    }

    /// Adds `scoresᵀ · factor` to the chunk's rows of a key's or a value's gradient.
    fn add_for_keys(&self, sum: &Tensor, chunk: &Chunk, scores: &Tensor, factor: &Tensor) -> Result<()> {
        let part = rows(sum, &chunk.keys)?;
        add_into(&part, &stacked_product(&scores.t()?, factor)?.reshape(part.shape())?)
    }

    fn scaled(&self, x: &Tensor) -> Result<Fresh> {
        let dtype = self.job.compute_dtype();
        let [scaled] = Launch::new(NAME, &SCALED, x).options(&[self.job.scale]).read(x)?.write(dtype).run()?;
        Ok(scaled)
    }

    fn scaled_queries(&self, chunk: &Chunk) -> Result<Tensor> {
        self.stacked(self.scaled(&rows(&self.job.query, &chunk.queries)?)?)
    }

    fn stacked(&self, of_heads: Fresh) -> Result<Tensor> {
        let of_heads = of_heads.into_tensor();
        let rows = self.job.heads_in_a_group() * of_heads.dim(D::Minus2)?;
        let key_heads = &self.key.dims()[..self.key.rank() - 2];
        of_heads.reshape([key_heads, &[rows, of_heads.dim(D::Minus1)?]].concat())
    }

    fn unstacked(&self, chunk: &Chunk, stack: &Tensor) -> Result<Tensor> {
        stack.reshape(self.job.dims_with(chunk.queries.len(), stack.dim(D::Minus1)?))
    }

    /// Before dropout.
    fn weights(&self, chunk: &Chunk, scaled_queries: &Tensor) -> Result<Tensor> {
        const WEIGHTS: Kernel = Kernel::rows::<Weights, _, _>();
        let keys = rows(&self.key, &chunk.keys)?;
        let scores = self.unstacked(chunk, &stacked_product(scaled_queries, &keys.t()?)?)?;
        let bias = self.bias(chunk)?;
        let numbers = self.numbers.narrow(0, 0, chunk.queries.len())?;
        let shift = chunk.queries.start as f64 - chunk.keys.start as f64;
        let band = [self.job.band.first, self.job.band.last].map(|edge| edge as f64 + shift);
        let launch = Launch::new(NAME, &WEIGHTS, &scores).options(&band);
        let [weights] = launch.read(&scores)?.read(&bias)?.read(&numbers)?.write(scores.dtype()).run()?;
        self.stacked(weights)
    }

    fn bias(&self, chunk: &Chunk) -> Result<Tensor> {
        const MASK_TO_BIAS: Kernel = Kernel::map::<MaskToBias, _, _, _>();
        let Some(mask) = &self.job.mask else { return Ok(self.zero.clone()) };
        let mask = part(mask, chunk)?;
        let dtype = self.job.compute_dtype();
        if mask.dtype().is_int() {
            let options = [u8::from(self.job.zeros_hide).into()];
            let [bias] = Launch::new(NAME, &MASK_TO_BIAS, &mask).options(&options).read(&mask)?.write(dtype).run()?;
            return Ok(bias.into_tensor());
        }
        if mask.dtype() == dtype { Ok(mask) } else { Ok(cast(&mask, dtype)?.into_tensor()) }
    }

    /// Applies the chunk's dropout, if there is one, to its weights or their gradient.
    fn drop_some(&self, chunk: &Chunk, values: &Tensor) -> Result<()> {
        const DROPPED: Kernel = Kernel::map::<Dropped, _, _, _>();
        let Some(drops) = self.job.dropout else { return Ok(()) };
        let options = [drops.p, drops.scale()];
        let launch = Launch::new(NAME, &DROPPED, values).options(&options).rng_key(drops.noise_key_of(chunk));
        let [] = launch.update(values)?.run()?;
        Ok(())
    }
}
