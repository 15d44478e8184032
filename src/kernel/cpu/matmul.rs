//! Matrix products through `gemm`, on candle's thread pool.
//!
//! candle's own matmul zero-fills its output, reads `/proc/cpuinfo` on each call, and runs on a second pool
//! whose threads compete with the first for the cores.

use candle_core::{DType, Result, Storage, Tensor, WithDType, bail};

use super::memory::uninitialised;
use super::stage::Compute;
use super::threads;
use crate::kernel::storage::Fresh;

/// Below this many multiplications, one thread is faster.
const PARALLEL_FROM: usize = 1 << 18;

/// `a · b + bias`, for matrices of any layout and a contiguous bias, all f32 or all f64, on the CPU.
pub fn matmul(a: &Tensor, b: &Tensor, bias: Option<&Tensor>) -> Result<Fresh> {
    if a.dtype() == DType::F64 { product::<f64>(a, b, bias) } else { product::<f32>(a, b, bias) }
}

fn values<T: WithDType>(storage: &Storage) -> Result<&[T]> {
    match storage {
        Storage::Cpu(storage) => storage.as_slice(),
        _ => bail!("matmul: a tensor is not on the CPU"),
    }
}

/// A strided matrix, whose bounds have been checked.
struct Matrix<'a, T> {
    values: &'a [T],
    row_stride: usize,
    column_stride: usize,
}

impl<'a, T: WithDType> Matrix<'a, T> {
    fn new(tensor: &Tensor, storage: &'a Storage) -> Result<Self> {
        let ((rows, columns), strides) = (tensor.dims2()?, tensor.stride());
        let reach = if rows * columns == 0 { 0 } else { (rows - 1) * strides[0] + (columns - 1) * strides[1] + 1 };
        match values(storage)?.get(tensor.layout().start_offset()..).unwrap_or_default().get(..reach) {
            Some(values) => Ok(Self { values, row_stride: strides[0], column_stride: strides[1] }),
            None => bail!("matmul: a tensor's shape reaches past its stored elements"),
        }
    }
}

struct Output<T>(*mut T);

// SAFETY: each thread writes its own block.
unsafe impl<T> Sync for Output<T> {}

impl<T> Output<T> {
    fn at(&self, offset: usize) -> *mut T {
        self.0.wrapping_add(offset)
    }
}

fn product<T: Compute + WithDType>(a: &Tensor, b: &Tensor, bias: Option<&Tensor>) -> Result<Fresh> {
    let ((m, k), (depth, n)) = (a.dims2()?, b.dims2()?);
    if k != depth || m.checked_mul(n).is_none() {
        bail!("matmul: can't multiply {:?} by {:?}", a.shape(), b.shape())
    }
    let (a_storage, b_storage) = (a.storage_and_layout().0, b.storage_and_layout().0);
    let (a, b) = (Matrix::<T>::new(a, &a_storage)?, Matrix::<T>::new(b, &b_storage)?);
    let bias = bias.map(Tensor::to_vec1::<T>).transpose()?;
    // SAFETY: the blocks below cover it.
    let mut result = unsafe { uninitialised::<T>(m * n)? };
    let output = Output(result.as_mut_ptr());

    // Cut the longer side: each thread packs all of the other matrix again.
    let threads = if (m * n).saturating_mul(k) < PARALLEL_FROM { 1 } else { threads::count() };
    let piece = |length: usize| length.div_ceil(threads).next_multiple_of(16);
    let (height, width) = if m >= n { (piece(m), n) } else { (m, piece(n)) };
    let tasks = if m * n == 0 { 0 } else { m.div_ceil(height) * n.div_ceil(width) };
    threads::spread("matmul", tasks, true, &|tasks| {
        for task in tasks {
            let (row, column) = if m >= n { (task * height, 0) } else { (0, task * width) };
            let (rows, columns) = (height.min(m - row), width.min(n - column));
            let block = output.at(row * n + column);
            // SAFETY: the block lies within the output and is this task's alone, and `Matrix` checked the inputs.
            unsafe {
                if let Some(bias) = &bias {
                    let bias = &bias[column..column + columns];
                    (0..rows).for_each(|row| block.add(row * n).copy_from_nonoverlapping(bias.as_ptr(), columns));
                }
                gemm::gemm(
                    rows,
                    columns,
                    k,
                    block,
                    1,
                    n as isize,
                    bias.is_some(),
                    a.values.as_ptr().wrapping_add(row * a.row_stride),
                    a.column_stride as isize,
                    a.row_stride as isize,
                    b.values.as_ptr().wrapping_add(column * b.column_stride),
                    b.column_stride as isize,
                    b.row_stride as isize,
                    T::from(1.0),
                    T::from(1.0),
                    false,
                    false,
                    false,
                    gemm::Parallelism::None,
                );
            }
        }
    })?;
    Ok(Fresh { storage: Storage::Cpu(T::to_cpu_storage_owned(result)), shape: (m, n).into() })
}
