//! A [`Sequential`](crate::Sequential) described as data.

use candle_core::{DType, Device, ModuleT, Result};

use crate::activation::{Activation, DropoutOptions};
use crate::config::{Checked, Invalid, Json, Setting, same_name};
use crate::layer::outline::Outline;
use crate::layer::{self, LayerNormOptions, LinearOptions, RMSNormOptions};
use crate::random::Generator;
use crate::tree::Layer;

/// The layers of a [`Sequential`](crate::Sequential). In JSON: `{"layers": [{"type": "linear", "in_features": 4, ...}, "silu"]}`.
///
/// It may hold 10,000 layers, 2³¹ parameters and running statistics (2²⁴ of them in PReLUs) and 32 levels of nesting.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ModelConfig {
    /// The layers, in order.
    pub layers: Vec<LayerConfig>,
}

/// `Sequential::push`. Naming that type here would make the two files import each other.
pub trait Push {
    fn push_layer(&mut self, layer: impl Layer + ModuleT + Clone);
}

/// Declares the enum. Each row is a layer that has `options()`, and whose options have an [`Outline`] and a
/// `build(dtype, device, generator)`. The first six variants aren't rows: the files beside this one match on them.
macro_rules! layer_configs {
    ($($name:ident($options:ident) = $type:literal,)+) => {
        /// One layer of a [`ModelConfig`].
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum LayerConfig {
            /// `"linear"`
            Linear(LinearOptions),
            /// Any activation's type.
            Activation(Activation),
            /// `"dropout"`
            Dropout(DropoutOptions),
            /// `"layer_norm"`
            LayerNorm(LayerNormOptions),
            /// `"rms_norm"`
            RMSNorm(RMSNormOptions),
            /// `"sequential"`
            Sequential(ModelConfig),
            $(
                #[doc = concat!("`\"", $type, "\"`")]
                $name(layer::$options),
            )+
        }

        /// These serve the rows alone, and give `None` for any other layer.
        impl LayerConfig {
            pub(super) const ROW_TYPES: &[&str] = &[$($type),+];

            pub(super) fn read_row(name: &str, fields: &Json) -> Option<Checked<Self>> {
                $(if same_name(name, $type) {
                    return Some(Setting::read(fields.clone()).map(Self::$name));
                })+
                None
            }

            /// The type and the options.
            pub(super) fn row(&self) -> Option<(&'static str, &dyn AnyOptions)> {
                match self {
                    $(Self::$name(options) => Some(($type, options)),)+
                    _ => None,
                }
            }

            pub(super) fn describing_row(layer: &dyn Layer) -> Option<Self> {
                $(if let Some(found) = layer.downcast_ref::<layer::$name>() {
                    return Some(Self::$name(found.options().clone()));
                })+
                None
            }

            pub(super) fn push_row(
                &self,
                model: &mut impl Push,
                dtype: DType,
                device: &Device,
                generator: &mut Generator,
            ) -> Option<Result<()>> {
                match self {
                    $(Self::$name(options) => {
                        let built = options.build(dtype, device, generator);
                        Some(built.map(|layer| model.push_layer(layer)))
                    })+
                    _ => None,
                }
            }
        }
    };
}

/// A row's options, whatever their type.
pub trait AnyOptions: Outline {
    fn fields(&self) -> Json;
    fn check_fields(&self) -> Checked;
}

impl<O: Outline + Setting> AnyOptions for O {
    fn fields(&self) -> Json {
        self.write()
    }

    fn check_fields(&self) -> Checked {
        self.check()
    }
}

layer_configs! {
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
    Embedding(EmbeddingOptions) = "embedding",
    RotaryEmbedding(RotaryEmbeddingOptions) = "rotary_embedding",
    TransformerEncoderLayer(TransformerEncoderLayerOptions) = "transformer_encoder_layer",
    LSTM(LSTMOptions) = "lstm",
    GRU(GRUOptions) = "gru",
}

impl ModelConfig {
    /// A config with these layers.
    pub fn new(layers: impl IntoIterator<Item = LayerConfig>) -> Self {
        Self { layers: layers.into_iter().collect() }
    }
}

pub fn at_layer(index: usize) -> impl Fn(Invalid) -> Invalid {
    move |error| error.within(format_args!("layers[{index}]"))
}
