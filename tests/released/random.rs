//! The generator, and the layers that draw at each call.

use candle_core::{DType, ModuleT, Result, Tensor};
use candle_layers::{
    Dropout, DropoutFuncOptions, DropoutOptions, Generator, Init, Layer, RReLU, RReLUFuncOptions, RReLUOptions,
    UniformOptions, dropout, rrelu,
};

use crate::check::{CPU, close, near, plain_data, shareable, values};

/// MT19937's reference seed, and the first word that it gives.
const SEED: u64 = 5489;
const FIRST_WORD: u32 = 3_499_211_612;
/// Enough draws for each tolerance on a mean to be over five standard errors.
const COUNT: usize = 10_000;

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

pub fn run() -> Result<()> {
    generator()?;
    masks()?;
    slopes()
}

fn generator() -> Result<()> {
    // PyTorch makes an f32 from a word's low 24 bits, and starts a shuffle with the word modulo the length.
    let first = Init::Uniform(UniformOptions::default()).sample(1, DType::F32, CPU, &mut Generator::new(SEED))?;
    close(&first, &[f64::from(FIRST_WORD % (1 << 24)) / f64::from(1 << 24)]);
    let mut generator = Generator::new(SEED);
    let mut order: Vec<u32> = generator.permutation(100);
    assert_eq!(order[0], FIRST_WORD % 100);
    order.sort();
    assert_eq!(order, Vec::from_iter(0..100));

    let mut restored: Generator = serde_json::from_str(&serde_json::to_string(&generator).unwrap()).unwrap();
    let next = generator.clone().permutation(100);
    assert_eq!(generator.permutation(100), next);
    assert_eq!(restored.permutation(100), next);
    assert_ne!(Generator::default().permutation(100), Generator::default().permutation(100));
    shareable(&generator);
    Ok(())
}

fn masks() -> Result<()> {
    let (ones, options) = (Tensor::ones(COUNT, DType::F64, CPU)?, DropoutOptions::default().p(0.75));
    let mut layer = Dropout::default();
    assert_ne!(layer, Dropout::new(options)?);
    layer.set_options(options)?;
    assert_eq!(layer.options(), &options);
    assert!(layer.to_string().starts_with("Dropout(p=0.75"));
    plain_data(&layer);

    let mut layer = layer.with_seed(7);
    let dropped = values(&Dropout::forward(&layer, &ones)?);
    assert!(dropped.iter().all(|&y| y == 0.0 || y == 4.0));
    near(mean(&dropped), 1.0, 0.1);
    assert_ne!(values(&layer.forward_t(&ones, true)?), dropped);
    close(&dropout(&ones, DropoutFuncOptions::default().p(0.75).seed(7))?, &dropped);

    layer.eval();
    close(&layer.forward(&ones)?, &[1.0; COUNT]);
    close(&dropout(&ones, DropoutFuncOptions::default().training(false))?, &[1.0; COUNT]);
    Ok(())
}

fn slopes() -> Result<()> {
    let x = Tensor::full(-1f64, COUNT, CPU)?;
    let layer = RReLU::new(RReLUOptions::default().lower(0.25).upper(0.75))?.with_seed(7);
    let drawn = values(&RReLU::forward(&layer, &x)?);
    assert!(drawn.iter().all(|y| (-0.75..=-0.25).contains(y)));
    near(mean(&drawn), -0.5, 0.01);
    near(mean(&Vec::from_iter(drawn.iter().map(|y| (y + 0.5).abs()))), 0.125, 0.01);

    let options = RReLUFuncOptions::default().lower(0.25).upper(0.75);
    close(&rrelu(&x, options.training(true).seed(7))?, &drawn);
    close(&rrelu(&x, options)?, &[-0.5; COUNT]);
    Ok(())
}
