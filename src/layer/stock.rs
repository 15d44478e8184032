//! candle-nn's own layers, in the tree.

use std::collections::HashMap;

use candle_core::{ModuleT, Result, Tensor};
use candle_nn::{BatchNormConfig, Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, Embedding, VarBuilder};

use super::norm::reset_affine;
use crate::autograd::is_recomputing;
use crate::init::{Init, NormalOptions, fill_like_linear};
use crate::random::Generator;
use crate::tree::{Layer, Member, MemberMut, Mode, Visitor, VisitorMut, display_as_layer, stored_mode};

/// candle hides the fields, so replacing a tensor means making the layer again.
macro_rules! weight_and_bias {
    ($type:ty, |$layer:ident| $settings:expr $(, $config:ident)?) => {
        impl Layer for $type {
            fn own_settings(&self) -> String {
                let $layer = self;
                format!("{}, bias={}", $settings, self.bias().is_some())
            }

            fn visit<'a>(&'a self, visitor: Visitor<'_, 'a>) {
                visitor("weight", Member::Parameter(self.weight().clone()));
                if let Some(bias) = self.bias() {
                    visitor("bias", Member::Parameter(bias.clone()));
                }
            }

            fn visit_mut(&mut self, visitor: VisitorMut) -> Result<()> {
                let mut weight = self.weight().clone();
                let mut bias = self.bias().cloned();
                visitor("weight", MemberMut::Parameter(&mut weight))?;
                if let Some(bias) = &mut bias {
                    visitor("bias", MemberMut::Parameter(bias))?;
                }
                *self = Self::new(weight, bias $(, *self.$config())?);
                Ok(())
            }

            fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
                fill_like_linear((self.weight(), None), (self.bias(), None), generator)
            }
        }
    };
}

weight_and_bias!(candle_nn::Linear, |layer| {
    let (outputs, inputs) = layer.weight().dims2().unwrap_or_default();
    format!("in_features={inputs}, out_features={outputs}")
});

macro_rules! convolutions {
    ($($type:ty),*) => {$(
        weight_and_bias!($type, |layer| {
            let shape = layer.weight().dims();
            let config = layer.config();
            let stride = config.stride;
            let padding = config.padding;
            let dilation = config.dilation;
            format!("weight={shape:?}, stride={stride}, padding={padding}, dilation={dilation}")
        }, config);
    )*};
}
convolutions!(Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d);

impl Layer for Embedding {
    fn own_settings(&self) -> String {
        format!("num_embeddings={}, embedding_dim={}", self.embeddings().dim(0).unwrap_or_default(), self.hidden_size())
    }

    fn visit<'a>(&'a self, visitor: Visitor<'_, 'a>) {
        visitor("weight", Member::Parameter(self.embeddings().clone()));
    }

    fn visit_mut(&mut self, visitor: VisitorMut) -> Result<()> {
        let mut weight = self.embeddings().clone();
        visitor("weight", MemberMut::Parameter(&mut weight))?;
        *self = Self::new(weight, self.hidden_size());
        Ok(())
    }

    fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
        Init::Normal(NormalOptions::default()).fill(self.embeddings(), generator)
    }
}

/// candle-nn's batch normalisation, with a stored mode. Its running statistics are buffers.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    inner: candle_nn::BatchNorm,
    /// candle has no way to read this back, or to make a layer with it off from plain tensors.
    config: BatchNormConfig,
    mode: Mode,
}

impl BatchNorm {
    /// The layer that [`candle_nn::batch_norm()`] makes.
    pub fn new(num_features: usize, config: impl Into<BatchNormConfig>, builder: VarBuilder) -> Result<Self> {
        let config = config.into();
        Ok(Self { inner: candle_nn::batch_norm(num_features, config, builder)?, config, mode: Mode::default() })
    }

    /// candle-nn's layer.
    pub fn inner(&self) -> &candle_nn::BatchNorm {
        &self.inner
    }

    /// The forward pass in the mode that [`train`](Layer::train) or [`eval`](Layer::eval) stored.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_t(x, self.mode.is_training())
    }

    /// Each tensor's name, the tensor, and whether it is learnt.
    fn tensors(&self) -> Vec<(&'static str, Tensor, bool)> {
        let affine = self
            .inner
            .weight_and_bias()
            .into_iter()
            .flat_map(|(weight, bias)| [("weight", weight, true), ("bias", bias, true)]);
        let statistics =
            [("running_mean", self.inner.running_mean(), false), ("running_var", self.inner.running_var(), false)];
        affine.chain(statistics).map(|(name, tensor, learnt)| (name, tensor.clone(), learnt)).collect()
    }

    /// A layer with the same parameters, whose training leaves this one's running statistics alone.
    fn with_copied_statistics(&self) -> Result<candle_nn::BatchNorm> {
        let mut tensors = HashMap::new();
        for (name, tensor, learnt) in self.tensors() {
            tensors.insert(name.to_owned(), if learnt { tensor } else { tensor.detach().copy()? });
        }
        self.rebuilt_from(tensors)
    }

    fn rebuilt_from(&self, tensors: HashMap<String, Tensor>) -> Result<candle_nn::BatchNorm> {
        let mean = tensors["running_mean"].clone();
        let builder = VarBuilder::from_tensors(tensors, mean.dtype(), mean.device());
        candle_nn::batch_norm(mean.elem_count(), self.config, builder)
    }
}

impl ModuleT for BatchNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        if train && is_recomputing() {
            return self.with_copied_statistics()?.forward_t(x, train);
        }
        self.inner.forward_t(x, train)
    }
}

impl Layer for BatchNorm {
    stored_mode!();

    fn own_settings(&self) -> String {
        let (features, BatchNormConfig { eps, momentum, affine, .. }) =
            (self.inner.running_mean().elem_count(), self.config);
        format!("num_features={features}, eps={eps:e}, momentum={momentum}, affine={affine}")
    }

    fn visit<'a>(&'a self, visitor: Visitor<'_, 'a>) {
        for (name, tensor, learnt) in self.tensors() {
            visitor(name, if learnt { Member::Parameter(tensor) } else { Member::Buffer(tensor) });
        }
    }

    fn visit_mut(&mut self, visitor: VisitorMut) -> Result<()> {
        let mut tensors = HashMap::new();
        for (name, mut tensor, learnt) in self.tensors() {
            visitor(name, if learnt { MemberMut::Parameter(&mut tensor) } else { MemberMut::Buffer(&mut tensor) })?;
            tensors.insert(name.to_owned(), tensor);
        }
        self.inner = self.rebuilt_from(tensors)?;
        Ok(())
    }

    fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
        let (weight, bias) = self.inner.weight_and_bias().unzip();
        reset_affine(weight, bias, generator)?;
        reset_affine(Some(self.inner.running_var()), Some(self.inner.running_mean()), generator)
    }
}

display_as_layer!(BatchNorm);
