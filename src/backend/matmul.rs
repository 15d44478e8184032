//! Matrix products, on any device. Half types are summed in f32. A GPU rounds the product before it adds a bias, and
//! the CPU only after.

use candle_core::{DType, Result, Tensor, bail};

use super::basic::{add, add_into, cast};
use super::cpu::{self, Addend};
use crate::tensor::{
    Backend, Fresh, StorageMut, Unwritten, compute_dtype, count, is_half, storage_address, with_storages_mut,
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
    if dtype != compute_dtype(dtype) {
        let bias = bias.map(widen).transpose()?;
        return cast(&matmul(&widen(a)?, &widen(b)?, bias.as_ref())?.into_tensor(), dtype);
    }
    let mut output = Unwritten::new((a.dim(0)?, b.dim(1)?).into(), dtype, a.device())?;
    count_product(a);
    cpu::matmul(a, b, bias.map_or(Addend::Nothing, Addend::Bias), &mut output.storage_mut())?;
    // SAFETY: the product has checked the output's size, and filled it.
    Ok(unsafe { output.assume_written() })
}

/// `a · b` in storage of its own. Where it need not be [`Fresh`], a GPU is spared a copy.
pub fn product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if is_on_gpu(a) { gpu_product(a, b) } else { Ok(matmul(a, b, None)?.into_tensor()) }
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
    let has_product_dtype = target.dtype() == a.dtype() && a.dtype() == compute_dtype(a.dtype());
    match target.layout().contiguous_offsets() {
        Some((start, end)) if !is_on_gpu(target) && has_product_dtype && !is_operand => {
            count_product(a);
            let size = target.dtype().size_in_bytes();
            with_storages_mut(&[target], Vec::new(), &|storages| {
                let [StorageMut::Cpu(bytes)] = storages else { bail!("matmul: a tensor is not on the CPU") };
                let Some(bytes) = bytes.get_mut(start * size..end * size) else {
                    bail!("matmul: a tensor's shape reaches past its stored elements")
                };
                cpu::matmul(a, b, Addend::Output, &mut StorageMut::Cpu(bytes))
            })
        }
        _ => add_into(target, &product(a, b)?),
    }
}

/// `a · b + bias` from candle's own ops, whose backward passes can be differentiated again.
pub fn stock_matmul(a: &Tensor, b: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let dtype = if is_on_gpu(a) { a.dtype() } else { compute_dtype(a.dtype()) };
    let mut result = stock_product(&a.to_dtype(dtype)?, &b.to_dtype(dtype)?)?;
    if let Some(bias) = bias {
        result = result.broadcast_add(&bias.to_dtype(dtype)?)?;
    }
    result.to_dtype(a.dtype())
}

fn is_on_gpu(tensor: &Tensor) -> bool {
    Backend::of(tensor.device()).is_gpu()
}

/// No library states its order of summation, so every term counts.
fn count_product(a: &Tensor) {
    count(|tally| {
        tally.launches += 1;
        tally.half_roundings += usize::from(is_half(a.dtype()));
        tally.additions += a.dims().last().unwrap_or(&0);
    });
}

fn gpu_product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    count_product(a);
    match a.device() {
        #[cfg(any(test, feature = "cuda", feature = "metal"))]
        candle_core::Device::Cpu => super::stand_in::product(a, b),
        _ => stock_product(a, b),
    }
}

/// candle's matmul takes only dense or transposed matrices, and not empty ones.
fn stock_product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if a.elem_count() == 0 || b.elem_count() == 0 {
        return Tensor::zeros((a.dim(0)?, b.dim(1)?), a.dtype(), a.device());
    }
    let dense = |matrix: &Tensor| if matrix.is_fortran_contiguous() { Ok(matrix.clone()) } else { matrix.contiguous() };
    dense(a)?.matmul(&dense(b)?)
}

/// A copy in f32. A transposed matrix stays one, which spares it the transposition.
fn widen(tensor: &Tensor) -> Result<Tensor> {
    if tensor.rank() == 2 && !tensor.is_contiguous() {
        cast(&tensor.t()?, DType::F32)?.into_tensor().t()
    } else {
        Ok(cast(tensor, DType::F32)?.into_tensor())
    }
}
