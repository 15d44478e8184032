//! What the encoder's and the decoder's layers share: their options, their parts and their residual branches.

use candle_core::{DType, Device, Module, ModuleT, Result, Tensor};
use candle_nn::{LayerNormConfig, VarBuilder};

use super::masks::AttentionMasks;
use super::multihead::{MultiheadAttention, MultiheadAttentionOptions};
use crate::activation::{Activation, Dropout, DropoutOptions};
use crate::config::{Checked, require};
use crate::layer::linear::{Linear, LinearOptions};
use crate::layer::norm::{LayerNorm, LayerNormOptions, layer_norm};
use crate::layer::outline::Outline;
use crate::layer::parameter::fresh_copy;
use crate::ops::add;
use crate::random::Generator;
use crate::tensor::elements;
use crate::tree::{Layer, MemberMut, register_parameters};

/// Declares the options of a transformer layer, which PyTorch gives both kinds alike.
macro_rules! transformer_options {
    ($name:ident, $layer:ident) => {
        $crate::config::options! {
            #[doc = concat!("The options of a [`", stringify!($layer), "`].")]
            $name(
                /// The last size of the input and of the output.
                d_model: usize,
                /// How many heads share that.
                nhead: usize,
            ) {
                /// The size inside the feed-forward network.
                dim_feedforward: usize = 2048,
                /// The chance of each dropout, in training.
                dropout: f64 = 0.1,
                /// The activation inside the feed-forward network.
                activation: $crate::activation::Activation as impl Into<$crate::activation::Activation> =
                    $crate::activation::ReLU::default().into(),
                /// What the norms add to the variance.
                layer_norm_eps: f64 = 1e-5,
                /// Whether inputs and outputs are `(batch, length, size)`, and not `(length, batch, size)`.
                batch_first: bool = false,
                /// Whether each norm begins its branch, instead of following the residual sum.
                norm_first: bool = false,
                /// Whether the linear layers and the norms have biases.
                bias: bool = true,
            }
            check {
                $crate::config::require!(d_model > 0, d_model, "at least 1");
                $crate::config::require!(nhead > 0, nhead, "at least 1");
                $crate::config::require!(d_model.is_multiple_of(nhead), d_model, "a multiple of nhead ({nhead})");
                $crate::config::require!((0.0..=1.0).contains(&dropout), dropout, "from 0 to 1");
                $crate::config::require!(layer_norm_eps >= 0.0, layer_norm_eps, "at least 0");
                super::block::check_activation(activation)?;
            }
        }

        super::block::builders!($name, $layer);

        impl $name {
            fn parts(&self) -> super::block::Parts {
                let Self { d_model, nhead, dim_feedforward, dropout, layer_norm_eps, batch_first, bias, .. } = *self;
                let attention = super::multihead::MultiheadAttentionOptions::new(d_model, nhead);
                super::block::Parts {
                    attention: attention.dropout(dropout).bias(bias).batch_first(batch_first),
                    dim_feedforward,
                    activation: self.activation.clone(),
                    layer_norm_eps,
                }
            }
        }
    };
}
pub(super) use transformer_options;

/// Gives options their `build` and `build_from`, for a layer whose `new` takes them and a [`Source`].
macro_rules! builders {
    ($options:ident, $layer:ident) => {
        impl $options {
            /// A new layer. With the same seed it has PyTorch's weights.
            pub fn build(
                &self,
                dtype: candle_core::DType,
                device: &candle_core::Device,
                generator: &mut $crate::random::Generator,
            ) -> candle_core::Result<$layer> {
                generator.rewind_on_error(|generator| {
                    $layer::new(self, super::block::Source::Drawn { dtype, device, generator })
                })
            }

            /// A layer around the tensors of `builder`. Its dropouts have seeds from the system.
            pub fn build_from(&self, builder: candle_nn::VarBuilder) -> candle_core::Result<$layer> {
                $layer::new(self, super::block::Source::Stored(builder))
            }
        }
    };
}
pub(super) use builders;

pub fn check_activation(activation: Activation) -> Checked {
    let fits = match &activation {
        Activation::GLU(_) | Activation::SwiGLU(_) | Activation::GeGLU(_) | Activation::ReGLU(_) => false,
        Activation::PReLU(prelu) => prelu.options().num_parameters == 1,
        _ => true,
    };
    require!(fits, activation, "one that keeps its input's shape, with at most one learnt slope");
    Ok(())
}

/// Where a new layer's tensors come from.
pub enum Source<'a> {
    Drawn { dtype: DType, device: &'a Device, generator: &'a mut Generator },
    Stored(VarBuilder<'a>),
}

impl Source<'_> {
    /// The source of the child called `name`.
    pub fn child(&mut self, name: impl ToString) -> Source<'_> {
        match self {
            Self::Drawn { dtype, device, generator } => Source::Drawn { dtype: *dtype, device, generator },
            Self::Stored(builder) => Source::Stored(builder.pp(name)),
        }
    }

    /// The `options` are over one dimension.
    pub fn norm(&self, name: &str, options: &LayerNormOptions) -> Result<LayerNorm> {
        match self {
            Self::Drawn { dtype, device, .. } => options.build(*dtype, device),
            Self::Stored(builder) if !options.elementwise_affine => options.build(builder.dtype(), builder.device()),
            Self::Stored(builder) => {
                let config = LayerNormConfig { eps: options.eps, remove_mean: true, affine: options.bias };
                layer_norm(options.normalized_shape[0], config, builder.pp(name))
            }
        }
    }
}

/// Makes a layer's children, each under its name.
pub struct Parts {
    pub attention: MultiheadAttentionOptions,
    pub dim_feedforward: usize,
    pub activation: Activation,
    pub layer_norm_eps: f64,
}

impl Parts {
    pub fn attention(&self, name: &str, source: &mut Source) -> Result<MultiheadAttention> {
        match source {
            Source::Drawn { dtype, device, generator } => self.attention.build(*dtype, device, generator),
            Source::Stored(builder) => self.attention.build_from(builder.pp(name)),
        }
    }

    /// `linear1` and `linear2`.
    pub fn linears(&self, source: &mut Source) -> Result<[Linear; 2]> {
        let MultiheadAttentionOptions { embed_dim, bias, .. } = self.attention;
        let mut linear = |name, inputs, outputs| match source {
            Source::Drawn { dtype, device, generator } => {
                LinearOptions::new(inputs, outputs).bias(bias).build(*dtype, device, generator)
            }
            Source::Stored(builder) => candle_nn::linear_b(inputs, outputs, bias, builder.pp(name)).map(Linear::from),
        };
        Ok([linear("linear1", embed_dim, self.dim_feedforward)?, linear("linear2", self.dim_feedforward, embed_dim)?])
    }

    pub fn norm(&self, name: &str, source: &Source) -> Result<LayerNorm> {
        let MultiheadAttentionOptions { embed_dim, bias, .. } = self.attention;
        source.norm(name, &LayerNormOptions::new(vec![embed_dim]).eps(self.layer_norm_eps).bias(bias))
    }

    pub fn dropout(&self, source: &mut Source) -> Result<Dropout> {
        let mut dropout = Dropout::new(DropoutOptions::default().p(self.attention.dropout))?;
        if let Source::Drawn { generator, .. } = source {
            dropout.reset(generator)?;
        }
        Ok(dropout)
    }

    pub fn activation(&self, source: &mut Source) -> Result<Activation> {
        let builder = match source {
            Source::Drawn { dtype, device, generator } => {
                return fresh_copy(&self.activation, *dtype, device, generator);
            }
            Source::Stored(builder) => builder.pp("activation"),
        };
        // Each tensor of an activation starts as one number.
        let stored = |name: &str, first: &Tensor| {
            builder.get_with_hints(first.shape(), name, candle_nn::Init::Const(elements(first)?[0]))
        };
        let mut activation =
            fresh_copy(&self.activation, builder.dtype(), builder.device(), &mut Generator::default())?;
        activation.visit_mut(&mut |name, member| {
            match member {
                MemberMut::Parameter(tensor) => *tensor = stored(name, tensor)?,
                MemberMut::Buffer(tensor) => *tensor = stored(name, tensor)?.detach(),
                _ => {}
            }
            Ok(())
        })?;
        register_parameters(&activation);
        Ok(activation)
    }

    /// The elements of the parameters of a layer with this many attentions.
    pub fn stored_elements(&self, attentions: usize) -> usize {
        let width = self.attention.embed_dim;
        let bias = usize::from(self.attention.bias);
        let attention = self.attention.stored_elements().saturating_mul(attentions);
        let linear1 = width.saturating_add(bias).saturating_mul(self.dim_feedforward);
        let linear2 = self.dim_feedforward.saturating_add(bias).saturating_mul(width);
        let norms = width.saturating_mul((1 + bias) * (attentions + 1));
        let activation = self.activation.stored_elements();
        [attention, linear1, linear2, norms, activation].into_iter().fold(0, usize::saturating_add)
    }
}

/// One forward pass of a transformer layer.
#[derive(Clone, Copy)]
pub struct Pass {
    pub norm_first: bool,
    /// With none, each child has its own mode.
    pub train: Option<bool>,
}

impl Pass {
    fn is_training(self, layer: &impl Layer) -> bool {
        self.train.unwrap_or_else(|| layer.is_training())
    }

    fn through(self, layer: &(impl Layer + ModuleT), x: &Tensor) -> Result<Tensor> {
        layer.forward_t(x, self.is_training(layer))
    }

    /// `x + dropout(branch(x))`, with the norm before the branch or after the sum.
    pub fn residual(
        self,
        x: &Tensor,
        norm: &LayerNorm,
        dropout: &Dropout,
        branch: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        if self.norm_first {
            add(x, &self.through(dropout, &branch(&norm.forward(x)?)?)?)
        } else {
            norm.forward(&add(x, &self.through(dropout, &branch(x)?)?)?)
        }
    }

    pub fn attend(
        self,
        attention: &MultiheadAttention,
        x: &Tensor,
        memory: &Tensor,
        masks: AttentionMasks,
    ) -> Result<Tensor> {
        attention.forward_t(x, memory, memory, masks, self.is_training(attention))
    }

    pub fn feed_forward(
        self,
        x: &Tensor,
        [linear1, linear2]: [&Linear; 2],
        activation: &Activation,
        dropout: &Dropout,
    ) -> Result<Tensor> {
        let hidden = self.through(activation, &linear1.forward_t(x, self.is_training(linear1))?)?;
        linear2.forward_t(&self.through(dropout, &hidden)?, self.is_training(linear2))
    }
}
