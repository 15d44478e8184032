//! The norm over groups of channels.

use std::collections::HashMap;

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

use super::wrapper::wraps;
use crate::layer;
use crate::ops::contiguous;

/// Normalises each group of channels of each sample, and then scales and shifts each channel.
#[derive(Clone, Debug)]
pub struct GroupNorm {
    layer: layer::GroupNorm,
}

wraps!(GroupNorm, layer::GroupNorm);

impl GroupNorm {
    /// A layer around these tensors, which have an element for each channel.
    pub fn new(weight: Tensor, bias: Tensor, num_channels: usize, num_groups: usize, eps: f64) -> Result<Self> {
        // candle's view follows a variable, where ours would copy it.
        let flat = |tensor: &Tensor| if tensor.rank() == 1 { Ok(tensor.clone()) } else { tensor.reshape(num_channels) };
        let tensors = HashMap::from([("weight".into(), flat(&weight)?), ("bias".into(), flat(&bias)?)]);
        group_norm(num_groups, num_channels, eps, VarBuilder::from_tensors(tensors, weight.dtype(), weight.device()))
    }
}

impl Module for GroupNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        contiguous(&self.layer.forward(x)?)
    }
}

/// A layer around the `weight` and the `bias` of `vb`.
pub fn group_norm(num_groups: usize, num_channels: usize, eps: f64, vb: VarBuilder) -> Result<GroupNorm> {
    Ok(GroupNorm { layer: layer::group_norm(num_groups, num_channels, eps, vb)? })
}
