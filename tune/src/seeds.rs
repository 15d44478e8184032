//! Seeds that depend only on a place in the run, so that a resumed run needs no state to find them again.

/// A seed of its own for each `path` below `seed`.
pub fn derive<const N: usize>(seed: u64, path: [u64; N]) -> u64 {
    path.into_iter().fold(mix(seed), |seed, index| mix(seed ^ mix(index).rotate_left(32)))
}

/// One step of SplitMix64.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}
