//! Matrix products, on any device. Half types are summed in f32. A GPU rounds the product before it adds a bias, and
//! the CPU only after.

use candle_core::{D, DType, Result, Shape, Tensor, bail};

use super::basic::{add, add_into, cast, copy_into, dense, reshaped};
use super::cpu::{self, Addend};
use crate::tensor::{
    Backend, Fresh, StorageMut, Unwritten, compute_dtype, count, storage_address, with_size, with_storages_mut,
};

/// `a · b + bias`, for matrices of any layout.
pub fn matmul(a: &Tensor, b: &Tensor, bias: Option<&Tensor>) -> Result<Fresh> {
    let dtype = a.dtype();
    if is_on_gpu(a) {
        let product = gpu_product(a, b)?;
        return match bias {
            Some(bias) => add(&product, bias, dtype),
            None => cast(&product, dtype),
        };
    }
    cpu_product(a, b, bias, dtype)
}

/// `sum + a · b`, in the storage of `sum`. All three are on the CPU, and of one dtype.
pub fn add_product_on_cpu(mut sum: Fresh, a: &Tensor, b: &Tensor) -> Result<Fresh> {
    cpu::matmul(a, b, Addend::Output, &mut sum.storage_mut()?, a.dtype())?;
    Ok(sum)
}

/// `a · b + bias` with the least rounding that the device's fast products allow. From half types, that is f32 on the
/// CPU, which also takes one operand in f32. On a GPU it is their own type.
pub fn unrounded_product(a: &Tensor, b: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    if !is_on_gpu(a) {
        return Ok(cpu_product(a, b, bias, compute_dtype(a.dtype()))?.into_tensor());
    }
    let product = gpu_product(a, b)?;
    if let Some(bias) = bias {
        add_into(&product, bias)?;
    }
    Ok(product)
}

/// The product of each pair of matrices in two stacks. They have any layout, and the same leading dimensions.
pub fn batched_product(a: &Tensor, b: &Tensor) -> Result<Fresh> {
    if !is_on_gpu(a) {
        return cpu_product(a, b, None, a.dtype());
    }
    let as_stack = |matrices: &Tensor| {
        let count = matrices.dims().iter().rev().skip(2).product();
        let transposed = matrices.t()?;
        let (stored, is_transposed) = if transposed.is_contiguous() { (&transposed, true) } else { (matrices, false) };
        let stack = reshaped(stored, (count, stored.dim(D::Minus2)?, stored.dim(D::Minus1)?))?;
        if is_transposed { stack.t() } else { Ok(stack) }
    };
    Ok(cast(&stacked_product(&as_stack(a)?, &as_stack(b)?)?, a.dtype())?.with_shape(product_shape(a, b)?))
}

/// [`batched_product`] in storage of its own, for stacks of rank 3. Each matrix is dense, or the transpose of one.
pub fn stacked_product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if a.elem_count() == 0 || b.elem_count() == 0 {
        return Ok(Fresh::zeros(product_shape(a, b)?, a.dtype(), a.device())?.into_tensor());
    }
    count(|counts| counts.launches += 1);
    match a.device() {
        #[cfg(feature = "testing")]
        candle_core::Device::Cpu if is_on_gpu(a) => {
            let matrix = |stack: &Tensor, index| stack.narrow(0, index, 1)?.squeeze(0);
            let product = |index| super::simulation::product(&matrix(a, index)?, &matrix(b, index)?);
            Tensor::stack(&(0..a.dim(0)?).map(product).collect::<Result<Vec<_>>>()?, 0)
        }
        _ if is_on_gpu(a) => a.matmul(b),
        _ => cpu_product(a, b, None, a.dtype()).map(Fresh::into_tensor),
    }
}

fn product_shape(a: &Tensor, b: &Tensor) -> Result<Shape> {
    Ok(with_size(a.dims(), a.rank() - 1, b.dim(D::Minus1)?).into())
}

/// `a · b` in storage of its own. Where it need not be [`Fresh`], a GPU is spared a copy.
pub fn product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if is_on_gpu(a) { gpu_product(a, b) } else { Ok(matmul(a, b, None)?.into_tensor()) }
}

/// [`product`], where that is known to be symmetric. The CPU then computes little more than half of a large one.
pub fn symmetric_product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    const ROWS_IN_A_BAND: usize = 192;
    let size = a.dim(0)?;
    if is_on_gpu(a) || size < 2 * ROWS_IN_A_BAND || b.dim(1)? != size {
        return product(a, b);
    }
    let mut whole = Unwritten::new((size, size).into(), a.dtype(), a.device())?;
    for first in (0..size).step_by(ROWS_IN_A_BAND) {
        let rows = ROWS_IN_A_BAND.min(size - first);
        let band = product(&a.narrow(0, first, rows)?, &b.narrow(1, 0, first + rows)?)?;
        copy_into(&mut whole, &band, first * size, &[size, 1])?;
        copy_into(&mut whole, &band.narrow(1, 0, first)?, first, &[1, size])?;
    }
    // SAFETY: the bands cover the diagonal and all below it, and their mirror images all above.
    Ok(unsafe { whole.assume_written() }.into_tensor())
}

/// Adds `a · b` to the matrix `target`, in place.
pub fn add_product_into(target: &Tensor, a: &Tensor, b: &Tensor) -> Result<()> {
    if target.dims() != [a.dim(0)?, b.dim(1)?] {
        bail!("matmul: the product of {:?} and {:?} can't be added to {:?}", a.dims(), b.dims(), target.dims())
    }
    if target.elem_count() == 0 {
        return Ok(());
    }
    let is_operand = [a, b].iter().any(|operand| storage_address(operand) == storage_address(target));
    let has_product_dtype = target.dtype() == compute_dtype(a.dtype());
    match target.layout().contiguous_offsets() {
        Some((start, end)) if !is_on_gpu(target) && has_product_dtype && !is_operand => {
            let size = target.dtype().size_in_bytes();
            with_storages_mut(&[target], Vec::new(), &|storages| {
                let [StorageMut::Cpu(bytes)] = storages else { bail!("matmul: a tensor is not on the CPU") };
                let Some(bytes) = bytes.get_mut(start * size..end * size) else {
                    bail!("matmul: a tensor's shape reaches past its stored elements")
                };
                cpu::matmul(a, b, Addend::Output, &mut StorageMut::Cpu(bytes), target.dtype())
            })
        }
        _ => add_into(target, &product(a, b)?),
    }
}

/// [`add_product_into`], for a product that may be too large for f16, in which a GPU would give it.
pub fn add_large_product_into(target: &Tensor, a: &Tensor, b: &Tensor) -> Result<()> {
    if is_on_gpu(a) && a.dtype() == DType::F16 {
        // A transposed matrix stays one.
        let widened = |matrix: &Tensor| match matrix.is_contiguous() {
            true => dense(matrix, DType::F32),
            false => dense(&matrix.t()?, DType::F32)?.t(),
        };
        return add_product_into(target, &widened(a)?, &widened(b)?);
    }
    add_product_into(target, a, b)
}

fn is_on_gpu(tensor: &Tensor) -> bool {
    Backend::of(tensor.device()).is_gpu()
}

fn cpu_product(a: &Tensor, b: &Tensor, bias: Option<&Tensor>, dtype: DType) -> Result<Fresh> {
    let mut output = Unwritten::new(product_shape(a, b)?, dtype, a.device())?;
    cpu::matmul(a, b, bias.map_or(Addend::Nothing, Addend::Bias), &mut output.storage_mut(), dtype)?;
    // SAFETY: the product has checked the output's size, and filled it.
    Ok(unsafe { output.assume_written() })
}

fn gpu_product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    count(|counts| counts.launches += 1);
    match a.device() {
        #[cfg(feature = "testing")]
        candle_core::Device::Cpu => super::simulation::product(a, b),
        _ => candle_product(a, b),
    }
}

/// candle's matmul takes only dense or transposed matrices, and not empty ones.
fn candle_product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if a.elem_count() == 0 || b.elem_count() == 0 {
        return Tensor::zeros((a.dim(0)?, b.dim(1)?), a.dtype(), a.device());
    }
    let whole = |matrix: &Tensor| {
        if matrix.is_fortran_contiguous() { Ok(matrix.clone()) } else { dense(matrix, matrix.dtype()) }
    };
    whole(a)?.matmul(&whole(b)?)
}
