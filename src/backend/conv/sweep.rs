//! Cuts a pass into pieces in which every target pixel reads the same pattern of source pixels.
//!
//! Toward the input, which taps reach a pixel depends on its remainder by the stride. So each remainder is a *phase* of
//! its own, and nothing is ever scattered. A phase is cut into *blocks* of pixels, which bounds the scratch space.

use std::ops::Range;

use candle_core::{Result, bail};

use super::shape::{ConvShape, Direction};
use crate::backend::window::axis::{Slide, three};
use crate::tensor::saturating_product;

/// The most elements that one block reads, padding included.
const MAX_REACH: usize = 1 << 30;
const MAX_PHASES: usize = 1 << 16;

/// A phase along one axis. Its target `i` is `first_target + i · target_step`, and with its tap `t` that reads the
/// source `first_source + i · source_step + t · tap_step`.
#[derive(Clone, Copy)]
pub struct Sweep {
    /// The length of the source, outside which it is zero.
    pub sources: usize,
    pub count: usize,
    pub first_target: usize,
    pub target_step: usize,
    pub first_source: isize,
    pub source_step: usize,
    pub taps: usize,
    pub tap_step: usize,
    /// The kernel's element for the first tap, and the step to the next.
    pub first_weight: usize,
    pub weight_step: isize,
}

impl Sweep {
    fn to_output(slide: Slide) -> Self {
        Self {
            sources: slide.input,
            count: slide.output,
            first_target: 0,
            target_step: 1,
            first_source: -(slide.padding as isize),
            source_step: slide.stride,
            taps: slide.kernel,
            tap_step: slide.dilation,
            first_weight: 0,
            weight_step: 1,
        }
    }

    /// The kernel's elements go down as the sources go up.
    fn to_input(slide: Slide, remainder: usize) -> Self {
        let stride = slide.stride as isize;
        let distance = |weight: usize| (remainder + slide.padding) as isize - (weight * slide.dilation) as isize;
        let weights = Vec::from_iter((0..slide.kernel).rev().filter(|&weight| distance(weight) % stride == 0));
        let first_weight = weights.first().copied().unwrap_or(0);
        let weight_step = weights.get(1).map_or(0, |second| first_weight - second);
        Self {
            sources: slide.output,
            count: (slide.input - remainder).div_ceil(slide.stride),
            first_target: remainder,
            target_step: slide.stride,
            first_source: distance(first_weight) / stride,
            source_step: 1,
            taps: weights.len(),
            tap_step: weight_step * slide.dilation / slide.stride,
            first_weight,
            weight_step: -(weight_step as isize),
        }
    }

    fn reach(&self, targets: &Range<usize>) -> Reach {
        let start = self.first_source + (targets.start * self.source_step) as isize;
        let length = (targets.len() - 1) * self.source_step + self.taps.saturating_sub(1) * self.tap_step + 1;
        let within_source = |place: isize| place.clamp(0, self.sources as isize) as usize;
        let inside = within_source(start)..within_source(start + length as isize);
        Reach { length, zeros_before: (-start).clamp(0, length as isize) as usize, inside }
    }
}

/// What a block reads along one axis: some zeros, the part `inside` the source, and more zeros up to `length`.
pub struct Reach {
    pub length: usize,
    pub zeros_before: usize,
    pub inside: Range<usize>,
}

impl Reach {
    pub fn has_zeros(&self) -> bool {
        self.inside.len() < self.length
    }
}

/// A range of samples, and one of a phase's targets along each axis.
pub type Block = [Range<usize>; 4];

/// Strides are those of the sample and of the three axes.
pub struct Phase {
    pub sweeps: [Sweep; 3],
    batch: usize,
    /// How many blocks lie side by side, along the batch and each axis.
    cuts: [usize; 4],
}

impl Phase {
    /// All those of a pass. Each is one block, until it is [`cut`](Self::cut).
    pub fn all(shape: &ConvShape, direction: Direction) -> Result<impl Iterator<Item = Self>> {
        let batch = shape.batch;
        let slides = three(&shape.slides, Slide::UNIT);
        let counts =
            slides.map(|slide| if direction == Direction::ToInput { slide.stride.min(slide.input) } else { 1 });
        let count = saturating_product(counts);
        if count > MAX_PHASES {
            bail!("{}: the strides multiply to more than the limit of {MAX_PHASES}", shape.name)
        }
        let sweep = move |axis: usize, remainder| match direction {
            Direction::ToOutput => Sweep::to_output(slides[axis]),
            Direction::ToInput => Sweep::to_input(slides[axis], remainder),
        };
        Ok((0..count).map(move |index| {
            let remainders = unravel(index, counts);
            Self { sweeps: std::array::from_fn(|axis| sweep(axis, remainders[axis])), batch, cuts: [1; 4] }
        }))
    }

    /// Cuts it into nearly equal blocks of at most `most_pixels`, whose sources have `channels`.
    pub fn cut(mut self, name: &str, most_pixels: usize, channels: usize) -> Result<Self> {
        let mut room = most_pixels.max(1);
        for (dim, count) in self.counts().into_iter().enumerate().rev() {
            self.cuts[dim] = count.div_ceil(room);
            room = (room / count).max(1);
        }
        let largest = self.reach(&self.block(0));
        let elements = largest.iter().fold(channels, |size, reach| size.saturating_mul(reach.length));
        if elements > MAX_REACH {
            bail!("{name}: with its dilation and stride the kernel spans more than the limit of {MAX_REACH} elements")
        }
        Ok(self)
    }

    fn counts(&self) -> [usize; 4] {
        let [depth, height, width] = self.sweeps.map(|sweep| sweep.count);
        [self.batch, depth, height, width]
    }

    pub fn pixels(&self) -> usize {
        self.counts().iter().product()
    }

    pub fn taps(&self) -> usize {
        self.sweeps.iter().map(|sweep| sweep.taps).product()
    }

    pub fn block_count(&self) -> usize {
        self.cuts.iter().product()
    }

    /// None is larger than the first.
    pub fn block(&self, index: usize) -> Block {
        let places = unravel(index, self.cuts);
        let counts = self.counts();
        std::array::from_fn(|dim| share(counts[dim], places[dim], self.cuts[dim]))
    }

    pub fn blocks(&self) -> impl Iterator<Item = Block> {
        (0..self.block_count()).map(|index| self.block(index))
    }

    /// Along the batch and each axis.
    pub fn reach(&self, [samples, targets @ ..]: &Block) -> [Reach; 4] {
        let [depth, height, width] = std::array::from_fn(|axis| self.sweeps[axis].reach(&targets[axis]));
        [Reach { length: samples.len(), zeros_before: 0, inside: samples.clone() }, depth, height, width]
    }

    /// From one of a block's pixels to the next, in sources that lie at `strides`.
    pub fn source_strides(&self, strides: [usize; 4]) -> [usize; 4] {
        self.stepped(strides, |sweep| sweep.source_step)
    }

    /// From one tap to the next, along each axis.
    pub fn tap_strides(&self, strides: [usize; 4]) -> [usize; 3] {
        std::array::from_fn(|axis| self.sweeps[axis].tap_step * strides[axis + 1])
    }

    /// The offset and the strides of a block's pixels, in targets that lie at `strides`.
    pub fn targets(&self, block: &Block, strides: [usize; 4]) -> (usize, [usize; 4]) {
        let steps = self.stepped(strides, |sweep| sweep.target_step);
        let phase_offset: usize = (0..3).map(|axis| self.sweeps[axis].first_target * strides[axis + 1]).sum();
        let block_offset: usize = (0..4).map(|dim| block[dim].start * steps[dim]).sum();
        (phase_offset + block_offset, steps)
    }

    fn stepped(&self, mut strides: [usize; 4], step: fn(&Sweep) -> usize) -> [usize; 4] {
        for (stride, sweep) in strides[1..].iter_mut().zip(&self.sweeps) {
            *stride *= step(sweep);
        }
        strides
    }
}

/// The strides of the sample and of the three axes, in a channels-last tensor of the shape `dims`.
pub fn pixel_strides(dims: &[usize]) -> [usize; 4] {
    let [depth, height, width] = three(&dims[2..], 1);
    [depth * height * width, height * width, width, 1].map(|pixels| pixels * dims[1])
}

/// One of `count` nearly equal pieces of `0..length`. None is longer than the first.
pub fn share(length: usize, index: usize, count: usize) -> Range<usize> {
    (length * index).div_ceil(count)..(length * (index + 1)).div_ceil(count)
}

/// The places of the `index`th element of a row-major array.
pub fn unravel<const N: usize>(mut index: usize, sizes: [usize; N]) -> [usize; N] {
    let mut places = [0; N];
    for dim in (0..N).rev() {
        places[dim] = index % sizes[dim];
        index /= sizes[dim];
    }
    places
}
