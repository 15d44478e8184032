//! Groups, checks and files, which all optimisers share.

use anyhow::Result;
use candle_core::{DType, Tensor, Var};
use candle_layers::optim::*;
use candle_layers::*;
use serde_json::{Value, from_value, json};

use super::{gradients_of, lone_weight, parse};
use crate::common::*;
use crate::{CPU, snapshot};

/// Every parameter starts at 1.
fn ones() -> Result<Sequential> {
    let linear = json!({"type": "linear", "in_features": 2, "out_features": 2, "init": "ones", "bias_init": "ones"});
    let norm = json!({"type": "layer_norm", "normalized_shape": [2, 2], "bias": false});
    let config: ModelConfig = parse(json!({"layers": [linear, norm, {"type": "sequential", "layers": [linear]}]}));
    Ok(config.build(DType::F64, CPU, &mut Generator::new(0))?)
}

/// `0.weight`, `0.bias`, `1.weight`, `2.0.weight` and `2.0.bias` after a step on gradients of `gradient`.
fn after_a_step(config: &OptimizerConfig, gradient: f64) -> Result<Vec<f64>> {
    let model = ones()?;
    config.build(&model)?.step(&gradients_of(&model, gradient)?)?;
    Ok(snapshot(&model).into_iter().map(|(_, values)| values[0]).collect())
}

/// Each has all the state that its algorithm can have.
pub fn all_configs() -> [Value; 10] {
    let muon = json!({"type": "Muon", "params": ["0.weight"]});
    [
        json!({"type": "SGD", "lr": 0.05, "momentum": 0.9, "dampening": 0.5}),
        json!({"type": "Adam", "lr": 0.05, "amsgrad": true}),
        json!({"type": "RMSprop", "momentum": 0.5, "centered": true}),
        json!({"type": "AdamW", "decay_biases_and_norms": false, "groups": [muon, {"params": "*.bias", "lr": 0.1}]}),
        json!({"type": "Adagrad", "lr_decay": 0.5, "initial_accumulator_value": 0.25}),
        json!({"type": "Adadelta"}),
        json!({"type": "Adafactor"}),
        json!({"type": "NAdam", "lr": 0.05}),
        json!({"type": "RAdam", "lr": 0.05}),
        json!({"type": "AdamW8bit", "lr": 0.05, "min_8bit_size": 4}),
    ]
}

#[test]
fn a_parameter_gets_the_options_of_the_first_group_that_matches() -> Result<()> {
    let groups = json!([{"params": ["*.bias"], "lr": 0.25}, {"params": ["2"], "maximize": true}]);
    let config: OptimizerConfig = parse(json!({"type": "SGD", "lr": 0.5, "groups": groups}));
    assert_eq!(after_a_step(&config, 1.0)?, [0.5, 0.75, 0.5, 1.5, 0.75]);
    let sgd = SGDOptions::default().lr(0.5);
    let in_rust =
        OptimizerConfig::new(sgd.clone()).group(["*.bias"], sgd.clone().lr(0.25)).group(["2"], sgd.maximize(true));
    assert_eq!(in_rust, config);

    let mut optimiser = config.build(&ones()?)?;
    optimiser.set_learning_rate(2.0);
    assert_eq!(optimiser.learning_rates(), [2.0, 1.0, 2.0]);
    optimiser.follow(&parse(json!({"type": "CosineAnnealingLR", "T_max": 2, "eta_min": 0.125})), 1);
    check_close(optimiser.learning_rates(), &[0.3125, 0.1875, 0.3125], 1e-15, 0.0)
}

#[test]
fn one_line_spares_biases_and_norms_in_every_group() -> Result<()> {
    let decaying = |weight_decay| AdamWOptions::default().lr(1.0).weight_decay(weight_decay);
    let config = OptimizerConfig::new(decaying(0.5)).group(["2"], decaying(0.25));
    assert_eq!(after_a_step(&config, 0.0)?, [0.5, 0.5, 0.5, 0.75, 0.75]);
    assert_eq!(after_a_step(&config.decay_biases_and_norms(false), 0.0)?, [0.5, 1.0, 1.0, 0.75, 1.0]);
    Ok(())
}

#[test]
fn a_tied_weight_is_found_by_any_of_its_names_and_steps_once() -> Result<()> {
    let shared = Linear::new(Var::new(&[[1f64]], CPU)?.into_inner(), None);
    let model = Sequential::new().with(shared.clone()).with(shared.clone());
    let config = OptimizerConfig::new(SGDOptions::default()).group(["1"], SGDOptions::default().lr(0.25));
    config.build(&model)?.step(&gradients_of(&model, 1.0)?)?;
    assert_eq!(values(shared.weight()), [0.75]);
    Ok(())
}

#[test]
fn configs_round_trip_and_name_their_faults() -> Result<()> {
    for json in all_configs() {
        let config: OptimizerConfig = parse(json);
        assert_eq!(parse::<OptimizerConfig>(serde_json::to_value(&config)?), config);
    }
    let copied = json!({"type": "torch.optim.AdamW", "fused": true, "foreach": null, "differentiable": false});
    assert_eq!(parse::<OptimizerConfig>(copied), parse(json!("adam_w")));

    let refused = |json, phrases| assert_refused(from_value::<OptimizerConfig>(json), phrases);
    refused(json!({"type": "LBFGS"}), &["unknown optimiser", "rmsprop"]);
    refused(json!({"type": "SGD", "nesterov": true}), &["momentum", "nesterov"]);
    refused(json!({"type": "Adam", "betas": [0.9]}), &["betas", "expected 2 numbers"]);
    refused(json!({"type": "SGD", "groups": [{"params": ["0"], "lr": -1}]}), &["groups[0].lr", "-1"]);
    refused(json!({"type": "SGD", "groups": [{"params": ["0"], "rate": 1}]}), &["groups[0].rate", "unknown"]);
    refused(json!({"type": "SGD", "groups": [{"params": []}]}), &["groups[0].params"]);

    let mut model = ones()?;
    let build = |json| parse::<OptimizerConfig>(json).build(&model);
    assert_refused(
        build(json!({"type": "SGD", "groups": [{"params": "head"}]})),
        &["head", "no parameter", "0.weight"],
    );
    assert_refused(
        build(json!({"type": "SGD", "groups": [{"params": "*"}, {"params": "1"}]})),
        &["groups[1]", "earlier"],
    );
    assert_refused(build(json!("Muon")), &["0.bias", "[2]", "only matrices"]);
    assert_refused(AnyOptimizer::new(Vec::new(), parse(all_configs()[3].clone())), &["groups", "build"]);
    model.freeze("")?;
    assert_refused(parse::<OptimizerConfig>(json!("SGD")).build(&model), &["no trainable parameter"]);
    Ok(())
}

#[test]
fn a_gradient_that_is_not_finite_is_named_and_changes_nothing() -> Result<()> {
    let not_finite = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY];
    for (json, bad) in all_configs().into_iter().zip(not_finite.into_iter().cycle()) {
        let [model, twin] = [ones()?, ones()?];
        let config: OptimizerConfig = parse(json);
        let mut optimiser = config.build(&model)?;
        let mut spoilt = gradients_of(&model, 1.0)?;
        spoilt.insert(&model.parameters()[4], vector(&[0.0, bad], CPU, DType::F64));
        assert_refused(optimiser.step(&spoilt), &["2.0.bias", "NaN or infinity"]);

        optimiser.step(&gradients_of(&model, 0.5)?)?;
        config.build(&twin)?.step(&gradients_of(&twin, 0.5)?)?;
        assert_eq!(snapshot(&model), snapshot(&twin));
    }
    Ok(())
}

#[test]
fn one_bad_element_is_found_anywhere_in_any_dtype_and_for_any_optimiser() -> Result<()> {
    const LENGTH: usize = 100_003;
    for (dtype, place) in FLOATS.into_iter().flat_map(|dtype| [0, 70_000, LENGTH - 1].map(|place| (dtype, place))) {
        let (model, weight) = lone_weight(&vec![1.0; LENGTH], dtype)?;
        let mut gradient = vec![65504.0; LENGTH];
        gradient[place] = f64::NEG_INFINITY;
        let mut gradients = Accumulator::new(&model);
        gradients.backward(&(&weight * vector(&gradient, CPU, dtype))?)?;
        assert_refused(gradients.step(&mut AdamW::new_lr(model.trainable_variables(), 0.1)?), &["gradient of w "]);
        assert_refused(
            gradients.step(&mut candle_nn::SGD::new(model.trainable_variables(), 0.1)?),
            &["gradient of w "],
        );
        assert!(values(&weight).iter().all(|&value| value == 1.0));
    }
    Ok(())
}

#[test]
fn zero_and_huge_gradients_and_a_masked_weight_give_no_nan() -> Result<()> {
    for json in [json!({"type": "Adam", "eps": 0}), json!({"type": "RMSprop", "eps": 0, "centered": true})] {
        let (model, weight) = lone_weight(&[1.0, f64::NEG_INFINITY], DType::F32)?;
        let mut optimiser = parse::<OptimizerConfig>(json).build(&model)?;
        for gradient in [0.0, 1e30, 1e30] {
            optimiser.step(&gradients_of(&model, gradient)?)?;
            assert!(values(&weight)[0].is_finite() && values(&weight)[1] == f64::NEG_INFINITY);
        }
    }
    Ok(())
}

/// Large enough for the symmetric products to be taken in bands. The gradient's singular values are all equal, so the
/// iteration is that of one number.
#[test]
fn muon_maps_the_singular_values_of_a_large_gradient() -> Result<()> {
    for shape in [(400, 450), (450, 400)] {
        let gradient =
            Init::Orthogonal(OrthogonalOptions::default()).sample(shape, DType::F64, CPU, &mut Generator::new(0))?;
        let mut model = Container::new();
        let weight = model.register_parameter("w", &gradient.zeros_like()?)?;
        let config = OptimizerConfig::new(MuonOptions::default().lr(1.0));
        config.build(&model)?.backward_step(&(&weight * &gradient)?)?;

        let singular = (0..5).fold(1.0 / 20.0, |s: f64, _| 3.4445 * s - 4.775 * s.powi(3) + 2.0315 * s.powi(5));
        let scale = (shape.0 as f64 / shape.1 as f64).max(1.0).sqrt();
        check_close(&values(&weight), &values(&(gradient * (-singular * scale))?), 0.0, 1e-12)?;
    }
    Ok(())
}

#[test]
fn state_that_was_saved_beside_other_weights_is_refused() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [early, late, state] = ["early", "late", "state"].map(|name| folder.path().join(name));
    let model = ones()?;
    let mut optimiser = AdamW::new_lr(model.trainable_variables(), 0.1)?;
    model.save(&early)?;
    optimiser.save(&model, &state)?;
    (0..5).try_for_each(|_| anyhow::Ok(optimiser.step(&gradients_of(&model, 1.0)?)?))?;
    model.save(&late)?;

    let mut resumed = Sequential::open(&late, CPU)?;
    let mut any = parse::<OptimizerConfig>(json!("SGD")).build(&resumed)?;
    assert_refused(any.load(&resumed, &state), &["other weights", "0.weight"]);
    assert_eq!(any.config(), &parse(json!("SGD")));
    any.load_unpaired(&resumed, &state)?;
    assert_eq!(any.config(), &parse(json!({"type": "AdamW", "lr": 0.1})));

    let mut adamw = AdamW::new_lr(resumed.trainable_variables(), 1.0)?;
    assert_refused(adamw.load(&resumed, &state), &["other weights", "0.weight", "load the model first"]);
    assert_eq!(adamw.learning_rate(), 1.0);
    resumed.load(&early)?;
    adamw.load(&resumed, &state)?;
    (0..5).try_for_each(|_| anyhow::Ok(adamw.step(&gradients_of(&resumed, 1.0)?)?))?;
    assert_eq!(snapshot(&resumed), snapshot(&model));

    parse::<OptimizerConfig>(all_configs()[1].clone()).build(&model)?.save(&model, &state)?;
    assert_refused(adamw.load(&resumed, &state), &["AnyOptimizer"]);
    Ok(())
}

/// Small weights go to different threads, and a large one is cut between them.
#[test]
fn many_weights_of_any_size_each_take_one_step() -> Result<()> {
    let mut model = Container::new();
    for (index, length) in [30_000; 40].into_iter().chain([0, 70_000]).enumerate() {
        model.register_parameter(&format!("w{index}"), &Tensor::zeros(length, DType::BF16, CPU)?)?;
    }
    let mut optimiser =
        OptimizerConfig::new(SGDOptions::default().lr(0.25).momentum(0.5).dampening(0.5)).build(&model)?;
    (0..2).try_for_each(|_| anyhow::Ok(optimiser.step(&gradients_of(&model, 1.0)?)?))?;
    assert!(snapshot(&model).iter().flat_map(|(_, values)| values).all(|&value| value == -0.5));
    Ok(())
}

#[test]
fn summed_losses_are_weighed_by_their_tokens() -> Result<()> {
    let (model, weight) = lone_weight(&[0.0], DType::F32)?;
    let mut gradients = Accumulator::new(&model);
    for tokens in [&[1f32][..], &[2., 4., 9.]] {
        gradients.backward(&Tensor::new(tokens, CPU)?.broadcast_mul(&weight)?.sum_all()?)?;
    }
    gradients.scale(1.0 / 4.0)?;
    assert_eq!(values(gradients.get("w").unwrap()), [4.0]);
    assert_refused(gradients.scale(f64::INFINITY), &["factor", "inf"]);
    Ok(())
}
