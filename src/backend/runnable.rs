//! A kernel with its arguments, as every driver sees it.

use candle_core::{Result, Storage};

#[cfg(feature = "gpu")]
use super::gpu::plan::{Dialect, Plan, Variant};
use crate::tensor::StorageMut;

/// One call of a formula's kernel or of the window kernel, with everything but its buffers.
pub trait Runnable {
    /// The op's name, for errors.
    fn name(&self) -> &'static str;

    /// Runs the call on the CPU. The buffers are in the order of the operands' slots.
    fn run_on_cpu(&self, read: &[&Storage], written: &mut [StorageMut]) -> Result<()>;

    /// The grid, the arguments and the variant of the kernel with which a GPU would run the call.
    #[cfg(feature = "gpu")]
    fn plan(&self, dialect: Dialect) -> Result<Plan>;

    /// The source code of the variant that a plan asks for.
    #[cfg(feature = "gpu")]
    fn source(&self, variant: &Variant) -> Result<String>;
}
