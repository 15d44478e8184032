//! Gradients through quantised layers, against the same model with their values as floats.

use anyhow::Result;
use candle_core::{DType, Module, Tensor, Var};
use candle_layers::functional::{mul, sum_all};
use candle_layers::loss::{CrossEntropyOptions, Reduction, cross_entropy_with, head_cross_entropy_with};
use candle_layers::optim::{AdamWOptions, Optimizer, OptimizerConfig, Run, Schedule};
use candle_layers::*;

use super::{Model, attach, ids, names};
use crate::common::quantized::stored_linears;
use crate::common::*;
use crate::{CPU, snapshot};

fn fused_loss(model: &Model, options: CrossEntropyOptions) -> candle_core::Result<Tensor> {
    head_cross_entropy_with(&model.states(&ids())?, &model.lm_head, &ids(), options)
}

/// The loss, its gradients, and those of a penalty on the first of them.
fn derivatives(model: &Model, loss: &Tensor) -> Result<Vec<f64>> {
    let variables = model.trainable_variables();
    let [slope] = autograd::grad(loss, [variables[0].as_tensor()])?;
    let mut found = values(loss);
    for gradients in [loss.backward()?, autograd::backward(&sum_all(&mul(&slope, &slope)?)?)?] {
        found.extend(variables.iter().flat_map(|variable| values(gradients.get(variable).unwrap())));
    }
    Ok(found)
}

#[test]
fn adapters_and_a_tied_head_have_the_derivatives_of_the_values() -> Result<()> {
    for targets in [&["up", "down"][..], &["up", "lm_head"]] {
        for reduction in [Reduction::Mean, Reduction::None] {
            let options = CrossEntropyOptions::default().ignore_index(3).reduction(reduction);
            let mut model = Model::quantized(0)?;
            attach(&mut model, targets)?;
            let floats = model.dequantized()?;
            let logits = functional::reshape(&floats.lm_head.forward(&floats.states(&ids())?)?, (6, 11))?;
            let expected = derivatives(&floats, &cross_entropy_with(&logits, &ids().flatten_all()?, options.clone())?)?;

            let loss = fused_loss(&model, options)?;
            assert_eq!(loss.rank(), if reduction == Reduction::None { 2 } else { 0 });
            check_close(&derivatives(&model, &loss)?, &expected, 0.0, 1e-5 * largest(&expected))?;
        }
    }
    Ok(())
}

#[test]
fn every_format_passes_a_check_by_finite_differences() -> Result<()> {
    for layer in stored_linears(DType::F64, CPU)? {
        let x = place(&random((2, layer.options().in_features), 0), CPU, DType::F64);
        let x = Var::from_tensor(&x)?;
        let direction = place(&random(x.shape(), 1), CPU, DType::F64);
        let weights = place(&random((2, layer.options().out_features), 2), CPU, DType::F64);
        let loss = |x: &Tensor| sum_all(&mul(&layer.forward(x)?, &weights)?);
        // The layer is linear, so a whole step is exact.
        let difference = values(&loss(&(x.as_tensor() + &direction)?)?)[0] - values(&loss(&x)?)[0];
        let gradients = autograd::backward(&loss(&x)?)?;
        check_close(&values(&(gradients.get(&x).unwrap() * direction)?.sum_all()?), &[difference], 1e-10, 1e-12)?;
    }
    Ok(())
}

#[test]
fn check_gradients_takes_scales_of_a_half_type() -> Result<()> {
    let mut layers = stored_linears(DType::F32, CPU)?;
    attach(&mut layers, &["0"])?;
    let x = place(&random((2, 320), 0), CPU, DType::F32);
    assert!(check_gradients(&layers, || sum_all(&functional::sqr(&layers[0].forward(&x)?)?))?.is_ok());
    Ok(())
}

#[test]
fn a_run_stores_only_the_adapters_and_knows_its_base() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let adapted = |seed| -> Result<Model> {
        let mut model = Model::quantized(seed)?;
        attach(&mut model, &["up"])?;
        Ok(model)
    };
    let step = |model: &Model, run: &mut Run| run.optimiser.backward_step(&fused_loss(model, Default::default())?);
    let model = adapted(0)?;
    let optimiser = OptimizerConfig::new(AdamWOptions::default()).build(&model)?;
    let mut run = Run::new(optimiser, Schedule::default(), Generator::new(0));
    step(&model, &mut run)?;
    run.save(&model, folder.path())?;
    step(&model, &mut run)?;
    assert!(checkpoint::describe(folder.path().join("run.safetensors"))?.keys().all(|name| !name.contains("scales")));

    let mut resumed = adapted(0)?;
    let mut run = Run::resume(&mut resumed, folder.path())?;
    step(&resumed, &mut run)?;
    assert_eq!(snapshot(&resumed), snapshot(&model));
    assert_refused(Run::resume(&mut adapted(1)?, folder.path()), &["another base model"]);
    Ok(())
}

#[test]
fn merging_gives_floats() -> Result<()> {
    let mut model = Model::quantized(0)?;
    attach(&mut model, &["up"])?;
    let expected = model.logits()?;
    lora::merge(&mut model)?;
    assert!(!names(&model).contains(&"up.scales".into()) && model.trainable_variables().is_empty());
    check_close(&model.logits()?, &expected, 0.0, 1e-4)?;

    let mut model = Model::quantized(0)?;
    attach(&mut model, &["lm_head"])?;
    assert_refused(lora::merge(&mut model), &["lm_head.weight", "tied"]);
    Ok(())
}

#[test]
fn adapters_stay_floats_when_their_model_is_quantised() -> Result<()> {
    let mut model = Model::new(0)?;
    attach(&mut model, &["up"])?;
    quant::quantize(&mut model, &Default::default())?;
    assert_eq!(model.trainable_variables().len(), 2);
    Ok(())
}

#[test]
fn a_weight_that_is_loaded_between_the_passes_is_an_error() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    Model::quantized(1)?.save(file.path())?;
    let mut model = Model::quantized(0)?;
    let x = Var::from_tensor(&place(&random((2, 64), 0), CPU, DType::F32))?;
    let y = model.lm_head.forward(&x)?;
    model.load(file.path())?;
    assert_refused(autograd::backward(&y), &["linear", "changed"]);
    Ok(())
}

#[test]
fn codes_are_never_taken_for_values() -> Result<()> {
    let model = Model::quantized(0)?;
    let x = model.states(&ids())?;
    assert_refused(loss::linear_cross_entropy(&x, model.embed.weight(), &ids()), &["quantised", "head_cross_entropy"]);
    assert_refused(functional::linear(&x, model.up.weight(), None), &["u32", "quantised"]);
    assert_refused(model.up.forward(&x.to_dtype(DType::BF16)?), &["bf16", "f32"]);
    assert_refused(model.up.forward(&x.narrow(2, 0, 8)?), &["in_features is 64"]);
    assert_refused(model.embed.forward(&Tensor::new(&[11u32], CPU)?), &["11"]);
    assert_eq!(values(&model.embed.as_linear(&x)?), model.logits()?);
    Ok(())
}
