//! One element of each row, chosen by its index, and the reverse.
//!
//! The indices have the shape of the rows without `dim`. One that is out of range, or is `ignored`, chooses nothing.

use bytemuck::Pod;
use candle_core::{DType, Device, Result, Shape, Tensor, WithDType};

use super::basic::{dense, filled};
use super::kernel::Kernel;
use super::launch::Launch;
use crate::formula::{Real, Row, RowMap, pass};
use crate::tensor::{Backend, Fresh, bytes, compute_dtype, count};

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
        // A vector that is the same for every row need not be copied.
        let is_one_row = x.stride().iter().enumerate().all(|(dim, &stride)| dim == self.dim || stride == 0);
        let (x, spacing) = match self.spacing(x.dims()) {
            _ if is_one_row => (first_row(x, self.dim)?, Spacing { choices: x.dim(self.dim)?, run: 1, block: 0 }),
            spacing => (x.clone(), spacing),
        };
        let x = dense(&x, x.dtype())?;
        let picked = match x.dtype() {
            DType::F64 => self.elements_at::<f64>(&x, spacing),
            DType::F16 => self.elements_at::<half::f16>(&x, spacing),
            DType::BF16 => self.elements_at::<half::bf16>(&x, spacing),
            _ => self.elements_at::<f32>(&x, spacing),
        };
        picked?.to_dtype(dtype)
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
            for (outer, indices) in bytemuck::cast_slice::<_, i64>(indices).chunks(run).enumerate() {
                for (inner, &index) in indices.iter().enumerate() {
                    if index != self.ignored && (0..choices as i64).contains(&index) {
                        visit(outer * run + inner, outer * block + index as usize * run + inner);
                    }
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

fn first_row(x: &Tensor, dim: usize) -> Result<Tensor> {
    (0..x.rank()).filter(|&other| other != dim).try_fold(x.clone(), |x, other| x.narrow(other, 0, 1))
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
