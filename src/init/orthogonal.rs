//! The Q of a QR factorisation, by Gram-Schmidt in blocks.

use candle_core::{Result, Tensor};

use crate::backend::matmul;
use crate::tensor::{elements, zeros_on_host};

/// Rows per block. Between blocks the work is matrix products.
const BLOCK: usize = 64;

/// Makes the rows of a wide f64 matrix orthonormal, or else its columns. R's diagonal is positive, so Q is unique.
pub fn orthonormalise(matrix: &Tensor) -> Result<Tensor> {
    let (rows, columns) = matrix.dims2()?;
    if rows < columns { orthonormalise_rows(matrix) } else { orthonormalise_rows(&matrix.t()?)?.t() }
}

fn orthonormalise_rows(matrix: &Tensor) -> Result<Tensor> {
    let (rows, length) = matrix.dims2()?;
    let result = zeros_on_host(&[rows, length], matrix.dtype())?;
    for start in (0..rows).step_by(BLOCK) {
        let done = result.narrow(0, 0, start)?;
        let mut block = matrix.narrow(0, start, BLOCK.min(rows - start))?;
        // A second round removes what rounding left of the first.
        for _ in 0..2 {
            let overlaps = matmul(&block, &done.t()?, None)?.into_tensor();
            let along_done: Vec<f64> = elements(&matmul(&overlaps, &done, None)?.into_tensor())?;
            let mut values: Vec<f64> = elements(&block)?;
            values.iter_mut().zip(along_done).for_each(|(value, along)| *value -= along);
            gram_schmidt(&mut values, length);
            block = Tensor::from_vec(values, block.shape(), block.device())?;
        }
        result.slice_set(&block, 0, start)?;
    }
    Ok(result)
}

fn gram_schmidt(mut rows: &mut [f64], length: usize) {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    while let Some(row) = rows.split_off_mut(..length) {
        let norm = dot(row, row).sqrt().max(f64::MIN_POSITIVE);
        row.iter_mut().for_each(|value| *value /= norm);
        for later in rows.chunks_exact_mut(length) {
            let overlap = dot(later, row);
            later.iter_mut().zip(&*row).for_each(|(value, unit)| *value -= overlap * unit);
        }
    }
}
