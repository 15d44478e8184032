//! The generator that initialisers draw from.

use std::collections::VecDeque;
use std::fmt;

use rand_mt::Mt;
use serde::{Deserialize, Serialize};

use super::seed::{derive, fresh_seed};
use super::stream::Stream;

/// The words of MT19937's state.
const STATE_WORDS: usize = 624;
const FORMAT_VERSION: u32 = 1;

/// A seeded source of random numbers that follows PyTorch's CPU stream.
///
/// `Generator::new(7)` gives the weights that `torch.manual_seed(7)` gives, on every device. It also hands out
/// the seeds of RReLU and Dropout layers, without moving that stream. Serialise it to resume a run exactly.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "State", try_from = "State")]
pub struct Generator {
    seed: u64,
    twister: Mt,
    /// Words that come before the twister's, after a restore.
    upcoming: VecDeque<u32>,
    /// The second of a pair of normals.
    pub(super) spare_normal: Option<f64>,
    /// How many streams it has handed out.
    streams: u64,
}

impl Generator {
    /// A generator with this seed. As in PyTorch, the weights depend only on its low 32 bits.
    pub fn new(seed: u64) -> Self {
        Self { seed, twister: Mt::new(seed as u32), upcoming: VecDeque::new(), spare_normal: None, streams: 0 }
    }

    /// A random order of `0..length`, as `torch.randperm` gives, for shuffling data.
    pub fn permutation(&mut self, length: u32) -> Vec<u32> {
        let mut order: Vec<u32> = (0..length).collect();
        for index in 0..length.saturating_sub(1) {
            let other = index + self.word() % (length - index);
            order.swap(index as usize, other as usize);
        }
        order
    }

    pub(super) fn word(&mut self) -> u32 {
        self.upcoming.pop_front().unwrap_or_else(|| self.twister.next_u32())
    }

    /// Runs `draw`, and restores the generator's state if it fails.
    pub(crate) fn rewind_on_error<T, E>(&mut self, draw: impl FnOnce(&mut Self) -> Result<T, E>) -> Result<T, E> {
        let before = self.clone();
        let result = draw(self);
        if result.is_err() {
            *self = before;
        }
        result
    }

    /// Goes back to the numbers that `earlier` would draw next. The seeds of streams go on.
    pub(crate) fn rewind_draws_to(&mut self, earlier: &Self) {
        *self = Self { streams: self.streams, ..earlier.clone() };
    }

    pub(crate) fn next_seed(&mut self) -> u64 {
        self.word().into()
    }

    pub(crate) fn stream(&mut self) -> Stream {
        self.streams = self.streams.wrapping_add(1);
        Stream::new(Some(derive(self.seed, self.streams)))
    }
}

/// A generator seeded by the system.
impl Default for Generator {
    fn default() -> Self {
        Self::new(fresh_seed())
    }
}

impl fmt::Debug for Generator {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Generator").field("seed", &self.seed).finish_non_exhaustive()
    }
}

/// The stored form. A twister is determined by its next 624 words.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct State {
    version: u32,
    seed: u64,
    streams: u64,
    spare_normal: Option<f64>,
    upcoming: VecDeque<u32>,
}

impl From<Generator> for State {
    fn from(mut generator: Generator) -> Self {
        let upcoming = (0..STATE_WORDS).map(|_| generator.word()).collect();
        let Generator { seed, streams, spare_normal, .. } = generator;
        Self { version: FORMAT_VERSION, seed, streams, spare_normal, upcoming }
    }
}

impl TryFrom<State> for Generator {
    type Error = String;

    fn try_from(State { version, seed, streams, spare_normal, upcoming }: State) -> Result<Self, String> {
        if version != FORMAT_VERSION {
            return Err(format!(
                "the generator's format version is {version}, and this release reads {FORMAT_VERSION}"
            ));
        }
        // A twister of zeros would give zeros for ever.
        let is_all_zero = upcoming.iter().all(|&word| word == 0);
        match Mt::recover(upcoming.iter().copied()) {
            Ok(twister) if !is_all_zero => Ok(Self { seed, twister, upcoming, spare_normal, streams }),
            _ => Err(format!("upcoming: expected {STATE_WORDS} words, not all zero")),
        }
    }
}
