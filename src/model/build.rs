//! From a config, or a checkpoint that carries one, to a model.

use std::path::Path;

use candle_core::{DType, Device, Error, Result};

use super::config::ModelConfig;
use super::pretrained::build_for;
use super::sequential::Sequential;
use super::{check, shapes};
use crate::checkpoint::{LoadOptions, Source, file_error, has_quantized_weights};
use crate::quant;
use crate::random::Generator;
use crate::tensor::check_float;

impl ModelConfig {
    /// A new model in training mode. With the same seed it starts as the same `nn.Sequential` does.
    pub fn build(&self, dtype: DType, device: &Device, generator: &mut Generator) -> Result<Sequential> {
        check_float("build", dtype)?;
        check::parameter_count(self).map_err(Error::msg)?;
        shapes::check(self).map_err(Error::msg)?;
        generator.rewind_on_error(|generator| self.build_layers(dtype, device, generator)).map_err(Error::msg)
    }
}

impl Sequential {
    /// Opens a model from its checkpoint alone, in training mode. Its dtype is the file's, or holds all of the file's.
    ///
    /// [`save`](crate::Layer::save) puts the config in the file whenever [`ModelConfig::describing`] finds one.
    pub fn open(path: impl AsRef<Path>, device: &Device) -> Result<Self> {
        let source = Source::open(path.as_ref())?;
        let Some(config) = source.record::<ModelConfig>("config")? else {
            return Err(file_error(
                &source.path,
                "the file carries no model config; build the model, then call `load`",
            ));
        };
        // A small file must not be able to ask for a huge model.
        let wanted = check::parameter_count(&config).map_err(|cause| file_error(&source.path, cause))?;
        let held: usize = source.entries.values().map(|entry| entry.dims().iter().product::<usize>()).sum();
        let is_quantized = has_quantized_weights(source.entries.keys());
        let most_in_an_element = if is_quantized { 8 } else { 1 };
        if wanted > held.saturating_mul(most_in_an_element) {
            return Err(file_error(
                &source.path,
                format_args!("its config has {wanted} parameters, but it holds only {held}"),
            ));
        }
        let dtype = source.float_dtype()?.unwrap_or(DType::F32);
        let build =
            || config.build(dtype, device, &mut Generator::default()).map_err(|cause| file_error(&source.path, cause));
        let options = &LoadOptions::default();
        let (model, _) = if is_quantized {
            quant::build_for(&source, options, None, build)?
        } else {
            build_for(&source, options, build)?
        };
        Ok(model)
    }
}
