//! What a block reads, as offsets from one address.

use super::buffers::FLOATS_IN_A_LINE;
use crate::backend::conv::sweep::{Block, Phase, Reach, pixel_strides, unravel};
use crate::backend::cpu::stage::Scratch;

/// One thread's view of one group's channels of one block.
pub struct Source<'a> {
    values: &'a [f32],
    strides: [usize; 4],
    phase: &'a Phase,
    /// Those of one group.
    channels: usize,
    copy: Scratch<f32>,
    /// The block and the group.
    holds: Option<[usize; 2]>,
    /// With a pixel's offset and a term's, this is the address of an element.
    pub start: *const f32,
    pub pixels: Vec<usize>,
    /// One for each tap and channel.
    pub terms: Vec<usize>,
}

impl<'a> Source<'a> {
    /// `values` are those of a channels-last tensor of the shape `dims`.
    pub fn new(values: &'a [f32], dims: &[usize], phase: &'a Phase, channels: usize) -> Self {
        Self {
            values,
            strides: pixel_strides(dims),
            phase,
            channels,
            copy: Scratch::new(),
            holds: None,
            start: values.as_ptr(),
            pixels: Vec::new(),
            terms: Vec::new(),
        }
    }

    pub fn move_to(&mut self, block_index: usize, group: usize) {
        if self.holds.replace([block_index, group]) == Some([block_index, group]) {
            return;
        }
        let block = self.phase.block(block_index);
        let reach = self.phase.reach(&block);
        let corner: usize = (0..4).map(|dim| reach[dim].inside.start * self.strides[dim]).sum();
        let first = corner + group * self.channels;
        let mut strides = self.strides;
        self.start = self.values.as_ptr().wrapping_add(first);
        if reach.iter().any(Reach::has_zeros) {
            strides = self.copy_with_zeros(first, &reach);
        }

        list_pixels(&mut self.pixels, &block, 0, self.phase.source_strides(strides));
        let tap_strides = self.phase.tap_strides(strides);
        self.terms.clear();
        for tap in 0..self.phase.taps() {
            let places = unravel(tap, self.phase.sweeps.map(|sweep| sweep.taps));
            let offset: usize = (0..3).map(|axis| places[axis] * tap_strides[axis]).sum();
            self.terms.extend(offset..offset + self.channels);
        }
    }

    /// Gives the copy's strides.
    fn copy_with_zeros(&mut self, first: usize, reach: &[Reach; 4]) -> [usize; 4] {
        // Pixels a large power of two apart would compete for the same few places in the cache.
        let gap = if self.channels.is_multiple_of(8 * FLOATS_IN_A_LINE) { FLOATS_IN_A_LINE } else { 0 };
        let pitch = self.channels + gap;
        let [samples, depth, height, width] = reach.each_ref().map(|reach| reach.length);
        let copy = self.copy.values(samples * depth * height * width * pitch);
        let along_line = &reach[3];

        for (index, line) in copy.chunks_mut(width * pitch).enumerate() {
            let places = unravel(index, [samples, depth, height]);
            let inside = |dim: usize| {
                places[dim].checked_sub(reach[dim].zeros_before).filter(|&place| place < reach[dim].inside.len())
            };
            let offset: Option<usize> = (0..3).map(|dim| Some(inside(dim)? * self.strides[dim])).sum();
            let Some(offset) = offset.filter(|_| !along_line.inside.is_empty()) else {
                line.fill(0.0);
                continue;
            };
            let (before, rest) = line.split_at_mut(along_line.zeros_before * pitch);
            let (middle, after) = rest.split_at_mut(along_line.inside.len() * pitch);
            before.fill(0.0);
            after.fill(0.0);
            let from = &self.values[first + offset..];
            if gap == 0 && pitch == self.strides[3] {
                middle.copy_from_slice(&from[..middle.len()]);
                continue;
            }
            for (to, from) in middle.chunks_mut(pitch).zip(from.chunks(self.strides[3])) {
                to[..self.channels].copy_from_slice(&from[..self.channels]);
            }
        }
        self.start = copy.as_ptr();
        [depth * height * width, height * width, width, 1].map(|pixels| pixels * pitch)
    }
}

/// Fills `offsets` with those of a block's pixels, the first of which lies at `first`.
pub fn list_pixels(offsets: &mut Vec<usize>, block: &Block, first: usize, strides: [usize; 4]) {
    let [samples, depth, height, width] = block.each_ref().map(|range| range.len());
    offsets.clear();
    for line in 0..samples * depth * height {
        let places = unravel(line, [samples, depth, height]);
        let start = first + (0..3).map(|dim| places[dim] * strides[dim]).sum::<usize>();
        offsets.extend((0..width).map(|place| start + place * strides[3]));
    }
}
