//! A job and the formula that it runs.

use candle_core::{Result, Storage};

use super::cpu;
#[cfg(any(test, feature = "cuda", feature = "metal"))]
use super::gpu::plan::{Dialect, Plan, Variant};
use super::job::Job;
use super::kernel::Kernel;
use super::work::Work;
use crate::tensor::StorageMut;

pub struct FormulaWork {
    pub job: Job,
    pub kernel: &'static Kernel,
}

impl Work for FormulaWork {
    fn name(&self) -> &'static str {
        self.job.name
    }

    fn run_on_cpu(&self, read: &[&Storage], written: &mut [StorageMut]) -> Result<()> {
        cpu::run(&self.job, &self.kernel.cpu, read, written)
    }

    #[cfg(any(test, feature = "cuda", feature = "metal"))]
    fn plan(&self, dialect: Dialect) -> Result<Plan> {
        Plan::new(&self.job, &self.kernel.gpu, dialect)
    }

    #[cfg(any(test, feature = "cuda", feature = "metal"))]
    fn source(&self, variant: &Variant) -> Result<String> {
        super::gpu::source::print(&self.job, &self.kernel.gpu, variant)
    }
}
