//! The sizes of a convolution.

use crate::backend::window::axis::Slide;

/// `output = input ⋆ weight`. A transposed convolution is one of these, taken from its output to its input.
#[derive(Clone)]
pub struct ConvShape {
    /// The op's, for errors.
    pub name: &'static str,
    pub batch: usize,
    pub in_channels: usize,
    pub out_channels: usize,
    pub groups: usize,
    /// One to three.
    pub slides: Vec<Slide>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    ToOutput,
    ToInput,
}

impl ConvShape {
    pub fn input_dims(&self) -> Vec<usize> {
        self.dims([self.batch, self.in_channels], |slide| slide.input)
    }

    pub fn output_dims(&self) -> Vec<usize> {
        self.dims([self.batch, self.out_channels], |slide| slide.output)
    }

    pub fn weight_dims(&self) -> Vec<usize> {
        self.dims([self.out_channels, self.in_channels / self.groups], |slide| slide.kernel)
    }

    /// Those of the tensor that a pass in `direction` reads, and of the one that it writes.
    pub fn source_and_target_dims(&self, direction: Direction) -> [Vec<usize>; 2] {
        match direction {
            Direction::ToOutput => [self.input_dims(), self.output_dims()],
            Direction::ToInput => [self.output_dims(), self.input_dims()],
        }
    }

    /// The channels of one group in those two tensors.
    pub fn channels_in_a_group(&self, direction: Direction) -> [usize; 2] {
        self.source_and_target_dims(direction).map(|dims| dims[1] / self.groups)
    }

    pub fn kernel_taps(&self) -> usize {
        self.slides.iter().map(|slide| slide.kernel).product()
    }

    fn dims(&self, leading: [usize; 2], size: fn(&Slide) -> usize) -> Vec<usize> {
        leading.into_iter().chain(self.slides.iter().map(size)).collect()
    }
}
