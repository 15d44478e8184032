//! Functions of integers, which have no kernels of their own. They are computed on the host, in f64.

use std::ops::RangeInclusive;

use candle_core::{DType, Result, Tensor, bail};

use crate::tensor::{convert, download, elements, upload};

/// Every integer below this size is exact in f64.
const LIMIT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

/// The integers `x` as f64 on the host.
pub fn widened(name: &str, x: &Tensor) -> Result<Tensor> {
    let wide = convert(&download(&x.detach())?, DType::F64)?;
    if x.dtype() == DType::I64 {
        check_fit(name, &wide, DType::I64)?;
    }
    Ok(wide)
}

/// The reverse of [`widened`], for a result that goes to the device of `like`.
pub fn narrowed(name: &str, wide: &Tensor, dtype: DType, like: &Tensor) -> Result<Tensor> {
    check_fit(name, wide, dtype)?;
    upload(&convert(wide, dtype)?, like.device())
}

/// `function` of two tensors of integers, in their dtype.
pub fn of_two_integers(
    name: &str,
    [a, b]: [&Tensor; 2],
    function: &dyn Fn(&Tensor, &Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    of_integers(name, a, a.dtype(), &|a| function(a, &widened(name, b)?))
}

/// `function` of the integers `x`, in `dtype`.
pub fn of_integers(
    name: &str,
    x: &Tensor,
    dtype: DType,
    function: &dyn Fn(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    narrowed(name, &function(&widened(name, x)?)?, dtype, x)
}

/// Whether candle's own ops take this dtype on every device.
pub fn is_portable(dtype: DType) -> bool {
    !matches!(dtype, DType::I16 | DType::I32)
}

/// Refuses terms of which some partial sum might not be exact.
pub fn check_summable(name: &str, wide: &Tensor) -> Result<()> {
    let total: f64 = elements::<f64>(wide)?.into_iter().map(f64::abs).sum();
    check_fit(name, &Tensor::new(total, wide.device())?, DType::I64)
}

/// Whether the integer `dtype` holds `value`, and f64 holds its neighbours.
pub fn holds(dtype: DType, value: f64) -> bool {
    bounds(dtype).contains(&value) && value.fract() == 0.0
}

fn bounds(dtype: DType) -> RangeInclusive<f64> {
    match dtype {
        DType::U8 => 0.0..=u8::MAX.into(),
        DType::U32 => 0.0..=u32::MAX.into(),
        DType::I16 => i16::MIN.into()..=i16::MAX.into(),
        DType::I32 => i32::MIN.into()..=i32::MAX.into(),
        _ => 1.0 - LIMIT..=LIMIT - 1.0,
    }
}

fn check_fit(name: &str, wide: &Tensor, dtype: DType) -> Result<()> {
    if let Some(value) = elements::<f64>(wide)?.into_iter().find(|&value| !holds(dtype, value)) {
        let (least, most) = bounds(dtype).into_inner();
        bail!(
            "{name}: in {} it takes and gives whole numbers from {least} to {most}, but met {value}; use floats",
            dtype.as_str()
        )
    }
    Ok(())
}
