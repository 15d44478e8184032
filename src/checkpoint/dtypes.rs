//! A file's dtypes in candle's, and whether its values fit a model's.

use candle_core::{DType, Device, Result, Tensor, bail};
use half::f16;
use safetensors::Dtype as Stored;

use crate::backend::first_not_finite;
use crate::tensor::{bytes, elements};

/// The dtype that a stored one is read as: itself, or one that holds all its values.
pub fn read_as(stored: Stored) -> Option<DType> {
    match stored {
        Stored::BOOL => Some(DType::U8),
        Stored::I8 => Some(DType::I16),
        Stored::U16 => Some(DType::U32),
        Stored::U64 => Some(DType::I64),
        Stored::F8_E4M3 | Stored::F8_E5M2 | Stored::F8_E8M0 => Some(DType::F32),
        other => DType::try_from(other).ok().filter(|&dtype| bytes::is_supported(dtype)),
    }
}

/// A vector of the values in `bytes`, whose dtype [`read_as`] knows.
pub fn decode(stored: Stored, bytes: &[u8]) -> Result<Tensor> {
    let cpu = &Device::Cpu;
    let each = bytes.iter().copied();
    let as_they_are = |dtype| Tensor::from_raw_buffer(bytes, dtype, &[bytes.len() * 8 / stored.bitsize()], cpu);
    match stored {
        Stored::BOOL => Tensor::from_iter(each.map(|byte| u8::from(byte != 0)), cpu),
        Stored::I8 => Tensor::from_iter(each.map(|byte| i16::from(byte.cast_signed())), cpu),
        Stored::U16 => {
            Tensor::from_iter(bytes.as_chunks().0.iter().map(|&pair| u32::from(u16::from_le_bytes(pair))), cpu)
        }
        Stored::U64 if bytes.as_chunks().0.iter().any(|&word| i64::from_le_bytes(word) < 0) => {
            bail!("a value is too large for i64, as which u64 is read")
        }
        Stored::U64 => as_they_are(DType::I64),
        Stored::F8_E4M3 => as_they_are(DType::F8E4M3)?.to_dtype(DType::F32),
        // It is the upper half of an f16.
        Stored::F8_E5M2 => Tensor::from_iter(each.map(|byte| f16::from_le_bytes([0, byte]).to_f32()), cpu),
        Stored::F8_E8M0 => Tensor::from_iter(each.map(power_of_two), cpu),
        other => as_they_are(other.try_into()?),
    }
}

fn power_of_two(exponent: u8) -> f32 {
    if exponent == u8::MAX { f32::NAN } else { libm::scalbnf(1.0, i32::from(exponent) - 127) }
}

/// Whether a cast can do worse to some value than round it.
pub fn may_overflow(from: DType, to: DType) -> bool {
    let is_safe =
        matches!((from, to), (_, DType::F64) | (DType::F16, DType::BF16) | (DType::F16 | DType::BF16, DType::F32));
    from != to && !is_safe
}

/// The first of `values` that a cast to `dtype` would make infinite, or for integers would change at all.
pub fn first_unrepresentable(values: &Tensor, dtype: DType) -> Result<Option<f64>> {
    let cast = values.to_dtype(dtype)?;
    if dtype.is_float() && first_not_finite(&[&cast])?.is_none() {
        return Ok(None);
    }
    let is_lost =
        |&(old, new): &(f64, f64)| if dtype.is_float() { old.is_finite() && !new.is_finite() } else { old != new };
    let before = elements::<f64>(values)?;
    let after = elements::<f64>(&cast)?;
    Ok(before.into_iter().zip(after).find(is_lost).map(|(old, _)| old))
}

/// The narrowest dtype that holds every value of both.
pub fn common_float(first: DType, second: DType) -> DType {
    match (first, second) {
        _ if first == second => first,
        (DType::F64, _) | (_, DType::F64) => DType::F64,
        _ => DType::F32,
    }
}
