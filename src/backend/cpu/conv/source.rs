//! What a block reads, as offsets from one address.

use std::ops::Range;

use super::filters::{Columns, Filters, MOST_TARGETS_IN_A_SMALL_GROUP};
use crate::backend::conv::sweep::{Block, Phase, Reach, pixel_strides, unravel};
use crate::backend::cpu::stage::Scratch;
use crate::backend::cpu::vector::{F32Vector, Vectorised};

/// One thread's view of the channels of one block that a strip reads.
pub struct Source<'a> {
    values: &'a [f32],
    strides: [usize; 4],
    phase: &'a Phase,
    filters: &'a Filters,
    copy: Scratch<f32>,
    /// The block and the first group.
    holds: Option<[usize; 2]>,
    /// With a pixel's offset and a term's, this is the address of an element.
    pub start: *const f32,
    pub pixels: Vec<usize>,
    /// One for each of a strip's rows.
    pub terms: Vec<usize>,
}

impl<'a> Source<'a> {
    /// `values` are those of a channels-last tensor of the shape `dims`.
    pub fn new(values: &'a [f32], dims: &[usize], phase: &'a Phase, filters: &'a Filters) -> Self {
        Self {
            values,
            strides: pixel_strides(dims),
            phase,
            filters,
            copy: Scratch::new(),
            holds: None,
            start: values.as_ptr(),
            pixels: Vec::new(),
            terms: Vec::new(),
        }
    }

    pub fn move_to(&mut self, block_index: usize, groups: Range<usize>) {
        if self.holds.replace([block_index, groups.start]) == Some([block_index, groups.start]) {
            return;
        }
        let block = self.phase.block(block_index);
        let reach = self.phase.reach(&block);
        let corner: usize = (0..4).map(|dim| reach[dim].inside.start * self.strides[dim]).sum();
        let first = corner + groups.start * self.filters.sources;
        let mut strides = self.strides;
        self.start = self.values.as_ptr().wrapping_add(first);
        if self.filters.columns == Columns::Groups || reach.iter().any(Reach::has_zeros) {
            strides = self.copy_with_zeros(first, &reach, groups.len());
        }

        list_pixels(&mut self.pixels, &block, 0, self.phase.source_strides(strides));
        let tap_strides = self.phase.tap_strides(strides);
        let step = if self.filters.columns == Columns::Targets { 1 } else { self.filters.width };
        self.terms.clear();
        for tap in 0..self.phase.taps() {
            let places = unravel(tap, self.phase.sweeps.map(|sweep| sweep.taps));
            let offset: usize = (0..3).map(|axis| places[axis] * tap_strides[axis]).sum();
            self.terms.extend((0..self.filters.rows_for_a_tap()).map(|row| offset + row * step));
        }
    }

    /// Gives the copy's strides.
    fn copy_with_zeros(&mut self, first: usize, reach: &[Reach; 4], groups: usize) -> [usize; 4] {
        let Filters { columns, sources, .. } = *self.filters;
        let pitch = self.filters.pitch();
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
            if columns == Columns::Groups {
                let filters = self.filters;
                filters.instructions.run(RepeatSources {
                    filters,
                    groups,
                    from,
                    from_pitch: self.strides[3],
                    to: middle,
                });
            } else if pitch == sources && pitch == self.strides[3] {
                middle.copy_from_slice(&from[..middle.len()]);
            } else {
                let pixels = middle.chunks_mut(pitch).zip(from.chunks(self.strides[3]));
                pixels.for_each(|(to, from)| to[..sources].copy_from_slice(&from[..sources]));
            }
        }
        self.start = copy.as_ptr();
        [depth * height * width, height * width, width, 1].map(|pixels| pixels * pitch)
    }
}

/// Gives each pixel of a line a row for each source of a group, in which each column has that source of its own group.
struct RepeatSources<'a> {
    filters: &'a Filters,
    groups: usize,
    from: &'a [f32],
    from_pitch: usize,
    to: &'a mut [f32],
}

impl Vectorised for RepeatSources<'_> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        // Each write has this many copies, and the next goes over those that were too many.
        const COPIES: usize = MOST_TARGETS_IN_A_SMALL_GROUP;
        let Self { filters, groups, from, from_pitch, to } = self;
        let Filters { sources, targets, .. } = *filters;
        let pitch = filters.pitch();
        assert!((sources - 1) * V::LANES + (groups - 1) * targets + COPIES <= pitch);
        for (rows, channels) in to.chunks_exact_mut(pitch).zip(from.chunks(from_pitch)) {
            let channels = &channels[..groups * sources];
            for source in 0..sources {
                for group in 0..groups {
                    // SAFETY: both lengths were checked above.
                    unsafe {
                        let value = *channels.get_unchecked(group * sources + source);
                        rows.as_mut_ptr()
                            .add(source * V::LANES + group * targets)
                            .cast::<[f32; COPIES]>()
                            .write([value; COPIES]);
                    }
                }
            }
        }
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
