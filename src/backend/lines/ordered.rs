//! Reversals, and the running sums and sorts of floats.

use candle_core::{DType, Layout, Result, Shape, Tensor, bail};

use super::job::{MERGED_RUNS, SortPass, Walk};
use super::launch::{Lines, operand, with_dense_rows};
use crate::backend::geometry::Slot;
use crate::tensor::{Backend, Fresh, Unwritten, check_float, with_size};

/// A GPU counts positions in 32 bits, with room for a last run to overshoot.
const LONGEST_SORT: usize = 1 << 31;

/// The running sums along `dim`, from its start or from its end.
pub fn running_sums(name: &'static str, x: &Tensor, dim: usize, is_reversed: bool) -> Result<Fresh> {
    check_float(name, x.dtype())?;
    one_for_each(name, Walk::Scan { is_reversed }, x, dim)
}

/// `x` in reverse order along `dim`.
pub fn reversed(name: &'static str, x: &Tensor, dim: usize) -> Result<Fresh> {
    one_for_each(name, Walk::Reverse, &with_dense_rows(x)?, dim)
}

/// A contiguous copy of integers in any layout. candle's GPUs can't copy all strided ones.
pub fn copy_integers(x: &Tensor) -> Result<Tensor> {
    // Reversing lines of one element changes nothing.
    let copy = one_for_each("copy", Walk::Reverse, &x.detach().unsqueeze(0)?, 0)?;
    Ok(copy.with_shape(x.shape()).into_tensor())
}

/// Integers of any layout as a contiguous vector.
pub fn flat_indices(indices: &Tensor) -> Result<Tensor> {
    if indices.is_contiguous() { indices.detach().flatten_all() } else { copy_integers(indices)?.flatten_all() }
}

fn one_for_each(name: &'static str, walk: Walk, x: &Tensor, dim: usize) -> Result<Fresh> {
    let dtype = x.dtype();
    if x.dims().contains(&0) {
        return Fresh::zeros(x.shape().clone(), dtype, x.device());
    }
    let mut results = Unwritten::new(x.shape().clone(), dtype, x.device())?;
    let operands = vec![
        operand(Slot::Read(0), dtype, x.layout()),
        operand(Slot::Written(0), dtype, &Layout::contiguous(x.shape())),
    ];
    Lines { name, dims: x.dims(), dim }.run(walk, operands, &[x], &mut [results.storage_mut()])?;
    // SAFETY: the kernel writes a result for each element.
    Ok(unsafe { results.assume_written() })
}

/// The positions along `dim`, in u32, of the first `count` elements in sorted order. There must be that many.
pub fn sorted_order(
    name: &'static str,
    keys: &Tensor,
    dim: usize,
    count: usize,
    is_descending: bool,
) -> Result<Tensor> {
    check_float(name, keys.dtype())?;
    let length = keys.dim(dim)?;
    if length > LONGEST_SORT || count > length {
        bail!("{name}: the first {count} of {length} elements can't be sorted; the limit is {LONGEST_SORT}")
    }
    if count == 0 || keys.dims().contains(&0) {
        return Ok(Fresh::zeros(with_size(keys.dims(), dim, count).into(), DType::U32, keys.device())?.into_tensor());
    }
    let growth = if Backend::of(keys.device()).is_gpu() { MERGED_RUNS } else { length };
    let mut order = None;
    let mut sorted_run = 1;
    loop {
        let run = length.min(sorted_run * growth);
        let pass = SortPass { is_descending, run, sorted_run, kept: if run == length { count } else { length } };
        let sorted = sort_runs(Lines { name, dims: keys.dims(), dim }, pass, keys, order.as_ref())?;
        if run == length {
            return Ok(sorted);
        }
        order = Some(sorted);
        sorted_run = run;
    }
}

fn sort_runs(lines: Lines, pass: SortPass, keys: &Tensor, earlier: Option<&Tensor>) -> Result<Tensor> {
    let shape = Shape::from(with_size(lines.dims, lines.dim, pass.kept));
    let read = Vec::from_iter([keys].into_iter().chain(earlier));
    let inputs =
        read.iter().enumerate().map(|(index, input)| operand(Slot::Read(index), input.dtype(), input.layout()));
    let operands = inputs.chain([operand(Slot::Written(0), DType::U32, &Layout::contiguous(&shape))]).collect();
    let mut order = Unwritten::new(shape, DType::U32, keys.device())?;
    lines.run(Walk::Sort(pass), operands, &read, &mut [order.storage_mut()])?;
    // SAFETY: the ranks of a line are a permutation, so the kernel writes each that is kept.
    Ok(unsafe { order.assume_written() }.into_tensor())
}
