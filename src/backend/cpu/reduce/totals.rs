//! The running totals of a reduction, in the order that [`TOTALS`] describes.

use crate::backend::cpu::memory::prefetch;
use crate::backend::cpu::stage::Compute;
use crate::backend::job::{TERMS_IN_A_CHUNK, TOTALS};

pub const ROUNDS_AT_ONCE: usize = 4;

/// A `Combine` as a type, so that the loops below are compiled for it. The compiler vectorises them.
pub trait Fold<T: Compute>: Copy {
    fn identity() -> T;
    fn of(total: T, term: T) -> T;

    /// Folds each term into the total at its place.
    #[inline(always)]
    fn each(totals: &mut [T], terms: &[T]) {
        for (total, &term) in totals.iter_mut().zip(terms) {
            *total = Self::of(*total, term);
        }
    }

    /// [`each`](Self::each) for several rounds of terms, with one trip of the totals through the registers.
    #[inline(always)]
    fn each_of(totals: &mut [T], rounds: [&[T]; ROUNDS_AT_ONCE]) {
        let [a, b, c, d] = rounds;
        let (a, b, c, d) = (&a[..totals.len()], &b[..totals.len()], &c[..totals.len()], &d[..totals.len()]);
        for place in 0..totals.len() {
            totals[place] =
                Self::of(Self::of(Self::of(Self::of(totals[place], a[place]), b[place]), c[place]), d[place]);
        }
    }

    /// Deals the terms of one result out to its totals in turn, from the one at `first` on.
    #[inline(always)]
    fn deal(totals: &mut [T; TOTALS], first: usize, terms: &[T]) {
        let (head, rest) = terms.split_at(terms.len().min((TOTALS - first) % TOTALS));
        Self::each(&mut totals[first..], head);
        [*totals] = Self::dealt([*totals], [rest], rest.len());
    }

    /// The same from the first total on, in registers. Several runs hide each other's latency. Each has `length`
    /// terms, and whatever follows those lets the last of them be loaded as a whole round.
    #[inline(always)]
    fn dealt<const N: usize>(mut totals: [[T; TOTALS]; N], runs: [&[T]; N], length: usize) -> [[T; TOTALS]; N] {
        let whole = length / TOTALS;
        let mut rounds: [&[[T; TOTALS]]; N] = [&[]; N];
        for run in 0..N {
            rounds[run] = &runs[run].as_chunks().0[..whole];
        }
        for round in 0..whole {
            for run in 0..N {
                // The short loops would otherwise wait for memory at each start.
                prefetch(rounds[run][round].as_ptr().wrapping_add(N * TERMS_IN_A_CHUNK));
                for place in 0..TOTALS {
                    totals[run][place] = Self::of(totals[run][place], rounds[run][round][place]);
                }
            }
        }
        for run in (0..N).filter(|_| length > whole * TOTALS) {
            let rest = &runs[run][whole * TOTALS..];
            let tail = rest.first_chunk().copied().unwrap_or_else(|| padded(rest));
            for place in 0..TOTALS {
                let term = if (place as u32) < (length % TOTALS) as u32 { tail[place] } else { Self::identity() };
                totals[run][place] = Self::of(totals[run][place], term);
            }
        }
        // Otherwise the compiler fits the loops above to the narrow vectors of the last folds.
        std::hint::black_box(totals)
    }

    /// The one result of these totals.
    #[inline(always)]
    fn result(totals: [T; TOTALS]) -> T {
        let eight: [T; 8] = Self::halved(totals);
        let four: [T; 4] = Self::halved(eight);
        let two: [T; 2] = Self::halved(four);
        Self::of(two[0], two[1])
    }

    #[inline(always)]
    fn halved<const WHOLE: usize, const HALF: usize>(totals: [T; WHOLE]) -> [T; HALF] {
        const { assert!(WHOLE == 2 * HALF) };
        let mut half = [Self::identity(); HALF];
        for place in 0..HALF {
            half[place] = Self::of(totals[place], totals[HALF + place]);
        }
        half
    }

    /// Folds the second half of the totals onto the first, until the first `results` hold them all.
    #[inline(always)]
    fn halve(mut totals: &mut [T], results: usize) {
        while totals.len() > results {
            let (first, second) = totals.split_at_mut(totals.len() / 2);
            Self::each(first, second);
            totals = first;
        }
    }
}

#[cold]
fn padded<T: Compute>(terms: &[T]) -> [T; TOTALS] {
    std::array::from_fn(|place| terms.get(place).copied().unwrap_or_default())
}

#[derive(Clone, Copy)]
pub struct Sum;

impl<T: Compute> Fold<T> for Sum {
    #[inline(always)]
    fn identity() -> T {
        T::default()
    }

    #[inline(always)]
    fn of(total: T, term: T) -> T {
        total + term
    }
}

#[derive(Clone, Copy)]
pub struct Max;

impl<T: Compute> Fold<T> for Max {
    #[inline(always)]
    fn identity() -> T {
        T::from(f32::NEG_INFINITY)
    }

    #[inline(always)]
    #[expect(clippy::eq_op, reason = "it finds NaN")]
    fn of(total: T, term: T) -> T {
        if (term > total) | (term != term) { term } else { total }
    }
}
