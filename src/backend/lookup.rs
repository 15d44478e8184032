//! Rows of a matrix by their numbers, and the reverse. The numbers are a contiguous vector of u32, all in range.

use candle_core::{DType, Result, Tensor, WithDType, bail};

use super::basic::{dense, filled};
use crate::tensor::{Backend, Fresh, StorageMut, bytes, compute_dtype, count, elements, with_storages_mut};

pub fn select_rows(matrix: &Tensor, numbers: &Tensor) -> Result<Tensor> {
    let shape = (numbers.elem_count(), matrix.dim(1)?);
    if shape.0 == 0 || shape.1 == 0 {
        return Ok(Fresh::zeros(shape.into(), matrix.dtype(), matrix.device())?.into_tensor());
    }
    count(|tally| tally.launches += 1);
    dense(matrix, matrix.dtype())?.index_select(numbers, 0)
}

/// A matrix of `rows` rows, in f32 or f64. Each is the sum, in their order, of the `terms` that have its number.
pub fn sum_by_row(terms: &Tensor, numbers: &Tensor, rows: usize) -> Result<Tensor> {
    let dtype = compute_dtype(terms.dtype());
    let shape = (rows, terms.dim(1)?);
    if terms.elem_count() == 0 {
        return Ok(Fresh::zeros(shape.into(), dtype, terms.device())?.into_tensor());
    }
    count(|tally| {
        tally.launches += 1;
        tally.additions += numbers.elem_count();
    });
    let terms = dense(terms, dtype)?;
    let sums = filled(0.0, shape, dtype, terms.device())?;
    if Backend::of(terms.device()).is_gpu() {
        // candle's kernels give each column to one thread, so they need no atomic adds.
        return sums.index_add(numbers, &terms, 0);
    }
    // candle's would first copy the whole matrix.
    let add = if dtype == DType::F64 { add_rows::<f64> } else { add_rows::<f32> };
    add(&sums, &terms, &elements(numbers)?)?;
    Ok(sums)
}

fn add_rows<T: WithDType + bytemuck::Pod>(sums: &Tensor, terms: &Tensor, numbers: &[u32]) -> Result<()> {
    let width = sums.dim(1)?;
    bytes::with_bytes(terms, |terms| {
        with_storages_mut(&[sums], Vec::new(), &|storages| {
            let [StorageMut::Cpu(sums)] = storages else { bail!("embedding: a tensor is not on the CPU") };
            let sums: &mut [T] = bytemuck::cast_slice_mut(sums);
            for (&number, terms) in numbers.iter().zip(bytemuck::cast_slice::<_, T>(terms).chunks(width)) {
                let row = &mut sums[number as usize * width..][..width];
                row.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += term);
            }
            Ok(())
        })
    })
}
