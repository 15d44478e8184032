//! Adds a tensor whose values are already computed to candle's graph, as a custom op.

use std::sync::Mutex;

use candle_core::{CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, Layout, MetalStorage};
use candle_core::{Result, Shape, Storage, Tensor, bail};

use crate::tensor::{Fresh, lock};

/// The most inputs of one of candle's custom ops.
pub const MAX_PARENTS: usize = 3;

/// One entry for each parent, and `None` in the rest.
pub type ParentGradients = [Option<Tensor>; MAX_PARENTS];

/// Makes `output`, in its stored shape, a tensor that depends on `parents`. `backward` takes the parents and the
/// output's gradient, and lives as long as the tensor does.
pub fn attach(
    name: &'static str,
    parents: &[&Tensor],
    output: Fresh,
    backward: impl Fn(&[&Tensor], &Tensor) -> Result<ParentGradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    let op = Precomputed { name, output: Mutex::new(Some(output)), backward };
    match parents {
        [a] => a.apply_op1(op),
        [a, b] => a.apply_op2(b, op),
        [a, b, c] => a.apply_op3(b, c, op),
        _ => bail!("{name}: a custom op has from 1 to {MAX_PARENTS} inputs"),
    }
}

struct Precomputed<B> {
    name: &'static str,
    output: Mutex<Option<Fresh>>,
    backward: B,
}

/// The forward methods of a custom op with one pair of arguments for each `$input`. candle has a trait for each count.
macro_rules! forward_methods {
    ($($input:ident)+) => {
        fn name(&self) -> &'static str {
            self.name
        }

        forward_methods!(@device cpu_fwd Cpu CpuStorage $($input)+);
        forward_methods!(@device cuda_fwd Cuda CudaStorage $($input)+);
        forward_methods!(@device metal_fwd Metal MetalStorage $($input)+);
    };
    (@device $method:ident $variant:ident $storage:ident $($input:ident)+) => {
        fn $method(&self, $($input: &$storage, _: &Layout),+) -> Result<($storage, Shape)> {
            match lock(&self.output).take() {
                Some(Fresh { storage: Storage::$variant(storage), shape, .. }) => Ok((storage, shape)),
                _ => bail!("{}: the output is not on its inputs' device", self.name),
            }
        }
    };
}

impl<B: Fn(&[&Tensor], &Tensor) -> Result<ParentGradients>> CustomOp1 for Precomputed<B> {
    forward_methods!(_a);

    fn bwd(&self, a: &Tensor, _: &Tensor, grad: &Tensor) -> Result<Option<Tensor>> {
        let [by_a, ..] = (self.backward)(&[a], grad)?;
        Ok(by_a)
    }
}

impl<B: Fn(&[&Tensor], &Tensor) -> Result<ParentGradients>> CustomOp2 for Precomputed<B> {
    forward_methods!(_a _b);

    fn bwd(&self, a: &Tensor, b: &Tensor, _: &Tensor, grad: &Tensor) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let [by_a, by_b, _] = (self.backward)(&[a, b], grad)?;
        Ok((by_a, by_b))
    }
}

impl<B: Fn(&[&Tensor], &Tensor) -> Result<ParentGradients>> CustomOp3 for Precomputed<B> {
    forward_methods!(_a _b _c);

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        c: &Tensor,
        _: &Tensor,
        grad: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        (self.backward)(&[a, b, c], grad).map(Into::into)
    }
}
