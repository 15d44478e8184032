//! Rounds tuned weights to a half type without losing what they learnt.
//!
//! Most of a fine-tune's updates are under half a step of bf16, so rounding to the nearest value would give the base's
//! weights back. Rounding up or down at random, by how near each is, keeps the updates on average.

use candle_core::{DType, Device, Result, Tensor, WithDType};
use candle_layers::functional::to_dtype;
use half::{bf16, f16};
use rayon::prelude::*;

use crate::seeds;

/// The draws depend only on the weight's `name` and each element's place. A value that `dtype` holds stays as it is.
pub fn round(name: &str, weight: &Tensor, dtype: DType) -> Result<Tensor> {
    let weight = weight.detach();
    match dtype {
        _ if dtype == weight.dtype() => Ok(weight),
        DType::BF16 => at_random(name, &weight, |value| bf16::from_f32(value).to_bits(), bf16::from_bits),
        DType::F16 => at_random(name, &weight, |value| f16::from_f32(value).to_bits(), f16::from_bits),
        _ => to_dtype(&weight.to_device(&Device::Cpu)?, dtype),
    }
}

fn at_random<T: WithDType>(
    name: &str,
    weight: &Tensor,
    nearest_bits: impl Fn(f32) -> u16 + Sync,
    from_bits: impl Fn(u16) -> T + Sync,
) -> Result<Tensor> {
    let seed = crc32fast::hash(name.as_bytes()).into();
    let round_one = |(place, &value): (usize, &f32)| {
        let bits = nearest_bits(value);
        let nearest = from_bits(bits);
        let gap = f64::from(value).abs() - nearest.to_f64().abs();
        if gap == 0.0 || !gap.is_finite() {
            return nearest;
        }
        // Floats of one sign are in the order of their bits.
        let other = from_bits(if gap > 0.0 { bits + 1 } else { bits - 1 });
        let chance = gap / (other.to_f64().abs() - nearest.to_f64().abs());
        let draw = seeds::derive(seed, [place as u64]) as f64 / u64::MAX as f64;
        if draw < chance { other } else { nearest }
    };
    let values: Vec<f32> = to_dtype(weight, DType::F32)?.flatten_all()?.to_vec1()?;
    Tensor::from_vec(values.par_iter().enumerate().map(round_one).collect(), weight.shape(), &Device::Cpu)
}
