//! One of an adapter's two matrices.

use candle_core::{DType, Device, Result, Tensor};

use crate::init::Init;
use crate::layer::parameter::parameter;
use crate::random::Generator;
use crate::tree::Layer;

/// In the tree it looks like the `Linear` that PEFT has there.
#[derive(Clone, Debug)]
pub struct Factor {
    pub weight: Tensor,
    init: Init,
}

impl Factor {
    pub fn new(init: Init, dims: [usize; 2], dtype: DType, device: &Device, generator: &mut Generator) -> Result<Self> {
        Ok(Self { weight: parameter(&init, &dims, dtype, device, generator)?, init })
    }
}

impl Layer for Factor {
    crate::impl_layer!(@members weight: Parameter,);

    fn name(&self) -> String {
        "Linear".into()
    }

    fn own_settings(&self) -> String {
        let (out_features, in_features) = self.weight.dims2().unwrap_or_default();
        format!("in_features={in_features}, out_features={out_features}, bias=false")
    }

    fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
        self.init.fill(&self.weight, generator)
    }
}
