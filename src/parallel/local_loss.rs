//! How much a rank's gradients count.

use candle_core::{Result, bail};

/// What a rank's loss is, over all the micro-batches of one step.
///
/// The number counts samples or tokens, or sums their class weights. The gradients become those of the mean over all
/// that the ranks have counted, however unevenly the data was split. A rank that counts 0 adds nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum LocalLoss {
    /// The mean of so many terms, as the losses give by default.
    MeanOf(f64),
    /// The sum of so many terms.
    SumOf(f64),
}

impl LocalLoss {
    pub(super) fn count(self) -> Result<f64> {
        let (Self::MeanOf(count) | Self::SumOf(count)) = self;
        if !(count.is_finite() && count >= 0.0) {
            bail!("Replica: the count must be finite and at least 0, but is {count}")
        }
        Ok(count)
    }

    /// What the rank's gradients are multiplied by, when all ranks together count `total`.
    pub(super) fn factor(self, total: f64) -> f64 {
        match self {
            Self::MeanOf(count) | Self::SumOf(count) if count == 0.0 => 0.0,
            Self::MeanOf(count) => count / total,
            Self::SumOf(_) => total.recip(),
        }
    }
}
