//! From the losses of the samples to one.

use candle_core::{DType, Result, Shape, Tensor};

use crate::backend::sum_all;
use crate::config::{Checked, choice, require};
use crate::ops::{quotient_of_sum, reshape, sum_to, to_dtype};
use crate::tensor::{Fresh, compute_dtype};

choice! {
    /// How the losses of the samples are combined. For inputs in f16 or bf16, a mean or a sum is in f32.
    Reduction, "reduction" {
        /// Their mean, and 0 if there are none.
        Mean = "mean",
        /// Their sum.
        Sum = "sum",
        /// Not at all.
        None = "none",
        /// Their sum over the size of the first dimension. Only [`kl_div`](super::kl_div) takes it.
        BatchMean = "batchmean",
    }
}

impl Reduction {
    /// For every loss but the Kullback-Leibler divergence.
    pub(super) fn check_plain(self) -> Checked {
        let reduction = self;
        require!(reduction != Self::BatchMean, reduction, "mean, sum or none");
        Ok(())
    }

    /// What each of `count` losses is multiplied by. Scaling before adding can't overflow.
    pub(super) fn scale(self, count: usize) -> f64 {
        if self == Self::Mean { 1.0 / count.max(1) as f64 } else { 1.0 }
    }

    /// The dtype of the result, for an input of `dtype`. A half type would round a sum coarsely, or overflow.
    pub(super) fn result_dtype(self, dtype: DType) -> DType {
        if self == Self::None { dtype } else { compute_dtype(dtype) }
    }

    pub(super) fn combine(self, terms: Fresh, shape: &Shape) -> Result<Fresh> {
        if self == Self::None {
            return Ok(terms.with_shape(shape));
        }
        let terms = terms.into_tensor();
        sum_all(&terms, terms.dtype())
    }

    /// The result, from `losses` in f32 or f64 that our ops have computed from inputs of `dtype`.
    pub(super) fn apply(self, losses: &Tensor, dtype: DType) -> Result<Tensor> {
        match self {
            Self::None => to_dtype(losses, dtype),
            _ => quotient_of_sum(losses, &().into(), self.scale(losses.elem_count()).recip(), losses.dtype()),
        }
    }

    /// [`combine`](Self::combine), in ops that can be differentiated again.
    pub(super) fn composed(self, terms: &Tensor, shape: &Shape) -> Result<Tensor> {
        if self == Self::None { reshape(terms, shape) } else { sum_to(terms, &().into(), terms.dtype()) }
    }
}
