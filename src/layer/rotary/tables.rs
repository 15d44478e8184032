//! The cosines and sines of runs of positions.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};

use crate::tensor::{Backend, collected, compute_dtype, convert, reserve, upload};

thread_local! {
    /// The tables last made, the latest first, so that a step on a GPU uploads none. Each thread has its own, because
    /// on CUDA nothing orders one thread's uploads and frees with another's launches.
    static CACHE: RefCell<VecDeque<(Key, Tables)>> = const { RefCell::new(VecDeque::new()) };
}

const MAX_CACHED: usize = 8;
/// A table reaches past its last position by up to this many elements, so that it serves the next tokens too.
const SPARE_ELEMENTS: usize = 1 << 15;

#[derive(Clone, Copy, PartialEq)]
pub struct Frequencies {
    pub dim: usize,
    pub base: f64,
}

#[derive(Clone, Copy, PartialEq)]
struct Key {
    frequencies: Frequencies,
    dtype: DType,
    backend: Backend,
}

/// Each has a row for each position, and a column for each pair.
#[derive(Clone)]
pub struct Tables {
    pub positions: Range<usize>,
    pub cos: Tensor,
    pub sin: Tensor,
}

impl Tables {
    /// Tables for turning `x`, which has at least these positions.
    pub fn covering(positions: Range<usize>, frequencies: Frequencies, x: &Tensor) -> Result<Self> {
        let key = Key { frequencies, dtype: compute_dtype(x.dtype()), backend: Backend::of(x.device()) };
        let is_alike = |(known, tables): &(Key, Self)| *known == key && tables.cos.device().same_device(x.device());
        let serves = |entry: &&(Key, Self)| is_alike(entry) && entry.1.covers(&positions);
        if let Some(tables) = CACHE.with_borrow(|cache| cache.iter().find(serves).map(|(_, tables)| tables.clone())) {
            return Ok(tables);
        }
        let spare = SPARE_ELEMENTS / frequencies.dim.max(1);
        let tables = Self::new(positions.start..positions.end + spare, &key, x.device())?;
        CACHE.with_borrow_mut(|cache| {
            cache.retain(|entry| !(is_alike(entry) && tables.covers(&entry.1.positions)));
            cache.truncate(MAX_CACHED - 1);
            cache.push_front((key, tables.clone()));
        });
        Ok(tables)
    }

    fn covers(&self, positions: &Range<usize>) -> bool {
        self.positions.start <= positions.start && positions.end <= self.positions.end
    }

    fn new(positions: Range<usize>, key: &Key, device: &Device) -> Result<Self> {
        let Frequencies { dim, base } = key.frequencies;
        let angular_frequencies = collected((0..dim / 2).map(|pair| libm::pow(base, -2.0 * pair as f64 / dim as f64)))?;
        let shape = (positions.len(), angular_frequencies.len());
        let table = |function: fn(f64) -> f64| {
            let mut values = reserve(shape.0 * shape.1)?;
            for position in positions.clone() {
                values.extend(angular_frequencies.iter().map(|frequency| function(position as f64 * frequency)));
            }
            upload(&convert(&Tensor::from_vec(values, shape, &Device::Cpu)?, key.dtype)?, device)
        };
        Ok(Self { cos: table(libm::cos)?, sin: table(libm::sin)?, positions })
    }
}
