//! One element of each row, chosen by its index, and the reverse.
//!
//! The indices have the shape of the rows without `dim`. One that is out of range, or is `ignored`, chooses nothing.

use candle_core::{DType, Device, Result, Shape, Tensor, WithDType, bail};

use super::basic::{cast, filled};
use super::kernel::Kernel;
use super::launch::Launch;
use crate::formula::{Real, Row, RowMap, pass};
use crate::tensor::{Backend, Fresh, bytes, compute_dtype, count, elements};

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
        let offsets = self.offsets(x)?;
        let picked = match x.dtype() {
            DType::F64 => elements_at::<f64>(x, &offsets),
            DType::F16 => elements_at::<half::f16>(x, &offsets),
            DType::BF16 => elements_at::<half::bf16>(x, &offsets),
            _ => elements_at::<f32>(x, &offsets),
        };
        picked?.to_dtype(dtype)?.reshape(self.indices.shape())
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
        let offsets = self.offsets(&placed)?;
        let size = dtype.size_in_bytes();
        bytes::with_bytes(&cast(values, dtype)?.into_tensor(), |values| {
            bytes::with_bytes_mut(&placed, |room| {
                for (offset, value) in offsets.iter().zip(values.chunks(size)) {
                    if let Some(offset) = offset {
                        room[offset * size..][..size].copy_from_slice(value);
                    }
                }
                Ok(())
            })
        })?;
        Ok(placed)
    }

    /// Where the chosen elements lie in the storage of `x`. A GPU has threads to spare, and reads whole rows instead.
    fn offsets(&self, x: &Tensor) -> Result<Vec<Option<usize>>> {
        count(|tally| tally.launches += 1);
        let choices = 0..x.dim(self.dim)? as i64;
        let stride = x.stride()[self.dim];
        let offset = |(first, index): (usize, i64)| {
            (index != self.ignored && choices.contains(&index)).then(|| first + index as usize * stride)
        };
        let firsts = x.narrow(self.dim, 0, 1)?;
        Ok(firsts.strided_index().zip(elements::<i64>(&self.indices)?).map(offset).collect())
    }
}

fn elements_at<T: WithDType>(x: &Tensor, offsets: &[Option<usize>]) -> Result<Tensor> {
    let candle_core::Storage::Cpu(storage) = &*x.storage_and_layout().0 else {
        bail!("pick: a tensor is not on the CPU")
    };
    let stored = storage.as_slice::<T>()?;
    Tensor::from_iter(offsets.iter().map(|offset| offset.map_or(T::zero(), |offset| stored[offset])), &Device::Cpu)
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
