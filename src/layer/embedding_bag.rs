//! Sums, means and maxima of bags of embeddings.

use std::ops::RangeInclusive;

use candle_core::{DType, Device, Module, Result, Tensor, bail};
use candle_nn::VarBuilder;

use super::embedding::{Embedding, EmbeddingOptions};
use super::outline::{Dims, Fitted, Outline};
use crate::backend::filled;
use crate::config::{Options, choice, options, require};
use crate::ops::{Bags, div, is_equal, masked_fill, maximum, mul, narrow, padding_row, reshape, to_dtype, widen};
use crate::random::Generator;
use crate::tensor::{collected, transfer};
use crate::tree::{Layer, display_as_layer};

const NAME: &str = "embedding_bag";

choice! {
    /// How an [`EmbeddingBag`] combines the rows of a bag.
    EmbeddingBagMode, "mode" {
        /// Their sum.
        Sum = "sum",
        /// Their mean.
        Mean = "mean",
        /// The largest of each column.
        Max = "max",
    }
}

options! {
    /// The options of an [`EmbeddingBag`].
    #[derive(Copy)]
    EmbeddingBagOptions(
        /// The number of rows.
        num_embeddings: usize,
        /// The size of each.
        embedding_dim: usize,
    ) {
        /// Each row that is looked up is first shrunk to at most this norm, in the weight itself.
        max_norm: Option<f64> as f64 = None,
        /// The `p` of that norm.
        norm_type: f64 = 2.0,
        /// Whether a row's gradient is divided by the number of its ids in the input.
        scale_grad_by_freq: bool = false,
        /// How a bag's rows are combined.
        mode: EmbeddingBagMode = EmbeddingBagMode::Mean,
        /// It changes nothing: candle has no sparse tensors, so the same gradient is dense.
        sparse: bool = false,
        /// Whether the last offset is where the last bag ends.
        include_last_offset: bool = false,
        /// A row that starts as zeros, and counts in no bag. A negative one counts from the end.
        padding_idx: Option<i64> as i64 = None,
    }
    check {
        EmbeddingOptions { num_embeddings, embedding_dim, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse }
            .check()?;
        require!(!scale_grad_by_freq || mode != EmbeddingBagMode::Max, scale_grad_by_freq, "false in the mode max");
    }
}

impl EmbeddingBagOptions {
    /// A new layer, whose weight is drawn from `N(0, 1)`.
    pub fn build(&self, dtype: DType, device: &Device, generator: &mut Generator) -> Result<EmbeddingBag> {
        let options = self.checked("EmbeddingBag")?;
        Ok(EmbeddingBag { options, table: self.table().build(dtype, device, generator)? })
    }

    /// A layer around the `weight` of `builder`.
    pub fn build_from(&self, builder: VarBuilder) -> Result<EmbeddingBag> {
        Ok(EmbeddingBag { options: self.checked("EmbeddingBag")?, table: self.table().build_from(builder)? })
    }

    fn table(&self) -> EmbeddingOptions {
        let Self {
            num_embeddings, embedding_dim, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, ..
        } = *self;
        EmbeddingOptions { num_embeddings, embedding_dim, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse }
    }
}

/// An [`Embedding`] that gives one row for each bag of ids. An empty bag gives zeros.
///
/// Its `forward` takes a matrix of ids, with a bag in each row.
#[derive(Clone, Debug)]
pub struct EmbeddingBag {
    options: EmbeddingBagOptions,
    table: Embedding,
}

impl EmbeddingBag {
    /// The options.
    pub fn options(&self) -> &EmbeddingBagOptions {
        &self.options
    }

    /// The weight.
    pub fn weight(&self) -> &Tensor {
        self.table.weight()
    }

    /// The forward pass for a vector of `ids`, in which the bags begin at the `offsets`. In the mode `Sum`, each id's
    /// row may be multiplied by one of `per_sample_weights`.
    pub fn forward_with_offsets(
        &self,
        ids: &Tensor,
        offsets: &[usize],
        per_sample_weights: Option<&Tensor>,
    ) -> Result<Tensor> {
        let &[count] = ids.dims() else {
            bail!("{NAME}: with offsets the ids must be a vector, but have shape {:?}", ids.dims())
        };
        let mut bounds = offsets.to_vec();
        match offsets.last() {
            _ if !self.options.include_last_offset => bounds.push(if offsets.is_empty() { 0 } else { count }),
            Some(&end) if end <= count => {}
            _ => bail!("{NAME}: with include_last_offset, there must be a last offset of at most {count}"),
        }
        let bags = Bags::new(NAME, &bounds)?;
        if let Some(weights) = per_sample_weights {
            self.check_sample_weights(ids, weights)?;
        }
        let in_bags = |of_ids| narrow(of_ids, 0, 0, bounds[bounds.len() - 1]);
        self.reduce(&bags, &in_bags(ids)?, per_sample_weights.map(in_bags).transpose()?)
    }

    fn check_sample_weights(&self, ids: &Tensor, weights: &Tensor) -> Result<()> {
        if self.options.mode != EmbeddingBagMode::Sum {
            bail!("{NAME}: only the mode sum takes per_sample_weights, and this is {}", self.options.mode)
        }
        if weights.shape() != ids.shape() {
            bail!("{NAME}: per_sample_weights must have shape {:?}, but have {:?}", ids.dims(), weights.dims())
        }
        let [wanted, given] = [self.table.stored_weight().dtype(), weights.dtype()].map(|dtype| dtype.as_str());
        if given != wanted {
            bail!("{NAME}: per_sample_weights must have the weight's dtype {wanted}, but have {given}")
        }
        Ok(())
    }

    fn reduce(&self, bags: &Bags, ids: &Tensor, per_sample_weights: Option<Tensor>) -> Result<Tensor> {
        let EmbeddingBagOptions { num_embeddings, mode, padding_idx, .. } = self.options;
        let column = (ids.elem_count(), 1);
        let mut rows = widen(NAME, &self.table.forward(ids)?)?;
        let mut counted = filled(1.0, column, rows.dtype(), rows.device())?;
        if let Some(weights) = per_sample_weights {
            rows = mul(&rows, reshape(&widen(NAME, &weights)?, column)?)?;
        }
        if let Some(padding) = padding_idx.and_then(|index| padding_row(index, num_embeddings)) {
            let is_padding = is_equal(&reshape(ids, column)?, padding as f64)?;
            let is_padding = transfer(&is_padding, rows.device())?;
            rows =
                masked_fill(&rows, &is_padding, if mode == EmbeddingBagMode::Max { f64::NEG_INFINITY } else { 0.0 })?;
            counted = masked_fill(&counted, &is_padding, 0.0)?;
        }
        let combined = match mode {
            EmbeddingBagMode::Sum => bags.sums(&rows)?,
            EmbeddingBagMode::Mean => div(&bags.sums(&rows)?, maximum(&bags.sums(&counted)?, 1.0)?)?,
            EmbeddingBagMode::Max => {
                let is_empty = is_equal(&bags.sums(&counted)?, 0.0)?;
                masked_fill(&bags.maxima(&rows)?, &is_empty, 0.0)?
            }
        };
        to_dtype(&combined, self.table.stored_weight().dtype())
    }
}

impl Module for EmbeddingBag {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let &[count, length] = ids.dims() else {
            bail!(
                "{NAME}: the ids must be a matrix, but have shape {:?}; for a vector, use `forward_with_offsets`",
                ids.dims()
            )
        };
        let bounds = collected((0..count + 1).map(|bag| bag * length))?;
        self.reduce(&Bags::new(NAME, &bounds)?, &reshape(ids, count * length)?, None)
    }
}

impl Layer for EmbeddingBag {
    fn name(&self) -> String {
        "EmbeddingBag".into()
    }

    fn own_settings(&self) -> String {
        self.options.describe()
    }

    fn wrapped(&self) -> Option<&dyn Layer> {
        Some(&self.table)
    }

    fn wrapped_mut(&mut self) -> Option<&mut dyn Layer> {
        Some(&mut self.table)
    }
}

display_as_layer!(EmbeddingBag);

impl Outline for EmbeddingBagOptions {
    fn stored_elements(&self) -> usize {
        self.table().stored_elements()
    }

    fn ranks(&self) -> RangeInclusive<usize> {
        2..=2
    }

    fn output_dims(&self, dims: Dims) -> Fitted<Dims> {
        Ok(vec![dims[0], Some(self.embedding_dim)])
    }
}
