//! How far a back end's results may lie from the CPU's. `docs/devices.md` gives the reasons.

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use candle_layers::testing::{Counts as Tally, counting as tally};

use super::table::Op;
use super::{Trial, check_close, epsilon, largest};

/// Rounding errors add up as a random walk. A bound is this many times its root sum of squares, in units of ε.
const MARGIN: f64 = 2.0;
/// CUDA's f64 functions are its own.
const F64_LIBRARY_STEPS: f64 = 256.0;
/// A subnormal exponential would have been multiplied by `x` or `x²`, which there are below 256, and by two gradients
/// below 4.
const LOST_BY_FLUSHING: f64 = f32::MIN_POSITIVE as f64 * 256.0 * 4.0 * 4.0;
/// A tensor with fewer values may be small by chance, while the terms of its sums are not.
const FEW_VALUES: usize = 64;
const OTHER_SEEDS: std::ops::Range<u64> = 1..5;

type Tensors = Vec<Vec<f64>>;
type Work<'a> = dyn Fn(&Device, u64) -> Result<Tensors> + 'a;

/// Some seeded work whose results must be the same on every device, but for rounding.
pub struct Check<'a> {
    pub name: String,
    dtype: DType,
    work: Box<Work<'a>>,
    /// What flushing subnormals may add to any difference.
    floor: f64,
}

/// A check's results, and the sums and roundings that were made on the way.
pub struct Outcome {
    pub tensors: Tensors,
    pub tally: Tally,
}

impl<'a> Check<'a> {
    /// `work` takes the device and a seed.
    pub fn new(name: String, dtype: DType, work: impl Fn(&Device, u64) -> Result<Tensors> + 'a) -> Self {
        Self { name, dtype, work: Box::new(work), floor: 0.0 }
    }

    pub fn of_trial(op: &'a Op, trial: Trial) -> Self {
        let Trial { shape, dtype, layout, only_tracked, .. } = trial;
        let alone = only_tracked.map_or(String::new(), |index| format!(", input {index} alone"));
        let name = format!("{}: {dtype:?}, {shape:?}, {layout:?}{alone}", op.name);
        Self::new(name, dtype, move |device, seed| Trial { seed, ..trial }.run(op, device))
    }

    /// For a back end that may take subnormals for zero.
    pub fn flushing(self, flushes_subnormals: bool) -> Self {
        Self { floor: if flushes_subnormals { LOST_BY_FLUSHING } else { 0.0 }, ..self }
    }

    pub fn run(&self, device: &Device) -> Result<Outcome> {
        let (tensors, tally) = tally(|| (self.work)(device, 0));
        Ok(Outcome { tensors: tensors.with_context(|| self.name.clone())?, tally })
    }

    /// Holds `actual` against the CPU's outcome. Gives the largest share of a bound on sums that it takes.
    pub fn compare(&self, actual: &Outcome) -> Result<f64> {
        let expected = self.run(&Device::Cpu)?;
        ensure!(actual.tensors.len() == expected.tensors.len(), "{}: the number of tensors differs", self.name);
        let mut share = 0f64;
        let bounds = self.bounds(&expected, &actual.tally)?;
        for (index, (actual, expected)) in actual.tensors.iter().zip(&expected.tensors).enumerate() {
            let close = match &bounds {
                Some(bounds) => {
                    let differences = Vec::from_iter(actual.iter().zip(expected).map(|(a, b)| a - b));
                    share = share.max(largest(&differences) / bounds[index]);
                    check_close(actual, expected, 0.0, bounds[index])
                }
                None if self.dtype == DType::F64 => {
                    let bound = F64_LIBRARY_STEPS * f64::EPSILON;
                    check_close(actual, expected, bound, bound)
                }
                None => check_close(actual, expected, 0.0, self.floor),
            };
            close.with_context(|| format!("{}, tensor {index}", self.name))?;
        }
        if std::env::var_os("DUMP").is_some() {
            let sizes = self.sizes(&expected.tensors)?;
            let old = bounds.as_ref().map_or(0.0, |b| {
                b.iter().zip(&sizes).filter(|(_, s)| **s > 1e-20).map(|(b, s)| b / s).fold(0.0, f64::max)
            }) / epsilon(self.dtype);
            println!("DUMP\t{:?}\t{old}\t{share}\t{}", self.dtype, self.name);
        }
        Ok(share)
    }

    /// One for each tensor. `None` if neither side made a sum, and so both took the same steps.
    fn bounds(&self, expected: &Outcome, other: &Tally) -> Result<Option<Vec<f64>>> {
        let both = |count: fn(&Tally) -> usize| (count(&expected.tally) + count(other)) as f64;
        let additions = both(|tally| tally.additions);
        if additions == 0.0 {
            return Ok(None);
        }
        let is_f64 = self.dtype == DType::F64;
        let in_sums =
            (additions + both(|tally| tally.launches)).sqrt() * epsilon(if is_f64 { DType::F64 } else { DType::F32 });
        let in_halves = both(|tally| tally.half_roundings).sqrt() * epsilon(self.dtype);
        let in_library = if is_f64 { F64_LIBRARY_STEPS * f64::EPSILON } else { 0.0 };
        let relative = MARGIN * in_sums.hypot(in_halves) + in_library;
        Ok(Some(self.sizes(&expected.tensors)?.iter().map(|size| relative * size + self.floor).collect()))
    }

    /// The size of each tensor's values.
    fn sizes(&self, tensors: &Tensors) -> Result<Vec<f64>> {
        let mut sizes = Vec::from_iter(tensors.iter().map(|values| largest(values)));
        let is_few = |index: &usize| tensors[*index].len() < FEW_VALUES;
        let few = Vec::from_iter((0..tensors.len()).filter(is_few));
        for seed in OTHER_SEEDS.filter(|_| !few.is_empty()) {
            let others = (self.work)(&Device::Cpu, seed)?;
            for &index in &few {
                sizes[index] = sizes[index].max(largest(&others[index]));
            }
        }
        Ok(sizes)
    }
}
