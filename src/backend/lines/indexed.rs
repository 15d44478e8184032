//! Reads and writes at the places that ids name. An id that is out of range reads 0 and writes nothing.

use candle_core::{DType, Layout, Result, Shape, Tensor, bail};

use super::job::{Access, Table, Walk};
use super::launch::{Lines, operand, with_dense_rows};
use crate::backend::basic::{add, cast, dense, fresh_filled};
use crate::backend::geometry::{Operand, Slot};
use crate::tensor::{Fresh, StorageMut, Unwritten, compute_dtype, is_half};

/// Places in a table, as `torch.gather` names them: each id stands for the coordinate along `dim`, and its own place
/// gives the others. The ids are integers in any layout, so broadcast ones name whole slices.
#[derive(Clone)]
pub struct Places {
    pub name: &'static str,
    pub ids: Tensor,
    pub dim: usize,
    /// An id that counts as out of range.
    pub ignored: Option<usize>,
}

impl Places {
    /// The elements of `table` there, in the shape of the ids. They may be integers.
    pub fn read(&self, table: &Tensor) -> Result<Fresh> {
        let (dtype, shape) = (table.dtype(), self.ids.shape());
        self.check(table.dims())?;
        if shape.dims().contains(&0) || table.elem_count() == 0 {
            return Fresh::zeros(shape.clone(), dtype, table.device());
        }
        let reads_much = shape.elem_count() >= table.elem_count() / 4;
        let table = if reads_much { &with_dense_rows(table)? } else { table };
        let mut values = Unwritten::new(shape.clone(), dtype, table.device())?;
        let operands = [
            operand(Slot::Written(0), dtype, &Layout::contiguous(shape)),
            operand(Slot::Read(1), dtype, table.layout()),
        ];
        self.run(Access::Read, operands, table.dims(), &[table], &mut [values.storage_mut()])?;
        // SAFETY: the kernel writes a value for each id.
        Ok(unsafe { values.assume_written() })
    }

    /// `base`, or zeros of `shape`, with each of `values` added at its place. They are added in their order, in f32 or
    /// f64, and rounded to `dtype`.
    pub fn sum(&self, base: Option<&Tensor>, shape: &Shape, values: &Tensor, dtype: DType) -> Result<Fresh> {
        /// So that a block of ones adds up exactly in f32.
        const LONGEST_BLOCK: usize = 1 << 24;
        const SHORTEST_BLOCK: usize = 1 << 16;
        let wide = compute_dtype(values.dtype());
        let values = if is_half(values.dtype()) { &dense(values, wide)? } else { values };
        let mut sums = copy_or_zeros(base, shape, values)?;
        if self.ids.dims().contains(&0) {
            return cast(&sums.into_tensor(), dtype);
        }

        // Each block after the first is summed apart, which keeps the rounding error of a long sum small.
        let positions = self.ids.dim(self.dim)?;
        let block = shape.dim(self.dim)?.clamp(SHORTEST_BLOCK, LONGEST_BLOCK);
        for first in (0..positions).step_by(block) {
            let part = |tensor: &Tensor| tensor.narrow(self.dim, first, block.min(positions - first));
            let places = Self { ids: part(&self.ids)?, ..*self };
            if first == 0 {
                places.write(Access::Add, &mut sums, &part(values)?)?;
            } else {
                let mut later = copy_or_zeros(None, shape, values)?;
                places.write(Access::Add, &mut later, &part(values)?)?;
                sums = add(&sums.into_tensor(), &later.into_tensor(), wide)?;
            }
        }
        if dtype == wide { Ok(sums) } else { cast(&sums.into_tensor(), dtype) }
    }

    /// `base`, or zeros of `shape`, with each of `values` at its place. Where ids repeat, the last stays.
    pub fn replace(&self, base: Option<&Tensor>, shape: &Shape, values: &Tensor) -> Result<Fresh> {
        let mut table = copy_or_zeros(base, shape, values)?;
        self.write(Access::Replace, &mut table, values)?;
        Ok(table)
    }

    /// The transpose of [`replace`](Self::replace): `table` with zeros at the places, and what was there. Where ids
    /// repeat, the last gets it.
    pub fn take(&self, table: &Tensor) -> Result<[Fresh; 2]> {
        let (dtype, shape) = (table.dtype(), self.ids.shape());
        self.check(table.dims())?;
        let mut rest = cast(table, dtype)?;
        if shape.dims().contains(&0) || table.elem_count() == 0 {
            return Ok([rest, Fresh::zeros(shape.clone(), dtype, table.device())?]);
        }
        let mut values = Unwritten::new(shape.clone(), dtype, table.device())?;
        let operands = [
            operand(Slot::Written(1), dtype, &Layout::contiguous(shape)),
            operand(Slot::Written(0), dtype, &Layout::contiguous(table.shape())),
        ];
        self.run(Access::Take, operands, table.dims(), &[], &mut [rest.storage_mut()?, values.storage_mut()])?;
        // SAFETY: the kernel writes a value for each id.
        Ok([rest, unsafe { values.assume_written() }])
    }

    /// `table` is contiguous, and has the dtype of `values`.
    fn write(&self, access: Access, table: &mut Fresh, values: &Tensor) -> Result<()> {
        let layout = Layout::contiguous(&table.shape);
        self.check(layout.dims())?;
        if values.shape() != self.ids.shape() {
            bail!("{}: values of shape {:?} don't fit ids of shape {:?}", self.name, values.dims(), self.ids.dims())
        }
        if values.dims().contains(&0) || layout.dims().contains(&0) {
            return Ok(());
        }
        let (dtype, values) = (values.dtype(), &with_dense_rows(values)?);
        let operands = [operand(Slot::Read(1), dtype, values.layout()), operand(Slot::Written(0), dtype, &layout)];
        self.run(access, operands, layout.dims(), &[values], &mut [table.storage_mut()?])
    }

    fn run(
        &self,
        access: Access,
        [values, mut table]: [Operand; 2],
        table_dims: &[usize],
        read: &[&Tensor],
        written: &mut [StorageMut],
    ) -> Result<()> {
        let Self { name, ref ids, dim, ignored } = *self;
        let stride = std::mem::take(&mut table.strides[dim]);
        let extent = Table { slot: table.slot, size: table_dims[dim], stride, ignored: ignored.unwrap_or(usize::MAX) };
        let operands = vec![operand(Slot::Read(0), ids.dtype(), ids.layout()), values, table];
        let lines = Lines { name, dims: ids.dims(), dim };
        lines.run(Walk::Indexed(access, extent), operands, &[&[ids], read].concat(), written)
    }

    /// Refuses ids that would reach past a table of this shape, whatever their values.
    pub fn check(&self, table: &[usize]) -> Result<()> {
        let Self { name, ref ids, dim, .. } = *self;
        if !ids.dtype().is_int() {
            bail!("{name}: the ids must be integers, but have dtype {}", ids.dtype().as_str())
        }
        let mut sizes = ids.dims().iter().zip(table).enumerate();
        if ids.rank() != table.len() || dim >= table.len() || sizes.any(|(axis, (own, most))| axis != dim && own > most)
        {
            bail!(
                "{name}: ids of shape {:?} don't fit shape {table:?}; they need its rank, and no larger a size but \
                 along dim {dim}",
                ids.dims()
            )
        }
        Ok(())
    }
}

/// In the dtype of `values`.
fn copy_or_zeros(base: Option<&Tensor>, shape: &Shape, values: &Tensor) -> Result<Fresh> {
    match base {
        Some(base) => cast(base, values.dtype()),
        None => fresh_filled(0.0, shape.clone(), values.dtype(), values.device()),
    }
}
