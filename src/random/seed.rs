//! Where seeds come from.

/// A well-mixed word for each `index` under `seed`: SplitMix64's output, from a scrambled starting point.
pub fn derive(seed: u64, index: u64) -> u64 {
    fn scramble(word: u64) -> u64 {
        let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        word ^ word >> 31
    }
    scramble(scramble(seed).wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

/// A seed that nothing else has. The standard library keys each `RandomState` from the system.
pub fn fresh_seed() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ())
}
