//! How far a back end's results may lie from the CPU's. `docs/devices.md` gives the reasons.

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};

use super::table::{Op, Sums};
use super::{Trial, check_close, epsilon, largest};

/// CUDA's f64 functions are its own.
const F64_LIBRARY_STEPS: f64 = 256.0;
/// A subnormal exponential would have been multiplied by `x` or `x²`, which there are below 256, and by two gradients
/// below 4.
const LOST_BY_FLUSHING: f64 = f32::MIN_POSITIVE as f64 * 256.0 * 4.0 * 4.0;
/// A tensor with fewer values may be small by chance, while the terms of its sums are not.
const FEW_VALUES: usize = 64;
const OTHER_SEEDS: std::ops::Range<u64> = 1..5;

/// How far two back ends' results may differ. It follows from what the work is, never from how the crate does it.
#[derive(Clone, Copy)]
pub enum Tolerance {
    /// No order of summation is left open, so the bits must agree.
    Exact,
    /// One op with sums. Its matrix products have this many terms in all, which a library may add one after another.
    OneOp { product_terms: usize },
    /// A layer or a model of several such ops, none of them long.
    SeveralOps,
}

impl Tolerance {
    /// For an op whose products are short, if it has any.
    pub const SHORT_OP: Self = Self::OneOp { product_terms: 0 };

    /// As a share of a tensor's size.
    fn relative(self, dtype: DType) -> Option<f64> {
        let (in_sums, in_halves) = match self {
            Self::Exact => return None,
            // The errors of a long sum add up as a random walk.
            Self::OneOp { product_terms } => ((8.0 * product_terms as f64).sqrt().max(16.0), 4.0),
            Self::SeveralOps => (32.0, 8.0),
        };
        Some(match dtype {
            DType::F64 => (in_sums + F64_LIBRARY_STEPS) * f64::EPSILON,
            DType::F32 => in_sums * epsilon(dtype),
            _ => in_halves * epsilon(dtype),
        })
    }
}

type Tensors = Vec<Vec<f64>>;
type Work<'a> = dyn Fn(&Device, u64) -> Result<Tensors> + 'a;

/// Some seeded work whose results must be the same on every device, but for rounding.
pub struct Check<'a> {
    pub name: String,
    dtype: DType,
    tolerance: Tolerance,
    work: Box<Work<'a>>,
    /// What flushing subnormals may add to any difference.
    floor: f64,
}

impl<'a> Check<'a> {
    /// `work` takes the device and a seed.
    pub fn new(
        name: String,
        dtype: DType,
        tolerance: Tolerance,
        work: impl Fn(&Device, u64) -> Result<Tensors> + 'a,
    ) -> Self {
        Self { name, dtype, tolerance, work: Box::new(work), floor: 0.0 }
    }

    pub fn of_trial(op: &'a Op, trial: Trial) -> Self {
        let Trial { shape, dtype, layout, only_tracked, .. } = trial;
        let alone = only_tracked.map_or(String::new(), |index| format!(", input {index} alone"));
        let name = format!("{}: {dtype:?}, {shape:?}, {layout:?}{alone}", op.name);
        let tolerance = match op.sums {
            Sums::None => Tolerance::Exact,
            Sums::ForParameters if only_tracked == Some(0) => Tolerance::Exact,
            Sums::ForParameters | Sums::Some => Tolerance::SHORT_OP,
            // A weight's gradient sums over the rows instead.
            Sums::Products(count) => Tolerance::OneOp { product_terms: count * shape[2].max(shape[0] * shape[1]) },
            Sums::Chain => Tolerance::SeveralOps,
        };
        Self::new(name, dtype, tolerance, move |device, seed| Trial { seed, ..trial }.run(op, device))
    }

    /// For a back end that may take subnormals for zero.
    pub fn flushing(self, flushes_subnormals: bool) -> Self {
        Self { floor: if flushes_subnormals { LOST_BY_FLUSHING } else { 0.0 }, ..self }
    }

    pub fn run(&self, device: &Device) -> Result<Tensors> {
        (self.work)(device, 0).with_context(|| self.name.clone())
    }

    /// Holds `actual` against the CPU's results. Gives the largest share of a bound on sums that it takes.
    pub fn compare(&self, actual: &Tensors) -> Result<f64> {
        let expected = self.run(&Device::Cpu)?;
        ensure!(actual.len() == expected.len(), "{}: the number of tensors differs", self.name);
        let mut share = 0f64;
        let bounds = self.bounds(&expected)?;
        for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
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
        Ok(share)
    }

    /// One for each tensor. `None` if the work is exact.
    fn bounds(&self, expected: &Tensors) -> Result<Option<Vec<f64>>> {
        let Some(relative) = self.tolerance.relative(self.dtype) else { return Ok(None) };
        Ok(Some(self.sizes(expected)?.iter().map(|size| relative * size + self.floor).collect()))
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
