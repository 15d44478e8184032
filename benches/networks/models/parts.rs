//! New layers in f32 on the CPU.

use candle_core::{DType, Device, Result, Shape, Tensor, Var};
use candle_layers::{
    Conv2d, Conv2dOptions, Generator, GroupNorm, GroupNormOptions, LayerNorm, LayerNormOptions, Linear, LinearOptions,
    functional as f,
};

const CPU: &Device = &Device::Cpu;
const GROUPS: usize = 8;

pub struct Parts(Generator);

impl Parts {
    pub fn seeded(seed: u64) -> Self {
        Self(Generator::new(seed))
    }

    pub fn parameter(&mut self, shape: impl Into<Shape>) -> Result<Tensor> {
        let values = f::randn(shape.into(), DType::F32, CPU, &mut self.0)?;
        Ok(Var::from_tensor(&f::mul(&values, 0.02)?)?.into_inner())
    }

    pub fn linear(&mut self, inputs: usize, outputs: usize) -> Result<Linear> {
        LinearOptions::new(inputs, outputs).build(DType::F32, CPU, &mut self.0)
    }

    pub fn conv(&mut self, options: Conv2dOptions) -> Result<Conv2d> {
        options.build(DType::F32, CPU, &mut self.0)
    }

    pub fn layer_norm(&self, width: usize) -> Result<LayerNorm> {
        LayerNormOptions::new(vec![width]).build(DType::F32, CPU)
    }

    pub fn group_norm(&mut self, channels: usize) -> Result<GroupNorm> {
        GroupNormOptions::new(GROUPS, channels).build(DType::F32, CPU, &mut self.0)
    }

    pub fn repeat<L>(&mut self, count: usize, make: impl Fn(&mut Self) -> Result<L>) -> Result<Vec<L>> {
        (0..count).map(|_| make(self)).collect()
    }
}
