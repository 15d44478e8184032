//! The weight as the right side of a product: a row for each tap and source channel, in strips of target channels.

use std::ops::Range;

use super::buffers::FLOATS_IN_A_LINE;
use crate::backend::conv::shape::{ConvShape, Direction};
use crate::backend::conv::sweep::{Phase, unravel};
use crate::backend::cpu::simd::InstructionSet;
use crate::backend::window::axis::{Slide, three};

pub struct Filters {
    groups: usize,
    /// The channels of one group.
    pub sources: usize,
    targets: usize,
    /// The columns that a strip has room for.
    pub width: usize,
    /// In the contiguous weight.
    source_stride: usize,
    target_stride: usize,
    tap_offsets: Vec<usize>,
    kernel_taps: usize,
}

/// Some of one group's target channels.
pub struct Strip {
    pub group: usize,
    /// Among those of all groups.
    pub channels: Range<usize>,
}

impl Filters {
    pub fn new(shape: &ConvShape, direction: Direction, phase: &Phase, instructions: InstructionSet) -> Self {
        let [sources, targets] = shape.channels_in_a_group(direction);
        let kernel_taps = shape.kernel_taps();
        let (source_stride, target_stride) = match direction {
            Direction::ToOutput => (kernel_taps, sources * kernel_taps),
            Direction::ToInput => (targets * kernel_taps, kernel_taps),
        };
        let slides = three(&shape.slides, Slide::UNIT);
        let tap_offset = |tap| {
            let places = unravel(tap, phase.sweeps.map(|sweep| sweep.taps));
            (0..3).fold(0, |offset, axis| {
                let sweep = phase.sweeps[axis];
                offset * slides[axis].kernel
                    + sweep.first_weight.wrapping_add_signed(places[axis] as isize * sweep.weight_step)
            })
        };
        let lanes = instructions.lanes();
        let width = if targets > lanes { instructions.strip_width() } else { lanes };
        let tap_offsets = (0..phase.taps()).map(tap_offset).collect();
        Self { groups: shape.groups, sources, targets, width, source_stride, target_stride, tap_offsets, kernel_taps }
    }

    pub fn rows(&self) -> usize {
        self.tap_offsets.len() * self.sources
    }

    pub fn strip_length(&self) -> usize {
        self.rows() * self.width
    }

    pub fn strip_count(&self) -> usize {
        self.groups * self.targets.div_ceil(self.width)
    }

    pub fn strip(&self, index: usize) -> Strip {
        let [group, place] = unravel(index, [self.groups, self.targets.div_ceil(self.width)]);
        let start = group * self.targets + place * self.width;
        Strip { group, channels: start..(start + self.width).min((group + 1) * self.targets) }
    }

    /// Visits the place of each of a strip's elements within it, and in the weight.
    #[inline(always)]
    pub fn each_weight(&self, index: usize, mut visit: impl FnMut(usize, usize)) {
        let Strip { group, channels } = self.strip(index);
        let group_start = group * self.sources * self.targets * self.kernel_taps;
        let first = group_start + (channels.start - group * self.targets) * self.target_stride;
        // Square by square, so that both sides stay in the first-level cache.
        for top in (0..self.sources).step_by(FLOATS_IN_A_LINE) {
            let sources = top..self.sources.min(top + FLOATS_IN_A_LINE);
            for left in (0..channels.len()).step_by(FLOATS_IN_A_LINE) {
                let columns = FLOATS_IN_A_LINE.min(channels.len() - left);
                for (tap, tap_offset) in self.tap_offsets.iter().enumerate() {
                    for source in sources.clone() {
                        let in_strip = (tap * self.sources + source) * self.width + left;
                        let in_weight = first + source * self.source_stride + tap_offset + left * self.target_stride;
                        for column in 0..columns {
                            visit(in_strip + column, in_weight + column * self.target_stride);
                        }
                    }
                }
            }
        }
    }
}
