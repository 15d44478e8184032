//! One run of a kernel: checks the operands, allocates the outputs and hands over to a device's driver.

use candle_core::{DType, Device, Result, Shape, Storage, Tensor, bail};

use super::cpu;
use super::geometry::{Geometry, Operand, Role, Slot};
#[cfg(any(test, feature = "cuda", feature = "metal"))]
use super::gpu;
use super::job::{Job, MAX_OPTIONS};
use super::kernel::Kernel;
use crate::tensor::{
    Fresh, StorageMut, check_float, compute_dtype, contiguous_strides, storage_address, with_storages_mut,
};

/// Builds a launch. Name the inputs, and then the outputs, in the order that the formula has them.
/// Autograd sees none of it.
pub struct Launch<'a> {
    name: &'static str,
    kernel: &'static Kernel,
    like: &'a Tensor,
    along: Option<usize>,
    options: [f64; MAX_OPTIONS],
    noise_key: u64,
    rows_per_group: usize,
    operands: Vec<Operand>,
    read: Vec<&'a Tensor>,
    updated: Vec<&'a Tensor>,
    created: Vec<(Shape, DType)>,
}

impl<'a> Launch<'a> {
    /// A launch over the shape of `like`, on its device. A row kernel runs along the last dimension.
    pub fn new(name: &'static str, kernel: &'static Kernel, like: &'a Tensor) -> Self {
        Self {
            name,
            kernel,
            like,
            along: like.rank().checked_sub(1).filter(|_| kernel.by_rows),
            options: [0.0; MAX_OPTIONS],
            noise_key: 0,
            rows_per_group: 1,
            operands: Vec::new(),
            read: Vec::new(),
            updated: Vec::new(),
            created: Vec::new(),
        }
    }

    /// Runs a row kernel along `dim` instead. A scalar is one row of one element.
    pub fn along(mut self, dim: usize) -> Self {
        self.along = (self.like.rank() > 0).then_some(dim);
        self
    }

    pub fn options(mut self, options: &[f64]) -> Self {
        self.options[..options.len()].copy_from_slice(options);
        self
    }

    pub fn noise_key(mut self, key: u64) -> Self {
        self.noise_key = key;
        self
    }

    /// An input, broadcast to the launch's shape.
    pub fn read(mut self, tensor: &'a Tensor) -> Result<Self> {
        self.view(Role::Input, Slot::Read(self.read.len()), tensor)?;
        self.read.push(tensor);
        Ok(self)
    }

    /// An input that is also an output.
    pub fn update(mut self, tensor: &'a Tensor) -> Result<Self> {
        assert!(self.created.is_empty() && tensor.shape() == self.like.shape());
        let slot = Slot::Written(self.updated.len());
        self.view(Role::Input, slot, tensor)?;
        self.view(Role::Output, slot, tensor)?;
        self.updated.push(tensor);
        Ok(self)
    }

    /// A new output.
    pub fn write(self, dtype: DType) -> Self {
        let like = self.like;
        self.create(Role::Output, like.shape().clone(), dtype, contiguous_strides(like.dims()), &[0])
    }

    /// Two outputs that are the halves, along `dim`, of one new tensor.
    pub fn write_halves(self, dtype: DType, dim: usize, swapped: bool) -> Self {
        let mut dims = self.like.dims().to_vec();
        let half: usize = dims[dim..].iter().product();
        dims[dim] *= 2;
        let strides = contiguous_strides(&dims);
        self.create(Role::Output, dims.into(), dtype, strides, &if swapped { [half, 0] } else { [0, half] })
    }

    /// A new `(groups, columns)` matrix of partial column sums. The groups depend on the shape alone, so the
    /// sums are reproducible.
    pub fn column_sums(mut self) -> Self {
        let (rows, columns) = self.rows_and_columns();
        // A GPU needs many groups to be busy. On a CPU each costs a row of memory traffic.
        let groups = if self.like.device().is_cpu() { 32 } else { 1024 };
        self.rows_per_group = rows.div_ceil(groups).max(8);
        let shape = (rows.div_ceil(self.rows_per_group), columns).into();
        let (dtype, strides) = (compute_dtype(self.like.dtype()), vec![0; self.like.rank()]);
        self.create(Role::ColumnSums, shape, dtype, strides, &[0])
    }

    /// A new vector with one result for each row.
    pub fn row_results(self, dtype: DType) -> Self {
        let mut dims = self.like.dims().to_vec();
        self.along.inspect(|&dim| dims[dim] = 1);
        let mut strides = contiguous_strides(&dims);
        self.along.inspect(|&dim| strides[dim] = 0);
        let rows = self.rows_and_columns().0;
        self.create(Role::RowResult, rows.into(), dtype, strides, &[0])
    }

    /// Runs the kernel and returns the new tensors. A sum of nothing is zero.
    pub fn run<const N: usize>(self) -> Result<[Fresh; N]> {
        let (name, device) = (self.name, self.like.device());
        self.check_aliasing()?;
        let mut created = Vec::with_capacity(N);
        for (shape, dtype) in self.created {
            created.push(if self.like.elem_count() == 0 && shape.elem_count() > 0 {
                Fresh::zeros(shape, dtype, device)?
            } else {
                // SAFETY: a kernel writes all of each output, and a failed launch drops them unread.
                unsafe { Fresh::uninitialised(shape, dtype, device)? }
            });
        }
        if self.like.elem_count() > 0 {
            let job = Job {
                name,
                by_rows: self.kernel.by_rows,
                random: self.kernel.random,
                geometry: Geometry::new(self.like.dims(), self.along, self.operands),
                options: self.options,
                noise_key: self.noise_key,
                rows_per_group: self.rows_per_group,
            };
            let guards: Vec<_> = self.read.iter().map(|tensor| tensor.storage_and_layout().0).collect();
            let read: Vec<&Storage> = guards.iter().map(|guard| &**guard).collect();
            let written = created.iter_mut().map(StorageMut::from).collect();
            with_storages_mut(&self.updated, written, &|written| dispatch(&job, self.kernel, device, &read, written))?;
        }
        Ok(created.try_into().unwrap_or_else(|_| unreachable!("{name} takes each tensor that it creates")))
    }

    fn rows_and_columns(&self) -> (usize, usize) {
        let dims = self.like.dims().iter().enumerate();
        let rows = dims.filter(|&(dim, _)| Some(dim) != self.along).map(|(_, size)| size).product();
        (rows, self.along.map_or(1, |dim| self.like.dims()[dim]))
    }

    fn view(&mut self, role: Role, slot: Slot, tensor: &Tensor) -> Result<()> {
        let (name, dtype, device) = (self.name, tensor.dtype(), self.like.device());
        check_float(name, dtype)?;
        if !tensor.device().same_device(device) {
            bail!(
                "{name}: the tensors are on two devices, {:?} and {:?}",
                device.location(),
                tensor.device().location()
            )
        }
        let strides = if tensor.shape() == self.like.shape() {
            tensor.stride().to_vec()
        } else {
            tensor.layout().broadcast_as(self.like.shape())?.stride().to_vec()
        };
        self.operands.push(Operand { role, slot, dtype, offset: tensor.layout().start_offset(), strides });
        Ok(())
    }

    fn create(mut self, role: Role, shape: Shape, dtype: DType, strides: Vec<usize>, offsets: &[usize]) -> Self {
        assert!(self.updated.is_empty());
        let slot = Slot::Written(self.created.len());
        let views = std::iter::repeat_n(strides, offsets.len()).zip(offsets);
        self.operands.extend(views.map(|(strides, &offset)| Operand { role, slot, dtype, offset, strides }));
        self.created.push((shape, dtype));
        self
    }

    /// Locking one storage twice would deadlock.
    fn check_aliasing(&self) -> Result<()> {
        for (index, updated) in self.updated.iter().enumerate() {
            let mut others = self.read.iter().chain(&self.updated[..index]);
            if others.any(|other| storage_address(other) == storage_address(updated)) {
                bail!("{}: a tensor that is updated in place shares its storage with another operand", self.name)
            }
        }
        Ok(())
    }
}

pub(super) fn dispatch(
    job: &Job,
    kernel: &Kernel,
    device: &Device,
    read: &[&Storage],
    written: &mut [StorageMut],
) -> Result<()> {
    match device {
        #[cfg(test)]
        Device::Cpu if gpu::emulator::is_active() => gpu::emulator::run(job, &kernel.gpu, read, written),
        Device::Cpu => cpu::run(job, &kernel.cpu, read, written),
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => gpu::cuda::run(job, &kernel.gpu, device, read, written),
        #[cfg(feature = "metal")]
        Device::Metal(device) => gpu::metal::run(job, &kernel.gpu, device, read, written),
        #[cfg(not(feature = "cuda"))]
        Device::Cuda(_) => Err(missing_feature(job.name, "cuda")),
        #[cfg(not(feature = "metal"))]
        Device::Metal(_) => Err(missing_feature(job.name, "metal")),
    }
}

/// A program can turn on a GPU feature for candle and not for this crate.
#[cfg(not(all(feature = "cuda", feature = "metal")))]
fn missing_feature(name: &str, feature: &str) -> candle_core::Error {
    candle_core::Error::msg(format!("{name}: to run on this GPU, turn on the `{feature}` feature of candle-layers"))
}
