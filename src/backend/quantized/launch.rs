//! From codes to values and back.

use std::ops::Range;

use candle_core::{DType, Result, Shape, Storage, Tensor, bail};

use super::format::{Encoding, Format};
use super::job::{QuantizedJob, Work};
use super::weight::QuantizedWeight;
use crate::backend::basic::dense;
use crate::backend::cpu::{self, Grid};
use crate::backend::dispatch::dispatch;
use crate::backend::finite::first_not_finite;
#[cfg(feature = "gpu")]
use crate::backend::gpu::plan::{Dialect, Plan, Variant};
use crate::backend::job::Buffer;
use crate::backend::runnable::Runnable;
use crate::random::Generator;
use crate::tensor::{Fresh, StorageMut, Unwritten, check_float, check_same_device, download, read_storages, upload};

impl QuantizedWeight {
    /// The whole matrix, in its [`dtype`](Self::dtype).
    pub fn dequantize(&self) -> Result<Tensor> {
        Ok(self.unpack(0..self.dims()[0], self.dtype())?.into_tensor())
    }

    /// The codes for `values`, which are this matrix after an update, with the same [affine](Format::Affine) settings.
    ///
    /// Most of a fine-tune's updates are far under a code's step, so rounding to the nearest would give the old codes
    /// back. Here each group keeps its scale and bias, and rounds up or down at random, which keeps the updates on
    /// average. Only a group that has outgrown its range is quantised anew.
    pub fn requantize(&self, values: &Tensor, generator: &mut Generator) -> Result<Self> {
        if !matches!(self.format(), Format::Affine { .. }) {
            bail!("requantize: only MLX's format can be written, and not {}", self.format())
        }
        if values.dims() != self.dims() {
            bail!("requantize: values of shape {:?} don't fit a matrix of shape {:?}", values.dims(), self.dims())
        }
        generator.rewind_on_error(|generator| {
            let grid = Grid { scales: &self.parts[1], biases: &self.parts[2], seed: generator.next_seed() };
            let codes = Self::pack(values, self.encoding, Some(grid))?;
            codes.with_dtype(self.dtype()).map_parts(|part| upload(part, self.device()))
        })
    }

    /// `values` in MLX's affine format, on the CPU. The scales and the biases have the values' dtype, or f32 for f64.
    pub(crate) fn affine(values: &Tensor, bits: usize, group_size: usize) -> Result<Self> {
        Self::pack(values, Encoding::affine(bits, group_size, values.dims2()?.into()), None)
    }

    fn pack(values: &Tensor, encoding: Encoding, earlier: Option<Grid>) -> Result<Self> {
        check_float("quantize", values.dtype())?;
        encoding.format.check(encoding.dims[1])?;
        let values = download(&values.detach())?;
        let parts = cpu::pack(&values, encoding, earlier)?;
        if first_not_finite(&[&values, &parts[1], &parts[2]])?.is_some() {
            bail!("it has values that are not finite, or too large for its scales")
        }
        Self::from_parts(encoding, parts.into(), values.dtype())
    }

    pub(super) fn unpack(&self, rows: Range<usize>, dtype: DType) -> Result<Fresh> {
        assert!(rows.end <= self.dims()[0]);
        let job =
            QuantizedJob { first_row: rows.start, rows: rows.len(), ..self.job("dequantize", Work::Unpack, dtype) };
        self.run(job, &[], (rows.len(), self.dims()[1]).into())
    }

    /// A row for each of the `ids`, which are contiguous integers. One that is out of range gives zeros.
    pub(crate) fn rows_at(&self, ids: &Tensor) -> Result<Fresh> {
        assert!(ids.is_contiguous() && ids.dtype().is_int());
        let job = QuantizedJob { rows: ids.elem_count(), ..self.job("embedding", Work::Lookup, self.dtype()) };
        self.run(job, &[ids], (ids.elem_count(), self.dims()[1]).into())
    }

    /// `row · selfᵀ + bias`, for operands that fit.
    pub(super) fn dot(&self, row: &Tensor, bias: Option<&Tensor>, dtype: DType) -> Result<Fresh> {
        let row = dense(row, row.dtype())?;
        let bias = bias.map(|bias| dense(bias, bias.dtype())).transpose()?;
        let operands = Vec::from_iter([&row].into_iter().chain(&bias));
        self.run(self.job("linear", Work::Dot, dtype), &operands, (1, self.dims()[0]).into())
    }

    pub(super) fn kernel_parts(&self) -> &[Tensor] {
        let unread = usize::from(matches!(self.format(), Format::NF4 { .. }));
        &self.parts[..self.parts.len() - unread]
    }

    /// One for all the rows, with no operands yet.
    fn job(&self, name: &'static str, work: Work, written: DType) -> QuantizedJob {
        let parts = self.kernel_parts().iter().map(Buffer::of).collect();
        let rows = self.dims()[0];
        QuantizedJob { name, encoding: self.encoding, work, first_row: 0, rows, parts, operands: Vec::new(), written }
    }

    fn run(&self, mut job: QuantizedJob, operands: &[&Tensor], shape: Shape) -> Result<Fresh> {
        for &operand in operands {
            check_same_device(job.name, ("input", operand), ("layer", self.codes()))?;
            job.operands.push(Buffer::of(operand));
        }
        if job.rows == 0 {
            return Fresh::zeros(shape, job.written, self.device());
        }
        let mut output = Unwritten::new(shape, job.written, self.device())?;
        let guards = read_storages(&Vec::from_iter(self.kernel_parts().iter().chain(operands.iter().copied())));
        let storages = Vec::from_iter(guards.iter().map(|guard| &**guard));
        dispatch(&job, self.device(), &storages, &mut [output.storage_mut()])?;
        // SAFETY: the kernel writes all of each of the job's rows.
        Ok(unsafe { output.assume_written() })
    }
}

impl Runnable for QuantizedJob {
    fn name(&self) -> &'static str {
        self.name
    }

    fn run_on_cpu(&self, read: &[&Storage], written: &mut [StorageMut]) -> Result<()> {
        cpu::run_quantized(self, read, &mut written[0])
    }

    #[cfg(feature = "gpu")]
    fn plan(&self, dialect: Dialect) -> Result<Plan> {
        Plan::of_quantized(self, dialect)
    }

    #[cfg(feature = "gpu")]
    fn source(&self, variant: &Variant) -> Result<String> {
        Ok(crate::backend::gpu::source::print_quantized(self, variant))
    }
}
