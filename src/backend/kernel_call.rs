//! A job and the formula that it runs.

use candle_core::{Result, Storage};

use super::cpu;
#[cfg(feature = "gpu")]
use super::gpu::plan::{Dialect, Plan, Variant};
use super::job::Job;
use super::kernel::Kernel;
use super::runnable::Runnable;
use crate::tensor::StorageMut;

pub struct KernelCall<'a> {
    pub job: &'a Job,
    pub kernel: &'static Kernel,
}

impl Runnable for KernelCall<'_> {
    fn name(&self) -> &'static str {
        self.job.name
    }

    fn run_on_cpu(&self, read: &[&Storage], written: &mut [StorageMut]) -> Result<()> {
        cpu::run(self.job, &self.kernel.cpu, read, written)
    }

    #[cfg(feature = "gpu")]
    fn plan(&self, dialect: Dialect) -> Result<Plan> {
        Plan::new(self.job, &self.kernel.gpu, dialect)
    }

    #[cfg(feature = "gpu")]
    fn source(&self, variant: &Variant) -> Result<String> {
        super::gpu::source::print(self.job, &self.kernel.gpu, variant)
    }
}
