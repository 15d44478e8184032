//! Sums over dimensions, in an order that depends on the shape alone.

use candle_core::{DType, Result, Shape, Tensor};

use super::basic::{cast, reshaped};
use super::kernel::Kernel;
use super::launch::Launch;
use crate::formula::{Real, Row, RowMap, pass};
use crate::tensor::{Fresh, compute_dtype};

struct RowSum;

impl RowMap<1, 0> for RowSum {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 1>, _: [R; 0]) {
        let [sum] = pass!(row.sums(|x| x));
        row.finish([sum]);
    }
}

static ROW_SUM: Kernel = Kernel::rows::<RowSum, _, _>();

/// The sums along `dim`, as a vector in `dtype`.
pub fn sum_rows(x: &Tensor, dim: usize, dtype: DType) -> Result<Fresh> {
    let [sums] = Launch::new("sum", &ROW_SUM, x).along(dim)?.read(x)?.row_results(dtype).run()?;
    Ok(sums)
}

/// The sum of all elements, as a scalar in `dtype`.
pub fn sum_all(x: &Tensor, dtype: DType) -> Result<Fresh> {
    total("sum", &ROW_SUM, &[x], &[], dtype)
}

/// The sum, as a scalar in `dtype`, of the results that a row kernel gives for all elements, however they are cut into
/// rows. The other operands are broadcast to the first.
pub fn total(
    name: &'static str,
    kernel: &'static Kernel,
    operands: &[&Tensor],
    options: &[f64],
    dtype: DType,
) -> Result<Fresh> {
    let shape = operands[0].shape();
    let as_rows = |operand: &&Tensor| match operand.elem_count() {
        1 => operand.detach().reshape(1),
        _ => in_rows(&operand.detach().broadcast_as(shape)?),
    };
    let operands: Vec<Tensor> = operands.iter().map(as_rows).collect::<Result<_>>()?;
    let launch = Launch::new(name, kernel, &operands[0]).options(options).read_all(&operands)?;
    if operands[0].dims()[0] == 1 {
        let [sum] = launch.row_results(dtype).run()?;
        return Ok(sum.with_shape(()));
    }
    let [sums] = launch.row_results(compute_dtype(dtype)).run()?;
    Ok(sum_rows(&sums.into_tensor(), 0, dtype)?.with_shape(()))
}

/// The elements of an untracked `x` as a matrix whose rows threads can share out. Its shape depends on their number
/// alone.
pub(super) fn in_rows(x: &Tensor) -> Result<Tensor> {
    const SHORTEST: usize = 64;
    const LONGEST: usize = 4096;
    let count = x.elem_count();
    let length = (SHORTEST..=LONGEST.min(count)).rfind(|&length| count.is_multiple_of(length));
    reshaped(x, length.map_or((1, count), |length| (count / length, length)))
}

/// Adds up the groups of a [`Launch::column_sums`].
pub fn sum_partials(partials: Fresh, dtype: DType) -> Result<Fresh> {
    sum_rows(&partials.into_tensor(), 0, dtype)
}

struct ColumnSum;

impl RowMap<1, 0> for ColumnSum {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 1>, _: [R; 0]) {
        pass!(row.write(|x| ([], x)));
    }
}

/// The sums over all dimensions but the last, as a vector in `dtype`.
pub fn sum_columns(x: &Tensor, dtype: DType) -> Result<Fresh> {
    const KERNEL: Kernel = Kernel::rows::<ColumnSum, _, _>();
    let [partials] = Launch::new("sum", &KERNEL, x).read(x)?.column_sums().run()?;
    sum_partials(partials, dtype)
}

/// Undoes a broadcast from `shape`, which must fit: sums over each dimension that `shape` lacks or has as 1.
pub fn sum_to_shape(x: &Tensor, shape: &Shape, dtype: DType) -> Result<Fresh> {
    let mut wanted = vec![1; x.rank() - shape.rank()];
    wanted.extend(shape.dims());
    // A last dimension of size 1 is one column, whose sum threads share as they do any other's.
    let summable = x.rank() - usize::from(x.dims().last() == Some(&1));
    let leading = wanted[..summable].iter().take_while(|&&size| size == 1).count();

    let mut dims = x.dims().to_vec();
    // Only the last sum is rounded to `dtype`.
    let dtype_for = |dims: &[usize]| if dims == wanted { dtype } else { compute_dtype(dtype) };
    let mut sums = None;
    let rows: usize = dims[..leading].iter().product();
    if rows != 1 && leading < x.rank() {
        let columns: usize = dims[leading..].iter().product();
        dims[..leading].fill(1);
        let matrix = if leading == x.rank() - 1 { x.clone() } else { reshaped(x, (rows, columns))? };
        sums = Some(sum_columns(&matrix, dtype_for(&dims))?.with_shape(&dims[..]));
    }
    for dim in (0..x.rank()).rev() {
        if dims[dim] != wanted[dim] {
            dims[dim] = 1;
            let terms = sums.map_or_else(|| x.clone(), Fresh::into_tensor);
            sums = Some(sum_rows(&terms, dim, dtype_for(&dims))?.with_shape(&dims[..]));
        }
    }
    Ok(sums.map_or_else(|| cast(x, dtype), Ok)?.with_shape(shape))
}
