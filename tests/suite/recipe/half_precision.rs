//! Remainders, and loss scaling.

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_layers::optim::*;
use candle_layers::*;
use serde_json::json;

use super::{gradients_of, lone_weight, parse};
use crate::CPU;
use crate::common::*;

const HALVES: [DType; 2] = [DType::BF16, DType::F16];

#[test]
fn updates_below_a_rounding_step_add_up() -> Result<()> {
    for dtype in HALVES {
        let (model, weight) = lone_weight(&[1.0], dtype)?;
        let mut optimiser = AdamW::new_lr(model.trainable_variables(), 1e-3)?;
        (0..100).try_for_each(|_| optimiser.backward_step(&weight.sum_all()?))?;
        let exact = (0..100).fold(1.0, |weight, _| weight * (1.0 - 1e-5) - 1e-3);
        assert_eq!(values(&weight), values(&vector(&[exact], CPU, dtype)));
    }
    Ok(())
}

/// The sum of the weight and its remainder is exact, from the subnormals upwards.
#[test]
fn a_weight_is_always_the_nearest_to_the_sum_of_its_steps() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    for (dtype, exponents) in [(DType::F16, -26..14), (DType::BF16, -100..110)] {
        let sizes = Tensor::from_iter(exponents.map(|exponent| 2f64.powi(exponent)), CPU)?;
        let (model, weight) = lone_weight(&values(&sizes), dtype)?;
        let mut exact = weight.to_dtype(DType::F64)?.detach();
        let mut optimiser = OptimizerConfig::new(SGDOptions::default().lr(1.0)).build(&model)?;
        for seed in 0..50 {
            let step = ((random(sizes.shape(), seed).to_dtype(DType::F64)? * 256.0)?.round()? * (&sizes / 8192.0)?)?;
            let mut gradients = gradients_of(&model, 0.0)?;
            gradients.insert(&weight, step.to_dtype(DType::F32)?);
            optimiser.step(&gradients)?;
            exact = (exact - step)?;
        }
        optimiser.save(&model, file.path())?;
        let remainder = checkpoint::read(file.path(), CPU)?["w.remainder"].to_dtype(DType::F64)?;
        assert_eq!(values(&(weight.to_dtype(DType::F64)? + &remainder)?), values(&exact));
        let least = (exact.to_dtype(dtype)?.to_dtype(DType::F64)? - &exact)?;
        assert_eq!(values(&remainder.abs()?), values(&least.abs()?));
    }
    Ok(())
}

/// It is long enough to be shared among threads, and ends within a vector. Every sum is exact in f32.
#[test]
fn a_long_weight_takes_exact_steps_in_every_instruction_set() -> Result<()> {
    let sixteenths = |seed| (random(40_007, seed).to_dtype(DType::F64)? * 16.0)?.round()? / 16.0;
    let (start, gradient) = (sixteenths(0)?, sixteenths(1)?);
    // The velocity is the gradient, and then one and a half times that.
    let exact = (&start - (&gradient * (2.5 / 256.0))?)?;
    for (_, set) in testing::InstructionSet::available() {
        for (dtype, gradient_dtype) in HALVES.into_iter().flat_map(|dtype| [(dtype, dtype), (dtype, DType::F32)]) {
            let (model, weight) = lone_weight(&values(&start), dtype)?;
            let options = SGDOptions::default().lr(1.0 / 256.0).momentum(0.5);
            let mut optimiser = OptimizerConfig::new(options).build(&model)?;
            let mut gradients = gradients_of(&model, 0.0)?;
            gradients.insert(&weight, gradient.to_dtype(gradient_dtype)?);
            set.force(|| (0..2).try_for_each(|_| optimiser.step(&gradients)))?;
            assert!(values(&weight) == values(&exact.to_dtype(dtype)?), "{dtype:?} by {gradient_dtype:?}");
        }
    }
    Ok(())
}

#[test]
fn a_sum_of_gradients_need_not_fit_f16() -> Result<()> {
    let (model, weight) = lone_weight(&[1.0], DType::F16)?;
    let mut gradients = Accumulator::new(&model);
    (0..2).try_for_each(|_| gradients.backward(&(&weight * 40000.0)?))?;
    assert_refused(gradients.step(&mut candle_nn::SGD::new(model.trainable_variables(), 1e-6)?), &["of w "]);
    gradients.step(&mut AdamW::new_lr(model.trainable_variables(), 0.25)?)?;
    check_close(&values(&weight), &[0.7475], 0.0, epsilon(DType::F16) / 4.0)?;
    gradients.step(&mut OptimizerConfig::new(SGDOptions::default().lr(0.5 / 80000.0)).build(&model)?)?;
    check_close(&values(&weight), &[0.2475], 0.0, epsilon(DType::F16) / 4.0)
}

/// The gradient is `factor²`, by way of an f16.
fn scaled_step(scaler: &mut GradScaler, factor: f64) -> Result<Option<f64>> {
    let (model, weight) = lone_weight(&[1.0], DType::F16)?;
    let mut gradients = Accumulator::new(&model);
    gradients.backward(&scaler.scale(&((weight * factor)? * factor)?)?)?;
    Ok(scaler.unscale(&mut gradients)?.then(|| values(gradients.get("w").unwrap())[0]))
}

#[test]
fn the_scale_backs_off_at_an_overflow_and_grows_after_sound_steps() -> Result<()> {
    let tiny = 2f64.powi(-14);
    assert_eq!(scaled_step(&mut GradScaler::new(GradScalerOptions::default().enabled(false))?, tiny)?, Some(0.0));

    let mut scaler: GradScaler = parse(json!({"growth_interval": 2}));
    let mut steps = Vec::new();
    for factor in [tiny, tiny, 2.0, 2.0, 2.0, 2.0, 2.0] {
        steps.push((scaled_step(&mut scaler, factor)?, scaler.current_scale()));
        scaler = parse(serde_json::to_value(&scaler)?);
    }
    let first = [(None, 32768.0), (Some(tiny * tiny), 32768.0), (None, 16384.0), (None, 8192.0)];
    assert_eq!(steps, [&first[..], &[(Some(4.0), 8192.0), (Some(4.0), 16384.0), (None, 8192.0)]].concat());
    Ok(())
}

#[test]
fn gradients_that_are_never_finite_end_in_an_error() -> Result<()> {
    let mut scaler = GradScaler::default();
    for _ in 0..30 {
        assert_eq!(scaled_step(&mut scaler, f64::NAN)?, None);
    }
    assert_refused(scaled_step(&mut scaler, f64::NAN), &["gradient of w ", "even at a scale"]);
    assert_refused(GradScaler::new(GradScalerOptions::default().backoff_factor(1.0)), &["backoff_factor"]);
    Ok(())
}
