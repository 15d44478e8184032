//! The taps of three axes, listed for the window kernel.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use candle_core::{DType, Device, Result, Tensor, bail};

use super::axis::{Axis, Tap};
use crate::tensor::{Backend, collected, convert, saturating_product, upload, zeroed};

/// The most taps, and the most rows, in a table.
const MAX_ENTRIES: usize = 1 << 27;
/// The most pixels in a sample, or taps in a kernel.
const MAX_PIXELS: usize = 1 << 31;

thread_local! {
    /// The tables last used, the latest first, so that a step on a GPU uploads none. Each thread has its own, because
    /// on CUDA nothing orders one thread's uploads and frees with another's launches.
    static KEPT: RefCell<VecDeque<(Key, Rc<Table>)>> = const { RefCell::new(VecDeque::new()) };
}

const MOST_KEPT_TABLES: usize = 1024;
const MOST_KEPT_ENTRIES: usize = 1 << 22;

/// What each row of a table stands for.
#[derive(Clone, Copy, PartialEq)]
pub enum Rows {
    /// Each lists the inputs that it reads, with their taps' numbers.
    Outputs,
    /// Each lists the outputs that read it, with their taps' numbers. So a gradient is gathered too, and never
    /// scattered.
    Inputs,
    /// Each lists the inputs that it meets, with the outputs that it meets them for.
    KernelTaps,
}

/// The three things that a tap joins.
#[derive(Clone, Copy)]
pub enum Role {
    Row,
    Source,
    Partner,
}

impl Rows {
    /// An input, an output and a tap's number, in the order of [`Role`].
    fn roles(self, input: usize, output: usize, number: usize) -> [usize; 3] {
        match self {
            Self::Outputs => [output, input, number],
            Self::Inputs => [input, output, number],
            Self::KernelTaps => [number, input, output],
        }
    }

    /// How many rows, sources or partners `axis` has.
    pub fn count(self, axis: &Axis, role: Role) -> usize {
        self.roles(axis.input, axis.output, axis.kernel())[role as usize]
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
}

impl Table {
    /// `dtype` is that of the weights.
    pub fn of(name: &str, axes: [Axis; 3], rows: Rows, dtype: DType, device: &Device) -> Result<Rc<Self>> {
        let key = Key { axes, rows, dtype, backend: Backend::of(device) };
        if let Some(table) = recall(&key, device) {
            return Ok(table);
        }
        let table = Rc::new(Self::new(name, &key, device)?);
        if table.entries() <= MOST_KEPT_ENTRIES {
            KEPT.with_borrow_mut(|kept| {
                kept.push_front((key, table.clone()));
                forget_the_oldest(kept);
            });
        }
        Ok(table)
    }

    fn entries(&self) -> usize {
        self.starts.elem_count() + self.weights.elem_count()
    }

    fn new(name: &str, &Key { axes, rows, dtype, .. }: &Key, device: &Device) -> Result<Self> {
        let counts = |role| axes.map(|axis| rows.count(&axis, role));
        let pixels = |role| saturating_product(counts(role));
        let row_count: usize = counts(Role::Row).iter().sum();
        if [Role::Row, Role::Source, Role::Partner].into_iter().any(|role| pixels(role) > MAX_PIXELS) {
            bail!("{name}: an input, an output or a kernel has more than the limit of {MAX_PIXELS} pixels")
        }
        if row_count > MAX_ENTRIES || !taps_fit_in_a_table(&axes) {
            bail!("{name}: the windows along the axes have more than the limit of {MAX_ENTRIES} taps")
        }

        // A counting sort by row, which keeps the order within each.
        let mut starts = zeroed::<u32>(row_count + 1)?;
        each_tap(&axes, rows, |row, _, _| starts[row + 1] += 1);
        let mut lengths = starts[1..].iter();
        let longest_row_of_each_axis =
            counts(Role::Row).map(|rows| lengths.by_ref().take(rows).max().map_or(0, |&length| length as usize));
        for row in 0..row_count {
            starts[row + 1] += starts[row];
        }
        // A GPU has no empty buffers.
        let tap_count = starts[row_count].max(1) as usize;
        let mut taps = zeroed::<[u32; 2]>(tap_count)?;
        let mut weights = zeroed::<f64>(tap_count)?;
        let mut next = collected(starts.iter().copied())?;
        each_tap(&axes, rows, |row, source_and_partner, weight| {
            taps[next[row] as usize] = source_and_partner;
            weights[next[row] as usize] = weight;
            next[row] += 1;
        });

        Ok(Self {
            starts: upload(&Tensor::from_vec(starts, row_count + 1, &Device::Cpu)?, device)?,
            taps: upload(&Tensor::from_vec(taps.into_flattened(), 2 * tap_count, &Device::Cpu)?, device)?,
            weights: upload(&convert(&Tensor::from_vec(weights, tap_count, &Device::Cpu)?, dtype)?, device)?,
            most_taps: longest_row_of_each_axis.iter().product(),
        })
    }
}

/// A kept table, which becomes the latest.
fn recall(key: &Key, device: &Device) -> Option<Rc<Table>> {
    KEPT.with_borrow_mut(|kept| {
        let place = kept.iter().position(|(known, table)| known == key && table.starts.device().same_device(device))?;
        let (key, table) = kept.remove(place)?;
        kept.push_front((key, table.clone()));
        Some(table)
    })
}

fn forget_the_oldest(kept: &mut VecDeque<(Key, Rc<Table>)>) {
    let mut entries = 0;
    let within_limit = kept.iter().take(MOST_KEPT_TABLES).take_while(|(_, table)| {
        entries += table.entries();
        entries <= MOST_KEPT_ENTRIES
    });
    kept.truncate(within_limit.count());
}

/// It stops counting at the limit.
fn taps_fit_in_a_table(axes: &[Axis; 3]) -> bool {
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
        let stride = |role| axes[index + 1..].iter().map(|inner| rows.count(inner, role)).product::<usize>();
        let source_stride = stride(Role::Source);
        let partner_stride = stride(Role::Partner);
        for place in 0..axis.output {
            axis.taps(place, |Tap { input, number, weight }| {
                let [row, source, partner] = rows.roles(input, place, number);
                visit(rows_before + row, [(source * source_stride) as u32, (partner * partner_stride) as u32], weight);
            });
        }
        rows_before += rows.count(axis, Role::Row);
    }
}
