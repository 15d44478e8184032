//! Matrix products, on any device.

use candle_core::{DType, Result, Tensor};

use super::basic::{add, cast};
use super::cpu::matmul;
use crate::tensor::{Fresh, compute_dtype};

/// `a · b + bias`. On the CPU, half types are multiplied in f32 and rounded once.
pub fn affine(a: &Tensor, b: &Tensor, bias: Option<&Tensor>) -> Result<Fresh> {
    let dtype = a.dtype();
    if !a.device().is_cpu() {
        let product = library_product(a, b)?;
        return bias.map_or_else(|| cast(&product, dtype), |bias| add(&product, bias, dtype));
    }
    if dtype == compute_dtype(dtype) {
        return matmul(a, b, bias);
    }
    let widen = |matrix: &Tensor| -> Result<Tensor> {
        // Casting a transposed view as it lies would transpose it.
        let flip = |matrix: Tensor, flips: bool| if flips { matrix.t() } else { Ok(matrix) };
        let flips = matrix.rank() == 2 && !matrix.is_contiguous();
        flip(cast(&flip(matrix.clone(), flips)?, DType::F32)?.into_tensor(), flips)
    };
    cast(&matmul(&widen(a)?, &widen(b)?, bias.map(widen).transpose()?.as_ref())?.into_tensor(), dtype)
}

pub fn product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if a.device().is_cpu() { Ok(affine(a, b, None)?.into_tensor()) } else { library_product(a, b) }
}

/// candle's own matmul, which takes only dense or transposed matrices, and not empty ones.
pub fn library_product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if a.elem_count() == 0 || b.elem_count() == 0 {
        return Tensor::zeros((a.dim(0)?, b.dim(1)?), a.dtype(), a.device());
    }
    let dense = |matrix: &Tensor| if matrix.is_fortran_contiguous() { Ok(matrix.clone()) } else { matrix.contiguous() };
    dense(a)?.matmul(&dense(b)?)
}
