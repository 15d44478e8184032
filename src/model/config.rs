//! A [`Sequential`](crate::Sequential) described as data.

use candle_core::{DType, Device};

use super::step::{Step, boxed};
use crate::activation::{Activation, DropoutOptions};
use crate::config::{Checked, Invalid, Json, Setting, same_name};
use crate::layer::outline::Outline;
use crate::layer::*;
use crate::random::Generator;
use crate::tree::Layer;

/// The layers of a [`Sequential`](crate::Sequential). In JSON:
/// `{"layers": [{"type": "linear", "in_features": 4, ...}, "silu"]}`.
///
/// It may hold 10,000 layers, 65,536 stacked in recurrent layers and encoders, 2³¹ parameters and running statistics
/// (2²⁴ of them in PReLUs) and 32 levels of nesting.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ModelConfig {
    /// The layers, in order.
    pub layers: Vec<LayerConfig>,
}

/// What a variant of [`LayerConfig`] holds.
pub(super) trait LayerOptions: Outline + Setting {
    /// A new layer.
    fn build_step(&self, dtype: DType, device: &Device, generator: &mut Generator) -> Checked<Box<dyn Step>>;

    /// The options that build a layer like this one, if it is of their type.
    fn describing(layer: &dyn Layer) -> Option<Self>
    where
        Self: Sized;
}

/// Declares the enum, with a row for each `type`. A row that ends in `: by hand` implements [`LayerOptions`] in
/// `options.rs`. For any other, that follows from the options' `build` and the layer's `options`.
macro_rules! layer_configs {
    ($($name:ident($options:ident) = $type:literal $(: by $hand:ident)?,)+) => {
        /// One layer of a [`ModelConfig`].
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum LayerConfig {
            /// Any activation's type.
            Activation(Activation),
            $(
                #[doc = concat!("`\"", $type, "\"`")]
                $name($options),
            )+
        }

        impl LayerConfig {
            /// Activations have their own list.
            pub(super) const TYPES: &[&str] = &[$($type),+];

            /// `None` if no layer has that type.
            pub(super) fn from_fields(name: &str, fields: Json) -> Option<Checked<Self>> {
                $(if same_name(name, $type) {
                    return Some($options::read(fields).map(Self::$name));
                })+
                Some(Activation::named(name, fields)?.map(Self::Activation))
            }

            pub(super) fn type_name(&self) -> &'static str {
                match self {
                    Self::Activation(activation) => activation.type_name(),
                    $(Self::$name(_) => $type,)+
                }
            }

            pub(super) fn options(&self) -> &dyn LayerOptions {
                match self {
                    Self::Activation(activation) => activation,
                    $(Self::$name(options) => options,)+
                }
            }

            pub(super) fn describing(layer: &dyn Layer) -> Option<Self> {
                $(if let Some(options) = <$options as LayerOptions>::describing(layer) {
                    return Some(Self::$name(options));
                })+
                Activation::describing(layer).map(Self::Activation)
            }
        }

        $(layer_configs!(@options $name $options $($hand)?);)+
    };
    (@options $name:ident $options:ident hand) => {};
    (@options $name:ident $options:ident) => {
        impl LayerOptions for $options {
            fn build_step(&self, dtype: DType, device: &Device, generator: &mut Generator) -> Checked<Box<dyn Step>> {
                boxed(self.build(dtype, device, generator))
            }

            fn describing(layer: &dyn Layer) -> Option<Self> {
                Some(layer.downcast_ref::<$name>()?.options().clone())
            }
        }
    };
}

layer_configs! {
    Linear(LinearOptions) = "linear": by hand,
    Dropout(DropoutOptions) = "dropout": by hand,
    LayerNorm(LayerNormOptions) = "layer_norm": by hand,
    RMSNorm(RMSNormOptions) = "rms_norm": by hand,
    Sequential(ModelConfig) = "sequential": by hand,
    Conv1d(Conv1dOptions) = "conv1d",
    Conv2d(Conv2dOptions) = "conv2d",
    Conv3d(Conv3dOptions) = "conv3d",
    ConvTranspose1d(ConvTranspose1dOptions) = "conv_transpose1d",
    ConvTranspose2d(ConvTranspose2dOptions) = "conv_transpose2d",
    ConvTranspose3d(ConvTranspose3dOptions) = "conv_transpose3d",
    MaxPool1d(MaxPool1dOptions) = "max_pool1d",
    MaxPool2d(MaxPool2dOptions) = "max_pool2d",
    MaxPool3d(MaxPool3dOptions) = "max_pool3d",
    AvgPool1d(AvgPool1dOptions) = "avg_pool1d",
    AvgPool2d(AvgPool2dOptions) = "avg_pool2d",
    AvgPool3d(AvgPool3dOptions) = "avg_pool3d",
    AdaptiveAvgPool1d(AdaptiveAvgPool1dOptions) = "adaptive_avg_pool1d",
    AdaptiveAvgPool2d(AdaptiveAvgPool2dOptions) = "adaptive_avg_pool2d",
    AdaptiveAvgPool3d(AdaptiveAvgPool3dOptions) = "adaptive_avg_pool3d",
    BatchNorm1d(BatchNorm1dOptions) = "batch_norm1d",
    BatchNorm2d(BatchNorm2dOptions) = "batch_norm2d",
    BatchNorm3d(BatchNorm3dOptions) = "batch_norm3d",
    InstanceNorm1d(InstanceNorm1dOptions) = "instance_norm1d",
    InstanceNorm2d(InstanceNorm2dOptions) = "instance_norm2d",
    InstanceNorm3d(InstanceNorm3dOptions) = "instance_norm3d",
    GroupNorm(GroupNormOptions) = "group_norm",
    Upsample(UpsampleOptions) = "upsample",
    Flatten(FlattenOptions) = "flatten",
    Unflatten(UnflattenOptions) = "unflatten",
    Dropout2d(Dropout2dOptions) = "dropout2d",
    // It wraps an `Embedding`, which would describe it too.
    EmbeddingBag(EmbeddingBagOptions) = "embedding_bag",
    Embedding(EmbeddingOptions) = "embedding": by hand,
    RotaryEmbedding(RotaryEmbeddingOptions) = "rotary_embedding",
    TransformerEncoderLayer(TransformerEncoderLayerOptions) = "transformer_encoder_layer",
    LSTM(LSTMOptions) = "lstm",
    GRU(GRUOptions) = "gru",
    AdaptiveMaxPool1d(AdaptiveMaxPool1dOptions) = "adaptive_max_pool1d",
    AdaptiveMaxPool2d(AdaptiveMaxPool2dOptions) = "adaptive_max_pool2d",
    AdaptiveMaxPool3d(AdaptiveMaxPool3dOptions) = "adaptive_max_pool3d",
    ZeroPad1d(ZeroPad1dOptions) = "zero_pad1d",
    ZeroPad2d(ZeroPad2dOptions) = "zero_pad2d",
    ZeroPad3d(ZeroPad3dOptions) = "zero_pad3d",
    ConstantPad1d(ConstantPad1dOptions) = "constant_pad1d",
    ConstantPad2d(ConstantPad2dOptions) = "constant_pad2d",
    ConstantPad3d(ConstantPad3dOptions) = "constant_pad3d",
    ReflectionPad1d(ReflectionPad1dOptions) = "reflection_pad1d",
    ReflectionPad2d(ReflectionPad2dOptions) = "reflection_pad2d",
    ReflectionPad3d(ReflectionPad3dOptions) = "reflection_pad3d",
    ReplicationPad1d(ReplicationPad1dOptions) = "replication_pad1d",
    ReplicationPad2d(ReplicationPad2dOptions) = "replication_pad2d",
    ReplicationPad3d(ReplicationPad3dOptions) = "replication_pad3d",
    CircularPad1d(CircularPad1dOptions) = "circular_pad1d",
    CircularPad2d(CircularPad2dOptions) = "circular_pad2d",
    CircularPad3d(CircularPad3dOptions) = "circular_pad3d",
    Dropout1d(Dropout1dOptions) = "dropout1d",
    Dropout3d(Dropout3dOptions) = "dropout3d",
    AlphaDropout(AlphaDropoutOptions) = "alpha_dropout",
    PixelShuffle(PixelShuffleOptions) = "pixel_shuffle",
    PixelUnshuffle(PixelUnshuffleOptions) = "pixel_unshuffle",
    Fold(FoldOptions) = "fold",
    Unfold(UnfoldOptions) = "unfold",
    LocalResponseNorm(LocalResponseNormOptions) = "local_response_norm",
    SyncBatchNorm(SyncBatchNormOptions) = "sync_batch_norm",
    TransformerEncoder(TransformerEncoderOptions) = "transformer_encoder",
    RNN(RNNOptions) = "rnn",
}

/// It has no tensors and no rule for shapes of its own. Its layers have.
impl Outline for ModelConfig {}

impl ModelConfig {
    /// A config with these layers.
    pub fn new(layers: impl IntoIterator<Item = LayerConfig>) -> Self {
        Self { layers: layers.into_iter().collect() }
    }
}

pub fn at_layer(index: usize) -> impl Fn(Invalid) -> Invalid {
    move |error| error.within(format_args!("layers[{index}]"))
}
