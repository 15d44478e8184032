//! Seeded initialisation for any candle model, through a `VarBuilder`.

use std::sync::Mutex;

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::init::NormalOrUniform;
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init as Hint, VarBuilder, VarMap};

use super::scheme::{ConstantOptions, Init, NormalOptions, UniformOptions};
use crate::random::Generator;
use crate::tensor::lock;

impl Init {
    /// A `VarBuilder` that creates variables in `map`, all drawn from `generator`.
    ///
    /// Weights, meaning whatever the model would draw at random in two or more dimensions, follow this scheme.
    /// Biases and constants are what the model asks for. A variable that `map` already has is kept.
    pub fn var_builder<'a>(
        &self,
        map: &VarMap,
        dtype: DType,
        device: &Device,
        generator: &'a mut Generator,
    ) -> VarBuilder<'a> {
        let backend = Seeded { init: self.clone(), map: map.clone(), generator: Mutex::new(generator) };
        VarBuilder::from_backend(Box::new(backend), dtype, device.clone())
    }

    /// The scheme that draws as candle-nn's `hint` does, for a tensor of this shape.
    pub(crate) fn of_hint(hint: Hint, shape: &Shape) -> Self {
        let normal = |mean, std| Self::Normal(NormalOptions { mean, std });
        let uniform = |a, b| Self::Uniform(UniformOptions { a, b });
        match hint {
            Hint::Const(value) => Self::Constant(ConstantOptions::new(value)),
            Hint::Randn { mean, stdev } => normal(mean, stdev),
            Hint::Uniform { lo, up } => uniform(lo, up),
            Hint::Kaiming { dist, fan, non_linearity } => {
                let std = non_linearity.gain() / (fan.for_shape(shape) as f64).sqrt();
                match dist {
                    NormalOrUniform::Normal => normal(0.0, std),
                    NormalOrUniform::Uniform => uniform(-(3f64.sqrt()) * std, 3f64.sqrt() * std),
                }
            }
        }
    }
}

struct Seeded<'a> {
    init: Init,
    map: VarMap,
    generator: Mutex<&'a mut Generator>,
}

impl Seeded<'_> {
    fn scheme(&self, hint: Hint, shape: &Shape) -> Init {
        let is_weight = !matches!(hint, Hint::Const(_)) && shape.rank() >= 2;
        if is_weight { self.init.clone() } else { Init::of_hint(hint, shape) }
    }
}

impl SimpleBackend for Seeded<'_> {
    fn get(&self, shape: Shape, name: &str, hint: Hint, dtype: DType, device: &Device) -> Result<Tensor> {
        let mut generator = lock(&self.generator);
        if !self.contains_tensor(name) && dtype.is_float() {
            let variable = self.scheme(hint, &shape).variable(shape.clone(), dtype, device, &mut generator);
            let variable = variable.map_err(|error| error.context(name.to_owned()))?;
            lock(self.map.data()).insert(name.to_owned(), variable);
        }
        self.map.get(shape, name, hint, dtype, device)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        bail!("{name} can't be created without a shape; use `get`")
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.map.contains_tensor(name)
    }
}
