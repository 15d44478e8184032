//! Matrix products on candle's thread pool.
//!
//! candle's own matmul zero-fills its output, reads `/proc/cpuinfo` on each call, and runs on a second pool
//! whose threads compete with the first for the cores.

#[cfg(feature = "accelerate")]
mod accelerate;
mod blocks;
mod product;
mod split;

use candle_core::{DType, Result, Storage, Tensor, WithDType, bail};

use super::simd::InstructionSet;
use super::stage::Compute;
use super::threads;
use crate::tensor::{StorageMut, elements};
use product::{Matrix, Product, Start};
use split::Split;

/// What the product is added to.
#[derive(Clone, Copy)]
pub enum Addend<'a> {
    Nothing,
    /// One value for each column.
    Bias(&'a Tensor),
    /// What the output holds.
    Output,
}

/// Writes `a · b + addend` to `output`, row after row. The matrices have any layout, and are all f32 or all f64.
pub fn matmul(a: &Tensor, b: &Tensor, addend: Addend, output: &mut StorageMut) -> Result<()> {
    if a.dtype() == DType::F64 { run::<f64>(a, b, addend, output) } else { run::<f32>(a, b, addend, output) }
}

fn run<T: Compute + WithDType>(a: &Tensor, b: &Tensor, addend: Addend, output: &mut StorageMut) -> Result<()> {
    let (rows, depth) = a.dims2()?;
    let columns = b.dim(1)?;
    let bias = match addend {
        Addend::Bias(bias) => Some(elements::<T>(bias)?),
        _ => None,
    };
    let reads_output = matches!(addend, Addend::Output);
    if reads_output && matches!(output, StorageMut::UnwrittenCpu(_)) {
        bail!("matmul: a product can't be added to an output that is not written yet")
    }
    let fits = depth == b.dim(0)? && bias.as_ref().is_none_or(|bias| bias.len() == columns);
    let output = match output.host_bytes() {
        Some((first, bytes)) if fits && Some(bytes / size_of::<T>()) == rows.checked_mul(columns) => first.cast(),
        _ => bail!("matmul: the product of {:?} and {:?} doesn't fit its other operands", a.shape(), b.shape()),
    };
    let a_storage = a.storage_and_layout().0;
    let b_storage = b.storage_and_layout().0;
    let start = match &bias {
        Some(bias) => Start::Bias(bias.as_ptr()),
        None if reads_output => Start::Output,
        None => Start::Zero,
    };
    let whole = Product { a: matrix(a, &a_storage)?, b: matrix(b, &b_storage)?, output, output_stride: columns, start };
    if rows * columns == 0 {
        return Ok(());
    }
    #[cfg(feature = "accelerate")]
    if let Some(call) = accelerate::Call::new(whole) {
        // SAFETY: as below.
        unsafe { call.run() };
        return Ok(());
    }
    // SAFETY: the matrices are in bounds and fit each other, and the output is borrowed.
    unsafe { run_in_parts(whole) }
}

/// # Safety
/// The matrices must be in bounds, and the output contiguous, not empty, and this thread's.
unsafe fn run_in_parts<T: Compute + WithDType>(whole: Product<T>) -> Result<()> {
    let instructions = InstructionSet::current()?;
    let size = whole.rows() * whole.columns();
    let split = Split::new(whole.rows(), whole.columns(), whole.depth(), threads::count());
    // The first segment goes to the output, and each later one to a matrix of its own.
    let mut later = vec![T::default(); (split.segments - 1) * size];
    let mut segments = vec![whole];
    segments.extend(later.chunks_mut(size).map(|sums| Product {
        output: sums.as_mut_ptr(),
        start: Start::Zero,
        ..whole
    }));

    threads::spread("matmul", split.tasks(), split.is_parallel, &|tasks| {
        let parts = tasks.map(|task| split.part(task));
        let products = parts.map(|part| segments[part.segment].part(part.rows, part.columns, part.depths));
        // SAFETY: each part of each segment's output belongs to one task.
        unsafe { blocks::multiply(products, instructions) };
    })?;

    // SAFETY: the output is contiguous, and all of it is written now.
    let totals = unsafe { std::slice::from_raw_parts_mut(whole.output, size) };
    for sums in later.chunks(size) {
        totals.iter_mut().zip(sums).for_each(|(total, &sum)| *total += sum);
    }
    Ok(())
}

/// Checks that all of `tensor` lies within its storage.
fn matrix<T: WithDType>(tensor: &Tensor, storage: &Storage) -> Result<Matrix<T>> {
    let Storage::Cpu(storage) = storage else { bail!("matmul: a tensor is not on the CPU") };
    let (rows, columns) = tensor.dims2()?;
    let [row_stride, column_stride] = [0, 1].map(|dim| tensor.stride()[dim]);
    let reach = if rows * columns == 0 { 0 } else { (rows - 1) * row_stride + (columns - 1) * column_stride + 1 };
    match storage.as_slice::<T>()?.get(tensor.layout().start_offset()..).unwrap_or_default().get(..reach) {
        Some(values) => Ok(Matrix { first: values.as_ptr(), rows, columns, row_stride, column_stride }),
        None => bail!("matmul: a tensor's shape reaches past its stored elements"),
    }
}
