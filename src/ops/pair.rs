//! The backward kernel of an elementwise op with two inputs.

use candle_core::{DType, Result, Tensor};

use crate::backend::{Kernel, Launch};
use crate::formula::{Map, OneOutput};
use crate::tensor::{Fresh, Order};

/// Kernels from the two inputs and the output's gradient to the inputs' gradients: both, or either one alone.
pub struct PairGradients {
    pub both: Kernel,
    first: Kernel,
    second: Kernel,
}

impl PairGradients {
    pub const fn of<M: Map<3, 2, P>, const P: usize>() -> Self {
        Self {
            both: Kernel::map_with_halves::<M, 3, 2, P>(),
            first: Kernel::map::<OneOutput<M, 2, 0>, 3, 1, P>(),
            second: Kernel::map::<OneOutput<M, 2, 1>, 3, 1, P>(),
        }
    }

    /// Computes each gradient for which `grad_dtypes` has a dtype. The other operands are broadcast to the first.
    pub fn run(
        &'static self,
        name: &'static str,
        operands: [&Tensor; 3],
        options: &[f64],
        grad_dtypes: [Option<DType>; 2],
    ) -> Result<[Option<Fresh>; 2]> {
        let [first, second, grad] = operands;
        let launch = |kernel| Launch::new(name, kernel, first).options(options).read(first)?.read(second)?.read(grad);
        let order = Order::inherited(&operands);
        match grad_dtypes {
            [Some(first), Some(second)] => {
                Ok(launch(&self.both)?.write_in(order, first).write_in(order, second).run()?.map(Some))
            }
            [Some(dtype), None] => {
                launch(&self.first)?.write_in(order, dtype).run().map(|[by_first]| [Some(by_first), None])
            }
            [None, Some(dtype)] => {
                launch(&self.second)?.write_in(order, dtype).run().map(|[by_second]| [None, Some(by_second)])
            }
            [None, None] => Ok([None, None]),
        }
    }
}
