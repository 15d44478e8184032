//! The sets of elements that share their statistics, and sums over them.
//!
//! A *run* is the pixels of the whole batch, or of one sample. A set is one group of channels in one run. Whatever
//! describes a set, or a channel in a run, is a `(runs, channels)` matrix in the dtype that the op computes in.

use candle_core::{DType, Result, Tensor};

use crate::backend::{Kernel, Launch, reshaped, sum_rows};
use crate::tensor::{Order, compute_dtype};

#[derive(Clone, Copy)]
pub struct Sets {
    pub name: &'static str,
    pub runs: usize,
    pub pixels_per_run: usize,
    pub channels: usize,
    pub channels_per_group: usize,
    /// The input's rank.
    pub rank: usize,
    pub wide: DType,
}

impl Sets {
    /// `groups` is `None` for statistics over the whole batch, of each channel.
    pub fn new(name: &'static str, x: &Tensor, groups: Option<usize>) -> Result<Self> {
        let batch = x.dim(0)?;
        let channels = x.dim(1)?;
        let pixels: usize = x.dims()[2..].iter().product();
        Ok(Self {
            name,
            runs: if groups.is_some() { batch } else { 1 },
            pixels_per_run: if groups.is_some() { pixels } else { batch * pixels },
            channels,
            channels_per_group: groups.map_or(1, |groups| channels / groups),
            rank: x.rank(),
            wide: compute_dtype(x.dtype()),
        })
    }

    /// The number of elements in a set.
    pub fn size(self) -> usize {
        self.pixels_per_run * self.channels_per_group
    }

    /// A matrix, or a vector with a value for each channel, in a shape that broadcasts to the input.
    pub fn broadcastable(self, values: &Tensor) -> Result<Tensor> {
        let mut dims = vec![1; self.rank];
        dims[0] = values.elem_count() / self.channels;
        dims[1] = self.channels;
        values.reshape(dims)
    }

    pub fn all_broadcastable(self, all: &[&Tensor]) -> Result<Vec<Tensor>> {
        all.iter().map(|values| self.broadcastable(values)).collect()
    }

    /// The two sums of a row formula over each channel of each run. `inputs` broadcast to the first.
    pub fn sum_pixels(self, kernel: &'static Kernel, options: &[f64], inputs: &[&Tensor]) -> Result<[Tensor; 2]> {
        let rows = inputs.iter().map(|input| Order::ChannelsLast.stored_view(input));
        let rows: Vec<Tensor> = rows.collect::<Result<_>>()?;
        let launch = Launch::new(self.name, kernel, &rows[0]).options(options).read_all(&rows)?;
        let partials =
            launch.column_sums_in_runs(self.pixels_per_run).column_sums_in_runs(self.pixels_per_run).run()?;
        let [first, second] = partials.map(|partials| -> Result<Tensor> {
            let partials = partials.into_tensor().reshape((self.runs, (), self.channels))?;
            Ok(sum_rows(&partials, 1, self.wide)?.with_shape((self.runs, self.channels)).into_tensor())
        });
        Ok([first?, second?])
    }

    /// Each channel gets the sum over its group.
    pub fn sum_groups(self, of_channels: &Tensor) -> Result<Tensor> {
        if self.channels_per_group == 1 {
            return Ok(of_channels.clone());
        }
        let grouped = of_channels.reshape(((), self.channels_per_group))?;
        let sums = sum_rows(&grouped, 1, self.wide)?.into_tensor();
        reshaped(&sums.unsqueeze(1)?.broadcast_as(grouped.shape())?, of_channels.shape())
    }

    /// The outputs of a formula over matrices. The other `inputs` broadcast to the first.
    pub fn map<const N: usize>(
        self,
        kernel: &'static Kernel,
        options: &[f64],
        inputs: &[&Tensor],
    ) -> Result<[Tensor; N]> {
        let launch = Launch::new(self.name, kernel, inputs[0]).options(options).read_all(inputs.iter().copied())?;
        let outputs = (0..N).fold(launch, |launch, _| launch.write(self.wide)).run()?;
        Ok(outputs.map(|output| output.into_tensor()))
    }
}
