//! One run of the window kernel, as a driver sees it.

use candle_core::DType;

use crate::backend::job::Buffer;

/// A sum along the last axis starts afresh after this many terms, which keeps the rounding error of a long one small.
pub const TERMS_IN_A_BLOCK: usize = 256;

/// How an output pixel combines its taps, channel by channel. A *tap* is one input pixel that it reads, the *source* is
/// the first operand, and the *partner* is the second: a weight, or a max pool's indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fold {
    /// The sum of the sources times the table's weights.
    WeightedSum,
    /// A bias, plus the sum of the sources times their partners.
    Depthwise,
    /// The largest source: the first at a tie, and the last NaN if there is one.
    Max,
    /// That, and its tap's number as a second output.
    MaxWithIndex,
    /// The sum of those sources whose choice, which lies at the same place in the partner, is the tap's number.
    MaxBackward,
    /// The source whose tap's number is the choice, which lies at the output's place in the partner.
    Chosen,
}

/// Every operand has its channels last. Whoever makes one vouches that the table keeps within them.
pub struct WindowJob {
    pub name: &'static str,
    pub fold: Fold,
    pub batch: usize,
    /// Those of the output.
    pub sizes: [usize; 3],
    pub channels: usize,
    pub sources_per_sample: usize,
    /// Zero if all samples share their partners.
    pub partners_per_sample: usize,
    /// The most taps of one pixel.
    pub most_taps: usize,
    /// The table's starts, taps and weights, then the source, and then the partner and the bias if the fold has them.
    pub read: Vec<Buffer>,
    pub written: Vec<DType>,
}

impl WindowJob {
    pub fn pixels(&self) -> usize {
        self.batch * self.sizes.iter().product::<usize>()
    }

    pub fn computes_in_f64(&self) -> bool {
        self.written[0] == DType::F64
    }
}
