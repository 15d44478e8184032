//! The layers that hold weights, and what makes them.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_layers::functional::{add, to_dtype};
use candle_layers::{Activation, Embedding, EmbeddingOptions, Generator, Layer, Linear, LinearOptions};
use candle_layers::{RMSNorm, RMSNormOptions, impl_layer};

use super::config::Config;

/// Makes layers whose weights a checkpoint is to fill.
pub struct Builder<'a> {
    pub config: &'a Config,
    pub dtype: DType,
    pub device: &'a Device,
}

impl Builder<'_> {
    pub fn linear(&self, inputs: usize, outputs: usize, bias: bool) -> Result<Linear> {
        LinearOptions::new(inputs, outputs).bias(bias).build(self.dtype, self.device, &mut Generator::new(0))
    }

    pub fn embedding(&self) -> Result<Embedding> {
        let mut options = EmbeddingOptions::new(self.config.vocab_size, self.config.hidden_size);
        options.padding_idx = self.config.pad_token_id;
        options.build(self.dtype, self.device, &mut Generator::new(0))
    }

    /// Each block has its own, since PReLU and xIELU learn.
    pub fn activation(&self) -> Result<Activation> {
        let mut activation = self.config.activation.deep_clone()?;
        activation.to_dtype(self.dtype)?;
        activation.to_device(self.device)?;
        Ok(activation)
    }

    pub fn norm(&self, size: usize) -> Result<Norm> {
        let weight = RMSNormOptions::new(vec![size]).build(self.dtype, self.device)?.weight().clone();
        Ok(Norm { weight, eps: self.config.rms_norm_eps, is_offset: self.config.has_offset_norms })
    }
}

/// An RMS norm, whose weight may be stored less one.
#[derive(Clone)]
pub struct Norm {
    weight: Tensor,
    eps: f64,
    is_offset: bool,
}

impl_layer!(Norm { weight });

impl Norm {
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }
}

impl Module for Norm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if !self.is_offset {
            return RMSNorm::new(self.weight.clone(), self.eps).forward(x);
        }
        // In a half type, adding one would round most of the weight away.
        let wide = if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let norm = RMSNorm::new(add(&to_dtype(&self.weight, wide)?, 1.0)?, self.eps);
        to_dtype(&norm.forward(&to_dtype(x, wide)?)?, x.dtype())
    }
}
