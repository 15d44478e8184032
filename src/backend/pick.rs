//! One element of each row, chosen by its index, and the reverse.
//!
//! The indices have the shape of the rows without `dim`. One that is out of range, or is `ignored`, chooses nothing.

use bytemuck::Pod;
use candle_core::{DType, Device, Result, Shape, Tensor, WithDType};

use super::basic::{concatenate, dense, filled};
use super::kernel::Kernel;
use super::launch::Launch;
use super::lookup::select_rows;
use crate::formula::{Map, Real, Row, RowMap, pass};
use crate::tensor::{Backend, Fresh, bytes, compute_dtype, convert, count};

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
        self.pick_on_cpu(&dense(x, x.dtype())?, self.spacing(x.dims()))?.to_dtype(dtype)
    }

    /// [`pick`](Self::pick), where every row is the same `vector` of f32 or f64.
    pub fn look_up(&self, vector: &Tensor) -> Result<Tensor> {
        const KERNEL: Kernel = Kernel::map::<IndexOrEnd, _, _, _>();
        let choices = vector.elem_count();
        if !Backend::of(vector.device()).is_gpu() {
            return self.pick_on_cpu(&dense(vector, vector.dtype())?, Spacing { choices, run: 1, block: 0 });
        }
        let padded = concatenate(&[vector, &filled(0.0, 1, vector.dtype(), vector.device())?], 0)?;
        let options = [self.ignored as f64, choices as f64];
        let launch = Launch::new("pick", &KERNEL, &self.indices).options(&options).read(&self.indices)?;
        let [numbers] = launch.write(DType::F32).run()?;
        let numbers = convert(&numbers.with_shape(self.indices.elem_count()).into_tensor(), DType::U32)?;
        let picked = select_rows(&padded.with_shape((choices + 1, 1)).into_tensor(), &numbers)?;
        Ok(picked.with_shape(self.indices.shape()).into_tensor())
    }

    fn pick_on_cpu(&self, x: &Tensor, spacing: Spacing) -> Result<Tensor> {
        match x.dtype() {
            DType::F64 => self.elements_at::<f64>(x, spacing),
            DType::F16 => self.elements_at::<half::f16>(x, spacing),
            DType::BF16 => self.elements_at::<half::bf16>(x, spacing),
            _ => self.elements_at::<f32>(x, spacing),
        }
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
        let values = dense(values, dtype)?;
        match dtype.size_in_bytes() {
            2 => self.set_elements::<u16>(&placed, &values)?,
            4 => self.set_elements::<u32>(&placed, &values)?,
            _ => self.set_elements::<u64>(&placed, &values)?,
        }
        Ok(placed)
    }

    fn spacing(&self, dims: &[usize]) -> Spacing {
        let run = dims[self.dim + 1..].iter().product();
        Spacing { choices: dims[self.dim], run, block: dims[self.dim] * run }
    }

    /// Calls `visit` with the number of each row that has a chosen element, and where that lies. A GPU has threads to
    /// spare, and reads whole rows instead.
    fn each_chosen(&self, Spacing { choices, run, block }: Spacing, mut visit: impl FnMut(usize, usize)) -> Result<()> {
        count(|tally| tally.launches += 1);
        let indices = self.indices.to_dtype(DType::I64)?.contiguous()?;
        bytes::with_bytes(&indices, |indices| {
            let mut start = 0;
            let mut in_run = 0;
            for (row, &index) in bytemuck::cast_slice::<_, i64>(indices).iter().enumerate() {
                if index != self.ignored && (0..choices as i64).contains(&index) {
                    visit(row, start + index as usize * run + in_run);
                }
                in_run += 1;
                if in_run == run {
                    start += block;
                    in_run = 0;
                }
            }
            Ok(())
        })
    }

    fn elements_at<T: WithDType + Pod>(&self, x: &Tensor, spacing: Spacing) -> Result<Tensor> {
        let mut picked = vec![T::zero(); self.indices.elem_count()];
        bytes::with_bytes(x, |stored| {
            let stored: &[T] = bytemuck::cast_slice(stored);
            self.each_chosen(spacing, |row, offset| picked[row] = stored[offset])
        })?;
        Tensor::from_vec(picked, self.indices.shape(), &Device::Cpu)
    }

    fn set_elements<T: Pod>(&self, target: &Tensor, values: &Tensor) -> Result<()> {
        bytes::with_bytes(values, |values| {
            let values: &[T] = bytemuck::cast_slice(values);
            bytes::with_bytes_mut(target, |room| {
                let room: &mut [T] = bytemuck::cast_slice_mut(room);
                self.each_chosen(self.spacing(target.dims()), |row, offset| room[offset] = values[row])
            })
        })
    }
}

/// How rows lie in contiguous storage: in blocks, each of which has a run of them side by side.
#[derive(Clone, Copy)]
struct Spacing {
    choices: usize,
    run: usize,
    /// The elements from one block to the next.
    block: usize,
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
    const NUMBERS_COLUMNS: bool = true;

    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 3>, [ignored]: [R; 1]) {
        let picked = pass!(row.sums(|inputs| [if_chosen(inputs, ignored)]));
        row.finish(picked);
    }
}

struct Place;

impl RowMap<3, 1> for Place {
    const INTEGER_INPUTS: &[usize] = &[1];
    const NUMBERS_COLUMNS: bool = true;

    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 3>, [ignored]: [R; 1]) {
        pass!(row.write(|inputs| ([if_chosen(inputs, ignored)], [])));
    }
}
