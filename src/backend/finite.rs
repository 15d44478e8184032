//! Finds the first of some tensors that holds NaN or infinity.

use candle_core::{DType, Device, Result, Tensor};

use super::basic::{dense, filled};
use super::cpu;
use super::kernel::Kernel;
use super::launch::Launch;
use super::sums::in_rows;
use crate::formula::{Real, Row, RowMap, pass};
use crate::tensor::{Backend, elements, transfer};

/// The index of the first tensor that holds NaN or infinity. If they are on a GPU, the host waits once.
pub fn first_not_finite(tensors: &[&Tensor]) -> Result<Option<usize>> {
    if let Some(on_gpu) = tensors.iter().find(|tensor| Backend::of(tensor.device()).is_gpu()) {
        let number = first_not_finite_on_device(tensors, on_gpu.device())?;
        return Ok((elements::<f64>(&number)?[0] as usize).checked_sub(1));
    }
    let runs: Vec<Tensor> = tensors.iter().map(|tensor| dense(tensor, tensor.dtype())).collect::<Result<_>>()?;
    cpu::first_not_finite(&runs)
}

/// The same index counted from 1, or zero if there is none, as a scalar on `device`.
pub fn first_not_finite_on_device(tensors: &[&Tensor], device: &Device) -> Result<Tensor> {
    let zero = filled(0.0, (), DType::F32, device)?;
    let mut first = zero.clone();
    for (index, tensor) in tensors.iter().enumerate() {
        let mut rows = in_rows(&tensor.detach())?;
        if rows.dim(0)? > 1 {
            // A row that is not finite leaves an infinity, for the next launch to find.
            rows = marks(&rows, &zero, f64::INFINITY)?;
        }
        if rows.elem_count() > 0 {
            first = marks(&rows, &first, index as f64 + 1.0)?.reshape(())?;
        }
    }
    transfer(&first, device)
}

fn marks(rows: &Tensor, earlier: &Tensor, mark: f64) -> Result<Tensor> {
    const KERNEL: Kernel = Kernel::rows::<Mark, _, _>();
    let earlier = transfer(earlier, rows.device())?;
    let options = [mark];
    let launch = Launch::new("is_finite", &KERNEL, rows).options(&options).read(rows)?.read(&earlier)?;
    let [marks] = launch.row_results(DType::F32).run()?;
    Ok(marks.into_tensor())
}

/// An earlier mark if there is one, and otherwise this mark if the row is not finite, or zero.
struct Mark;

impl RowMap<2, 1> for Mark {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 2>, [mark]: [R; 1]) {
        let found = pass!(
            row.max(|[x, earlier]| { R::select(earlier.greater(0.0) | x.abs().less(f64::INFINITY), earlier, mark) })
        );
        row.finish([found]);
    }
}
