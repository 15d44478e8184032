//! Counter-based random numbers: an element's draw depends only on a key and its index.

use super::math::{Bits, F32Lanes};

/// Threefry-2x32 with 13 rounds (Salmon, Moraes, Dror and Shaw, 2011). It needs no multiplication.
#[inline(always)]
pub fn threefry<B: Bits>(key: [B; 2], counter: [B; 2]) -> [B; 2] {
    let keys = [key[0], key[1], key[0] ^ key[1] ^ B::from(0x1bd1_1bda)];
    let mut state = [counter[0].wrapping_add(keys[0]), counter[1].wrapping_add(keys[1])];
    for injection in 1..=3 {
        let rotations = if injection == 2 { [17, 29, 16, 24] } else { [13, 15, 26, 6] };
        for rotation in rotations {
            state = round(state, rotation);
        }
        state = [
            state[0].wrapping_add(keys[injection % 3]),
            state[1].wrapping_add(keys[(injection + 1) % 3].wrapping_add(injection as u32)),
        ];
    }
    round(state, 17)
}

#[inline(always)]
fn round<B: Bits>([a, b]: [B; 2], rotation: u32) -> [B; 2] {
    let sum = a.wrapping_add(b);
    [sum, (b.shift_left(rotation) | b.shift_right(32 - rotation)) ^ sum]
}

/// The draw of the element at `index`, which is below 2³². Two neighbours share one counter, and take a word each.
#[cfg(feature = "gpu")]
pub fn draw<F: F32Lanes>(key: [F::Bits; 2], index: F::Bits) -> F {
    let [even, odd] = threefry(key, [index.shift_right(1), 0.into()]);
    let is_odd = F::Bits::from(0).wrapping_sub(index & F::Bits::from(1));
    uniform(even ^ ((even ^ odd) & is_odd))
}

/// A multiple of 2⁻²³ in `[0, 1)`, from a random word.
#[inline(always)]
pub fn uniform<F: F32Lanes>(word: F::Bits) -> F {
    F::from_bits(word.shift_right(9) | F::Bits::from(1f32.to_bits())) - 1.0
}

/// The low and the high word.
pub fn words(value: u64) -> [u32; 2] {
    [value as u32, (value >> 32) as u32]
}
