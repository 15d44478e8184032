//! A diffusion U-Net that predicts the noise in an image. `depth` is the number of times that it halves the image.

use std::f64::consts::FRAC_PI_2;

use candle_core::{DType, Module, Result, Tensor};
use candle_layers::functional::{self as f, Chain, Chainable};
use candle_layers::loss::mse_loss;
use candle_layers::{Conv2d, Conv2dOptions, GroupNorm, Linear, UpsampleOptions, impl_layer};

use super::{Batch, Network, Parts, Size};

const TIMES: f64 = 1000.0;
const TIME_WIDTH: usize = 64;
const HEADS: usize = 4;

fn three_by_three(inputs: usize, outputs: usize) -> Conv2dOptions {
    Conv2dOptions::new(inputs, outputs, 3).padding(1)
}

fn sinusoids(times: &Chain) -> Result<Chain> {
    let count = (TIME_WIDTH / 2) as f32;
    let frequencies =
        Tensor::arange(0.0, count, times.device())?.chain().mul(-1e4f64.ln() / f64::from(count))?.exp()?;
    let angles = times.unsqueeze(1)?.mul(&frequencies)?;
    Ok(f::cat(&[angles.sin()?, angles.cos()?], 1)?.chain())
}

/// A residual block, in which the time scales and shifts each channel (FiLM).
#[derive(Clone)]
struct Block {
    norm1: GroupNorm,
    conv1: Conv2d,
    film: Linear,
    norm2: GroupNorm,
    conv2: Conv2d,
    shortcut: Option<Conv2d>,
}

impl_layer!(Block { norm1, conv1, film, norm2, conv2, shortcut });

impl Block {
    fn new(inputs: usize, outputs: usize, parts: &mut Parts) -> Result<Self> {
        Ok(Self {
            norm1: parts.group_norm(inputs)?,
            conv1: parts.conv(three_by_three(inputs, outputs))?,
            film: parts.linear(TIME_WIDTH, 2 * outputs)?,
            norm2: parts.group_norm(outputs)?,
            conv2: parts.conv(three_by_three(outputs, outputs))?,
            shortcut: (inputs != outputs).then(|| parts.conv(Conv2dOptions::new(inputs, outputs, 1))).transpose()?,
        })
    }

    fn forward(&self, x: &Chain, time: &Chain) -> Result<Chain> {
        let film = time.apply(&self.film)?.reshape((x.dim(0)?, (), 1, 1))?.chunk(2, 1)?;
        let (scale, shift) = (&film[0], &film[1]);
        let y = x.apply(&self.norm1)?.silu()?.apply(&self.conv1)?.apply(&self.norm2)?;
        let y = y.mul(&(scale + 1.0)?)?.add(shift)?.silu()?.apply(&self.conv2)?;
        y.add(&x.apply(&self.shortcut.as_ref())?)
    }
}

#[derive(Clone)]
struct Attention {
    norm: GroupNorm,
    qkv: Conv2d,
    out: Conv2d,
}

impl_layer!(Attention { norm, qkv, out });

impl Attention {
    fn new(channels: usize, parts: &mut Parts) -> Result<Self> {
        Ok(Self {
            norm: parts.group_norm(channels)?,
            qkv: parts.conv(Conv2dOptions::new(channels, 3 * channels, 1))?,
            out: parts.conv(Conv2dOptions::new(channels, channels, 1))?,
        })
    }
}

impl Module for Attention {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (batch, head_width) = (x.dim(0)?, x.dim(1)? / HEADS);
        let qkv = x.chain().apply(&self.norm)?.apply(&self.qkv)?;
        let qkv = qkv.reshape((batch, 3 * HEADS, head_width, ()))?.chunk(3, 1)?;
        let scores = f::einsum("bhci,bhcj->bhij", &[&qkv[0], &qkv[1]])?;
        let weights = scores.chain().div((head_width as f64).sqrt())?.softmax(3)?;
        let mixed = f::einsum("bhij,bhcj->bhci", &[&weights, &qkv[2]])?;
        f::add(x, &mixed.chain().reshape(x.shape())?.apply(&self.out)?)
    }
}

/// The layers of one resolution, on the way down and on the way up.
#[derive(Clone)]
struct Level {
    down: Block,
    shrink: Conv2d,
    grow: Conv2d,
    up: Block,
}

impl_layer!(Level { down, shrink, grow, up });

impl Level {
    fn new(channels: usize, parts: &mut Parts) -> Result<Self> {
        Ok(Self {
            down: Block::new(channels, channels, parts)?,
            shrink: parts.conv(three_by_three(channels, 2 * channels).stride(2))?,
            grow: parts.conv(three_by_three(2 * channels, channels))?,
            up: Block::new(2 * channels, channels, parts)?,
        })
    }
}

#[derive(Clone)]
pub struct UNet {
    time: Linear,
    stem: Conv2d,
    levels: Vec<Level>,
    middle: Block,
    attention: Attention,
    norm: GroupNorm,
    head: Conv2d,
}

impl_layer!(UNet { time, stem, levels, middle, attention, norm, head });

impl UNet {
    fn predict(&self, noisy: &Chain, times: &Chain) -> Result<Chain> {
        let time = sinusoids(times)?.to_dtype(noisy.dtype())?.apply(&self.time)?.silu()?;
        let mut x = noisy.apply(&self.stem)?;
        let mut skips = Vec::new();
        for level in &self.levels {
            let skip = level.down.forward(&x, &time)?;
            x = skip.apply(&level.shrink)?;
            skips.push(skip);
        }
        x = self.middle.forward(&x, &time)?.apply(&self.attention)?;
        for (level, skip) in self.levels.iter().zip(skips).rev() {
            x = f::interpolate(&x, UpsampleOptions::default().scale_factor(2.0))?.chain().apply(&level.grow)?;
            x = f::cat(&[x, skip], 1)?.chain();
            x = level.up.forward(&x, &time)?;
        }
        x.apply(&self.norm)?.silu()?.apply(&self.head)
    }
}

impl Network for UNet {
    fn new(Size { width, depth }: Size, parts: &mut Parts) -> Result<Self> {
        Ok(Self {
            time: parts.linear(TIME_WIDTH, TIME_WIDTH)?,
            stem: parts.conv(three_by_three(3, width))?,
            levels: (0..depth).map(|level| Level::new(width << level, parts)).collect::<Result<_>>()?,
            middle: Block::new(width << depth, width << depth, parts)?,
            attention: Attention::new(width << depth, parts)?,
            norm: parts.group_norm(width)?,
            head: parts.conv(three_by_three(width, 3))?,
        })
    }

    fn loss(&self, batch: &Batch) -> Result<Tensor> {
        let (images, noise) = (&batch["images"], &batch["noise"]);
        // A half type can't tell late times apart.
        let times = batch["times"].to_dtype(DType::F32)?.chain();
        let angles = times.mul(FRAC_PI_2 / TIMES)?.to_dtype(images.dtype())?.reshape(((), 1, 1, 1))?;
        let noisy = images.chain().mul(&angles.cos()?)?.add(&noise.chain().mul(&angles.sin()?)?)?;
        let predicted = self.predict(&noisy, &times)?;
        mse_loss(&predicted, noise)
    }
}
