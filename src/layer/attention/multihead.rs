//! Attention with learnt projections, in several heads.

use candle_core::{DType, Device, Module, Result, Tensor, bail};
use candle_nn::VarBuilder;

use super::function::AttentionOptions;
use super::masks::{AttentionMasks, NAME, Sizes};
use super::projections::{ProjectionSpec, Projections};
use crate::config::{Options, options, require};
use crate::init::Init;
use crate::layer::linear::{Linear, LinearOptions};
use crate::layer::parameter::{parameter, stored_parameter};
use crate::ops::{AttentionCall, cat, narrow, permute, reshape};
use crate::random::{Generator, Stream};
use crate::tensor::saturating_product;
use crate::tree::{Layer, Mode, display_as_layer, stored_mode};

options! {
    /// The options of a [`MultiheadAttention`].
    #[derive(Copy)]
    MultiheadAttentionOptions(
        /// The last size of the query and of the output.
        embed_dim: usize,
        /// How many heads share that.
        num_heads: usize,
    ) {
        /// The chance that a weight is zeroed in training.
        dropout: f64 = 0.0,
        /// Whether the projections have biases.
        bias: bool = true,
        /// Whether a learnt key and value follow the given ones.
        add_bias_kv: bool = false,
        /// Whether a key and a value of zeros follow those.
        add_zero_attn: bool = false,
        /// The last size of the key. With none, `embed_dim`.
        kdim: Option<usize> as usize = None,
        /// The last size of the value. With none, `embed_dim`.
        vdim: Option<usize> as usize = None,
        /// Whether inputs and outputs are `(batch, length, size)`, and not `(length, batch, size)`.
        batch_first: bool = false,
    }
    check {
        require!(embed_dim > 0, embed_dim, "at least 1");
        require!(num_heads > 0, num_heads, "at least 1");
        require!(embed_dim.is_multiple_of(num_heads), embed_dim, "a multiple of num_heads ({num_heads})");
        require!((0.0..=1.0).contains(&dropout), dropout, "from 0 to 1");
    }
}

impl MultiheadAttentionOptions {
    /// A new layer. It draws `out_proj` and then the other weights, as PyTorch does.
    pub fn build(&self, dtype: DType, device: &Device, generator: &mut Generator) -> Result<MultiheadAttention> {
        let options = self.checked(NAME)?;
        generator.rewind_on_error(|generator| {
            let stream = generator.stream();
            let out_proj = LinearOptions::new(self.embed_dim, self.embed_dim).bias(self.bias);
            let out_proj = out_proj.build(dtype, device, generator)?;
            let projections =
                self.projection_spec().make(|_, shape, init| parameter(init, shape, dtype, device, generator))?;
            clear_bias(&out_proj, generator)?;
            Ok(MultiheadAttention { options, projections, out_proj, stream, mode: Mode::default() })
        })
    }

    /// A layer around the tensors of `builder`. Its dropout has a seed from the system.
    pub fn build_from(&self, builder: VarBuilder) -> Result<MultiheadAttention> {
        let options = self.checked(NAME)?;
        let projections =
            self.projection_spec().make(|name, shape, init| stored_parameter(&builder, name, shape, init))?;
        let builder = builder.pp("out_proj");
        let weight = candle_nn::linear_no_bias(self.embed_dim, self.embed_dim, builder.clone())?.weight().clone();
        let bias = if self.bias {
            Some(stored_parameter(&builder, "bias", vec![self.embed_dim], &Init::Zeros)?)
        } else {
            None
        };
        let out_proj = Linear::new(weight, bias);
        Ok(MultiheadAttention { options, projections, out_proj, stream: Stream::default(), mode: Mode::default() })
    }

    fn projection_spec(&self) -> ProjectionSpec {
        let widths = [None, self.kdim, self.vdim].map(|width| width.unwrap_or(self.embed_dim));
        ProjectionSpec { widths, bias: self.bias, add_bias_kv: self.add_bias_kv }
    }

    pub(super) fn stored_elements(&self) -> usize {
        let out_proj = self.embed_dim.saturating_mul(self.embed_dim.saturating_add(self.bias.into()));
        let others = self.projection_spec().tensors().into_iter().map(|(_, shape, _)| saturating_product(shape));
        others.fold(out_proj, usize::saturating_add)
    }
}

fn clear_bias(layer: &Linear, generator: &mut Generator) -> Result<()> {
    layer.bias().map_or(Ok(()), |bias| Init::Zeros.fill(bias, generator))
}

/// PyTorch's `MultiheadAttention`, on [`scaled_dot_product_attention`](super::scaled_dot_product_attention).
///
/// Inputs are `(length, batch, size)`, `(batch, length, size)` with `batch_first`, or `(length, size)`.
#[derive(Clone, Debug)]
pub struct MultiheadAttention {
    options: MultiheadAttentionOptions,
    projections: Projections,
    out_proj: Linear,
    stream: Stream,
    mode: Mode,
}

impl MultiheadAttention {
    /// The options.
    pub fn options(&self) -> &MultiheadAttentionOptions {
        &self.options
    }

    /// The weights of the query, the key and the value, one above the other. `None` if `kdim` or `vdim` differs.
    pub fn in_proj_weight(&self) -> Option<&Tensor> {
        self.projections.get("in_proj_weight")
    }

    /// Their biases, if there are such.
    pub fn in_proj_bias(&self) -> Option<&Tensor> {
        self.projections.get("in_proj_bias")
    }

    /// The layer that the joined heads go through.
    pub fn out_proj(&self) -> &Linear {
        &self.out_proj
    }

    /// The output, in the query's shape and in the mode that [`train`](Layer::train) or [`eval`](Layer::eval) stored.
    pub fn forward(&self, query: &Tensor, key: &Tensor, value: &Tensor, masks: AttentionMasks) -> Result<Tensor> {
        self.forward_t(query, key, value, masks, self.mode.is_training())
    }

    /// The output in the given mode.
    pub fn forward_t(
        &self,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        masks: AttentionMasks,
        train: bool,
    ) -> Result<Tensor> {
        self.output(&self.call([query, key, value], masks, train)?, query)
    }

    /// [`forward`](Self::forward), and the weights after dropout, whose memory is quadratic in the length. They are
    /// `(batch, heads, queries, keys)`, without the heads if `average_attn_weights`, and without the batch if the input
    /// has none.
    pub fn forward_with_weights(
        &self,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        masks: AttentionMasks,
        average_attn_weights: bool,
    ) -> Result<(Tensor, Tensor)> {
        self.forward_with_weights_t(query, key, value, masks, average_attn_weights, self.mode.is_training())
    }

    /// [`forward_with_weights`](Self::forward_with_weights) in the given mode.
    pub fn forward_with_weights_t(
        &self,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        masks: AttentionMasks,
        average_attn_weights: bool,
        train: bool,
    ) -> Result<(Tensor, Tensor)> {
        let call = self.call([query, key, value], masks, train)?;
        let mut weights = call.weights(average_attn_weights)?;
        let extra_keys = self.extra_keys();
        if extra_keys > 0 {
            // PyTorch puts the extra keys last.
            let given = narrow(&weights, 3, extra_keys, call.keys() - extra_keys)?;
            weights = cat(&[given, narrow(&weights, 3, 0, extra_keys)?], 3)?;
        }
        let mut dims = weights.dims().to_vec();
        if average_attn_weights {
            dims.remove(1);
        }
        if query.rank() == 2 {
            dims.remove(0);
        }
        Ok((self.output(&call, query)?, reshape(&weights, dims)?))
    }

    fn extra_keys(&self) -> usize {
        usize::from(self.options.add_bias_kv) + usize::from(self.options.add_zero_attn)
    }

    /// The dimensions of the batch and of the length, in an input of rank 3.
    fn batch_and_length_dims(&self) -> [usize; 2] {
        if self.options.batch_first { [0, 1] } else { [1, 0] }
    }

    pub(super) fn check(&self, inputs: [&Tensor; 3], masks: &AttentionMasks) -> Result<Sizes> {
        let [query, key, value] = inputs.map(Tensor::dims);
        let roles = [("query", "embed_dim"), ("key", "kdim"), ("value", "vdim")];
        for ((input, (role, field)), width) in inputs.into_iter().zip(roles).zip(self.options.projection_spec().widths)
        {
            if !(2..=3).contains(&input.rank()) {
                bail!("{NAME}: the {role} must have 2 or 3 dimensions, but has shape {:?}", input.dims())
            }
            if input.dims().last() != Some(&width) {
                bail!("{NAME}: {field} is {width}, but the {role} has shape {:?}", input.dims())
            }
            self.out_proj.stored_weight().check_input(NAME, role, input)?;
        }
        let [batch_dim, length_dim] = self.batch_and_length_dims();
        let batch = |dims: &[usize]| (dims.len() == 3).then(|| dims[batch_dim]);
        let length = |dims: &[usize]| dims[if dims.len() == 3 { length_dim } else { 0 }];
        if batch(query) != batch(key) || batch(key) != batch(value) || length(key) != length(value) {
            bail!(
                "{NAME}: the query {query:?}, the key {key:?} and the value {value:?} must share a batch, and the last \
                 two a length (batch_first is {})",
                self.options.batch_first
            )
        }
        let sizes =
            Sizes { batch: batch(query), heads: self.options.num_heads, queries: length(query), keys: length(key) };
        masks.check(inputs[0], sizes).map(|()| sizes)
    }

    fn call(&self, inputs: [&Tensor; 3], masks: AttentionMasks, train: bool) -> Result<AttentionCall> {
        let MultiheadAttentionOptions { num_heads, dropout, add_zero_attn, .. } = self.options;
        let sizes = self.check(inputs, &masks)?;
        let mask = masks.merged(inputs[0], sizes, self.extra_keys())?;

        let [batch_dim, length_dim] = if sizes.batch.is_some() { self.batch_and_length_dims() } else { [0, 1] };
        let [query, key, value] = self.projections.apply(inputs, num_heads)?;
        let heads_first = |x: Tensor| permute(&x, [batch_dim, 2, length_dim, 3]);
        let query = heads_first(query)?;
        let key = heads_first(key)?;
        let value = heads_first(value)?;
        let key = self.projections.with_extras(key, "bias_k", add_zero_attn)?;
        let value = self.projections.with_extras(value, "bias_v", add_zero_attn)?;

        let options = AttentionOptions::default().dropout_p(if train { dropout } else { 0.0 });
        let mut call = options.call(&query, &key, &value, mask.as_ref(), || self.stream.next_key())?;
        call.invert_mask();
        if masks.is_causal {
            call.set_band(self.extra_keys() as isize, usize::MAX, 0);
        }
        Ok(call)
    }

    fn output(&self, call: &AttentionCall, query: &Tensor) -> Result<Tensor> {
        let order = if self.options.batch_first || query.rank() == 2 { [0, 2, 1, 3] } else { [2, 0, 1, 3] };
        self.out_proj.forward(&reshape(&permute(&call.output()?, order)?, query.shape())?)
    }
}

impl Layer for MultiheadAttention {
    stored_mode!();
    crate::impl_layer!(@members projections: Parameter, out_proj: Parameter,);

    fn own_settings(&self) -> String {
        self.options.describe()
    }

    fn reset_after_children(&mut self, generator: &mut Generator) -> Result<()> {
        self.projections.reset(generator)?;
        clear_bias(&self.out_proj, generator)
    }

    fn stream(&self) -> Option<&Stream> {
        Some(&self.stream)
    }

    fn stream_mut(&mut self) -> Option<&mut Stream> {
        Some(&mut self.stream)
    }
}

display_as_layer!(MultiheadAttention);
