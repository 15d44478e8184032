//! One element of each row, chosen by its index, and the reverse.
//!
//! The indices have the shape of the rows without `dim`. One that is out of range, or is `ignored`, chooses nothing.

use candle_core::{DType, Result, Shape, Tensor};

use super::basic::{concatenate, dense, filled};
use super::cpu::{Picker, Spacing};
use super::kernel::Kernel;
use super::launch::Launch;
use super::lookup::select_rows;
use crate::formula::{Map, Real, Row, RowMap, pass};
use crate::tensor::{Backend, Fresh, compute_dtype, convert};

pub struct Choice {
    pub indices: Tensor,
    pub dim: usize,
    pub ignored: i64,
}

impl Choice {
    /// The chosen elements of `x`, in f32 or f64, and zeros where none is.
    pub fn pick(&self, x: &Tensor) -> Result<Tensor> {
        const KERNEL: Kernel = Kernel::rows::<Pick, _, _>();
        let dtype = compute_dtype(x.dtype());
        if Backend::of(x.device()).is_gpu() || x.elem_count() == 0 {
            let indices = self.indices.unsqueeze(self.dim)?;
            let options = [self.ignored as f64];
            let launch = Launch::new("pick", &KERNEL, x).along(self.dim)?.options(&options);
            let [picked] = launch.read(x)?.read(&indices)?.row_results(dtype).run()?;
            return Ok(picked.with_shape(self.indices.shape()).into_tensor());
        }
        convert(&self.cpu_picker(x.dims())?.pick(&dense(x, x.dtype())?)?, dtype)
    }

    /// [`pick`](Self::pick), where every row is the same `vector` of f32 or f64.
    pub fn look_up(&self, vector: &Tensor) -> Result<Tensor> {
        const KERNEL: Kernel = Kernel::map::<IndexOrEnd, _, _, _>();
        let choices = vector.elem_count();
        if !Backend::of(vector.device()).is_gpu() {
            let picker = Picker::new(&self.indices, self.ignored, Spacing { choices, inner: 1, block: 0 })?;
            return picker.pick(&dense(vector, vector.dtype())?);
        }
        let padded = concatenate(&[vector, &filled(0.0, 1, vector.dtype(), vector.device())?], 0)?;
        let options = [self.ignored as f64, choices as f64];
        let launch = Launch::new("pick", &KERNEL, &self.indices).options(&options).read(&self.indices)?;
        let [numbers] = launch.write(DType::F32).run()?;
        let numbers = convert(&numbers.with_shape(self.indices.elem_count()).into_tensor(), DType::U32)?;
        let picked = select_rows(&padded.with_shape((choices + 1, 1)).into_tensor(), &numbers)?;
        Ok(picked.with_shape(self.indices.shape()).into_tensor())
    }

    /// Zeros of `shape`, but for each of `values` at its row's chosen place.
    pub fn place(&self, values: &Tensor, shape: &Shape, dtype: DType) -> Result<Tensor> {
        const KERNEL: Kernel = Kernel::rows::<Place, _, _>();
        let device = values.device();
        if Backend::of(device).is_gpu() || shape.elem_count() == 0 {
            let like = Fresh::placeholder(device)?.into_tensor().broadcast_as(shape)?;
            let values = values.unsqueeze(self.dim)?;
            let indices = self.indices.unsqueeze(self.dim)?;
            let options = [self.ignored as f64];
            let launch = Launch::new("place", &KERNEL, &like).along(self.dim)?.options(&options);
            let [placed] = launch.read(&values)?.read(&indices)?.write(dtype).run()?;
            return Ok(placed.into_tensor());
        }
        let placed = filled(0.0, shape, dtype, device)?;
        self.cpu_picker(shape.dims())?.place(&dense(values, dtype)?, &placed)?;
        Ok(placed)
    }

    /// A GPU has threads to spare, and reads whole rows instead.
    fn cpu_picker(&self, dims: &[usize]) -> Result<Picker> {
        let inner = dims[self.dim + 1..].iter().product();
        Picker::new(
            &self.indices,
            self.ignored,
            Spacing { choices: dims[self.dim], inner, block: dims[self.dim] * inner },
        )
    }
}

/// An index, or one past the last where it chooses nothing.
struct IndexOrEnd;

impl Map<1, 1, 2> for IndexOrEnd {
    const INTEGER_INPUTS: &[usize] = &[0];

    #[inline(always)]
    fn apply<R: Real>([index]: [R; 1], [ignored, choices]: [R; 2]) -> [R; 1] {
        [R::select(index.equals(ignored) | index.less(0.0), choices, index.min(choices))]
    }
}

#[inline(always)]
fn if_chosen<R: Real>([value, index, column]: [R; 3], ignored: R) -> R {
    R::select(column.equals(index) & !index.equals(ignored), value, 0.0)
}

struct Pick;

impl RowMap<3, 1> for Pick {
    const INTEGER_INPUTS: &[usize] = &[1];
    const HAS_COLUMN_INDEX: bool = true;

    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 3>, [ignored]: [R; 1]) {
        let picked = pass!(row.sums(|inputs| [if_chosen(inputs, ignored)]));
        row.finish(picked);
    }
}

struct Place;

impl RowMap<3, 1> for Place {
    const INTEGER_INPUTS: &[usize] = &[1];
    const HAS_COLUMN_INDEX: bool = true;

    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 3>, [ignored]: [R; 1]) {
        pass!(row.write(|inputs| ([if_chosen(inputs, ignored)], [])));
    }
}
