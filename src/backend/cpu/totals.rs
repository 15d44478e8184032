//! The running totals of a reduction, in the order that [`TOTALS`] describes.

use super::stage::Compute;
use crate::backend::job::TOTALS;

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

    /// Deals the terms out to the totals in turn, from the one at `first` on.
    #[inline(always)]
    fn deal(totals: &mut [T], first: usize, terms: &[T]) {
        let (head, rest) = terms.split_at(terms.len().min(totals.len() - first));
        Self::each(&mut totals[first..], head);
        for round in rest.chunks(totals.len()) {
            Self::each(totals, round);
        }
    }

    /// [`deal`](Self::deal), for the totals of one result, which stay in registers.
    #[inline(always)]
    fn deal_to_one(totals: &mut [T; TOTALS], first: usize, terms: &[T]) {
        let (head, rest) = terms.split_at(terms.len().min((TOTALS - first) % TOTALS));
        Self::each(&mut totals[first..], head);
        let (rounds, tail) = rest.as_chunks::<TOTALS>();
        let mut held = *totals;
        for round in rounds {
            for place in 0..TOTALS {
                held[place] = Self::of(held[place], round[place]);
            }
        }
        *totals = held;
        Self::each(totals, tail);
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
