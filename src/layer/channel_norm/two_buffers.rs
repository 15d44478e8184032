//! The BatchNorm that has candle-nn's options and its two buffers.

use std::collections::HashMap;

use candle_core::{ModuleT, Result, Tensor};
use candle_nn::{BatchNormConfig, VarBuilder};

use super::batch::check_has_variance;
use crate::init::Init;
use crate::layer::norm::reset_affine;
use crate::ops::{ChannelNorm, Running};
use crate::random::Generator;
use crate::tensor::parameters;
use crate::tree::{Layer, Member, MemberMut, Mode, Visitor, VisitorMut, display_as_layer, stored_mode};

/// candle-nn's batch normalisation on this crate's op, for an input of any rank from 2. Its two running statistics are
/// buffers. [`BatchNorm2d`](crate::BatchNorm2d) and its kin have PyTorch's options, and count their batches too.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    inner: candle_nn::BatchNorm,
    /// candle-nn's layer doesn't expose its config, and its plain constructors can't turn `remove_mean` off.
    config: BatchNormConfig,
    borrows_statistics: bool,
    mode: Mode,
}

/// [`BatchNorm::new`], under candle-nn's name.
pub fn batch_norm(num_features: usize, config: impl Into<BatchNormConfig>, builder: VarBuilder) -> Result<BatchNorm> {
    BatchNorm::new(num_features, config, builder)
}

impl BatchNorm {
    /// The layer that [`candle_nn::batch_norm()`] makes.
    pub fn new(num_features: usize, config: impl Into<BatchNormConfig>, builder: VarBuilder) -> Result<Self> {
        let config = config.into();
        Ok(Self::around(candle_nn::batch_norm(num_features, config, builder)?, config.remove_mean))
    }

    pub(crate) fn around(inner: candle_nn::BatchNorm, remove_mean: bool) -> Self {
        parameters::register(inner.weight_and_bias().into_iter().flat_map(<[_; 2]>::from));
        let affine = inner.weight_and_bias().is_some();
        let config = BatchNormConfig { eps: inner.eps(), remove_mean, affine, momentum: inner.momentum() };
        Self { inner, config, borrows_statistics: false, mode: Mode::default() }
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
        let mut tensors = Vec::new();
        if let Some((weight, bias)) = self.inner.weight_and_bias() {
            tensors.push(("weight", weight.clone(), true));
            tensors.push(("bias", bias.clone(), true));
        }
        tensors.push(("running_mean", self.inner.running_mean().clone(), false));
        tensors.push(("running_var", self.inner.running_var().clone(), false));
        tensors
    }

    fn rebuilt_from(&self, tensors: HashMap<String, Tensor>) -> Result<candle_nn::BatchNorm> {
        let mean = tensors["running_mean"].clone();
        let builder = VarBuilder::from_tensors(tensors, mean.dtype(), mean.device());
        candle_nn::batch_norm(mean.elem_count(), self.config, builder)
    }
}

impl ModuleT for BatchNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let name = "batch_norm";
        if train {
            check_has_variance(name, x)?;
        }
        let BatchNormConfig { eps, momentum, remove_mean, .. } = self.config;
        let (weight, bias) = self.inner.weight_and_bias().unzip();
        let running = Some(Running {
            mean: self.inner.running_mean(),
            variance: self.inner.running_var(),
            batches: None,
            momentum: Some(momentum),
            is_updated: !self.borrows_statistics,
        });
        ChannelNorm { name, groups: None, weight, bias, running, training: train, eps, centred: remove_mean }.apply(x)
    }
}

impl Layer for BatchNorm {
    stored_mode!();

    fn own_settings(&self) -> String {
        let features = self.inner.running_mean().elem_count();
        let BatchNormConfig { eps, momentum, affine, .. } = self.config;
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

    fn set_borrows_statistics(&mut self, borrows: bool) {
        self.borrows_statistics = borrows;
    }

    fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
        let (weight, bias) = self.inner.weight_and_bias().unzip();
        reset_affine(weight, bias, generator)?;
        Init::Ones.fill(self.inner.running_var(), generator)?;
        Init::Zeros.fill(self.inner.running_mean(), generator)
    }
}

display_as_layer!(BatchNorm);
