//! Which layers get an adapter, and how it then computes.

use anyhow::Result;
use candle_core::{DType, Module, ModuleT, Tensor};
use candle_layers::lora::LoraOptions;
use candle_layers::optim::AdamW;
use candle_layers::*;

use super::{CASES, FOLDER, Model, Nested, answers, check_near, options_of};
use crate::common::*;
use crate::{CPU, network};

#[test]
fn a_seed_gives_pefts_new_adapters_which_change_no_output() -> Result<()> {
    for case in CASES {
        let mut model = Model::base(DType::F32, CPU)?;
        let before = values(&model.run()?);
        lora::attach(&mut model, &options_of(case), &mut Generator::new(1))?;
        assert_eq!(values(&model.run()?), before, "{case}");
        let expected = answers(case, "initial/")?;
        assert!(model.trained().keys().eq(expected.keys()));
        model.trained().iter().try_for_each(|(name, actual)| check_near(actual, &expected[name], DType::F32))?;
    }
    Ok(())
}

#[test]
fn only_the_layers_to_transform_are_adapted() -> Result<()> {
    let nested = || anyhow::Ok(Nested { model: Model::base(DType::F32, CPU)? });
    let [mut loaded, mut new] = [nested()?, nested()?];
    lora::load(&mut loaded, format!("{FOLDER}/layers"))?;
    check_near(&loaded.model.run()?, &answers("layers", "y")?[""], DType::F32)?;
    lora::attach(&mut new, &options_of("layers"), &mut Generator::new(1))?;
    assert!(new.model.trained().keys().eq(answers("layers", "initial/")?.keys()));
    Ok(())
}

/// Against candle's own ops, whose gradients for these are right.
#[test]
fn a_base_that_is_unfrozen_learns_beside_its_adapter() -> Result<()> {
    let mut layers = vec![LinearOptions::new(4, 3).build(DType::F64, CPU, &mut Generator::new(0))?];
    lora::attach(&mut layers, &LoraOptions::new(["0"]).r(2), &mut Generator::new(0))?;
    layers.unfreeze("")?;
    let [weight, bias, down, up] = &layers.parameters()[..] else { panic!("{}", layers.summary()) };
    Init::Ones.fill(up, &mut Generator::new(0))?;
    let x = candle_core::Var::from_tensor(&random((5, 4), 0).to_dtype(DType::F64)?)?;
    let expected = x.matmul(&(weight + (up.matmul(down)? * 4.0)?)?.t()?)?.broadcast_add(bias)?.sqr()?.backward()?;
    let actual = layers[0].forward(&x)?.sqr()?.backward()?;
    [weight, bias, down, up, &x]
        .iter()
        .try_for_each(|tensor| check_near(actual.get(tensor).unwrap(), expected.get(tensor).unwrap(), DType::F64))
}

#[test]
fn an_adapters_dropout_follows_the_mode_and_the_flag() -> Result<()> {
    let mut model = Sequential::new().with(LinearOptions::new(50, 2).build(DType::F32, CPU, &mut Generator::new(0))?);
    lora::attach(&mut model, &LoraOptions::new(["0"]).lora_dropout(0.5), &mut Generator::new(0))?;
    Init::Ones.fill(&model.parameters()[3], &mut Generator::new(0))?;
    let x = random((2, 50), 0);
    let steady = values(&model.forward_t(&x, false)?);
    assert!(values(&model.forward(&x)?) != steady && ModelConfig::describing(&model).is_none());
    model.eval();
    assert!(values(&model.forward(&x)?) == steady && values(&model.forward_t(&x, true)?) != steady);
    Ok(())
}

#[test]
fn a_target_that_cannot_be_adapted_is_an_error() -> Result<()> {
    let refused = [
        (LoraOptions::new(["p"]), "\"p\" matches no layer"),
        (LoraOptions::new("up"), "whole path"),
        (LoraOptions::new("(up"), "not a usable regular expression"),
        (LoraOptions::new(["norm"]), "norm is of type LayerNorm"),
        (LoraOptions::new(["up"]).task_type("causal_lm"), "CAUSAL_LM"),
        (LoraOptions::new(["up"]).r(0), "r: must be"),
        (LoraOptions::new(Vec::<String>::new()), "at least one name"),
        (LoraOptions::new(["up"]).modules_to_save(vec!["score".into()]), "\"score\" matches no layer"),
    ];
    let mut model = Model::base(DType::F32, CPU)?;
    let before = model.state();
    for (options, cause) in refused {
        assert_refused(lora::attach(&mut model, &options, &mut Generator::new(0)), &[cause]);
        assert_eq!(model.state(), before);
    }
    let mut stock = vec![candle_nn::Linear::new(random((2, 2), 0), None)];
    assert_refused(lora::attach(&mut stock, &LoraOptions::new(["0"]), &mut Generator::new(0)), &[".into()"]);
    let mut chain = network(0, DType::F32, CPU);
    lora::attach(&mut chain, &LoraOptions::new("all-linear"), &mut Generator::new(0))?;
    assert!(chain.named_parameters().iter().all(|(name, tensor)| tensor.is_variable() == name.contains("lora_")));
    Ok(())
}

#[test]
fn a_classifying_task_trains_its_head_whole() -> Result<()> {
    let mut model = Container::new();
    for name in ["body", "pre_classifier", "classifier"] {
        model.register_module(
            name,
            LinearOptions::new(2, 2).bias(false).build(DType::F32, CPU, &mut Generator::new(0))?,
        )?;
    }
    lora::attach(&mut model, &LoraOptions::new("all-linear").task_type("SEQ_CLS"), &mut Generator::new(0))?;
    let trained = model.named_parameters().into_iter().filter(|(_, tensor)| tensor.is_variable()).map(|(name, _)| name);
    assert_eq!(
        Vec::from_iter(trained),
        ["body.lora_A.weight", "body.lora_B.weight", "pre_classifier.weight", "classifier.weight"]
    );
    Ok(())
}

#[test]
fn a_fused_loss_refuses_a_weight_whose_adapter_it_would_leave_out() -> Result<()> {
    let (x, targets) = (random((1, 4), 0), Tensor::new(&[0u32], CPU)?);
    let fused = |model: &Model| {
        let weight = model.head.weight();
        loss::linear_cross_entropy(&x.to_dtype(weight.dtype())?, weight, &targets)
    };
    let mut model = Model::base(DType::F32, CPU)?;
    model.freeze("")?;
    let reference = model.clone();
    lora::attach(&mut model, &LoraOptions::new(["head"]), &mut Generator::new(0))?;
    fused(&reference)?;
    assert_refused(fused(&model), &["LoRA adapter"]);
    assert_refused(fused(&model.deep_clone()?), &["LoRA adapter"]);
    model.to_dtype(DType::F64)?;
    model.unfreeze("")?;
    assert_refused(fused(&model), &["LoRA adapter"]);

    lora::remove(&mut model.clone())?;
    assert_refused(fused(&model), &["LoRA adapter"]);

    let _optimiser = AdamW::new_lr(model.trainable_variables(), 0.1)?;
    model.freeze("")?;
    lora::remove(&mut model)?;
    fused(&model)?;
    model.unfreeze("")?;
    fused(&model)?;
    Ok(())
}
