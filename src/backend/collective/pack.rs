//! Joins many tensors into one message.

use candle_core::{DType, Result, Tensor, bail};

use crate::backend::basic::SCALED;
use crate::backend::launch::Launch;
use crate::tensor::{Unwritten, check_same_device, contiguous_strides};

/// The elements of all `parts`, times `factor`, as one vector in `dtype`.
pub fn pack(parts: &[Tensor], factor: f64, dtype: DType) -> Result<Tensor> {
    let Some(first) = parts.first() else { bail!("pack: there must be at least one tensor") };
    let length: usize = parts.iter().map(Tensor::elem_count).sum();
    let mut vector = Unwritten::new(length.into(), dtype, first.device())?;
    let options = [factor];
    let mut start = 0;
    for part in parts {
        check_same_device("pack", ("first tensor", first), ("other", part))?;
        let launch = Launch::new("pack", &SCALED, part).options(&options).read(part)?;
        launch.run_into(&mut vector, dtype, &[start], &contiguous_strides(part.dims()))?;
        start += part.elem_count();
    }
    // SAFETY: the parts lie end to end.
    Ok(unsafe { vector.assume_written() }.into_tensor())
}
