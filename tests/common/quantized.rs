//! Layers that MLX and bitsandbytes quantised, in each of their formats. `tests/pytorch/quantized_cases.py` wrote them.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_layers::{EmbeddingOptions, Generator, Layer, Linear, LinearOptions, LoadOptions};
use candle_layers::{autograd, checkpoint, functional, quant};

use super::{place, random, values};

/// In the program, since `check_device` may run away from the repository.
const LAYERS: &[u8] = include_bytes!("../data/quantized/layers.safetensors");
pub const SHAPES: [[usize; 2]; 9] =
    [[9, 320], [5, 96], [4, 256], [6, 128], [4, 64], [5, 128], [7, 45], [33, 288], [3, 200]];

/// The stored tensors, by their names in a `Vec` of the layers.
pub fn stored_tensors() -> Result<BTreeMap<String, Tensor>> {
    Ok(checkpoint::read(stored_file()?.path(), &Device::Cpu)?)
}

fn stored_file() -> Result<tempfile::NamedTempFile> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(file.path(), LAYERS)?;
    Ok(file)
}

fn stored<L: Layer + Clone>(build: impl Fn([usize; 2]) -> candle_core::Result<L>) -> Result<Vec<L>> {
    let build_all = || SHAPES.into_iter().map(build).collect::<candle_core::Result<Vec<L>>>();
    Ok(quant::build_and_load(stored_file()?.path(), &LoadOptions::default(), build_all)?.0)
}

pub fn float_linear([rows, columns]: [usize; 2], dtype: DType, device: &Device) -> candle_core::Result<Linear> {
    LinearOptions::new(columns, rows).bias(false).build(dtype, device, &mut Generator::new(0))
}

pub fn stored_linears(dtype: DType, device: &Device) -> Result<Vec<Linear>> {
    stored(|shape| float_linear(shape, dtype, device))
}

/// Each matrix whole, and then some of its rows by their ids.
pub fn rows(device: &Device, dtype: DType, _seed: u64) -> Result<Vec<Vec<f64>>> {
    let tables =
        stored(|[rows, columns]| EmbeddingOptions::new(rows, columns).build(dtype, device, &mut Generator::new(0)))?;
    let ids = Tensor::new(&[[2u32, 0], [1, 2]], device)?;
    let mut tensors = Vec::new();
    for table in tables {
        tensors.push(values(&table.quantized_weight().context("it is not quantised")?.dequantize()?));
        tensors.push(values(&table.forward(&ids)?));
    }
    Ok(tensors)
}

/// Each layer's output and its input's gradient, for one row and for several. Every other layer has a bias.
pub fn products(device: &Device, dtype: DType, seed: u64) -> Result<Vec<Vec<f64>>> {
    let drawn = |shape: &[usize], seed| place(&random(shape, seed), device, dtype);
    let mut tensors = Vec::new();
    for (index, layer) in stored_linears(dtype, device)?.iter().enumerate() {
        let weight = layer.quantized_weight().context("it is not quantised")?;
        let [outputs, inputs] = *weight.dims();
        let layer = Linear::quantized(weight.clone(), index.is_multiple_of(2).then(|| drawn(&[outputs], seed)));
        for rows in [1, 6] {
            let x = Var::from_tensor(&drawn(&[rows, inputs], seed + 1))?;
            let y = layer.forward(&x)?;
            let gradients = autograd::backward(&functional::mul(&y, drawn(y.dims(), seed + 2))?)?;
            tensors.extend([&y, gradients.get(&x).context("it has no gradient")?].map(values));
        }
    }
    Ok(tensors)
}
