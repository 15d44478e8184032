//! Launches of the window kernel. Tensors have the shape `(batch, channels, sizes...)` and any layout, and results have
//! their channels last.

use candle_core::{DType, Result, Storage, Tensor, bail};

use super::axis::{Axis, Slide, three};
use super::job::{Fold, WindowJob};
use super::table::{Role, Rows, Table};
use crate::backend::basic::{channels_last, filled};
use crate::backend::cpu;
use crate::backend::dispatch::dispatch;
#[cfg(feature = "gpu")]
use crate::backend::gpu::plan::{Dialect, Plan, Variant};
use crate::backend::job::Buffer;
use crate::backend::runnable::Runnable;
use crate::tensor::{
    Fresh, Order, StorageMut, Unwritten, check_float, check_size, compute_dtype, read_storages, saturating_product,
};

/// A choice is a tap's number as a float, which is exact up to this.
const MAX_CHOICES: usize = 1 << 24;

/// One to three axes, and which way to go over them.
#[derive(Clone, Copy)]
pub struct Window<'a> {
    pub name: &'static str,
    pub axes: &'a [Axis],
    pub rows: Rows,
}

impl Window<'_> {
    pub fn blend(self, source: &Tensor) -> Result<Fresh> {
        let [sums] = self.run(Fold::WeightedSum, &[source], [source.dtype()])?;
        Ok(sums)
    }

    /// `partner` has one sample for all, or one for each. `bias` has a value for each channel.
    pub fn depthwise(self, source: &Tensor, partner: &Tensor, bias: Option<&Tensor>, dtype: DType) -> Result<Fresh> {
        let bias = match bias {
            Some(bias) => bias.detach(),
            None => filled(0.0, source.dim(1)?, source.dtype(), source.device())?,
        };
        let [sums] = self.run(Fold::Depthwise, &[source, partner, &bias.unsqueeze(0)?], [dtype])?;
        Ok(sums)
    }

    pub fn max(self, source: &Tensor) -> Result<Fresh> {
        let [largest] = self.run(Fold::Max, &[source], [source.dtype()])?;
        Ok(largest)
    }

    pub fn max_with_indices(self, source: &Tensor) -> Result<[Fresh; 2]> {
        if saturating_product(self.axes.iter().map(Axis::kernel)) > MAX_CHOICES {
            bail!("{}: the kernel has more than the limit of {MAX_CHOICES} elements", self.name)
        }
        self.run(Fold::MaxWithIndex, &[source], [source.dtype(), compute_dtype(source.dtype())])
    }

    pub fn max_backward(self, source: &Tensor, choices: &Tensor) -> Result<Fresh> {
        let [sums] = self.run(Fold::MaxBackward, &[source, choices], [source.dtype()])?;
        Ok(sums)
    }

    /// The elements of `source` at the places of the maxima that gave `choices`.
    pub fn chosen(self, source: &Tensor, choices: &Tensor) -> Result<Fresh> {
        let [chosen] = self.run(Fold::Chosen, &[source, choices], [source.dtype()])?;
        Ok(chosen)
    }

    fn sizes(self, role: Role) -> Vec<usize> {
        self.axes.iter().map(|axis| self.rows.count(axis, role)).collect()
    }

    fn run<const N: usize>(self, fold: Fold, operands: &[&Tensor], dtypes: [DType; N]) -> Result<[Fresh; N]> {
        self.check(fold, operands)?;
        let source = operands[0];
        let device = source.device();
        let batch = source.dim(0)?;
        let channels = source.dim(1)?;
        let stored = [&[batch], &self.sizes(Role::Row)[..], &[channels]].concat();
        check_size(&stored)?;

        let results = if source.elem_count() == 0 || stored.contains(&0) {
            dtypes.iter().map(|&dtype| Fresh::zeros(stored.clone().into(), dtype, device)).collect::<Result<_>>()?
        } else {
            let dense = operands.iter().map(|operand| channels_last(operand, operand.dtype()));
            self.launch(fold, &dense.collect::<Result<Vec<_>>>()?, &stored, &dtypes)?
        };
        let mut results = results.into_iter().map(|result| result.stored_as(Order::ChannelsLast));
        Ok(std::array::from_fn(|_| results.next().expect("there is one for each dtype")))
    }

    fn launch(self, fold: Fold, operands: &[Tensor], stored: &[usize], dtypes: &[DType]) -> Result<Vec<Fresh>> {
        let source = &operands[0];
        let device = source.device();
        let axes = three(self.axes, Slide::UNIT.into());
        let table = Table::of(self.name, axes, self.rows, compute_dtype(source.dtype()), device)?;
        let read = Vec::from_iter([&table.starts, &table.taps, &table.weights].into_iter().chain(operands));
        let shares_partners = operands.get(1).is_none_or(|partner| partner.dims()[0] == 1);
        let job = WindowJob {
            name: self.name,
            fold,
            batch: source.dim(0)?,
            sizes: three(&self.sizes(Role::Row), 1),
            channels: source.dim(1)?,
            sources_per_sample: self.sizes(Role::Source).iter().product(),
            partners_per_sample: if shares_partners { 0 } else { self.sizes(Role::Partner).iter().product() },
            most_taps: table.most_taps,
            read: read.iter().copied().map(Buffer::of).collect(),
            written: dtypes.into(),
        };

        let outputs = dtypes.iter().map(|&dtype| Unwritten::new(stored.into(), dtype, device));
        let mut outputs: Vec<_> = outputs.collect::<Result<_>>()?;
        let guards = read_storages(&read);
        let storages = Vec::from_iter(guards.iter().map(|guard| &**guard));
        dispatch(&job, device, &storages, &mut Vec::from_iter(outputs.iter_mut().map(Unwritten::storage_mut)))?;
        // SAFETY: the kernel writes every channel of every pixel.
        Ok(outputs.into_iter().map(|output| unsafe { output.assume_written() }).collect())
    }

    /// Refuses operands that the table would reach past.
    fn check(self, fold: Fold, operands: &[&Tensor]) -> Result<()> {
        let source = operands[0];
        let batch = source.dim(0)?;
        let channels = source.dim(1)?;
        let has_shape =
            |tensor: &Tensor, batch, role| tensor.dims() == [&[batch, channels], &self.sizes(role)[..]].concat();
        let others_fit = match (fold, &operands[1..]) {
            (Fold::Depthwise, [partner, bias]) => {
                [1, batch].into_iter().any(|samples| has_shape(partner, samples, Role::Partner))
                    && bias.dims() == [1, channels]
            }
            (Fold::MaxBackward, [choices]) => choices.shape() == source.shape(),
            (Fold::Chosen, [choices]) => has_shape(choices, batch, Role::Row),
            (_, others) => others.is_empty(),
        };
        let agrees = |other: &&Tensor| {
            compute_dtype(other.dtype()) == compute_dtype(source.dtype()) && other.device().same_device(source.device())
        };
        if !(1..=3).contains(&self.axes.len())
            || !has_shape(source, batch, Role::Source)
            || !others_fit
            || !operands.iter().all(agrees)
        {
            bail!("{}: the operands {operands:?} don't fit the window", self.name)
        }
        operands.iter().try_for_each(|operand| check_float(self.name, operand.dtype()))
    }
}

impl Runnable for WindowJob {
    fn name(&self) -> &'static str {
        self.name
    }

    fn run_on_cpu(&self, read: &[&Storage], written: &mut [StorageMut]) -> Result<()> {
        cpu::run_window(self, read, written)
    }

    #[cfg(feature = "gpu")]
    fn plan(&self, dialect: Dialect) -> Result<Plan> {
        Plan::of_window(self, dialect)
    }

    #[cfg(feature = "gpu")]
    fn source(&self, variant: &Variant) -> Result<String> {
        Ok(crate::backend::gpu::source::print_window(self, variant))
    }
}
