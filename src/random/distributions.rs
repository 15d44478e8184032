//! Uniform and normal draws, consuming the stream exactly as PyTorch's CPU kernels do.

use std::f64::consts::TAU;

use candle_core::WithDType;

use super::generator::Generator;

/// PyTorch fills tensors of at least this many normals in blocks of this size.
const BLOCK: usize = 16;

/// A precision that is drawn in. Half types draw as f32.
pub(crate) trait Draw: WithDType + Default {
    /// Uniform in `[0, 1)`.
    fn unit(generator: &mut Generator) -> Self;

    fn fused(self, factor: Self, addend: Self) -> Self;

    /// Two normals from two uniforms, by Box and Muller's method.
    fn normal_pair(for_radius: Self, for_angle: Self) -> [Self; 2];
}

impl Draw for f32 {
    fn unit(generator: &mut Generator) -> Self {
        const STEPS: u32 = 1 << f32::MANTISSA_DIGITS;
        (generator.word() % STEPS) as Self / STEPS as Self
    }

    fn fused(self, factor: Self, addend: Self) -> Self {
        self.mul_add(factor, addend)
    }

    // libm gives the same bits on every platform.
    fn normal_pair(for_radius: Self, for_angle: Self) -> [Self; 2] {
        let radius = (-2.0 * libm::logf(1.0 - for_radius)).sqrt();
        let (sine, cosine) = libm::sincosf(TAU as Self * for_angle);
        [radius * cosine, radius * sine]
    }
}

impl Draw for f64 {
    fn unit(generator: &mut Generator) -> Self {
        const STEPS: u64 = 1 << f64::MANTISSA_DIGITS;
        let bits = u64::from(generator.word()) << 32 | u64::from(generator.word());
        (bits % STEPS) as Self / STEPS as Self
    }

    fn fused(self, factor: Self, addend: Self) -> Self {
        self.mul_add(factor, addend)
    }

    fn normal_pair(for_radius: Self, for_angle: Self) -> [Self; 2] {
        let radius = (-2.0 * libm::log(1.0 - for_radius)).sqrt();
        let (sine, cosine) = libm::sincos(TAU * for_angle);
        [radius * cosine, radius * sine]
    }
}

impl Generator {
    pub(crate) fn fill_uniform<T: Draw>(&mut self, values: &mut [T], low: f64, high: f64) {
        let low = T::from_f64(low);
        let high = T::from_f64(high);
        for value in values {
            let drawn = T::unit(self).fused(high - low, low);
            // Rounding can reach the excluded bound.
            *value = if drawn == high { low } else { drawn };
        }
    }

    pub(crate) fn fill_normal<T: Draw>(&mut self, values: &mut [T], mean: f64, std: f64) {
        if values.len() < BLOCK {
            values.fill_with(|| T::from_f64(self.normal() * std + mean));
            return;
        }
        let mean = T::from_f64(mean);
        let std = T::from_f64(std);
        let uniforms_to_normals = |block: &mut [T]| {
            for index in 0..BLOCK / 2 {
                let partner = index + BLOCK / 2;
                let pair = T::normal_pair(block[index], block[partner]);
                [block[index], block[partner]] = pair.map(|z| z.fused(std, mean));
            }
        };
        values.fill_with(|| T::unit(self));
        values.chunks_exact_mut(BLOCK).for_each(uniforms_to_normals);
        if !values.len().is_multiple_of(BLOCK) {
            // PyTorch draws a whole block again, over the end of the one before.
            let last = values.len() - BLOCK;
            values[last..].fill_with(|| T::unit(self));
            uniforms_to_normals(&mut values[last..]);
        }
    }

    fn normal(&mut self) -> f64 {
        if let Some(spare) = self.spare_normal.take() {
            return spare;
        }
        let for_angle = f64::unit(self);
        let for_radius = f64::unit(self);
        let [first, second] = f64::normal_pair(for_radius, for_angle);
        self.spare_normal = Some(second);
        first
    }
}
