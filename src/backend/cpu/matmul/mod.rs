//! Matrix products on candle's thread pool.
//!
//! candle's own matmul zero-fills its output, reads `/proc/cpuinfo` on each call, and runs on a second pool
//! whose threads compete with the first for the cores.
//!
//! `split` cuts a product of f32 or f64 into tasks, and `blocks` feeds each to the `library`. Other dtypes are `widened`
//! for that, or `paired`. `few_rows` has loops of its own, and `accelerate` takes large products whole.

#[cfg(feature = "cblas")]
mod accelerate;
mod blocks;
mod few_rows;
mod library;
mod paired;
mod product;
mod split;
mod widened;

use candle_core::{DType, Layout, Result, Tensor, WithDType, bail};

use super::matrices::Matrices;
use super::quantized::Decoder;
use super::simd::InstructionSet;
use super::stage::{Compute, Tile};
use super::threads;
use crate::backend::job::Buffer;
use crate::backend::quantized::format::Encoding;
use crate::tensor::{StorageMut, check_float, compute_dtype, elements, read_storages, saturating_product, zeroed};
use product::{Matrix, Product, Start};
use split::Split;
use widened::Right;

/// What the product is added to.
#[derive(Clone, Copy)]
pub enum Addend<'a> {
    Nothing,
    /// One value for each column.
    Bias(&'a Tensor),
    /// What the output holds.
    Output,
}

/// Writes `a · b + addend` to `output`, row after row and in `dtype`. The matrices have any layout, and may be
/// stacks with the same leading dimensions. Either all three are f64, or none is.
pub fn matmul(a: &Tensor, b: &Tensor, addend: Addend, output: &mut StorageMut, dtype: DType) -> Result<()> {
    check(a, (b.dims(), b.dtype()), addend, output, dtype)?;
    if output.host_bytes().is_some_and(|(_, bytes)| bytes == 0) {
        return Ok(());
    }
    if dtype == DType::F64 {
        return addend
            .with_start(|start| with_matrices(a, b, output, dtype, |a, b, output| run::<f64>(a, b, start, output)));
    }
    let is_all_f32 = [a.dtype(), b.dtype(), dtype] == [DType::F32; 3];
    addend.with_start(|start| {
        with_matrices(a, b, output, dtype, |a, b, output| {
            if few_rows::suits(a.matrix(0), b.matrix(0)) {
                few_rows::run(a, b, start, output)
            } else if is_all_f32 {
                run(a, b, start, output)
            } else {
                widened::run(a, Right::Floats(b), start, output)
            }
        })
    })
}

/// Calls `multiply` on the two factors, while they are locked, and on the output.
fn with_matrices(
    a: &Tensor,
    b: &Tensor,
    output: &mut StorageMut,
    dtype: DType,
    multiply: impl FnOnce(&Matrices, &Matrices, &Matrices) -> Result<()>,
) -> Result<()> {
    let storages = read_storages(&[a, b]);
    let a = &Matrices::reading("matmul", a, &storages[0])?;
    let b = &Matrices::reading("matmul", b, &storages[1])?;
    multiply(a, b, &outputs(a, b.matrix(0).columns, output, dtype)?)
}

/// The matrices that `a` times so many `columns` fills.
fn outputs<'a>(a: &Matrices, columns: usize, output: &'a mut StorageMut, dtype: DType) -> Result<Matrices<'a>> {
    Matrices::writing("matmul", &Layout::contiguous((a.count(), a.matrix(0).rows, columns)), dtype, output)
}

/// A quantised matrix or its transpose. The parts are those that kernels read, and have passed the encoding's check.
#[derive(Clone, Copy)]
pub struct QuantizedFactor<'a> {
    pub encoding: Encoding,
    pub parts: &'a [Tensor],
    pub is_transposed: bool,
}

impl QuantizedFactor<'_> {
    pub fn dims(&self) -> [usize; 2] {
        let [rows, columns] = self.encoding.dims;
        if self.is_transposed { [columns, rows] } else { [rows, columns] }
    }
}

/// [`matmul`] by a quantised matrix, in any dtype but f64.
pub fn quantized_matmul(
    a: &Tensor,
    b: QuantizedFactor,
    addend: Addend,
    output: &mut StorageMut,
    dtype: DType,
) -> Result<()> {
    check(a, (&b.dims(), DType::F32), addend, output, dtype)?;
    if a.elem_count() == 0 {
        return Ok(());
    }
    addend.with_start(|start| {
        let guards = read_storages(&Vec::from_iter([a].into_iter().chain(b.parts)));
        let storages = Vec::from_iter(guards.iter().map(|guard| &**guard));
        let buffers = Vec::from_iter(b.parts.iter().map(Buffer::of));
        let decoder = &Decoder::new("matmul", b.encoding, &buffers, &storages[1..])?;
        let right = Right::Quantized { decoder, is_transposed: b.is_transposed };
        let a = &Matrices::reading("matmul", a, storages[0])?;
        widened::run(a, right, start, &outputs(a, b.dims()[1], output, dtype)?)
    })
}

impl Addend<'_> {
    fn with_start<T: WithDType>(self, run: impl FnOnce(Start<T>) -> Result<()>) -> Result<()> {
        match self {
            Self::Nothing => run(Start::Zero),
            Self::Bias(bias) => run(Start::Bias(elements::<T>(bias)?.as_ptr())),
            Self::Output => run(Start::Output),
        }
    }
}

fn check(
    a: &Tensor,
    (b_dims, b_dtype): (&[usize], DType),
    addend: Addend,
    output: &mut StorageMut,
    dtype: DType,
) -> Result<()> {
    for operand in [a.dtype(), b_dtype] {
        check_float("matmul", operand)?;
        if compute_dtype(operand) != compute_dtype(dtype) {
            bail!("matmul: dtype {} doesn't go with {}", operand.as_str(), dtype.as_str())
        }
    }
    if matches!((addend, &output), (Addend::Output, StorageMut::UnwrittenCpu(_))) {
        bail!("matmul: a product can't be added to an output that is not written yet")
    }
    let ([stack @ .., rows, depth], [b_stack @ .., b_rows, columns]) = (a.dims(), b_dims) else {
        bail!("matmul: shapes {:?} and {b_dims:?} don't both hold matrices", a.dims())
    };
    let bias_fits = !matches!(addend, Addend::Bias(bias) if bias.elem_count() != *columns);
    let room = output.host_bytes().map(|(_, bytes)| bytes / dtype.size_in_bytes());
    let count = saturating_product(stack.iter().chain([rows, columns]).copied());
    if stack != b_stack || depth != b_rows || !bias_fits || room != Some(count) {
        bail!("matmul: the product of {:?} and {b_dims:?} doesn't fit its other operands", a.dims())
    }
    Ok(())
}

/// The operands must have passed [`check`], and the output must not be empty.
fn run<T: Compute + WithDType>(a: &Matrices, b: &Matrices, start: Start<T>, output: &Matrices) -> Result<()> {
    let first = Product {
        a: matrix(a, 0),
        b: matrix(b, 0),
        output: output.matrix(0).start.cast(),
        output_stride: b.matrix(0).columns,
        start,
    };
    let (first, size) = (&first, first.rows() * first.columns());
    let product = |index| Product {
        a: matrix(a, index),
        b: matrix(b, index),
        output: first.output.wrapping_add(index * size),
        ..*first
    };
    #[cfg(feature = "cblas")]
    if let Some(calls) = (0..a.count()).map(|index| accelerate::Call::new(product(index))).collect::<Option<Vec<_>>>() {
        // SAFETY: as below.
        calls.into_iter().for_each(|call| unsafe { call.run() });
        return Ok(());
    }
    // SAFETY: the matrices are in bounds and fit each other, and the output is borrowed.
    unsafe { if a.count() == 1 { run_in_parts(*first) } else { run_stack(a.count(), &product) } }
}

/// # Safety
/// As for [`run_in_parts`], for each of the products, which have one shape.
unsafe fn run_stack<T: Compute + WithDType>(
    count: usize,
    product: &(impl Fn(usize) -> Product<T> + Sync),
) -> Result<()> {
    let instructions = InstructionSet::current()?;
    let first = product(0);
    let split = Split::of_stack(count, first.rows(), first.columns(), first.depth(), threads::count());
    if first.is_tiny() {
        // SAFETY: each output belongs to one task.
        let multiply = |tasks: threads::Tasks| tasks.for_each(|task| unsafe { product(task).run_plainly() });
        return threads::parallel_for("matmul", count, split.is_parallel, &multiply);
    }
    threads::parallel_for("matmul", count * split.tasks(), split.is_parallel, &|tasks| {
        let products = tasks.map(|task| {
            let part = split.part(task % split.tasks());
            product(task / split.tasks()).part(part.rows, part.columns, part.depths)
        });
        // SAFETY: each part of each output belongs to one task.
        unsafe { blocks::multiply(products, instructions) };
    })
}

/// # Safety
/// The matrices must be in bounds, and the output contiguous, not empty, and this thread's.
unsafe fn run_in_parts<T: Compute + WithDType>(whole: Product<T>) -> Result<()> {
    let instructions = InstructionSet::current()?;
    let size = whole.rows() * whole.columns();
    let split = Split::new(whole.rows(), whole.columns(), whole.depth(), threads::count());
    // The first segment goes to the output, and each later one to a matrix of its own.
    let mut later = zeroed::<T>((split.segments - 1) * size)?;
    let mut segments = vec![whole];
    segments.extend(later.chunks_mut(size).map(|sums| Product {
        output: sums.as_mut_ptr(),
        start: Start::Zero,
        ..whole
    }));

    threads::parallel_for("matmul", split.tasks(), split.is_parallel, &|tasks| {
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

/// They must hold `T`.
fn matrix<T>(matrices: &Matrices, index: usize) -> Matrix<T> {
    let Tile { start, rows, columns, row_stride, column_stride, .. } = matrices.matrix(index);
    Matrix { first: start.cast_const().cast(), rows, columns, row_stride, column_stride }
}
