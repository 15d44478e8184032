//! A [`Sequential`] described as data.

mod check;
mod read;

use std::path::Path;

use candle_core::{DType, Device, Error, Result};

use super::{LayerNorm, LayerNormOptions, Linear, LinearOptions, RMSNorm, RMSNormOptions, Sequential};
use crate::activation::{Activation, Dropout, DropoutOptions};
use crate::checkpoint::{LoadOptions, Source, at, read_text};
use crate::config::{Checked, Invalid};
use crate::kernel::check_float;
use crate::random::Generator;
use crate::tree::{Layer, has_ties, load_from};

const MAX_FILE_MIB: u64 = 16;

/// The layers of a [`Sequential`]. In JSON: `{"layers": [{"type": "linear", "in_features": 4, ...}, "silu"]}`.
///
/// It may hold 10,000 layers, 2³¹ parameters (2²⁴ of them in PReLUs) and 32 levels of nesting.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ModelConfig {
    /// The layers, in order.
    pub layers: Vec<LayerConfig>,
}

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
}

impl ModelConfig {
    /// A config with these layers.
    pub fn new(layers: impl IntoIterator<Item = LayerConfig>) -> Self {
        Self { layers: layers.into_iter().collect() }
    }

    /// Reads a JSON file of up to 16 MiB as people save and type it: with a byte-order mark, in UTF-16, with
    /// comments or trailing commas, or with Python's `Infinity`.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let json = json5::from_str(&read_text(path, MAX_FILE_MIB)?).map_err(|cause| at(path, cause))?;
        crate::config::Setting::read(json).map_err(|cause| at(path, cause))
    }

    /// The config that builds a model like this one. `None` if it has tied weights, or a layer of another kind.
    pub fn describing(model: &Sequential) -> Option<Self> {
        if has_ties(model) {
            return None;
        }
        let describe = |layer: &dyn Layer| {
            let centred = |norm: &&LayerNorm| norm.remove_mean();
            (layer.downcast_ref().map(Linear::options).map(LayerConfig::Linear))
                .or_else(|| layer.downcast_ref().map(Dropout::options).copied().map(LayerConfig::Dropout))
                .or_else(|| {
                    layer.downcast_ref().filter(centred).map(LayerNorm::options).cloned().map(LayerConfig::LayerNorm)
                })
                .or_else(|| layer.downcast_ref().map(RMSNorm::options).cloned().map(LayerConfig::RMSNorm))
                .or_else(|| layer.downcast_ref().and_then(Self::describing).map(LayerConfig::Sequential))
                .or_else(|| Activation::from_layer(layer).map(LayerConfig::Activation))
        };
        Some(Self { layers: model.children().into_iter().map(describe).collect::<Option<_>>()? })
    }

    /// A new model in training mode. With the same seed it starts as the same `nn.Sequential` does.
    pub fn build(&self, dtype: DType, device: &Device, generator: &mut Generator) -> Result<Sequential> {
        check_float("build", dtype)?;
        check::parameter_count(self).map_err(Error::msg)?;
        check::widths(self, None).map_err(Error::msg)?;
        self.build_checked(dtype, device, generator).map_err(Error::msg)
    }

    fn build_checked(&self, dtype: DType, device: &Device, generator: &mut Generator) -> Checked<Sequential> {
        let mut model = Sequential::new();
        for (index, layer) in self.layers.iter().enumerate() {
            layer.add_to(&mut model, dtype, device, generator).map_err(at_layer(index))?;
        }
        Ok(model)
    }
}

fn at_layer(index: usize) -> impl Fn(Invalid) -> Invalid {
    move |error| error.within(format_args!("layers[{index}]"))
}

impl LayerConfig {
    fn add_to(&self, model: &mut Sequential, dtype: DType, device: &Device, generator: &mut Generator) -> Checked {
        fn started<L: Layer + Clone>(
            template: &L,
            dtype: DType,
            device: &Device,
            generator: &mut Generator,
        ) -> Result<L> {
            let mut layer = template.deep_clone()?;
            layer.to_dtype(dtype)?;
            layer.to_device(device)?;
            layer.unfreeze("")?;
            layer.train();
            layer.reset(generator).map(|()| layer)
        }

        let added = match self {
            Self::Linear(options) => options.build(dtype, device, generator).map(|layer| model.push(layer)),
            Self::Activation(activation) => {
                started(activation, dtype, device, generator).map(|layer| model.push(layer))
            }
            Self::Dropout(options) => Dropout::new(*options)
                .and_then(|layer| started(&layer, dtype, device, generator))
                .map(|layer| model.push(layer)),
            Self::LayerNorm(options) => options.build(dtype, device).map(|layer| model.push(layer)),
            Self::RMSNorm(options) => options.build(dtype, device).map(|layer| model.push(layer)),
            Self::Sequential(config) => {
                return config.build_checked(dtype, device, generator).map(|layer| model.push(layer));
            }
        };
        added.map_err(Invalid::new)
    }
}

impl Sequential {
    /// Opens a model from its checkpoint alone, in the file's dtype and in training mode.
    ///
    /// [`save`](Layer::save) puts the config in the file whenever [`ModelConfig::describing`] finds one.
    pub fn open(path: impl AsRef<Path>, device: &Device) -> Result<Self> {
        let source = Source::open(path.as_ref())?;
        let Some(config) = source.record::<ModelConfig>("config")? else {
            return Err(at(&source.path, "the file carries no model config; build the model, then call `load`"));
        };
        // A small file must not be able to ask for a huge model.
        let wanted = check::parameter_count(&config).map_err(|cause| at(&source.path, cause))?;
        let held: usize = source.entries.values().map(|entry| entry.dims().iter().product::<usize>()).sum();
        if wanted > held {
            return Err(at(&source.path, format_args!("its config has {wanted} parameters, but it holds only {held}")));
        }
        let dtype = source.entries.values().next().map_or(Ok(DType::F32), |entry| entry.dtype())?;
        let mut model =
            config.build(dtype, device, &mut Generator::default()).map_err(|cause| at(&source.path, cause))?;
        load_from(&mut model, &source, &LoadOptions::default())?;
        Ok(model)
    }
}
