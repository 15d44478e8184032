//! New parameters, and new layers from templates.

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::{Init as Hint, VarBuilder};

use crate::backend::Weight;
use crate::init::{Init, fan_in_and_fan_out};
use crate::random::Generator;
use crate::tensor::parameters;
use crate::tree::Layer;

/// A new variable. `Init` checks the shape and the dtype.
pub fn parameter(
    init: &Init,
    shape: impl Into<Shape>,
    dtype: DType,
    device: &Device,
    generator: &mut Generator,
) -> Result<Tensor> {
    Ok(init.variable(shape.into(), dtype, device, generator)?.into_inner())
}

/// The same, for a weight that a load may turn into a quantised one.
pub fn matrix(
    init: &Init,
    dims: [usize; 2],
    dtype: DType,
    device: &Device,
    generator: &mut Generator,
) -> Result<Tensor> {
    match init.placeholder(dims, dtype, device, generator)? {
        Some(placeholder) => Ok(placeholder),
        None => parameter(init, &dims, dtype, device, generator),
    }
}

/// The tensor to draw again.
pub fn float_weight(weight: &Weight) -> Result<&Tensor> {
    let Weight::Float(values) = weight else {
        bail!("a quantised weight can't be drawn again; call `quant::dequantize` first")
    };
    Ok(values)
}

/// What a layer's printout adds for a quantised weight.
pub fn format_note(weight: &Weight) -> String {
    weight.quantized().map_or_else(String::new, |weight| format!(", quantized={}", weight.format()))
}

/// A tensor of `builder`. A builder that creates tensors gets `init` as its hint if that is a normal, a uniform or a
/// Xavier (without its gain), and otherwise zeros.
pub fn stored_parameter(builder: &VarBuilder, name: &str, shape: Vec<usize>, init: &Init) -> Result<Tensor> {
    let xavier_std = || fan_in_and_fan_out(&shape[..]).map(|(ins, outs)| (2.0 / (ins as f64 + outs as f64)).sqrt());
    let hint = match init {
        Init::Normal(normal) => Hint::Randn { mean: normal.mean, stdev: normal.std },
        Init::Uniform(uniform) => Hint::Uniform { lo: uniform.a, up: uniform.b },
        Init::XavierNormal(_) => Hint::Randn { mean: 0.0, stdev: xavier_std()? },
        Init::XavierUniform(_) => {
            let bound = 3f64.sqrt() * xavier_std()?;
            Hint::Uniform { lo: -bound, up: bound }
        }
        _ => Hint::Const(0.0),
    };
    builder.get_with_hints(shape, name, hint).inspect(|tensor| parameters::register([tensor]))
}

/// A new layer like `template`, in training mode, with tensors and a seed of its own.
pub fn fresh_copy<L: Layer + Clone>(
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
