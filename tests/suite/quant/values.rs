//! Codes and values, against those that MLX and bitsandbytes gave.

use std::collections::BTreeMap;

use anyhow::Result;
use candle_core::{DType, Module, Tensor};
use candle_layers::quant::{self, Format, QuantizeOptions};
use candle_layers::*;

use crate::CPU;
use crate::common::quantized::{rows, stored_linears, stored_tensors};
use crate::common::*;

fn expected() -> Result<BTreeMap<String, Tensor>> {
    Ok(checkpoint::read("tests/data/quantized/expected.safetensors", CPU)?)
}

#[test]
fn the_values_are_those_of_each_tool_rounded_once() -> Result<()> {
    let expected = expected()?;
    let ids = Tensor::new(&[2u32, 0, 1, 2], CPU)?;
    for (device, dtype) in targets() {
        for (index, found) in rows(&device, dtype, 0)?.chunks(2).enumerate() {
            let matrix = expected[&format!("{index}.values")].to_dtype(dtype)?;
            assert_eq!(found, [values(&matrix), values(&matrix.index_select(&ids, 0)?)], "{index}, {dtype:?}");
        }
    }
    Ok(())
}

#[test]
fn a_product_is_that_with_the_values() -> Result<()> {
    let expected = expected()?;
    for (index, layer) in stored_linears(DType::F32, CPU)?.iter().enumerate() {
        let matrix = expected[&format!("{index}.values")].to_dtype(DType::F64)?;
        for rows in [1, 3, 70] {
            let x = place(&random((rows, matrix.dim(1)?), 0), CPU, DType::F32);
            let exact = values(&x.to_dtype(DType::F64)?.matmul(&matrix.t()?)?);
            check_close(&values(&layer.forward(&x)?), &exact, 0.0, 16.0 * epsilon(DType::F32) * largest(&exact))?;
        }
    }
    Ok(())
}

#[test]
fn quantising_gives_the_tensors_of_mlx() -> Result<()> {
    let (stored, expected) = (stored_tensors()?, expected()?);
    let mut compared = 0;
    for (path, format) in quant::formats(&stored_linears(DType::F32, CPU)?) {
        let Format::Affine { bits, group_size } = format else { continue };
        for layout in [Layout::Contiguous, Layout::Reversed] {
            let mut layer = Linear::new(layout.store(&expected[&format!("{path}.original")])?, None);
            quant::quantize(&mut layer, &QuantizeOptions::default().bits(bits).group_size(group_size))?;
            for (name, ours) in layer.named_parameters() {
                let theirs = &stored[&format!("{path}.{name}")];
                assert_eq!((ours.dtype(), values(&ours)), (theirs.dtype(), values(theirs)), "{path}.{name}");
                compared += 1;
            }
        }
    }
    assert_eq!(compared, 5 * 2 * 3);
    Ok(())
}

#[test]
fn requantising_keeps_small_updates_on_average_and_large_ones_closely() -> Result<()> {
    let mut layer = Linear::new(place(&random((100, 256), 0), CPU, DType::F32), None);
    quant::quantize(&mut layer, &QuantizeOptions::default())?;
    let weight = layer.quantized_weight().unwrap();
    let before = weight.dequantize()?;
    let requantized = |values: &Tensor, seed| weight.requantize(values, &mut Generator::new(seed))?.dequantize();
    assert_eq!(values(&requantized(&before, 0)?), values(&before));

    // About a thirtieth of a step, and toward zero, so that no value leaves its group's range.
    let step = largest(&values(&layer.named_parameters()[1].1));
    let update = (before.sign()? * (-step / 40.0))?;
    let moved = requantized(&(&before + &update)?, 0)?;
    let along_update = |change: &Tensor| values(&(change * &update).unwrap()).iter().sum::<f64>();
    let kept = along_update(&(&moved - &before)?) / along_update(&update);
    assert!((kept - 1.0).abs() < 0.15, "{kept}");
    assert_eq!(values(&moved), values(&requantized(&(&before + &update)?, 0)?));
    assert_ne!(values(&moved), values(&requantized(&(&before + &update)?, 1)?));

    let tripled = (&before * 3.0)?;
    check_close(&values(&requantized(&tripled, 0)?), &values(&tripled), 0.0, 3.0 * step)
}

#[test]
fn what_cannot_be_quantised_is_refused_and_changes_nothing() -> Result<()> {
    let ones = Tensor::ones((2, 64), DType::F32, CPU)?;
    for bad in [f64::NAN, f64::INFINITY] {
        let mut layers = vec![Linear::new(ones.clone(), None), Linear::new((&ones * bad)?, None)];
        assert_refused(quant::quantize(&mut layers, &QuantizeOptions::default()), &["1.weight", "not finite"]);
        assert!(quant::formats(&layers).is_empty());
    }
    let mut layer = Linear::new(ones.clone(), None);
    let mut quantize = |options| quant::quantize(&mut layer, &options);
    assert_refused(quantize(QuantizeOptions::default().bits(3)), &["bits", "4 or 8", "3"]);
    assert_refused(quantize(QuantizeOptions::default().group_size(48)), &["group_size", "48"]);
    assert_refused(quantize(QuantizeOptions::default().group_size(128)), &["no Linear or Embedding", "128"]);

    let layers = stored_linears(DType::F32, CPU)?;
    let requantize = |index: usize| layers[index].quantized_weight().unwrap().requantize(&ones, &mut Generator::new(0));
    assert_refused(requantize(0), &["[2, 64]", "[9, 320]"]);
    assert_refused(requantize(5), &["NF4"]);
    Ok(())
}
