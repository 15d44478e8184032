//! A random permutation that is computed and not stored.

use crate::seeds;

const ROUNDS: u64 = 6;

/// Where the permutation of `0..count` that `seed` picks sends `index`.
///
/// A Feistel network permutes all numbers of some even count of bits. It is applied again until the result is in range.
pub fn shuffled(index: u64, count: u64, seed: u64) -> u64 {
    assert!(index < count);
    let half = (u64::BITS - count.leading_zeros()).div_ceil(2);
    let mask = (1 << half) - 1;
    let mut value = index;
    loop {
        for round in 0..ROUNDS {
            let (high, low) = (value >> half, value & mask);
            value = (low << half) | (high ^ (seeds::derive(seed, [round, low]) & mask));
        }
        if value < count {
            return value;
        }
    }
}
