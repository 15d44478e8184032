//! Rows of a matrix by their indices, and the reverse. The indices are a contiguous vector of u32, all in range.

use candle_core::{DType, Result, Shape, Tensor, WithDType, bail};

use super::basic::{cast, dense, filled};
use super::kernel::Kernel;
use super::launch::Launch;
use crate::formula::{Map, Real};
use crate::tensor::{
    Backend, Fresh, StorageMut, Unwritten, bytes, compute_dtype, convert, count, elements, with_storages_mut,
};

struct AsFloat;

impl Map<1, 1, 0> for AsFloat {
    const INTEGER_INPUTS: &[usize] = &[0];

    #[inline(always)]
    fn apply<R: Real>(index: [R; 1], _: [R; 0]) -> [R; 1] {
        index
    }
}

/// Integers of any layout as a vector, for kernels that see them as f32. candle's GPUs can't copy all strided ones.
pub fn flat_indices(indices: &Tensor) -> Result<Tensor> {
    const KERNEL: Kernel = Kernel::map::<AsFloat, _, _, _>();
    if indices.is_contiguous() || !Backend::of(indices.device()).is_gpu() {
        return indices.detach().flatten_all();
    }
    let [floats] = Launch::new("flatten", &KERNEL, indices).read(indices)?.write(DType::F32).run()?;
    convert(&floats.with_shape(indices.elem_count()).into_tensor(), DType::I64)
}

pub fn select_rows(matrix: &Tensor, indices: &Tensor) -> Result<Fresh> {
    let width = matrix.dim(1)?;
    let shape = Shape::from((indices.elem_count(), width));
    if shape.elem_count() == 0 {
        return Fresh::zeros(shape, matrix.dtype(), matrix.device());
    }
    count(|counts| counts.launches += 1);
    let matrix = dense(matrix, matrix.dtype())?;
    if Backend::of(matrix.device()).is_gpu() {
        // candle's kernels index in 32 bits.
        if matrix.elem_count().max(shape.elem_count()) > u32::MAX as usize {
            bail!("embedding: on a GPU, the weight and the result may each have at most {} elements", u32::MAX)
        }
        return cast(&matrix.index_select(indices, 0)?, matrix.dtype());
    }
    let mut selected = Unwritten::new(shape, matrix.dtype(), matrix.device())?;
    let StorageMut::UnwrittenCpu(room) = selected.storage_mut() else { bail!("embedding: a tensor is not on the CPU") };
    let row_bytes = width * matrix.dtype().size_in_bytes();
    let indices = elements::<u32>(indices)?;
    bytes::with_bytes(&matrix, |rows| {
        for (room, index) in room.chunks_mut(row_bytes).zip(indices) {
            room.write_copy_of_slice(&rows[index as usize * row_bytes..][..row_bytes]);
        }
        Ok(())
    })?;
    // SAFETY: there is an index for each row.
    Ok(unsafe { selected.assume_written() })
}

/// A matrix of `rows` rows, in f32 or f64. Each is the sum, in their order, of the `terms` that have its index.
pub fn sum_by_row(terms: &Tensor, indices: &Tensor, rows: usize) -> Result<Tensor> {
    let dtype = compute_dtype(terms.dtype());
    let shape = (rows, terms.dim(1)?);
    if terms.elem_count() == 0 {
        return Ok(Fresh::zeros(shape.into(), dtype, terms.device())?.into_tensor());
    }
    count(|counts| counts.launches += 1);
    let terms = dense(terms, dtype)?;
    let sums = filled(0.0, shape, dtype, terms.device())?;
    if Backend::of(terms.device()).is_gpu() {
        // candle's kernels give each column to one thread, so they need no atomic adds.
        return sums.index_add(indices, &terms, 0);
    }
    // candle's would first copy the whole matrix.
    let add = if dtype == DType::F64 { add_rows::<f64> } else { add_rows::<f32> };
    add(&sums, &terms, &elements(indices)?)?;
    Ok(sums)
}

fn add_rows<T: WithDType + bytemuck::Pod>(sums: &Tensor, terms: &Tensor, indices: &[u32]) -> Result<()> {
    let width = sums.dim(1)?;
    bytes::with_bytes(terms, |terms| {
        with_storages_mut(&[sums], Vec::new(), &|storages| {
            let [StorageMut::Cpu(sums)] = storages else { bail!("embedding: a tensor is not on the CPU") };
            let sums: &mut [T] = bytemuck::cast_slice_mut(sums);
            for (&index, terms) in indices.iter().zip(bytemuck::cast_slice::<_, T>(terms).chunks(width)) {
                let row = &mut sums[index as usize * width..][..width];
                row.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += term);
            }
            Ok(())
        })
    })
}
