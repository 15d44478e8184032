//! The leaky ReLU whose slopes are learnt.

use candle_core::{Device, Module, Result, Tensor, Var, bail};

use crate::config::{Options, options, require};
use crate::ops::prelu;
use crate::random::Generator;
use crate::tensor::overwrite;
use crate::tensor::parameters;
use crate::tree::{Layer, Mode, display_as_layer, stored_mode};

/// Reading a config allocates the weight, so its size needs a limit.
const MAX_CHANNELS: usize = 1 << 20;

options! {
    /// The options of [`PReLU`].
    #[derive(Copy)]
    PReLUOptions {
        /// 1 for a shared slope, or the number of channels (dimension 1) for a slope each.
        num_parameters: usize = 1,
        /// The slopes' first value.
        init: f64 = 0.25,
    }
    check { require!(num_parameters <= MAX_CHANNELS, num_parameters, "at most {MAX_CHANNELS}"); }
}

/// `x` if `x > 0`, and otherwise `weight · x`, with a learnt weight that is shared or per channel.
///
/// The weight starts as f32 on the CPU. [`to_dtype`](Layer::to_dtype) and [`to_device`](Layer::to_device) move it.
#[derive(Clone, Debug)]
pub struct PReLU {
    options: PReLUOptions,
    weight: Tensor,
    mode: Mode,
}

impl PReLU {
    /// A module with these options, if they are valid.
    pub fn new(options: PReLUOptions) -> Result<Self> {
        let options = options.checked("PReLU")?;
        let weight =
            Var::from_vec(vec![options.init as f32; options.num_parameters], options.num_parameters, &Device::Cpu)?;
        parameters::register([weight.as_tensor()]);
        Ok(Self { options, weight: weight.into_inner(), mode: Mode::default() })
    }

    /// A module around a vector of slopes, such as one from a `VarBuilder`.
    pub fn from_weight(weight: Tensor) -> Result<Self> {
        let options = PReLUOptions::default().num_parameters(weight.dims1()?);
        parameters::register([&weight]);
        Ok(Self { options, weight, mode: Mode::default() })
    }

    /// The options.
    pub fn options(&self) -> &PReLUOptions {
        &self.options
    }

    /// Replaces the options. The weight keeps its size, and takes a new `init` at the next [`reset`](Layer::reset).
    pub fn set_options(&mut self, options: PReLUOptions) -> Result<()> {
        let old = self.options.num_parameters;
        let new = options.num_parameters;
        if new != old {
            bail!("PReLU: num_parameters can't change from {old} to {new}; make a new module")
        }
        self.options = options.checked("PReLU")?;
        Ok(())
    }

    /// The slopes.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }
}

impl Default for PReLU {
    fn default() -> Self {
        Self::new(PReLUOptions::default()).expect("the default options are valid")
    }
}

/// Compares the options.
impl PartialEq for PReLU {
    fn eq(&self, other: &Self) -> bool {
        self.options == other.options
    }
}

impl Module for PReLU {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        prelu(x, &self.weight)
    }
}

impl Layer for PReLU {
    stored_mode!();
    crate::impl_layer!(@members weight: Parameter,);

    fn own_settings(&self) -> String {
        format!("num_parameters={}", self.options.num_parameters)
    }

    fn reset_own(&mut self, _: &mut Generator) -> Result<()> {
        overwrite(&self.weight, &Tensor::full(self.options.init, self.weight.shape(), &Device::Cpu)?)
    }
}

display_as_layer!(PReLU);
