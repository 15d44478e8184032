//! The losses, `Accumulator` and `AdamW`, and backward passes that run more than once over a graph.

use std::f64::consts::LN_2;

use candle_core::{DType, Result, Tensor};
use candle_layers::loss::{
    BCEWithLogitsOptions, CrossEntropyOptions, Reduction, binary_cross_entropy_with_logits,
    binary_cross_entropy_with_logits_with, cross_entropy, cross_entropy_with,
};
use candle_layers::optim::{Accumulator, AdamW, Optimizer, ParamsAdamW};
use candle_layers::{
    Dropout, GELU, Generator, Layer, LayerNormOptions, Linear, LinearOptions, LogSoftmax, PReLU, RMSNormOptions, ReLU,
    Sequential, SiLU, SwiGLU,
};
use candle_nn::SGD;

use crate::check::{CPU, Folder, close, matrix, near, shareable, values, variable, vector};

/// A layer with the weight (1, 2) and the bias 5.
fn line() -> Linear {
    Linear::new(variable(matrix([[1.0, 2.0]])), Some(variable(vector(&[5.0]))))
}

/// A loss whose gradient is `x` for the weight and 1 for the bias.
fn output(layer: &Linear, x: [f64; 2]) -> Result<Tensor> {
    matrix([x]).apply(layer)?.sum_all()
}

pub fn run(folder: &Folder) -> Result<()> {
    losses()?;
    accumulator()?;
    adamw(folder)?;
    accumulating_again()?;
    stepping_again()
}

fn losses() -> Result<()> {
    // Both rows give the classes the chances 1/4 and 3/4, which cost −ln(1/4) and −ln(3/4).
    let (ln_3, quarter, three_quarters) = (3f64.ln(), 2.0 * LN_2, -0.75f64.ln());
    let (logits, targets) = (matrix([[0.0, ln_3], [1.0, 1.0 + ln_3]]), Tensor::new(&[0u32, 1], CPU)?);
    let with = |options: CrossEntropyOptions| cross_entropy_with(&logits, &targets, options);
    let unreduced = CrossEntropyOptions::default().reduction(Reduction::None);
    close(&cross_entropy(&logits, &targets)?, &[(quarter + three_quarters) / 2.0]);
    close(&with(CrossEntropyOptions::default().reduction(Reduction::Sum))?, &[quarter + three_quarters]);
    close(&with(unreduced.clone().ignore_index(1))?, &[quarter, 0.0]);
    close(&with(unreduced.label_smoothing(1.0))?, &[(quarter + three_quarters) / 2.0; 2]);

    // σ(ln 3) = 3/4.
    let (logits, targets) = (vector(&[ln_3, ln_3]), vector(&[0.0, 1.0]));
    let unreduced = BCEWithLogitsOptions::default().reduction(Reduction::None);
    close(&binary_cross_entropy_with_logits(&logits, &targets)?, &[(quarter + three_quarters) / 2.0]);
    close(&binary_cross_entropy_with_logits_with(&logits, &targets, unreduced)?, &[quarter, three_quarters]);
    Ok(())
}

fn accumulator() -> Result<()> {
    let layer = line();
    let mut sgd = SGD::new(layer.trainable_variables(), 1.0)?;
    let mut gradients = Accumulator::new(&layer);
    assert_eq!(gradients.missing(), ["weight", "bias"]);
    assert!(gradients.step(&mut sgd).is_err());
    gradients.clone().allow_missing(true).step(&mut sgd)?;
    shareable(&gradients);

    gradients.backward(&output(&layer, [1.0, 2.0])?)?;
    gradients.add(&output(&layer, [2.0, 4.0])?.backward()?)?;
    close(gradients.get("weight").unwrap(), &[3.0, 6.0]);
    close(gradients.get("bias").unwrap(), &[2.0]);
    near(gradients.norm()?, 7.0, 1e-10);
    gradients.step(&mut sgd)?;
    close(layer.weight(), &[-2.0, -4.0]);

    near(gradients.clip_norm(3.5)?, 7.0, 1e-10);
    near(gradients.norm()?, 3.5, 1e-5);
    gradients.zero_grad();
    assert!(gradients.get("weight").is_none());
    Ok(())
}

fn adamw(folder: &Folder) -> Result<()> {
    let (layer, path) = (line(), folder.join("adamw.safetensors"));
    // The paths here prove that the re-exports are candle-nn's own.
    let params: candle_nn::ParamsAdamW = ParamsAdamW { lr: 0.5, beta1: 0.5, beta2: 0.5, eps: 0.0, weight_decay: 1.0 };
    let mut optimiser = <AdamW as candle_nn::Optimizer>::new(layer.trainable_variables(), params.clone())?;
    shareable(&optimiser);

    // The decay halves the weights, and a first step is the learning rate against the gradient's sign.
    Optimizer::step(&mut optimiser, &output(&layer, [3.0, -3.0])?.backward()?)?;
    close(layer.weight(), &[0.0, 1.5]);
    optimiser.save(&layer, &path)?;

    let mut resumed = AdamW::new_lr(layer.trainable_variables(), 0.25)?;
    assert_eq!((resumed.learning_rate(), resumed.params().beta1), (0.25, 0.9));
    resumed.load(&layer, path)?;
    assert_eq!((resumed.learning_rate(), resumed.params().beta1), (0.5, 0.5));
    resumed.set_params(ParamsAdamW { weight_decay: 0.0, ..params });
    resumed.set_learning_rate(3.0);
    // After g and then −g, the unbiased moments are −g/3 and g².
    resumed.backward_step(&output(&layer, [-3.0, 3.0])?)?;
    close(layer.weight(), &[1.0, 0.5]);
    Ok(())
}

/// No backward pass may use up what the forward pass saved. Gradients are linear in the loss, which gives the answers.
fn accumulating_again() -> Result<()> {
    let mut generator = Generator::new(0);
    let mut linear = |inputs, outputs| LinearOptions::new(inputs, outputs).build(DType::F64, CPU, &mut generator);
    let mut model = Sequential::new()
        .with(linear(2, 16)?)
        .with(SiLU::default())
        .with(Dropout::default().with_seed(0))
        .with(linear(16, 8)?)
        .with(GELU::default())
        .with(LayerNormOptions::new(vec![8]).build(DType::F64, CPU)?)
        .with(SwiGLU::default())
        .with(RMSNormOptions::new(vec![4]).build(DType::F64, CPU)?)
        .with(PReLU::default())
        .with(linear(4, 3)?)
        .with(LogSoftmax::default());
    model.to_dtype(DType::F64)?;

    let (x, classes) = (matrix([[1.0, -2.0], [0.5, 3.0]]), Tensor::new(&[2u32, 0], CPU)?);
    // Each graph comes from a copy of its own, which draws the same mask.
    let gradients_of = |choose: &dyn Fn(Tensor, Tensor) -> Result<Vec<Tensor>>| -> Result<Tensor> {
        let model = model.deep_clone()?;
        let (trunk, mut sums) = (model.forward(&x)?, Accumulator::new(&model));
        let binary = binary_cross_entropy_with_logits(&trunk, &trunk.ones_like()?)?;
        choose(cross_entropy(&trunk, &classes)?, binary)?.iter().try_for_each(|loss| sums.backward(loss))?;
        let flat = |(name, _): (String, Tensor)| values(sums.get(&name).unwrap());
        Ok(vector(&Vec::from_iter(model.named_parameters().into_iter().flat_map(flat))))
    };
    let (first, second) = (gradients_of(&|a, _| Ok(vec![a]))?, gradients_of(&|_, b| Ok(vec![b]))?);
    assert!(values(&first)[..32].iter().any(|gradient| gradient.abs() > 1e-3), "the first layer must get a gradient");
    close(&gradients_of(&|a, _| Ok(vec![a.clone(), a]))?, &values(&(&first * 2.0)?));
    close(&gradients_of(&|_, b| Ok(vec![b.clone(), b]))?, &values(&(&second * 2.0)?));
    close(&gradients_of(&|a, b| Ok(vec![a, b]))?, &values(&(first + second)?));
    Ok(())
}

/// With no memory and no eps, a step is the learning rate against the gradient's sign. No sign changes on the way.
fn stepping_again() -> Result<()> {
    let (first, last) = (line(), Linear::new(variable(matrix([[4.0]])), None));
    let model = Sequential::new().with(first.clone()).with(ReLU::default()).with(last.clone());
    let params = ParamsAdamW { lr: 0.25, beta1: 0.0, beta2: 0.0, eps: 0.0, weight_decay: 0.0 };
    let mut optimiser = AdamW::new(model.trainable_variables(), params)?;
    let x = matrix([[1.0, -1.0]]);

    let loss = model.forward(&x)?.sum_all()?;
    optimiser.backward_step(&loss)?;
    optimiser.backward_step(&loss)?;
    close(first.weight(), &[0.5, 2.5]);
    close(last.weight(), &[3.5]);

    // Both of these losses fall as the trunk's output grows, so the weights go back.
    let trunk = model.forward(&x)?;
    let (negated, inverted) = (trunk.neg()?.sum_all()?, trunk.recip()?.sum_all()?);
    optimiser.backward_step(&negated)?;
    optimiser.backward_step(&inverted)?;
    close(first.weight(), &[1.0, 2.0]);
    close(last.weight(), &[4.0]);
    Ok(())
}
