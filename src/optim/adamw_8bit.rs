//! AdamW with each of its two means in one byte.
//!
//! A block of 256 elements keeps its largest size as a float. A byte holds a root of its element's share of that, so
//! small elements keep their precision too. A step unpacks a part of a weight's state, runs AdamW, and packs it again.

use candle_core::{DType, Result, Tensor};

use super::adam::AdamWOptions;
use super::method::{Common, Method, Pending, State, Update, run_now};
use crate::backend::{Combine, Kernel, Launch, Mapped, reshaped};
use crate::config::options;
use crate::formula::{Map, Real};
use crate::random::derive;
use crate::tensor::{Backend, assign};

const NAME: &str = "AdamW8bit";
const BLOCK: usize = 256;
/// The blocks that are unpacked at a time. On the CPU they then stay in the cache.
const BLOCKS_ON_CPU: usize = 1 << 9;
const BLOCKS_ON_GPU: usize = 1 << 16;
/// The byte of a mean of 0. Those below it are negative.
const MIDDLE: f64 = 127.0;
const HIGHEST: f64 = 255.0;
/// The least byte of a mean square that isn't 0. Its root is twice the least mean, so the noise of rounding a mean
/// makes no long step.
const LEAST_SQUARE: f64 = 3.0;

options! {
    /// [AdamW](AdamWOptions) whose state takes two bytes for each element, and not eight. It has the name and the
    /// defaults of bitsandbytes' optimiser, and rounds in a way of its own.
    AdamW8bitOptions {
        /// The learning rate.
        lr: f64 = 1e-3,
        /// How much of the gradient's mean, and of its square's, each step keeps.
        betas: [f64; 2] as impl Into<[f64; 2]> = [0.9, 0.999],
        /// What keeps the divisor from zero.
        eps: f64 = 1e-8,
        /// Each step takes `lr · weight_decay` of the weight.
        weight_decay: f64 = 0.01,
        /// A weight with fewer elements keeps its state in floats.
        min_8bit_size: usize = 4096,
        /// Whether to go up the gradient.
        maximize: bool = false,
    }
    check { AdamWOptions::default().lr(lr).betas(betas).eps(eps).weight_decay(weight_decay).check()?; }
}

impl AdamW8bitOptions {
    fn as_adamw(&self) -> AdamWOptions {
        let Self { lr, betas, eps, weight_decay, maximize, .. } = *self;
        AdamWOptions { lr, betas, eps, weight_decay, amsgrad: false, maximize }
    }

    /// Steps `blocks` blocks of `width` elements, from the block `first` on. The tensors of `update` are vectors.
    fn step_blocks(&self, update: Update, first: usize, [blocks, width]: [usize; 2]) -> Result<()> {
        let part = |vector: &Tensor| vector.narrow(0, first * BLOCK, blocks * width)?.reshape((blocks, width));
        let packed = |index: usize| -> Result<Packed> {
            let largest = update.state[index + 2].narrow(0, first, blocks)?.unsqueeze(1)?;
            Ok(Packed { bytes: part(&update.state[index])?, largest, is_signed: index == 0 })
        };
        let packed = [packed(0)?, packed(1)?];
        let state = [packed[0].unpack()?, packed[1].unpack()?];
        let (gradient, weight) = (&part(update.gradient)?, &part(update.weight)?);
        let remainder = update.remainder.map(part).transpose()?;
        run_now(self.as_adamw().step(Update {
            gradient,
            weight,
            state: &state,
            remainder: remainder.as_ref(),
            ..update
        })?)?;

        let key = derive(update.count, first as u64);
        packed
            .iter()
            .zip(&state)
            .zip(0..)
            .try_for_each(|((packed, values), index)| packed.pack(values, derive(key, index)))
    }
}

impl Method for AdamW8bitOptions {
    fn name(&self) -> &'static str {
        NAME
    }

    fn common(&self) -> Common {
        self.as_adamw().common()
    }

    fn state(&self, dims: &[usize]) -> Vec<State> {
        let count: usize = dims.iter().product();
        if count < self.min_8bit_size {
            return self.as_adamw().state(dims);
        }
        let bytes =
            ["exp_avg_8bit", "exp_avg_sq_8bit"].map(|name| State { name, dims: vec![count], dtype: Some(DType::U8) });
        bytes
            .into_iter()
            .chain(State::each(&["exp_avg_absmax", "exp_avg_sq_absmax"], &[count.div_ceil(BLOCK)]))
            .collect()
    }

    fn step<'a>(&self, update: Update<'a>) -> Result<Pending<'a>> {
        let count = update.weight.elem_count();
        if count < self.min_8bit_size {
            return self.as_adamw().step(update);
        }
        let gradient = &reshaped(&update.gradient.detach(), count)?;
        // Variables and their state are contiguous, so these are views.
        let weight = &update.weight.detach().reshape(count)?;
        let remainder = update.remainder.map(|remainder| remainder.reshape(count)).transpose()?;
        let vectors = Update { gradient, weight, remainder: remainder.as_ref(), ..update };

        let at_a_time = if Backend::of(weight.device()).is_gpu() { BLOCKS_ON_GPU } else { BLOCKS_ON_CPU };
        let (whole_blocks, rest) = (count / BLOCK, count % BLOCK);
        for first in (0..whole_blocks).step_by(at_a_time) {
            self.step_blocks(vectors, first, [at_a_time.min(whole_blocks - first), BLOCK])?;
        }
        if rest > 0 {
            self.step_blocks(vectors, whole_blocks, [1, rest])?;
        }
        Ok(None)
    }
}

/// Some blocks of one of the means, a block to a row.
struct Packed {
    bytes: Tensor,
    largest: Tensor,
    is_signed: bool,
}

impl Packed {
    fn unpack(&self) -> Result<Tensor> {
        const KERNEL: Kernel = Kernel::map::<Unpack, _, _, _>();
        let launch = Launch::new(NAME, &KERNEL, &self.bytes).options(&[self.is_signed.into()]);
        let [values] = launch.read(&self.bytes)?.read(&self.largest)?.write(self.largest.dtype()).run()?;
        Ok(values.into_tensor())
    }

    fn pack(&self, values: &Tensor, rng_key: u64) -> Result<()> {
        static SIZE: Kernel = Kernel::map::<Size, _, _, _>();
        const KERNEL: Kernel = Kernel::map::<Pack, _, _, _>();
        let sizes = Mapped { name: NAME, kernel: &SIZE, operands: &[values], options: &[], shape: values.shape() };
        let largest = sizes.reduce_to(self.largest.shape(), Combine::Max, 1.0, values.dtype())?.into_tensor();
        let launch = Launch::new(NAME, &KERNEL, values).options(&[self.is_signed.into()]).rng_key(rng_key);
        let [] = launch.update(values)?.read(&largest)?.run()?;
        assign(&self.bytes, values)?;
        assign(&self.largest, &largest)
    }
}

struct Size;

impl Map<1, 1, 0> for Size {
    #[inline(always)]
    fn apply<R: Real>([x]: [R; 1], _: [R; 0]) -> [R; 1] {
        [x.abs()]
    }
}

struct Unpack;

impl Map<2, 1, 1> for Unpack {
    const INTEGER_INPUTS: &[usize] = &[0];

    #[inline(always)]
    fn apply<R: Real>([byte, largest]: [R; 2], [is_signed]: [R; 1]) -> [R; 1] {
        let root = (byte - MIDDLE) * MIDDLE.recip();
        [R::select(is_signed.equals(1.0), root * root.abs(), (byte * HIGHEST.recip()).square().square()) * largest]
    }
}

/// Gives a number whose whole part is the byte.
///
/// It rounds up or down at random. A mean square moves by a thousandth in a step, so the nearest byte would stay.
struct Pack;

impl Map<2, 1, 2> for Pack {
    const RANDOM: bool = true;

    #[inline(always)]
    fn apply<R: Real>([value, largest]: [R; 2], [is_signed, draw]: [R; 2]) -> [R; 1] {
        // So that no sum rounds up to the next whole number.
        let draw = draw.min(0.9999);
        let root = R::select(value.equals(0.0), 0.0, value.abs() / largest).min(1.0).sqrt();
        let signed = R::select(value.less(0.0), -root, root).mul_add(MIDDLE, MIDDLE);
        let unsigned = R::select(value.equals(0.0), 0.0, (root.sqrt() * HIGHEST).max(LEAST_SQUARE));
        [R::select(is_signed.equals(1.0), signed, unsigned) + draw]
    }
}
