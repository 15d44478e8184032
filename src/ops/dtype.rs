//! Casts.

use candle_core::{DType, Result, Tensor};

use super::broadcast::record_copy;
use super::integers::is_portable;
use super::views::contiguous;
use crate::backend::{Kernel, Launch, cast_in, dense};
use crate::formula::{Map, Real};
use crate::tensor::{Order, check_float, compute_dtype, convert, download, upload};

const NAME: &str = "to_dtype";

/// The values of `x` in `dtype`: `x` itself if it has that already. Integers have no gradient.
pub fn to_dtype(x: &Tensor, dtype: DType) -> Result<Tensor> {
    static FROM_INTEGERS: Kernel = Kernel::map::<FromInteger, _, _, _>();
    if x.dtype() == dtype {
        return Ok(x.clone());
    }
    if dtype.is_int() {
        return to_integers(&x.detach(), dtype);
    }
    check_float(NAME, dtype)?;
    if x.dtype().is_int() {
        let [floats] = Launch::new(NAME, &FROM_INTEGERS, x).read(x)?.write(dtype).run()?;
        return Ok(floats.into_tensor());
    }
    record_copy(NAME, x, cast_in(Order::inherited(&[x]), x, dtype)?)
}

/// The floats `x` in f32 or f64. A function that is composed of several ops starts so, and rounds only its result.
pub fn widen(name: &str, x: &Tensor) -> Result<Tensor> {
    check_float(name, x.dtype())?;
    to_dtype(x, compute_dtype(x.dtype()))
}

/// Our kernels write no integers, and on a GPU candle's cast only between some dtypes.
fn to_integers(x: &Tensor, dtype: DType) -> Result<Tensor> {
    if !is_portable(x.dtype()) || !is_portable(dtype) {
        return upload(&convert(&download(x)?, dtype)?, x.device());
    }
    convert(&if x.dtype().is_int() { contiguous(x)? } else { dense(x, compute_dtype(x.dtype()))? }, dtype)
}

struct FromInteger;

impl Map<1, 1, 0> for FromInteger {
    const INTEGER_INPUTS: &[usize] = &[0];

    #[inline(always)]
    fn apply<R: Real>(x: [R; 1], _: [R; 0]) -> [R; 1] {
        x
    }
}
