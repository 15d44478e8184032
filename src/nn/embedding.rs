//! The lookup table.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

use super::construction::Construction;
use super::wrapper::wraps;
use crate::layer;
use crate::ops::padding_id;

/// From ids to their rows of a table. As in candle, the id `u32::MAX` or `i64::MAX` gives zeros.
#[derive(Clone, Debug)]
pub struct Embedding {
    layer: layer::Embedding,
}

wraps!(Embedding, layer::Embedding);

impl Embedding {
    /// A layer around a table of shape `(ids, hidden_size)`.
    pub fn new(embeddings: Tensor, hidden_size: usize) -> Self {
        Construction::with_current(|construction| construction.embedding_weights.insert(embeddings.id()));
        Self { layer: layer::Embedding::new(embeddings, hidden_size) }
    }

    /// The table.
    pub fn embeddings(&self) -> &Tensor {
        self.layer.weight()
    }

    /// The length of a row.
    pub fn hidden_size(&self) -> usize {
        self.layer.hidden_size()
    }
}

impl Module for Embedding {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.layer.forward_ignoring(ids, Some(padding_id(ids.dtype())))
    }
}

/// A layer around the `weight` of `vb`.
pub fn embedding(in_size: usize, out_size: usize, vb: VarBuilder) -> Result<Embedding> {
    let table = candle_nn::embedding(in_size, out_size, vb)?;
    Ok(Embedding::new(table.embeddings().clone(), out_size))
}
