//! One run of a kernel: checks the operands, allocates the outputs and hands over to a device's driver.

use candle_core::{DType, Result, Shape, Storage, Tensor, bail};
use smallvec::{SmallVec, smallvec};

use super::dispatch::dispatch;
use super::formula_work::FormulaWork;
use super::geometry::{Geometry, Operand, Role, Slot};
use super::job::{Job, RowGroups};
use super::kernel::Kernel;
use super::signature::{MAX_OPTIONS, Signature};
use crate::tensor::{
    Backend, Fresh, Order, PerDim, Unwritten, compute_dtype, contiguous_strides, saturating_product, storage_address,
    with_storages_mut,
};

/// A list with an entry for each tensor of a launch. The usual ones need no allocation.
type Few<T> = SmallVec<[T; 4]>;
/// A new tensor's stored shape, its dtype and its order.
type Buffer = (Shape, DType, Order);

/// Builds a launch. Name the inputs, and then the outputs, in the order that the formula has them.
///
/// A launch that doesn't fit the kernel's signature, or in which two threads could meet, is an error.
pub struct Launch<'a> {
    name: &'static str,
    kernel: &'static Kernel,
    signature: Signature,
    like: &'a Tensor,
    /// The dimension that a row kernel runs along, unless `like` is a scalar.
    along: Option<usize>,
    options: &'a [f64],
    noise_key: u64,
    groups: RowGroups,
    operands: Vec<Operand>,
    read: Few<&'a Tensor>,
    updated: Vec<&'a Tensor>,
    created: SmallVec<[Buffer; 1]>,
}

impl<'a> Launch<'a> {
    /// A launch over the shape of `like`, on its device. A row kernel runs along the last dimension.
    pub fn new(name: &'static str, kernel: &'static Kernel, like: &'a Tensor) -> Self {
        let signature = (kernel.signature)();
        Self {
            name,
            kernel,
            signature,
            like,
            along: if signature.by_rows { like.rank().checked_sub(1) } else { None },
            options: &[],
            noise_key: 0,
            groups: RowGroups::SINGLE_ROWS,
            operands: Vec::with_capacity(4),
            read: Few::new(),
            updated: Vec::new(),
            created: SmallVec::new(),
        }
    }

    /// Runs a row kernel along `dim` instead. A scalar is one row of one element.
    pub fn along(mut self, dim: usize) -> Result<Self> {
        if !self.signature.by_rows || !self.operands.is_empty() || dim >= self.like.rank().max(1) {
            bail!("{}: the launch can't run along dim {dim} of shape {:?}", self.name, self.like.dims())
        }
        self.along = (self.like.rank() > 0).then_some(dim);
        Ok(self)
    }

    pub fn options(self, options: &'a [f64]) -> Self {
        Self { options, ..self }
    }

    pub fn noise_key(self, noise_key: u64) -> Self {
        Self { noise_key, ..self }
    }

    /// An input, broadcast to the launch's shape.
    pub fn read(mut self, tensor: &'a Tensor) -> Result<Self> {
        self.view(Role::Input, Slot::Read(self.read.len()), tensor)?;
        self.read.push(tensor);
        Ok(self)
    }

    /// An input for each of `tensors`.
    pub fn read_all(self, tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<Self> {
        tensors.into_iter().try_fold(self, Self::read)
    }

    /// An input that lies at `strides` within the contiguous `tensor`. Its elements may overlap.
    pub(super) fn read_strided(mut self, tensor: &'a Tensor, strides: &[usize]) -> Result<Self> {
        let steps = self.like.dims().iter().zip(strides).map(|(size, stride)| size.saturating_sub(1) * stride);
        if !tensor.is_contiguous() || strides.len() != self.like.rank() || steps.sum::<usize>() >= tensor.elem_count() {
            bail!("{}: strides {strides:?} reach past a tensor of shape {:?}", self.name, tensor.dims())
        }
        let slot = Slot::Read(self.read.len());
        let offset = tensor.layout().start_offset();
        self.operands.push(Operand { role: Role::Input, slot, dtype: tensor.dtype(), offset, strides: strides.into() });
        self.read.push(tensor);
        Ok(self)
    }

    /// An input that is also an output.
    pub fn update(mut self, tensor: &'a Tensor) -> Result<Self> {
        let name = self.name;
        if tensor.shape() != self.like.shape() {
            bail!("{name}: a tensor of shape {:?} can't be updated in place as {:?}", tensor.dims(), self.like.dims())
        }
        if tensor.elem_count() > 0 && tensor.layout().has_internal_overlap() {
            bail!("{name}: a tensor whose elements overlap can't be updated in place")
        }
        if !self.created.is_empty() || self.signature.parks_in_output {
            bail!("{name}: the kernel can't update this operand in place")
        }
        let slot = Slot::Written(self.updated.len());
        self.view(Role::Input, slot, tensor)?;
        self.view(Role::Output, slot, tensor)?;
        self.updated.push(tensor);
        Ok(self)
    }

    /// A new contiguous output.
    pub fn write(self, dtype: DType) -> Self {
        self.write_in(Order::RowMajor, dtype)
    }

    /// A new output that lies in `order`.
    pub fn write_in(self, order: Order, dtype: DType) -> Self {
        let dims = self.like.dims();
        let stored = order.stored(dims.iter().copied());
        self.create(Role::Output, (stored.into(), dtype, order), order.strides(dims), &[0])
    }

    /// Outputs that lie side by side, along `dim`, in one new tensor. `places` gives each one's turn there, which all
    /// must differ.
    pub fn write_parts(self, dtype: DType, dim: usize, places: &[usize]) -> Self {
        assert!((0..places.len()).all(|place| places.contains(&place)), "the parts must fill the tensor");
        let mut dims = self.like.dims().to_vec();
        let part: usize = dims[dim..].iter().product();
        dims[dim] *= places.len();
        let strides = contiguous_strides(&dims);
        let offsets = Vec::from_iter(places.iter().map(|place| place * part));
        self.create(Role::Output, (dims.into(), dtype, Order::RowMajor), strides, &offsets)
    }

    /// A new `(groups, columns)` matrix of partial column sums. The groups depend on the shape alone, so the
    /// sums are reproducible.
    pub fn column_sums(self) -> Self {
        let (rows, _) = self.rows_and_columns();
        let groups = Backend::of(self.like.device()).column_sum_groups();
        self.sums_of(RowGroups { rows_per_group: rows.div_ceil(groups).max(8), rows_per_run: rows.max(1) })
    }

    /// The same for rows that come in runs, such as the pixels of a sample. Each run has equally many groups, and they
    /// are short, so that the sums are accurate.
    pub fn column_sums_in_runs(self, rows_per_run: usize) -> Self {
        let (rows, _) = self.rows_and_columns();
        let groups = Backend::of(self.like.device()).column_sum_groups();
        self.sums_of(RowGroups {
            rows_per_group: rows.div_ceil(groups).clamp(8, 256),
            rows_per_run: rows_per_run.max(1),
        })
    }

    fn sums_of(mut self, groups: RowGroups) -> Self {
        self.groups = groups;
        let (rows, columns) = self.rows_and_columns();
        let sums = ((groups.count(rows), columns).into(), compute_dtype(self.like.dtype()), Order::RowMajor);
        let strides = smallvec![0; self.like.rank()];
        self.create(Role::ColumnSums, sums, strides, &[0])
    }

    /// A new vector with one result for each row.
    pub fn row_results(self, dtype: DType) -> Self {
        let mut strides = PerDim::new();
        if let Some(dim) = self.along {
            let mut dims = self.like.dims().to_vec();
            dims[dim] = 1;
            strides = contiguous_strides(&dims);
            strides[dim] = 0;
        }
        let (rows, _) = self.rows_and_columns();
        self.create(Role::RowResult, (rows.into(), dtype, Order::RowMajor), strides, &[0])
    }

    /// Runs the kernel and returns the `N` new tensors.
    pub fn run<const N: usize>(self) -> Result<[Fresh; N]> {
        let name = self.name;
        match self.run_for_all()?.try_into() {
            Ok(created) => Ok(created),
            Err(_) => bail!("{name}: the launch does not make {N} new tensors"),
        }
    }

    /// Runs the kernel and returns the new tensors. A sum of nothing is zero.
    pub fn run_for_all(mut self) -> Result<Vec<Fresh>> {
        self.check()?;
        let device = self.like.device();
        let created = std::mem::take(&mut self.created);
        // candle's count of elements wraps round.
        if self.like.dims().contains(&0) {
            let zeros = |(shape, dtype, order)| Ok(Fresh::zeros(shape, dtype, device)?.stored_as(order));
            return created.into_iter().map(zeros).collect();
        }
        let mut buffers = SmallVec::<[Unwritten; 1]>::new();
        let mut orders = Few::new();
        for (shape, dtype, order) in created {
            buffers.push(Unwritten::new(shape, dtype, device)?);
            orders.push(order);
        }
        self.execute(&mut buffers)?;
        // SAFETY: the operands fit the signature, so the kernel wrote each, and they cover the buffers.
        let written = buffers.into_iter().map(|buffer| unsafe { buffer.assume_written() });
        Ok(written.zip(orders).map(|(fresh, order)| fresh.stored_as(order)).collect())
    }

    /// Runs the kernel with outputs, in `dtype`, that lie at `offsets` and `strides` within `whole`.
    pub(super) fn run_into(
        mut self,
        whole: &mut Unwritten,
        dtype: DType,
        offsets: &[usize],
        strides: &[usize],
    ) -> Result<()> {
        for &offset in offsets {
            let strides = strides.into();
            self.operands.push(Operand { role: Role::Output, slot: Slot::Written(0), dtype, offset, strides });
        }
        self.check()?;
        if self.like.elem_count() == 0 { Ok(()) } else { self.execute(std::slice::from_mut(whole)) }
    }

    fn execute(self, created: &mut [Unwritten]) -> Result<()> {
        let mut options = [0.0; MAX_OPTIONS];
        options[..self.options.len()].copy_from_slice(self.options);
        let geometry = if self.signature.by_rows || self.signature.random {
            Geometry::new(self.like.dims(), self.along, self.operands)
        } else {
            Geometry::in_output_order(self.like.dims(), self.operands)
        };
        let job = Job {
            name: self.name,
            by_rows: self.signature.by_rows,
            random: self.signature.random,
            sum_passes: self.signature.sum_passes,
            geometry,
            options,
            noise_key: self.noise_key,
            groups: self.groups,
        };
        let work = FormulaWork { job, kernel: self.kernel };
        let guards: Few<_> = self.read.iter().map(|tensor| tensor.storage_and_layout().0).collect();
        let read: Few<&Storage> = guards.iter().map(|guard| &**guard).collect();
        let created = created.iter_mut().map(Unwritten::storage_mut).collect();
        let device = self.like.device();
        with_storages_mut(&self.updated, created, &|written| dispatch(&work, device, &read, written))
    }

    fn rows_and_columns(&self) -> (usize, usize) {
        let dims = self.like.dims().iter().enumerate();
        let others = dims.filter(|&(dim, _)| Some(dim) != self.along);
        let rows = saturating_product(others.map(|(_, &size)| size));
        (rows, self.along.map_or(1, |dim| self.like.dims()[dim]))
    }

    fn view(&mut self, role: Role, slot: Slot, tensor: &Tensor) -> Result<()> {
        if !tensor.device().same_device(self.like.device()) {
            let [first, second] = [self.like, tensor].map(|tensor| tensor.device().location());
            bail!("{}: the tensors are on two devices, {first:?} and {second:?}", self.name)
        }
        let strides = if tensor.shape() == self.like.shape() {
            PerDim::from_slice(tensor.stride())
        } else {
            PerDim::from_slice(tensor.layout().broadcast_as(self.like.shape())?.stride())
        };
        let offset = tensor.layout().start_offset();
        self.operands.push(Operand { role, slot, dtype: tensor.dtype(), offset, strides });
        Ok(())
    }

    /// A new buffer, with an operand at each of `offsets`.
    fn create(mut self, role: Role, buffer: Buffer, strides: PerDim, offsets: &[usize]) -> Self {
        let dtype = buffer.1;
        let slot = Slot::Written(self.updated.len() + self.created.len());
        let views = std::iter::repeat_n(strides, offsets.len()).zip(offsets);
        self.operands.extend(views.map(|(strides, &offset)| Operand { role, slot, dtype, offset, strides }));
        self.created.push(buffer);
        self
    }

    fn check(&self) -> Result<()> {
        self.signature.check(self.name, &self.operands, self.options.len())?;
        if !self.rows_and_columns().0.is_multiple_of(self.groups.rows_per_run) {
            bail!("{}: the rows don't come in runs of {}", self.name, self.groups.rows_per_run)
        }
        // Locking one storage twice would deadlock.
        for (index, updated) in self.updated.iter().enumerate() {
            let mut others = self.read.iter().chain(&self.updated[..index]);
            if others.any(|other| storage_address(other) == storage_address(updated)) {
                bail!("{}: a tensor that is updated in place shares its storage with another operand", self.name)
            }
        }
        Ok(())
    }
}
