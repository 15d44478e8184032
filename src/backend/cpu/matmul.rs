//! Matrix products through `gemm`, on candle's thread pool.
//!
//! candle's own matmul zero-fills its output, reads `/proc/cpuinfo` on each call, and runs on a second pool
//! whose threads compete with the first for the cores.

use candle_core::{DType, Result, Storage, Tensor, WithDType, bail};

use super::stage::Compute;
use super::threads;
use crate::tensor::StorageMut;

/// Below this many multiplications, one thread is faster.
const PARALLEL_FROM: usize = 1 << 18;

// gemm chooses its order of summation by the shape that it is given. These keep that order the same however the
// output is cut, so that no result depends on the number of threads.
/// gemm never splits this many terms.
const DEPTH: usize = 512;
/// gemm has another kernel for an output of fewer elements.
const SMALLEST_BLOCK: usize = 257;
/// Cuts fall on whole vectors.
const ALIGNMENT: usize = 16;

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
    if a.dtype() == DType::F64 { product::<f64>(a, b, addend, output) } else { product::<f32>(a, b, addend, output) }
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

    fn address(&self, row: usize, column: usize) -> *const T {
        self.values.as_ptr().wrapping_add(row * self.row_stride + column * self.column_stride)
    }
}

struct Output<T>(*mut T);

// SAFETY: each thread writes its own block.
unsafe impl<T> Sync for Output<T> {}

impl<T> Output<T> {
    fn address(&self, offset: usize) -> *mut T {
        self.0.wrapping_add(offset)
    }
}

fn product<T: Compute + WithDType>(a: &Tensor, b: &Tensor, addend: Addend, output: &mut StorageMut) -> Result<()> {
    let (m, k) = a.dims2()?;
    let n = b.dim(1)?;
    let bias = match addend {
        Addend::Bias(bias) => Some(bias.to_vec1::<T>()?),
        _ => None,
    };
    let reads_output = matches!(addend, Addend::Output);
    let is_unwritten = matches!(output, StorageMut::UnwrittenCpu(_));
    let output = output.host_bytes().filter(|&(_, bytes)| Some(bytes / size_of::<T>()) == m.checked_mul(n));
    let fits = k == b.dim(0)? && bias.as_ref().is_none_or(|bias| bias.len() == n) && !(reads_output && is_unwritten);
    let Some((output, _)) = output.filter(|_| fits) else {
        bail!("matmul: the product of {:?} and {:?} doesn't fit its other operands", a.shape(), b.shape())
    };
    let output = Output(output.cast::<T>());
    let (a_storage, b_storage) = (a.storage_and_layout().0, b.storage_and_layout().0);
    let a = Matrix::<T>::new(a, &a_storage)?;
    let b = Matrix::<T>::new(b, &b_storage)?;

    // Cut the longer side: each thread packs all of the other matrix again.
    let threads = if (m * n).saturating_mul(k) < PARALLEL_FROM { 1 } else { threads::count() };
    let (long, short) = (m.max(n), m.min(n));
    let units = long / SMALLEST_BLOCK.div_ceil(short.max(1)).next_multiple_of(ALIGNMENT);
    let tasks = if short == 0 { 0 } else { units.clamp(1, threads) };
    let edge = |task: usize| if task == tasks { long } else { long / ALIGNMENT * task / tasks * ALIGNMENT };
    threads::spread("matmul", tasks, true, &|tasks| {
        for task in tasks {
            let (rows, columns) =
                if m >= n { (edge(task)..edge(task + 1), 0..n) } else { (0..m, edge(task)..edge(task + 1)) };
            let block = output.address(rows.start * n + columns.start);
            // SAFETY: the block lies within the output and is this task's alone, and `Matrix` checked the inputs.
            unsafe {
                if let Some(bias) = &bias {
                    let bias = &bias[columns.clone()];
                    (0..rows.len())
                        .for_each(|row| block.add(row * n).copy_from_nonoverlapping(bias.as_ptr(), bias.len()));
                }
                for start in (0..k.max(1)).step_by(DEPTH) {
                    let (one, adds) = (T::from(1.0), reads_output || bias.is_some() || start > 0);
                    #[rustfmt::skip]
                    gemm::gemm(
                        rows.len(), columns.len(), DEPTH.min(k - start),
                        block, 1, n as isize, adds,
                        a.address(rows.start, start), a.column_stride as isize, a.row_stride as isize,
                        b.address(start, columns.start), b.column_stride as isize, b.row_stride as isize,
                        one, one, false, false, false, gemm::Parallelism::None,
                    );
                }
            }
        }
    })
}
