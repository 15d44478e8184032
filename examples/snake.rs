//! An activation of your own: Snake, `x + sin²(ax) / a`, which helps a network learn periodic functions.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_layers::optim::{AdamW, Optimizer};
use candle_layers::{Custom, Formula, Generator, Layer, LinearOptions, Real, Sequential, check_gradient};

struct Snake;

impl Formula<1> for Snake {
    const NAME: &str = "Snake";
    const OPTIONS: [&str; 1] = ["a"];

    #[inline(always)]
    fn value<R: Real>(x: R, [a]: [R; 1]) -> R {
        x + (a * x).sin().square() / a
    }
}

fn main() -> Result<()> {
    let device = Device::Cpu;
    let snake = Custom::new(Snake, [2.0])?;
    let x = Tensor::arange_step(-5f32, 5.0, 0.05, &device)?.unsqueeze(1)?;
    check_gradient(&snake, &x)?;
    println!("{snake}: the gradient agrees with finite differences, and the gain is {:.4}", snake.gain()?);

    let mut generator = Generator::new(0);
    let mut linear = |inputs, outputs| LinearOptions::new(inputs, outputs).build(DType::F32, &device, &mut generator);
    let model = Sequential::new().with(linear(1, 32)?).with(snake).with(linear(32, 1)?);
    let mut optimiser = AdamW::new_lr(model.trainable_variables(), 0.01)?;
    let wave = (&x * 3.0)?.sin()?;
    for step in 0..=600 {
        let loss = (model.forward(&x)? - &wave)?.sqr()?.mean_all()?;
        optimiser.backward_step(&loss)?;
        if step % 200 == 0 {
            println!("step {step:3}: the mean squared error on sin(3x) is {:.5}", loss.to_scalar::<f32>()?);
        }
    }
    Ok(())
}
