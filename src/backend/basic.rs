//! Small kernels that several ops share.

use candle_core::{DType, Result, Tensor};

use super::kernel::Kernel;
use super::launch::Launch;
use crate::formula::{Map, Real, Row, RowMap, pass};
use crate::tensor::Fresh;

struct Same;

impl Map<1, 1, 0> for Same {
    #[inline(always)]
    fn apply<R: Real>(x: [R; 1], _: [R; 0]) -> [R; 1] {
        x
    }
}

pub(super) static CAST: Kernel = Kernel::map::<Same, _, _, _>();

/// A contiguous copy in `dtype`.
pub fn cast(x: &Tensor, dtype: DType) -> Result<Fresh> {
    let [copy] = Launch::new("cast", &CAST, x).read(x)?.write(dtype).run()?;
    Ok(copy)
}

struct Plus;

impl Map<2, 1, 0> for Plus {
    #[inline(always)]
    fn apply<R: Real>([a, b]: [R; 2], _: [R; 0]) -> [R; 1] {
        [a + b]
    }
}

/// `a + b` in `dtype`, with `b` broadcast.
pub fn add(a: &Tensor, b: &Tensor, dtype: DType) -> Result<Fresh> {
    const KERNEL: Kernel = Kernel::map::<Plus, _, _, _>();
    let [sum] = Launch::new("add", &KERNEL, a).read(a)?.read(b)?.write(dtype).run()?;
    Ok(sum)
}

struct RowSum;

impl RowMap<1, 0> for RowSum {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 1>, _: [R; 0]) {
        let [sum] = pass!(row.sums(|x| x));
        row.finish(sum);
    }
}

/// The sums along `dim`, as a vector in `dtype`.
pub fn sum_rows(x: &Tensor, dim: usize, dtype: DType) -> Result<Fresh> {
    const KERNEL: Kernel = Kernel::rows::<RowSum, _, _>();
    let [sums] = Launch::new("sum", &KERNEL, x).along(dim).read(x)?.row_results(dtype).run()?;
    Ok(sums)
}

/// Adds up the groups of a [`Launch::column_sums`], into the shape and dtype of `like`.
pub fn sum_partials(partials: Fresh, like: &Tensor) -> Result<Tensor> {
    Ok(sum_rows(&partials.into_tensor(), 0, like.dtype())?.with_shape(like.shape()).into_tensor())
}

struct ColumnSum;

impl RowMap<1, 0> for ColumnSum {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 1>, _: [R; 0]) {
        pass!(row.write(|x| ([], x)));
    }
}

/// The sums over all dimensions but the last, as a vector in `dtype`.
pub fn sum_columns(x: &Tensor, dtype: DType) -> Result<Tensor> {
    const KERNEL: Kernel = Kernel::rows::<ColumnSum, _, _>();
    let [partials] = Launch::new("sum", &KERNEL, x).read(x)?.column_sums().run()?;
    Ok(sum_rows(&partials.into_tensor(), 0, dtype)?.into_tensor())
}
