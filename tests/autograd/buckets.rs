//! The order in which data-parallel training gets its gradients.

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use candle_layers::testing::{IncrementalPass, backward_retaining_graph, plan_buckets};
use candle_layers::{Generator, LinearOptions};

/// A pass through an op that has run is an error, which tells how far the first pass has come.
#[test]
fn a_later_layers_gradient_is_ready_before_an_earlier_layer_has_run() -> Result<()> {
    let layer = || LinearOptions::new(1, 1).build(DType::F32, &Device::Cpu, &mut Generator::new(0));
    let (early, late) = (layer()?, layer()?);
    let hidden = early.forward(&Tensor::ones((1, 1), DType::F32, &Device::Cpu)?)?;
    let loss = late.forward(&hidden)?;
    let mut pass = IncrementalPass::begin(&loss)?;
    assert!(pass.take(late.weight())?.is_some());
    assert!(backward_retaining_graph(&hidden).is_ok());
    assert!(pass.take(early.weight())?.is_some());
    assert!(backward_retaining_graph(&hidden).is_err());
    Ok(())
}

#[test]
fn buckets_run_backwards_and_break_at_their_size_and_at_a_wider_dtype() -> Result<()> {
    let sizes = [(100, DType::F32), (2, DType::BF16), (2, DType::F32), (1, DType::F32), (1, DType::F64)];
    let parameters = sizes.map(|(count, dtype)| Tensor::zeros(count, dtype, &Device::Cpu).unwrap());
    assert_eq!(plan_buckets(&parameters, 20), [4..5, 1..4, 0..1]);
    assert_eq!(plan_buckets(&parameters, 19), [4..5, 2..4, 1..2, 0..1]);
    Ok(())
}
