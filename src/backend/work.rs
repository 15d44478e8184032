//! One launch, as every driver sees it.

use candle_core::{Result, Storage};

#[cfg(any(test, feature = "cuda", feature = "metal"))]
use super::gpu::plan::{Dialect, Plan, Variant};
use crate::tensor::StorageMut;

/// A launch of a formula or of the window kernel, apart from its buffers.
pub trait Work {
    /// The op's, for errors.
    fn name(&self) -> &'static str;

    fn run_on_cpu(&self, read: &[&Storage], written: &mut [StorageMut]) -> Result<()>;

    #[cfg(any(test, feature = "cuda", feature = "metal"))]
    fn plan(&self, dialect: Dialect) -> Result<Plan>;

    /// The text of the kernel that a plan asks for.
    #[cfg(any(test, feature = "cuda", feature = "metal"))]
    fn source(&self, variant: &Variant) -> Result<String>;
}
