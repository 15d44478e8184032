//! Products with quantised matrices of small integers, whose sums are exact in any order.

use anyhow::Result;
use candle_core::{DType, Module, Tensor, Var};
use candle_layers::quant::{self, QuantizeOptions};
use candle_layers::testing::gpu::plan::Dialect;
use candle_layers::testing::*;
use candle_layers::*;

use super::CPU;
use crate::common::{LAYOUTS, Layout, random, values};
use crate::waits::on_a_quick_gpu;

/// Rows, inputs and outputs, on both sides of each edge of a task, a band and a panel.
const SHAPES: [[usize; 3]; 7] =
    [[0, 32, 3], [1, 32, 1], [1, 1056, 70], [2, 64, 33], [5, 544, 530], [50, 288, 65], [520, 32, 10]];

fn integers(shape: &[usize], seed: u64) -> Result<Tensor> {
    Ok((random(shape, seed) * 2.0)?.round()?.to_dtype(DType::F64)?.clamp(-7.0, 7.0)?)
}

/// A matrix that these bits hold exactly: each group has the two ends of a range whose step is 1.
fn on_the_grid(outputs: usize, inputs: usize, bits: usize) -> Result<Tensor> {
    let half = f64::from(1 << (bits - 1));
    let ends = Tensor::new(&[-half, half - 1.0], CPU)?.broadcast_as((outputs * inputs / 32, 2))?;
    Ok(Tensor::cat(&[ends, integers(&[outputs * inputs / 32, 30], 0)?], 1)?.reshape((outputs, inputs))?)
}

fn check([rows, inputs, outputs]: [usize; 3], bits: usize, layout: Layout, dtype: DType) -> Result<()> {
    let case = format!("{rows} × {inputs} × {outputs}, {bits} bits, {layout:?}, {dtype:?}");
    let (weight, bias) = (on_the_grid(outputs, inputs, bits)?, integers(&[outputs], 1)?);
    let mut layer = Linear::new(weight.to_dtype(dtype)?, Some(bias.to_dtype(dtype)?));
    quant::quantize(&mut layer, &QuantizeOptions::default().bits(bits).group_size(32))?;

    let x = layout.store(&integers(&[rows, inputs], 2)?.to_dtype(dtype)?)?;
    let grad = integers(&[rows, outputs], 3)?;
    let rounded = |exact: Tensor| Ok::<_, anyhow::Error>(values(&exact.to_dtype(dtype)?));
    let product = |a: &Tensor, b: &Tensor| match rows {
        0 => Tensor::zeros((0, b.dim(1)?), DType::F64, CPU),
        _ => a.to_dtype(DType::F64)?.contiguous()?.matmul(b),
    };
    assert_eq!(values(&layer.forward(&x)?), rounded(product(&x, &weight.t()?)?.broadcast_add(&bias)?)?, "{case}");

    let x = Var::from_tensor(&x)?;
    let gradients = autograd::backward(&functional::mul(&layer.forward(&x)?, grad.to_dtype(dtype)?)?)?;
    assert_eq!(values(gradients.get(&x).unwrap()), rounded(product(&grad, &weight)?)?, "{case}");
    Ok(())
}

#[test]
fn products_are_exact_on_every_instruction_set() -> Result<()> {
    for (_, set) in InstructionSet::available() {
        for (index, shape) in SHAPES.into_iter().enumerate() {
            let bits = [4, 8][index % 2];
            set.force(|| check(shape, bits, Layout::Contiguous, DType::F32))?;
            set.force(|| check(shape, 12 - bits, Layout::Contiguous, DType::BF16))?;
        }
    }
    Ok(())
}

#[test]
fn products_take_any_layout_and_dtype() -> Result<()> {
    for (layout, dtype) in LAYOUTS.into_iter().zip([DType::F16, DType::F64, DType::F32].into_iter().cycle()) {
        [[1, 64, 5], [6, 64, 5]].into_iter().try_for_each(|shape| check(shape, 4, layout, dtype))?;
    }
    Ok(())
}

#[test]
fn a_gpu_unpacks_a_large_matrix_in_panels_and_reads_the_codes_for_one_row() -> Result<()> {
    const SHAPE: [usize; 3] = [2, 2048, 8300];
    on_a_quick_gpu(Dialect::Metal, || check(SHAPE, 4, Layout::Contiguous, DType::F32))?;

    let [_, inputs, outputs] = SHAPE;
    let mut layer = Linear::new(Tensor::ones((outputs, inputs), DType::F32, CPU)?, None);
    quant::quantize(&mut layer, &QuantizeOptions::default())?;
    let counts = |rows| {
        let x = Tensor::ones((rows, inputs), DType::F32, CPU).unwrap();
        let (y, counts) = on_a_quick_gpu(Dialect::Metal, || counting(|| layer.forward(&x)));
        y.map(|_| (counts.launches, counts.readbacks))
    };
    // Each of two panels is unpacked, multiplied and copied into place.
    assert_eq!([counts(1)?, counts(2)?], [(1, 0), (6, 0)]);
    Ok(())
}
