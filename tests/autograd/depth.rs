//! Deep and wide graphs on a small stack.

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_layers::optim::{AdamW, Optimizer};
use candle_layers::{Activation, Generator, Layer, LayerConfig, LeakyReLUOptions, ModelConfig, autograd};
use candle_layers::{functional, leaky_relu};

use crate::common::{check_close, values};
use crate::{CPU, PASSES, gradient, tanh, variable};

fn on_a_small_stack(test: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    std::thread::Builder::new().stack_size(2 << 20).spawn(test)?.join().unwrap()
}

fn chain(x: &Tensor, length: usize, link: impl Fn(&Tensor) -> candle_core::Result<Tensor>) -> Result<Tensor> {
    Ok((0..length).try_fold(x.clone(), |x, _| link(&x))?)
}

#[test]
fn a_chain_of_100_000_ops_goes_both_ways_and_is_dropped() -> Result<()> {
    const LENGTH: usize = 100_000;
    const SLOPE: f64 = 0.99999;
    on_a_small_stack(|| {
        let x = variable(&Tensor::new(&[-1f64, 2.0], CPU)?);
        for (_, backward) in PASSES {
            let y = chain(&x, LENGTH, |x| leaky_relu(x, LeakyReLUOptions::default().negative_slope(SLOPE)))?;
            // With a stock op at the end, candle sorts the whole graph under either pass.
            let gradients = backward(&y.sum_all()?)?;
            check_close(&gradient(&gradients, &x)?, &[SLOPE.powi(LENGTH as i32), 1.0], 1e-9, 0.0)?;
        }
        Ok(())
    })
}

#[test]
fn a_chain_is_dropped_without_a_backward_pass() -> Result<()> {
    on_a_small_stack(|| {
        let y = chain(&variable(&Tensor::new(&[0f32], CPU)?), 100_000, tanh)?;
        assert_eq!(values(&y), [0.0]);
        Ok(())
    })
}

#[test]
fn chains_of_views_and_of_residual_sums_are_as_safe() -> Result<()> {
    on_a_small_stack(|| {
        let x = variable(&Tensor::zeros((2, 3), DType::F64, CPU)?);
        for (_, backward) in PASSES {
            let turned = chain(&tanh(&x)?, 50_000, |x| functional::transpose(x, 0, 1))?;
            assert_eq!(gradient(&backward(&turned)?, &x)?, [1.0; 6]);

            let summed = chain(&x, 50_000, |sum| functional::add(&tanh(&x)?, sum))?;
            assert_eq!(gradient(&backward(&summed)?, &x)?, [50_001.0; 6]);
        }
        Ok(())
    })
}

#[test]
fn a_running_sum_beside_a_longer_chain_is_as_safe() -> Result<()> {
    const STEPS: usize = 33_000;
    on_a_small_stack(|| {
        let x = variable(&Tensor::new(&[0f64], CPU)?);
        for (_, backward) in PASSES {
            let mut state = x.clone();
            let mut total = x.clone();
            for _ in 0..STEPS {
                state = tanh(&tanh(&state)?)?;
                total = functional::add(&total, &state)?;
            }
            assert_eq!(gradient(&backward(&total.sum_all()?)?, &x)?, [STEPS as f64 + 1.0]);
        }
        Ok(())
    })
}

#[test]
fn an_op_takes_50_000_inputs() -> Result<()> {
    on_a_small_stack(|| {
        let x = variable(&Tensor::zeros(1, DType::F32, CPU)?);
        let parts: Vec<Tensor> = (0..50_000).map(|_| tanh(&x)).collect::<Result<_, _>>()?;
        let whole = functional::cat(&parts, 0)?;
        for (_, backward) in PASSES {
            assert_eq!(gradient(&backward(&whole)?, &x)?, [50_000.0]);
        }
        Ok(())
    })
}

#[test]
fn a_chain_of_recomputed_blocks_is_as_safe() -> Result<()> {
    on_a_small_stack(|| {
        let x = variable(&Tensor::zeros(2, DType::F32, CPU)?);
        let y = chain(&x, 20_000, |x| autograd::recompute([x], |[x]| tanh(x)))?;
        assert_eq!(gradient(&y.backward()?, &x)?, [1.0; 2]);
        Ok(())
    })
}

#[test]
fn a_config_of_10_000_prelus_takes_a_step() -> Result<()> {
    on_a_small_stack(|| {
        let prelu: Activation = serde_json::from_str(r#"{"type": "prelu", "init": 1}"#)?;
        let config = ModelConfig::new(vec![LayerConfig::Activation(prelu); 10_000]);
        let model = config.build(DType::F32, CPU, &mut Generator::new(0))?;
        let mut optimiser = AdamW::new_lr(model.trainable_variables(), 0.1)?;
        optimiser.backward_step(&model.forward(&Tensor::new(&[-1f32], CPU)?)?.sum_all()?)?;
        // Each slope's gradient is −1, so it decays by a thousandth and then gains the learning rate.
        let slopes = Vec::from_iter(model.parameters().iter().flat_map(values));
        check_close(&slopes, &[1.099; 10_000], 1e-6, 0.0)
    })
}
