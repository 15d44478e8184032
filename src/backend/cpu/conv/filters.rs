//! The weight as the right side of a product, in strips. Each strip gives some of the target channels.

use std::mem::MaybeUninit;
use std::ops::Range;

use candle_core::DType;

use super::buffers::FLOATS_IN_A_LINE;
use crate::backend::conv::shape::{ConvShape, Direction};
use crate::backend::conv::sweep::{Phase, unravel};
use crate::backend::cpu::microkernel::{Lanewise, Product};
use crate::backend::cpu::pairs::Pairs;
use crate::backend::cpu::simd::InstructionSet;
use crate::backend::cpu::stage::{Scratch, Tile};
use crate::backend::window::axis::{Slide, three};
use crate::tensor::saturating_product;

/// The most targets in a group whose strips have [`Columns::Groups`].
pub const MOST_TARGETS_IN_A_SMALL_GROUP: usize = 8;
/// Such strips need a wide copy of every pixel that a kernel and its stride span, even those between its taps.
const MOST_PIXELS_SPANNED: usize = 128;
/// So many rows stay in the first-level cache.
const ROWS_PACKED_AT_A_TIME: usize = 144;

/// What a strip's columns stand for. Where a group has few targets, those alone would leave most lanes idle.
#[derive(Clone, Copy, PartialEq)]
pub enum Columns {
    /// Targets of one group. There is a row for each tap and source.
    Targets,
    /// The targets of several groups, with the same rows. Each reads the sources of its own group.
    Groups,
    /// Sources, for one target. There is a row for each tap and vector of sources, and the columns' sums are added up.
    Sources,
}

pub struct Filters {
    pub columns: Columns,
    pub instructions: InstructionSet,
    pairs: Option<Pairs>,
    direction: Direction,
    groups: usize,
    /// The channels of one group.
    pub sources: usize,
    pub targets: usize,
    /// The columns that a strip has room for.
    pub width: usize,
    /// In the contiguous weight.
    source_stride: usize,
    target_stride: usize,
    tap_offsets: Vec<usize>,
    kernel_taps: usize,
}

pub struct Strip {
    pub groups: Range<usize>,
    /// Its targets, among those of all groups.
    pub channels: Range<usize>,
}

impl Filters {
    /// With `pairs`, each f32 element of both sides is two bf16.
    pub fn new(
        shape: &ConvShape,
        direction: Direction,
        phase: &Phase,
        instructions: InstructionSet,
        pairs: Option<Pairs>,
    ) -> Self {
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
        let columns = if pairs.is_some() {
            Columns::Targets
        } else {
            Columns::choose(shape.groups, [sources, targets], phase, lanes)
        };
        Self {
            columns,
            instructions,
            pairs,
            direction,
            groups: shape.groups,
            sources,
            targets,
            width: if targets > lanes { instructions.strip_width() } else { lanes },
            source_stride,
            target_stride,
            tap_offsets: (0..phase.taps()).map(tap_offset).collect(),
            kernel_taps,
        }
    }

    pub fn rows(&self) -> usize {
        self.tap_offsets.len() * self.rows_for_a_tap()
    }

    pub fn rows_for_a_tap(&self) -> usize {
        if self.columns == Columns::Sources { self.sources / self.width } else { self.sources }
    }

    /// From one pixel to the next in a copy of the sources.
    pub fn pitch(&self) -> usize {
        match self.columns {
            // The gap takes what is written past a pixel's last column.
            Columns::Groups => self.sources * self.width + FLOATS_IN_A_LINE,
            // Pixels a large power of two apart would compete for the same few places in the cache.
            _ if self.sources.is_multiple_of(8 * FLOATS_IN_A_LINE) => self.sources + FLOATS_IN_A_LINE,
            _ => self.sources,
        }
    }

    pub fn strip_length(&self) -> usize {
        self.rows() * self.width
    }

    pub fn strip_count(&self) -> usize {
        let [groups, targets] = self.strip_size();
        self.groups.div_ceil(groups) * self.targets.div_ceil(targets)
    }

    pub fn strip(&self, index: usize) -> Strip {
        let [groups, targets] = self.strip_size();
        let [band, place] = unravel(index, [self.groups.div_ceil(groups), self.targets.div_ceil(targets)]);
        let groups = band * groups..self.groups.min((band + 1) * groups);
        let start = groups.start * self.targets + place * targets;
        Strip { channels: start..(start + groups.len() * targets).min(groups.end * self.targets), groups }
    }

    /// The most groups in a strip, and the most targets of each.
    fn strip_size(&self) -> [usize; 2] {
        match self.columns {
            Columns::Targets => [1, self.width],
            Columns::Groups => [self.width / self.targets, self.targets],
            Columns::Sources => [1, 1],
        }
    }

    /// Runs a product by one of these strips, or one that gives a strip's gradient.
    pub fn multiply(&self, product: Product<&[usize]>) {
        match (self.pairs, self.columns) {
            (Some(pairs), _) => pairs.run(&product),
            (None, Columns::Targets) => self.instructions.run(product),
            (None, Columns::Groups | Columns::Sources) => self.instructions.run(Lanewise(product)),
        }
    }

    /// Writes a strip, with zeros in the columns that it doesn't use.
    ///
    /// # Safety
    /// There must be room for it at `to`, which no other thread has.
    pub unsafe fn pack(&self, index: usize, weight: &[f32], to: *mut f32, scratch: &mut Scratch<f32>) {
        // SAFETY: passed on to the caller.
        let strip = unsafe { std::slice::from_raw_parts_mut(to.cast::<MaybeUninit<f32>>(), self.strip_length()) };
        let channels = self.strip(index).channels;
        if channels.len() < self.width {
            strip.fill(MaybeUninit::new(0.0));
        }
        if self.columns != Columns::Targets || self.direction == Direction::ToInput {
            return self.each_weight(index, |in_strip, in_weight| _ = strip[in_strip].write(weight[in_weight]));
        }
        // Toward the output, a target uses all its weights, which are one run. So a transposition gives the rows, though
        // sorted by source and not by tap.
        let runs = &weight[channels.start * self.target_stride..channels.end * self.target_stride];
        let whole = Tile::run(runs.as_ptr().cast_mut().cast(), DType::F32, self.target_stride);
        let whole = Tile { rows: channels.len(), ..whole }.transposed();
        let sources_at_a_time = (ROWS_PACKED_AT_A_TIME / self.kernel_taps).max(1);
        for first in (0..self.sources).step_by(sources_at_a_time) {
            let sources = first..self.sources.min(first + sources_at_a_time);
            let part = whole.with_rows(sources.start * self.kernel_taps..sources.end * self.kernel_taps);
            let rows = scratch.values(part.rows * part.columns);
            // SAFETY: the part lies within the runs, and the rows are its size.
            unsafe { part.gather(rows.as_mut_ptr(), self.instructions) };
            for (source, taps) in sources.zip(rows.chunks_exact(self.kernel_taps * part.columns)) {
                for (tap, row) in taps.chunks_exact(part.columns).enumerate() {
                    strip[(tap * self.sources + source) * self.width..][..row.len()].write_copy_of_slice(row);
                }
            }
        }
    }

    /// Visits the place of each of a strip's elements within it, and in the weight.
    #[inline(always)]
    pub fn each_weight(&self, index: usize, mut visit: impl FnMut(usize, usize)) {
        let Strip { groups, channels } = self.strip(index);
        let source_step = if self.columns == Columns::Sources { 1 } else { self.width };
        for group in groups {
            let own = channels.start.max(group * self.targets)..channels.end.min((group + 1) * self.targets);
            let group_start = group * self.sources * self.targets * self.kernel_taps;
            let first = group_start + (own.start - group * self.targets) * self.target_stride;
            // Square by square, so that both sides stay in the first-level cache.
            for top in (0..self.sources).step_by(FLOATS_IN_A_LINE) {
                let sources = top..self.sources.min(top + FLOATS_IN_A_LINE);
                for left in (0..own.len()).step_by(FLOATS_IN_A_LINE) {
                    let columns = FLOATS_IN_A_LINE.min(own.len() - left);
                    for (tap, tap_offset) in self.tap_offsets.iter().enumerate() {
                        for source in sources.clone() {
                            let in_strip =
                                (tap * self.sources + source) * source_step + own.start - channels.start + left;
                            let in_weight =
                                first + source * self.source_stride + tap_offset + left * self.target_stride;
                            for column in 0..columns {
                                visit(in_strip + column, in_weight + column * self.target_stride);
                            }
                        }
                    }
                }
            }
        }
    }
}

impl Columns {
    /// `sources` and `targets` are those of one group.
    fn choose(groups: usize, [sources, targets]: [usize; 2], phase: &Phase, lanes: usize) -> Self {
        let are_groups_small =
            groups > 1 && targets <= MOST_TARGETS_IN_A_SMALL_GROUP.min(lanes / 2) && sources <= lanes;
        let span = saturating_product(
            phase.sweeps.map(|sweep| sweep.taps.saturating_sub(1) * sweep.tap_step + sweep.source_step),
        );
        if 4 * targets <= lanes && sources.is_multiple_of(lanes) {
            Self::Sources
        } else if are_groups_small && span <= MOST_PIXELS_SPANNED {
            Self::Groups
        } else {
            Self::Targets
        }
    }
}
