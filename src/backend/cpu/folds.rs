//! The window kernel's loops. A vector holds neighbouring channels of one pixel. `gpu/window.h` takes the same steps.

use std::ops::Range;

use super::vector::{F32Vector, Vector, Vectorised};
use crate::backend::window::job::{Fold, TERMS_IN_A_BLOCK, WindowJob};

/// Those that a fold lacks are null.
pub struct Operands<'a, T> {
    pub starts: &'a [u32],
    /// Each tap's source and partner.
    pub taps: &'a [[u32; 2]],
    pub weights: *const T,
    pub source: *const T,
    pub partner: *const T,
    pub bias: *const T,
    pub outputs: [*mut T; 2],
}

// SAFETY: it is only addresses. Whoever makes `Pixels` of them answers for that.
unsafe impl<T> Sync for Operands<'_, T> {}

/// A tap of the first axis with one of the second. All pixels of a line share them.
pub struct OuterTap<T> {
    source: usize,
    number: usize,
    weights: [T; 2],
}

/// Some consecutive output pixels.
pub struct Pixels<'a, T> {
    job: &'a WindowJob,
    operands: &'a Operands<'a, T>,
    range: Range<usize>,
    outer_taps: &'a mut Vec<OuterTap<T>>,
}

/// `count` channels of one output pixel, from `channel` on.
#[derive(Clone, Copy)]
struct Place {
    pixel: usize,
    first_partner: usize,
    channel: usize,
    count: usize,
}

impl<'a, T: Copy> Pixels<'a, T> {
    /// # Safety
    /// The operands must be the job's, and no other thread may have these pixels.
    pub unsafe fn new(
        job: &'a WindowJob,
        operands: &'a Operands<T>,
        range: Range<usize>,
        outer_taps: &'a mut Vec<OuterTap<T>>,
    ) -> Self {
        Self { job, operands, range, outer_taps }
    }

    #[inline(always)]
    pub fn fold<V: Vector<Element = T>>(self) {
        // Each arm is compiled with its fold as a constant.
        match self.job.fold {
            Fold::WeightedSum => self.fold_as::<V>(Fold::WeightedSum),
            Fold::Depthwise => self.fold_as::<V>(Fold::Depthwise),
            Fold::Max => self.fold_as::<V>(Fold::Max),
            Fold::MaxWithIndex => self.fold_as::<V>(Fold::MaxWithIndex),
            Fold::MaxBackward => self.fold_as::<V>(Fold::MaxBackward),
            Fold::Chosen => self.fold_as::<V>(Fold::Chosen),
        }
    }

    #[cfg_attr(optimised, inline(always))]
    fn fold_as<V: Vector<Element = T>>(mut self, fold: Fold) {
        let WindowJob { sizes: [depth, height, width], channels, partners_per_sample, .. } = *self.job;
        let whole_vectors = channels - channels % V::LANES;
        for line in self.range.start / width..self.range.end.div_ceil(width) {
            let sample = line / height / depth;
            self.list_outer_taps(sample, [line / height % depth, depth + line % height]);
            for pixel in self.range.start.max(line * width)..self.range.end.min((line + 1) * width) {
                let taps = self.taps_of(depth + height + pixel - line * width);
                let mut place =
                    Place { pixel, first_partner: sample * partners_per_sample, channel: 0, count: V::LANES };
                while place.channel < whole_vectors {
                    self.fold_vector::<V>(fold, taps.clone(), place);
                    place.channel += V::LANES;
                }
                if whole_vectors < channels {
                    self.fold_vector::<V>(fold, taps, Place { count: channels % V::LANES, ..place });
                }
            }
        }
    }

    #[inline(always)]
    fn taps_of(&self, row: usize) -> Range<usize> {
        self.operands.starts[row] as usize..self.operands.starts[row + 1] as usize
    }

    fn list_outer_taps(&mut self, sample: usize, rows: [usize; 2]) {
        let Operands { taps, weights, .. } = *self.operands;
        self.outer_taps.clear();
        for first in self.taps_of(rows[0]) {
            for second in self.taps_of(rows[1]) {
                self.outer_taps.push(OuterTap {
                    source: sample * self.job.sources_per_sample + (taps[first][0] + taps[second][0]) as usize,
                    number: (taps[first][1] + taps[second][1]) as usize,
                    // SAFETY: each tap has a weight.
                    weights: unsafe { [weights.add(first).read(), weights.add(second).read()] },
                });
            }
        }
    }

    /// `inner_taps` are those of the third axis.
    #[cfg_attr(optimised, inline(always))]
    fn fold_vector<V: Vector<Element = T>>(&self, fold: Fold, inner_taps: Range<usize>, place: Place) {
        let Operands { taps, weights, source, partner, bias, outputs, .. } = *self.operands;
        let Place { pixel, first_partner, channel, count } = place;
        let channels = self.job.channels;
        // SAFETY: `new`'s caller vouches for the operands, and the table keeps within them.
        unsafe {
            let mut choice = V::from(-1.0);
            let mut total = match fold {
                Fold::Max | Fold::MaxWithIndex => V::from(f64::NEG_INFINITY),
                Fold::Depthwise => V::load_first(bias.add(channel), count),
                Fold::WeightedSum | Fold::MaxBackward | Fold::Chosen => V::from(0.0),
            };
            for outer in self.outer_taps.iter() {
                let mut tap = inner_taps.start;
                while tap < inner_taps.end {
                    let block_end = inner_taps.end.min(tap + TERMS_IN_A_BLOCK);
                    let mut sum = V::from(0.0);
                    while tap < block_end {
                        let [inner_source, inner_number] = *taps.get_unchecked(tap);
                        let at = (outer.source + inner_source as usize) * channels + channel;
                        let number = outer.number + inner_number as usize;
                        let value = V::load_first(source.add(at), count);
                        match fold {
                            Fold::WeightedSum => sum = value.mul_add(V::splat(weights.add(tap).read()), sum),
                            Fold::Depthwise => {
                                let factors = partner.add((first_partner + number) * channels + channel);
                                sum = value.mul_add(V::load_first(factors, count), sum);
                            }
                            Fold::MaxBackward | Fold::Chosen => {
                                let of_choice = if fold == Fold::Chosen { pixel * channels + channel } else { at };
                                let was_chosen =
                                    V::load_first(partner.add(of_choice), count).equals(f64::from(number as u32));
                                sum = sum + V::select(was_chosen, value, 0.0);
                            }
                            Fold::Max => total = V::select(value.greater(total) | value.is_nan(), value, total),
                            Fold::MaxWithIndex => {
                                let is_chosen = value.greater(total) | value.is_nan() | choice.less(0.0);
                                total = V::select(is_chosen, value, total);
                                choice = V::select(is_chosen, f64::from(number as u32), choice);
                            }
                        }
                        tap += 1;
                    }
                    match fold {
                        Fold::WeightedSum => {
                            total = sum.mul_add(V::splat(outer.weights[0]) * V::splat(outer.weights[1]), total)
                        }
                        Fold::Depthwise | Fold::MaxBackward | Fold::Chosen => total = total + sum,
                        Fold::Max | Fold::MaxWithIndex => {}
                    }
                }
            }
            total.store_first(outputs[0].add(pixel * channels + channel), count);
            if fold == Fold::MaxWithIndex {
                choice.store_first(outputs[1].add(pixel * channels + channel), count);
            }
        }
    }
}

impl Vectorised for Pixels<'_, f32> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        self.fold::<V>();
    }
}
