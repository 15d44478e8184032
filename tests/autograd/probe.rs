//! A user's custom op, which runs their code in the middle of a backward pass.

use candle_core::{CpuStorage, CustomOp1, Layout, Result, Shape, Tensor};

/// The identity on a contiguous CPU tensor. Going back, it calls `hook` with its input.
pub fn probe(x: &Tensor, hook: impl Fn(&Tensor) -> Result<()> + Send + Sync + 'static) -> Result<Tensor> {
    x.apply_op1(Probe(hook))
}

struct Probe<F>(F);

impl<F: Fn(&Tensor) -> Result<()>> CustomOp1 for Probe<F> {
    fn name(&self) -> &'static str {
        "probe"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok((storage.clone(), layout.shape().clone()))
    }

    fn bwd(&self, x: &Tensor, _: &Tensor, grad: &Tensor) -> Result<Option<Tensor>> {
        (self.0)(x)?;
        Ok(Some(grad.clone()))
    }
}
