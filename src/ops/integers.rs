//! Functions of integers, which have no kernels of their own. They are computed on the host, in f64.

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

/// `function` of the integers `x`, in `dtype`.
pub fn of_integers(
    name: &str,
    x: &Tensor,
    dtype: DType,
    function: &dyn Fn(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    narrowed(name, &function(&widened(name, x)?)?, dtype, x)
}

fn check_fit(name: &str, wide: &Tensor, dtype: DType) -> Result<()> {
    let (least, most) = match dtype {
        DType::U8 => (0.0, u8::MAX.into()),
        DType::U32 => (0.0, u32::MAX.into()),
        DType::I16 => (i16::MIN.into(), i16::MAX.into()),
        DType::I32 => (i32::MIN.into(), i32::MAX.into()),
        _ => (1.0 - LIMIT, LIMIT - 1.0),
    };
    let fits = |value: &f64| (least..=most).contains(value) && value.fract() == 0.0;
    if let Some(value) = elements::<f64>(wide)?.into_iter().find(|value| !fits(value)) {
        bail!(
            "{name}: in {} it takes and gives whole numbers from {least} to {most}, but met {value}; use floats",
            dtype.as_str()
        )
    }
    Ok(())
}
