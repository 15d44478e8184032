//! Losses, backward passes, optimisers, schedules, runs and data-parallel training.

use std::f64::consts::LN_2;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{Result, Tensor};
use candle_layers::autograd::{backward, is_recomputing, recompute};
use candle_layers::functional::{add, mul};
use candle_layers::loss::*;
use candle_layers::optim::*;
use candle_layers::parallel::{LocalLoss, Replica, Sampler, World};
use candle_layers::{Generator, Layer, Linear};

use crate::{CPU, close, line, matrix, variable, vector};

/// A loss whose gradient is (2, −2) for the weight and 1 for the bias.
fn output(layer: &Linear) -> Result<Tensor> {
    matrix([[2.0, -2.0]]).apply(layer)?.sum_all()
}

pub fn run(folder: &Path) -> Result<()> {
    losses()?;
    gradients()?;
    optimisers(folder)?;
    schedules()?;
    runs(folder)
}

fn losses() -> Result<()> {
    let (zero, one, half) = (vector(&[0.0]), vector(&[1.0]), vector(&[0.5]));
    close(&l1_loss(&half, &one)?, &[0.5]);
    close(&l1_loss_with(&half, &one, L1Options::default())?, &[0.5]);
    close(&mse_loss_with(&half, &one, MSEOptions::default())?, &[0.25]);
    close(&smooth_l1_loss(&half, &one)?, &[0.125]);
    close(&smooth_l1_loss_with(&half, &one, SmoothL1Options::default())?, &[0.125]);
    close(&huber_loss(&half, &one)?, &[0.125]);
    close(&huber_loss_with(&half, &one, HuberOptions::default())?, &[0.125]);
    close(&Loss::from(MSEOptions::default()).forward(&half, &one)?, &[0.25]);
    close(&kl_div(&half.log()?, &one)?, &[LN_2]);
    close(&kl_div_with(&half.log()?, &one, KLDivOptions::default())?, &[LN_2]);
    close(&binary_cross_entropy(&half, &one)?, &[LN_2]);
    close(&binary_cross_entropy_with(&half, &one, BCEOptions::default())?, &[LN_2]);
    close(&binary_cross_entropy_with_logits(&zero, &one)?, &[LN_2]);
    close(&binary_cross_entropy_with_logits_with(&zero, &one, BCEWithLogitsOptions::default())?, &[LN_2]);

    let (x, class, bias) = (matrix([[-3.0]]), Tensor::new(&[0u32], CPU)?, vector(&[0.0, 3.0]));
    close(&nll_loss(&x, &class)?, &[3.0]);
    close(&nll_loss_with(&x, &class, NLLOptions::default().weight(vec![2.0]))?, &[3.0]);
    let head = matrix([[0.0], [1.0]]);
    close(&linear_cross_entropy_with(&x, &head, Some(&bias), &class, CrossEntropyOptions::default())?, &[LN_2]);
    close(Weights::from(half).tensor(), &[0.5]);
    Ok(())
}

fn gradients() -> Result<()> {
    let (x, y) = (variable(vector(&[1.0])), vector(&[3.0]));
    let [sum, product] = recompute([&x, &y], |[x, y]| Ok([add(x, y)?, mul(x, y)?]))?;
    close(backward(&add(&sum, &product)?)?.get(&x).unwrap(), &[4.0]);

    static RAN_AGAIN: AtomicBool = AtomicBool::new(false);
    let square = recompute([&x], |[x]| {
        RAN_AGAIN.store(is_recomputing(), Ordering::Relaxed);
        mul(x, x)
    })?;
    backward(&square)?;
    assert!(RAN_AGAIN.load(Ordering::Relaxed) && !is_recomputing());

    // `Accumulator::backward` and `backward_step` leave the graph whole.
    let layer = line();
    let (loss, mut gradients) = (output(&layer)?, Accumulator::new(&layer).allow_missing(true));
    assert_eq!(gradients.missing(), ["weight", "bias"]);
    gradients.backward(&loss)?;
    gradients.backward(&loss)?;
    close(&vector(&[gradients.norm()?]), &[6.0]);
    let mut optimiser = AnyOptimizer::new(layer.trainable_variables(), OptimizerConfig::new(SGDOptions::default()))?;
    optimiser.set_learning_rate(1.0);
    optimiser.backward_step(&loss)?;
    optimiser.backward_step(&loss)?;
    close(layer.weight(), &[-3.0, 6.0]);
    Ok(())
}

fn optimisers(folder: &Path) -> Result<()> {
    let (layer, path, sgd) = (line(), folder.join("optimiser.safetensors"), |lr| SGDOptions::default().lr(lr));
    let config = OptimizerConfig::new(sgd(0.5)).group(["bias"], sgd(0.25));
    let ParamGroup { params, algorithm, .. } = &config.groups[0];
    assert!(*params == ["bias"] && *algorithm == sgd(0.25).into());
    assert!(config.algorithm == Algorithm::SGD(sgd(0.5)) && config.decay_biases_and_norms);
    let mut optimiser = config.rebuild(&layer, &config.build(&layer)?)?;
    optimiser.save(&layer, &path)?;
    optimiser.load(&layer, &path)?;
    optimiser.load_unpaired(&layer, &path)?;
    assert_eq!((optimiser.config(), optimiser.learning_rates()), (&config, &[0.5, 0.25][..]));

    let mut adamw = AdamW::new(layer.trainable_variables(), candle_nn::ParamsAdamW::default())?;
    adamw.set_params(ParamsAdamW { lr: 0.5, ..Default::default() });
    adamw.backward_step(&output(&layer)?)?;
    adamw.save(&layer, &path)?;
    layer.save(folder.join("model.safetensors"))?;

    let mut restored = line();
    let mut adamw = AdamW::new_lr(restored.trainable_variables(), 1.0)?;
    restored.load(folder.join("model.safetensors"))?;
    adamw.load(&restored, &path)?;
    assert_eq!(adamw.params().lr, 0.5);
    adamw.load_unpaired(&restored, path)
}

fn schedules() -> Result<()> {
    assert_eq!(Schedule::new(StepLROptions::new(2))?.curve(), &Curve::StepLR(StepLROptions::new(2)));
    assert_eq!(Schedule::new(MultiStepLROptions::new([1, 3]).gamma(0.5))?.learning_rate(1.0, 3), 0.25);
    assert_eq!(Schedule::new(CosineAnnealingWarmRestartsOptions::new(2))?.learning_rate(1.0, 2), 1.0);
    assert_eq!(Schedule::new(ExponentialLROptions::new(0.5))?.min_factor(0.25)?.learning_rate(1.0, 9), 0.25);
    let mut plateau = Schedule::new(ReduceLROnPlateauOptions::default().factor(0.5).patience(0))?;
    plateau.observe(1.0);
    plateau.observe(1.0);
    assert_eq!((plateau.learning_rate(1.0, 0), plateau.restarted().learning_rate(1.0, 0)), (0.5, 1.0));
    Ok(())
}

fn runs(folder: &Path) -> Result<()> {
    let (mut layer, path) = (line(), folder.join("run"));
    let optimiser = OptimizerConfig::new(SGDOptions::default()).build(&layer)?;
    let mut run = Run::new(optimiser, Schedule::default(), Generator::new(7));
    run.scaler = GradScaler::new(GradScalerOptions::default().init_scale(4.0))?;
    run.metadata.insert("epoch".into(), "3".into());
    assert_eq!(run.save(&layer, &path)?, None, "no earlier run was moved aside");

    let Run { schedule, scaler, mut generator, metadata, .. } = Run::resume(&mut layer, path)?;
    assert!(schedule == Schedule::default() && metadata["epoch"] == "3");
    assert_eq!((scaler.options().init_scale, scaler.current_scale()), (4.0, 4.0));
    assert_eq!(generator.permutation(8), Generator::new(7).permutation(8));
    Ok(())
}

pub fn as_one_rank(world: &World) -> Result<()> {
    assert_eq!((world.rank(), world.size(), world.share(5)), (0, 1, 0..5));
    let sampler = Sampler::new(5, 2, 0)?.shuffle(false).drop_last(true);
    assert_eq!((sampler.batches_per_epoch(), sampler.epoch(0, world).last()), (2, Some(vec![2u32, 3])));

    let mut layer = line();
    let mut replica = Replica::new(world, &mut layer)?.bucket_bytes(1024).broadcast_buffers(false);
    let mut gradients = Accumulator::new(&layer);
    gradients.backward(&output(&layer)?)?;
    replica.average(LocalLoss::SumOf(4.0), &mut gradients)?;
    close(gradients.get("weight").unwrap(), &[0.5, -0.5]);
    Ok(())
}
