//! `check_gradients` names the faults that there are, and no others.

use std::cell::Cell;

use anyhow::Result;
use candle_core::{DType, Module, ModuleT, Tensor};
use candle_layers::nn::{self, VarBuilder, VarMap};
use candle_layers::{Generator, GradientReport, Layer, Trainable, autograd, check_gradients, functional as f, loss};

use crate::common::{message, random, values};
use crate::{CPU, network, snapshot};

type Loss = candle_core::Result<Tensor>;

fn report_on(seed: u64, loss: fn(VarBuilder<'static>) -> Loss) -> Result<GradientReport> {
    let model = Trainable::new(DType::F32, CPU, &mut Generator::new(seed), loss)?;
    Ok(check_gradients(&model, || Ok(model.instance()?.into_inner()))?)
}

fn against_noise(y: &Tensor) -> Loss {
    loss::mse_loss(y, &random(y.shape(), 7))
}

/// Every parameter gets a gradient, since the skip connection goes round the cut.
#[test]
fn a_frozen_norm_in_a_residual_block_spoils_just_what_is_before_it() -> Result<()> {
    for seed in 0..20 {
        let report = report_on(seed, |vb| {
            let norm = candle_nn::RmsNorm::new(Tensor::ones(16, DType::F32, CPU)?, 1e-6);
            let hidden = nn::linear(8, 16, vb.pp("before"))?.forward(&random((5, 8), 0))?;
            let branch = nn::linear(16, 16, vb.pp("branch"))?.forward(&norm.forward(&hidden)?)?;
            against_noise(&nn::linear(16, 4, vb.pp("after"))?.forward(&(hidden + branch)?)?)
        })?;
        assert_eq!(report.wrong, ["before.weight", "before.bias"], "{seed}");
        assert!(!report.is_ok() && report.right.len() == 4, "{report}");
    }
    Ok(())
}

#[test]
fn each_kind_of_fault_is_told_apart() -> Result<()> {
    let report = report_on(0, |vb| {
        let [right, cut, _, flat, nan] =
            ["right", "cut", "unused", "flat", "nan"].map(|name| vb.get_with_hints(6, name, nn::init::ONE).unwrap());
        let of_nothing = (&nan - nan.detach())?.sqr()?.sqrt()?;
        against_noise(&(((right + cut.detach())? + (&flat - &flat)?)? + of_nothing)?)
    })?;
    assert_eq!(
        report.to_string(),
        "1 of 5 gradients are right\n  missing: cut\n  wrong: nan\n  unused: unused\n  uncertain: flat"
    );
    Ok(())
}

#[test]
fn one_gradient_that_is_a_third_off_is_found_among_a_hundred() -> Result<()> {
    for seed in 0..5 {
        let report = report_on(seed, |vb| {
            let mut hidden = random((4, 8), 0);
            for index in 0..50 {
                let layer = nn::linear(8, 8, vb.pp(index))?;
                let mut weight = layer.weight().clone();
                if index == 31 {
                    weight = ((&weight * (2.0 / 3.0))? + (weight.detach() / 3.0)?)?;
                }
                hidden = (&hidden + (f::linear(&hidden, &weight, layer.bias())?.tanh()? * 0.1)?)?;
            }
            against_noise(&hidden)
        })?;
        assert_eq!(report.wrong, ["31.weight"], "{report}");
    }
    Ok(())
}

#[test]
fn faults_of_tiny_tensors_and_tiny_values_are_found() -> Result<()> {
    for seed in 0..10 {
        let report = report_on(seed, |vb| {
            let layer = nn::linear(8, 2, vb.pp("head"))?;
            let bias = layer.bias().map(|bias| (bias * 0.25)? + (bias.detach() * 0.75)?).transpose()?;
            let scale = vb.get_with_hints(2, "scale", nn::Init::Const(1e-6))?.detach();
            let logits = f::add(&f::linear(&random((5, 8), 0), layer.weight(), bias.as_ref())?, &scale)?;
            loss::cross_entropy(&logits, &Tensor::new(&[0u32, 0, 0, 0, 0], CPU)?)
        })?;
        assert_eq!(report.to_string(), "1 of 3 gradients are right\n  missing: scale\n  wrong: head.bias");
    }
    Ok(())
}

#[test]
fn the_statistics_of_candle_nn_are_put_back() -> Result<()> {
    let variables = VarMap::new();
    let norm = candle_nn::batch_norm(3, 1e-5, VarBuilder::from_varmap(&variables, DType::F32, CPU))?;
    assert!(check_gradients(&variables, || against_noise(&norm.forward_train(&random((4, 3), 0))?))?.is_ok());
    assert_eq!([norm.running_mean(), norm.running_var()].map(values), [[0.0; 3], [1.0; 3]]);
    Ok(())
}

#[test]
fn kinks_jumps_and_large_losses_raise_no_alarm() -> Result<()> {
    let losses: [fn(VarBuilder<'static>) -> Loss; 3] = [
        // Zeros, which sit on the kink.
        |vb| against_noise(&f::linear(&random((9, 4), 0), &vb.get((4, 4), "w")?, Some(&vb.get(4, "b")?))?.relu()?),
        |vb| {
            let mut hidden = random((3, 2, 12, 12), 0);
            for index in 0..4 {
                hidden = nn::conv2d(2, 2, 2, Default::default(), vb.pp(index))?.forward(&hidden)?.relu()?;
            }
            against_noise(&f::max(&hidden, 3)?)? + 1000.0
        },
        // A router.
        |vb| {
            let scores = nn::linear(8, 6, vb.pp("router"))?.forward(&random((64, 8), 0))?;
            let (weights, experts) = f::topk(&nn::ops::softmax_last_dim(&scores)?, 2, 1)?;
            against_noise(&f::mul(
                &nn::embedding(6, 5, vb.pp("experts"))?.forward(&experts)?,
                &f::unsqueeze(&weights, 2)?,
            )?)
        },
    ];
    for loss in losses {
        let reports: Vec<GradientReport> = (0..30).map(|seed| report_on(seed, loss)).collect::<Result<_>>()?;
        assert!(reports.iter().all(GradientReport::is_ok), "{reports:?}");
        // With some seeds all the ReLUs are dead.
        assert!(reports.iter().filter(|report| !report.right.is_empty()).count() >= 20, "{reports:?}");
    }
    for seed in 0..10 {
        let model = network(seed, DType::F32, CPU);
        let report = check_gradients(&model, || against_noise(&model.forward_t(&random((16, 6), seed), true)?))?;
        assert!(report.is_ok() && !report.right.is_empty(), "{seed}: {report}");
    }
    Ok(())
}

#[test]
fn a_sound_model_takes_a_dozen_passes_and_is_left_as_it_was() -> Result<()> {
    let forward = |vb: VarBuilder| {
        let hidden = nn::linear_no_bias(4, 8, vb.pp("first"))?.forward(&random((16, 4), 0))?;
        let hidden = nn::batch_norm(8, 1e-5, vb.pp("norm"))?.forward_train(&hidden)?;
        nn::Dropout::new(0.5).forward(&nn::linear(8, 8, vb.pp("last"))?.forward(&hidden.tanh()?)?, true)
    };
    let model = Trainable::new(DType::F32, CPU, &mut Generator::new(0), forward)?;
    let untouched = model.deep_clone()?;
    let passes = Cell::new(0);
    let report = check_gradients(&model, || {
        passes.set(passes.get() + 1);
        against_noise(&*model.instance()?)
    })?;
    assert_eq!((report.right.len(), passes.get()), (5, 12));

    let failing = check_gradients(&model, || candle_core::bail!("no data"));
    assert!(message(failing).starts_with("check_gradients: no data"));
    let state = |model: &Trainable<Tensor>| {
        (snapshot(model), Vec::from_iter(model.buffers().iter().map(values)), values(&model.instance().unwrap()))
    };
    assert_eq!(state(&model), state(&untouched));
    Ok(())
}

#[test]
fn what_cannot_be_checked_is_refused() -> Result<()> {
    let variables = VarMap::new();
    let refusal = |loss: &dyn Fn() -> Loss| message(check_gradients(&variables, loss));
    assert!(refusal(&|| Ok(random(1, 0))).contains("has no trainable parameter"));

    let weight = VarBuilder::from_varmap(&variables, DType::F32, CPU).get_with_hints(3, "w", nn::init::ONE)?;
    assert!(refusal(&|| &weight * weight.rand_like(0.0, 1.0)?).contains("for the same weights"));
    assert!(refusal(&|| &weight * f64::NAN).contains("the loss is NaN"));
    assert!(refusal(&|| weight.to_dtype(DType::BF16)).contains("the loss is in bf16"));
    assert!(autograd::no_grad(|| refusal(&|| weight.sum_all())).contains("under `no_grad`"));
    VarBuilder::from_varmap(&variables, DType::F16, CPU).get(3, "half")?;
    assert!(refusal(&|| weight.sum_all()).contains("half is in f16"));
    Ok(())
}
