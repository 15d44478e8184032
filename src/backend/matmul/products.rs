//! The products that ops take. A GPU rounds one before it adds a bias, and the CPU only after.

use candle_core::{D, DType, Result, Tensor, bail};

use super::library::{self, product_shape};
use super::on_gpu::{self, dense_or_transposed};
use crate::backend::basic::{add, add_into, copy_into, fresh_filled, reshaped, scaled};
use crate::backend::cpu::{self, Addend};
use crate::tensor::{
    Backend, Fresh, StorageMut, Unwritten, compute_dtype, is_half, storage_address, with_storages_mut,
};

/// `a · b + bias`, for matrices of any layout.
pub fn matmul(a: &Tensor, b: &Tensor, bias: Option<&Tensor>) -> Result<Fresh> {
    if !is_on_gpu(a) {
        return cpu_product(a, b, bias, a.dtype());
    }
    let product = on_gpu::product(a, b, 1.0, a.dtype())?;
    match bias {
        Some(bias) => add(&product.into_tensor(), bias, a.dtype()),
        None => Ok(product),
    }
}

/// `a · b`, likewise.
pub fn product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    matmul(a, b, None).map(Fresh::into_tensor)
}

/// `scale · a · b`, computed in `dtype`. Either matrix may have another.
pub fn scaled_product(a: &Tensor, b: &Tensor, scale: f64, dtype: DType) -> Result<Tensor> {
    if is_on_gpu(a) {
        return on_gpu::product(a, b, scale, dtype).map(Fresh::into_tensor);
    }
    let converted = |x: &Tensor| if x.dtype() == dtype { Ok(x.clone()) } else { dense_or_transposed(x, dtype) };
    let product = product(&converted(a)?, &converted(b)?)?;
    if scale == 1.0 { Ok(product) } else { scaled(&product, scale, dtype).map(Fresh::into_tensor) }
}

/// `sum + a · b` in the dtype of `sum`, and in its storage if that is cheaper. The factors may have another dtype.
pub fn plus_product(mut sum: Fresh, a: &Tensor, b: &Tensor) -> Result<Fresh> {
    let dtype = sum.dtype();
    if is_on_gpu(a) {
        return on_gpu::plus_product(sum, a, b);
    }
    if is_half(dtype) || a.dtype() != dtype {
        return add(&sum.into_tensor(), &product(a, b)?, dtype);
    }
    cpu::matmul(a, b, Addend::Output, &mut sum.storage_mut()?, dtype)?;
    Ok(sum)
}

/// `a · b + bias` with the least rounding that the device's fast products allow. From half types, that is f32 on the
/// CPU, which also takes one operand in f32. On a GPU it is their own type.
pub fn unrounded_product(a: &Tensor, b: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    if !is_on_gpu(a) {
        return Ok(cpu_product(a, b, bias, compute_dtype(a.dtype()))?.into_tensor());
    }
    let product = product(a, b)?;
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
    Ok(product_of_stacks(&as_stack(a)?, &as_stack(b)?)?.with_shape(product_shape(a, b)?))
}

/// [`batched_product`], with no copy. On a GPU the stacks have rank 3, and each matrix is dense or the transpose of one.
/// On the CPU, `b` may be of a half type where `a` is f32.
pub fn stacked_product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    product_of_stacks(a, b).map(Fresh::into_tensor)
}

fn product_of_stacks(a: &Tensor, b: &Tensor) -> Result<Fresh> {
    if a.elem_count() == 0 || b.elem_count() == 0 {
        return fresh_filled(0.0, product_shape(a, b)?, a.dtype(), a.device());
    }
    if is_on_gpu(a) { library::product(a, b) } else { cpu_product(a, b, None, a.dtype()) }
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
    if is_on_gpu(target) {
        return on_gpu::add_product_into(target, a, b);
    }
    let is_operand = [a, b].iter().any(|operand| storage_address(operand) == storage_address(target));
    let has_product_dtype = target.dtype() == compute_dtype(a.dtype());
    match target.layout().contiguous_offsets() {
        Some((start, end)) if has_product_dtype && !is_operand => {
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
        return add_product_into(target, &dense_or_transposed(a, DType::F32)?, &dense_or_transposed(b, DType::F32)?);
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
