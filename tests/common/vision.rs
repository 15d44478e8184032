//! Cases for the layers over spatial axes: a layer's config, and an input's shape. `tests/pytorch/vision.py` takes the
//! same steps.

use anyhow::{Context, Result};
use candle_core::{DType, Device, ModuleT, Shape, Tensor, Var};
use candle_layers::{Generator, Layer, MemberMut, ModelConfig, autograd, functional};
use serde::Deserialize;
use serde_json::{Value, json};

use super::bounds::Tolerance;
use super::{Layout, place};

#[derive(Clone, Debug, Deserialize)]
pub struct Case {
    pub shape: Vec<usize>,
    pub layer: Value,
}

pub fn cases() -> Vec<Case> {
    serde_json::from_str(include_str!("../data/vision.json")).unwrap()
}

/// Sixteenths below 2 in size, which every dtype holds exactly. They repeat, so pools meet ties.
pub fn pattern(shape: impl Into<Shape>, seed: u64) -> Tensor {
    let shape = shape.into();
    let value = |index: u64| ((index + 7 * seed + 3).pow(2) % 1009 % 61) as f64 / 16.0 - 30.0 / 16.0;
    Tensor::from_iter((0..shape.elem_count() as u64).map(value), &Device::Cpu).unwrap().reshape(shape).unwrap()
}

impl Case {
    /// Every back end takes a window's elements in one order.
    pub fn tolerance(&self) -> Tolerance {
        let name = self.layer["type"].as_str().unwrap_or_default();
        if name.contains("Conv") || name.contains("Norm") { Tolerance::SHORT_OP } else { Tolerance::Exact }
    }

    /// The output and every gradient in training. A layer with buffers first trains on another input, and afterwards
    /// gives those buffers, and then all the rest again in evaluation.
    pub fn run(&self, device: &Device, dtype: DType, layout: Layout, seed: u64) -> Result<Vec<Tensor>> {
        let config: ModelConfig = serde_json::from_value(json!({"layers": [self.layer]}))?;
        let mut model = config.build(dtype, device, &mut Generator::new(0))?;
        let placed = |shape: &[usize], number: u64| place(&pattern(shape, 100 * seed + number), device, dtype);
        let mut number = 10;
        model.get_mut(0).context("no layer")?.visit_mut(&mut |_, member| {
            if let MemberMut::Parameter(parameter) = member {
                *parameter = Var::from_tensor(&placed(parameter.dims(), number))?.into_inner();
                number += 1;
            }
            Ok(())
        })?;

        let pass = |training: bool| -> Result<Vec<Tensor>> {
            let x = Var::from_tensor(&placed(&self.shape, 0))?.into_inner();
            let y = model.forward_t(&layout.store(&x)?, training)?;
            let gradients = autograd::backward(&functional::mul(&y, &layout.store(&placed(y.dims(), 1))?)?)?;
            let gradient = |tensor| gradients.get(&tensor).cloned().context("a tensor got no gradient");
            [Ok(y)].into_iter().chain([x].into_iter().chain(model.parameters()).map(gradient)).collect()
        };
        if model.buffers().is_empty() {
            return pass(true);
        }
        model.forward_t(&placed(&self.shape, 2), true)?;
        Ok([pass(true)?, model.buffers(), pass(false)?].concat())
    }
}
