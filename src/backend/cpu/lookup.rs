//! Looks up a register's lanes in a table of 16 floats, which no portable operation does.

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};

/// The entries that the last four bits of each lane choose.
///
/// # Safety
/// The CPU must have such registers, and on x86 AVX2 with them.
#[cfg_attr(optimised, inline(always))]
pub unsafe fn look_up<Words: Pod, Floats: Pod>(table: &[f32; 16], indexes: Words) -> Floats {
    match const { size_of::<Words>() / size_of::<u32>() } {
        // SAFETY: passed on to the caller.
        #[cfg(target_arch = "x86_64")]
        16 => unsafe { cast(std::arch::x86_64::_mm512_permutexvar_ps(cast(indexes), cast(*table))) },
        // SAFETY: as above.
        #[cfg(target_arch = "x86_64")]
        8 => unsafe {
            use std::arch::x86_64::{__m256, _mm256_blendv_ps, _mm256_permutevar8x32_ps, _mm256_slli_epi32};
            let [low, high]: [__m256; 2] = cast(*table);
            let indexes = cast(indexes);
            let is_high = cast(_mm256_slli_epi32::<28>(indexes));
            cast(_mm256_blendv_ps(
                _mm256_permutevar8x32_ps(low, indexes),
                _mm256_permutevar8x32_ps(high, indexes),
                is_high,
            ))
        },
        // SAFETY: as above.
        #[cfg(target_arch = "aarch64")]
        4 => unsafe {
            use std::arch::aarch64::{uint8x16x4_t, vandq_u32, vdupq_n_u32, vmlaq_n_u32, vqtbl4q_u8};
            let [first, second, third, fourth] = cast(*table);
            // NEON looks up bytes, so each index becomes those of its entry's four.
            let bytes = vmlaq_n_u32(vdupq_n_u32(0x0302_0100), vandq_u32(cast(indexes), vdupq_n_u32(15)), 0x0404_0404);
            cast(vqtbl4q_u8(uint8x16x4_t(first, second, third, fourth), cast(bytes)))
        },
        _ => {
            let mut entries = [Floats::zeroed()];
            for (entry, index) in cast_slice_mut(&mut entries).iter_mut().zip(cast_slice::<_, u32>(&[indexes])) {
                *entry = table[*index as usize % 16];
            }
            entries[0]
        }
    }
}
