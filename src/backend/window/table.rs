//! The taps of three axes, listed for the window kernel.

use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, ThreadId};

use candle_core::{DType, Device, Result, Tensor, bail};

use super::axis::{Axis, Tap};
use crate::tensor::{Backend, upload};

/// The most taps, and the most rows, in a table.
const MAX_ENTRIES: usize = 1 << 27;
/// The most pixels in a sample, or taps in a kernel.
const MAX_PIXELS: usize = 1 << 31;

/// The latest tables are kept, so that a step on a GPU uploads none.
static KEPT: Mutex<Vec<(Key, Arc<Table>)>> = Mutex::new(Vec::new());
const MOST_KEPT_TABLES: usize = 1024;
const MOST_KEPT_ENTRIES: usize = 1 << 22;

/// What each row of a table stands for.
#[derive(Clone, Copy, PartialEq)]
pub enum Rows {
    /// Each lists the inputs that it reads, with their taps' numbers.
    Outputs,
    /// Each lists the outputs that read it, with their taps' numbers. So a gradient is gathered too, and never scattered.
    Inputs,
    /// Each lists the inputs that it meets, with the outputs that it meets them for.
    KernelTaps,
}

impl Rows {
    /// Of an input, an output and a tap's number: the row, the source and the partner.
    fn roles(self, input: usize, output: usize, number: usize) -> [usize; 3] {
        match self {
            Self::Outputs => [output, input, number],
            Self::Inputs => [input, output, number],
            Self::KernelTaps => [number, input, output],
        }
    }

    /// How many rows, sources and partners `axis` has.
    pub fn counts(self, axis: &Axis) -> [usize; 3] {
        self.roles(axis.input, axis.output, axis.kernel())
    }
}

/// The rows of the first axis, then those of the second and of the third. A pixel's taps are all ways to take one from
/// each of its three rows: their sources add up, so do their partners, and their weights multiply.
pub struct Table {
    /// Each row's first tap, and then the end of the last, as u32.
    pub starts: Tensor,
    /// Each tap's source and partner, as u32.
    pub taps: Tensor,
    pub weights: Tensor,
    /// The most taps of one pixel.
    pub most_taps: usize,
}

#[derive(PartialEq)]
struct Key {
    axes: [Axis; 3],
    rows: Rows,
    dtype: DType,
    backend: Backend,
    /// On CUDA each thread has a stream of its own, and nothing orders one's upload before another's launch.
    thread: ThreadId,
}

impl Table {
    /// `dtype` is that of the weights.
    pub fn of(name: &str, axes: [Axis; 3], rows: Rows, dtype: DType, device: &Device) -> Result<Arc<Self>> {
        let key = Key { axes, rows, dtype, backend: Backend::of(device), thread: thread::current().id() };
        let kept = || KEPT.lock().unwrap_or_else(PoisonError::into_inner);
        let fits = |(known, table): &&(Key, Arc<Self>)| *known == key && table.starts.device().same_device(device);
        if let Some((_, table)) = kept().iter().rfind(fits) {
            return Ok(table.clone());
        }
        let table = Arc::new(Self::new(name, &key, device)?);
        let mut kept = kept();
        let entries: usize = kept.iter().map(|(_, table)| table.starts.elem_count() + table.weights.elem_count()).sum();
        if kept.len() >= MOST_KEPT_TABLES || entries > MOST_KEPT_ENTRIES {
            kept.clear();
        }
        kept.push((key, table.clone()));
        Ok(table)
    }

    fn new(name: &str, &Key { axes, rows, dtype, .. }: &Key, device: &Device) -> Result<Self> {
        let counts = axes.map(|axis| rows.counts(&axis));
        let pixels = |role: usize| counts.iter().fold(1usize, |pixels, counts| pixels.saturating_mul(counts[role]));
        let row_count: usize = counts.iter().map(|counts| counts[0]).sum();
        if (0..3).any(|role| pixels(role) > MAX_PIXELS) {
            bail!("{name}: an input, an output or a kernel has more than the limit of {MAX_PIXELS} pixels")
        }
        if row_count > MAX_ENTRIES || !has_few_taps(&axes) {
            bail!("{name}: the windows along the axes have more than the limit of {MAX_ENTRIES} taps")
        }

        // A counting sort by row, which keeps the order within each.
        let mut starts = vec![0u32; row_count + 1];
        each_tap(&axes, rows, |row, _, _| starts[row + 1] += 1);
        let mut lengths = starts[1..].iter();
        let longest = counts.map(|[rows, ..]| lengths.by_ref().take(rows).max().map_or(0, |&length| length as usize));
        for row in 0..row_count {
            starts[row + 1] += starts[row];
        }
        // A GPU has no empty buffers.
        let tap_count = starts[row_count].max(1) as usize;
        let mut taps = vec![[0u32; 2]; tap_count];
        let mut weights = vec![0f64; tap_count];
        let mut next = starts.clone();
        each_tap(&axes, rows, |row, source_and_partner, weight| {
            taps[next[row] as usize] = source_and_partner;
            weights[next[row] as usize] = weight;
            next[row] += 1;
        });

        Ok(Self {
            starts: upload(&Tensor::new(starts, &Device::Cpu)?, device)?,
            taps: upload(&Tensor::new(taps.into_flattened(), &Device::Cpu)?, device)?,
            weights: upload(&Tensor::new(weights, &Device::Cpu)?.to_dtype(dtype)?, device)?,
            most_taps: longest.iter().product(),
        })
    }
}

/// It stops counting at the limit.
fn has_few_taps(axes: &[Axis; 3]) -> bool {
    let mut count = 0;
    let mut places = axes.iter().flat_map(|axis| (0..axis.output).map(move |place| (axis, place)));
    places.all(|(axis, place)| {
        axis.taps(place, |_| count += 1);
        count <= MAX_ENTRIES
    })
}

/// Visits each tap's row in the table, its source and partner in pixels, and its weight.
fn each_tap(axes: &[Axis; 3], rows: Rows, mut visit: impl FnMut(usize, [u32; 2], f64)) {
    let mut rows_before = 0;
    for (index, axis) in axes.iter().enumerate() {
        let stride = |role: usize| axes[index + 1..].iter().map(|inner| rows.counts(inner)[role]).product::<usize>();
        let source_stride = stride(1);
        let partner_stride = stride(2);
        for place in 0..axis.output {
            axis.taps(place, |Tap { input, number, weight }| {
                let [row, source, partner] = rows.roles(input, place, number);
                visit(rows_before + row, [(source * source_stride) as u32, (partner * partner_stride) as u32], weight);
            });
        }
        rows_before += rows.counts(axis)[0];
    }
}
