//! Where a parameter's elements have been stored. Two parameters that once shared elements, and no longer do, are a tie
//! that was cut.

use std::collections::BTreeMap;

use candle_core::Tensor;

use super::footprint::Footprint;
use super::identity::storage_address;
use super::version::Time;

/// A program may move its model at every step. So only the first place is kept, and the latest few.
const MOST_PLACES: usize = 8;

/// The places, from the first to the present one.
#[derive(Clone, Default)]
pub struct History(Vec<Place>);

/// A storage's address can be used again once it is dropped, so a place has its time too.
#[derive(Clone)]
struct Place {
    address: usize,
    footprint: Footprint,
    since: Time,
    until: Time,
}

impl Place {
    fn meets(&self, other: &Self) -> bool {
        self.since <= other.until && other.since <= self.until && self.footprint.may_meet(&other.footprint)
    }
}

impl History {
    /// The history of `tensor`, with its present place brought up to date.
    pub fn until_now(mut self, tensor: &Tensor) -> Self {
        let (address, until) = (storage_address(tensor), Time::now());
        match self.0.last_mut() {
            Some(present) if present.address == address => present.until = until,
            _ => self.0.push(Place {
                address,
                footprint: Footprint::of(tensor.layout()),
                since: Time::of(tensor),
                until,
            }),
        }
        self
    }

    /// The history of `next`, which replaces this one's tensor.
    pub fn followed_by(mut self, next: &Tensor) -> Self {
        if self.0.len() == MOST_PLACES {
            self.0.remove(1);
        }
        self.until_now(next)
    }

    fn present_address(&self) -> Option<usize> {
        Some(self.0.last()?.address)
    }
}

/// The indexes of two that were tied, and are now in different storages.
pub fn find_cut_tie(histories: &[History]) -> Option<[usize; 2]> {
    // By the address of a place, and then by the present address of whatever was there.
    let mut by_address = BTreeMap::<usize, BTreeMap<Option<usize>, Vec<(usize, &Place)>>>::new();
    for (index, history) in histories.iter().enumerate() {
        for place in &history.0 {
            by_address
                .entry(place.address)
                .or_default()
                .entry(history.present_address())
                .or_default()
                .push((index, place));
        }
    }
    for groups in by_address.into_values() {
        let mut elsewhere: Vec<(usize, &Place)> = Vec::new();
        for group in groups.into_values() {
            for &(index, place) in &group {
                if let Some(&(other, _)) = elsewhere.iter().find(|(_, other)| other.meets(place)) {
                    return Some([index.min(other), index.max(other)]);
                }
            }
            elsewhere.extend(group);
        }
    }
    None
}
