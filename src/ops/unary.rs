//! Elementwise functions of one tensor: from a formula to a twice-differentiable op.

use candle_core::{Result, Tensor};

use crate::autograd::{keeps_backward_graph, record_differentiable, record_final};
use crate::backend::{Kernel, Launch, MAX_OPTIONS};
use crate::formula::{Derivative, Formula};
use crate::tensor::Fresh;

/// A formula's value and its first two derivatives.
pub struct UnaryKernels {
    name: &'static str,
    derivatives: [Kernel; 3],
}

impl UnaryKernels {
    /// With `RANDOM`, the formula's last option is each element's uniform draw.
    pub const fn of<F: Formula<N>, const N: usize, const RANDOM: bool>() -> Self {
        let derivatives = [
            Kernel::map_with_bf16::<Derivative<F, 0, RANDOM>, 1, 1, N>(),
            Kernel::map_with_bf16::<Derivative<F, 1, RANDOM>, 2, 1, N>(),
            Kernel::map::<Derivative<F, 2, RANDOM>, 3, 1, N>(),
        ];
        Self { name: F::NAME, derivatives }
    }
}

/// One application of a formula: its options, and the key from which it draws.
#[derive(Clone, Copy)]
pub struct Unary {
    kernels: &'static UnaryKernels,
    options: [f64; MAX_OPTIONS],
    option_count: usize,
    noise_key: u64,
}

impl Unary {
    pub fn new<F: Formula<N>, const N: usize>(options: [f64; N]) -> Self {
        Self::with_kernels(const { &UnaryKernels::of::<F, N, false>() }, &options, 0)
    }

    pub fn with_kernels(kernels: &'static UnaryKernels, given: &[f64], noise_key: u64) -> Self {
        let mut options = [0.0; MAX_OPTIONS];
        options[..given.len()].copy_from_slice(given);
        Self { kernels, options, option_count: given.len(), noise_key }
    }

    /// The op as autograd sees it. `inplace` is ignored where overwriting `x` would be wrong.
    pub fn apply(self, x: &Tensor, inplace: bool) -> Result<Tensor> {
        if x.track_op() {
            let input = x.clone();
            return record_differentiable(self.kernels.name, &[x], self.value(x)?, move |_, grad| {
                Ok(vec![Some(self.backward(&input, grad)?)])
            });
        }
        if inplace && !x.layout().has_internal_overlap() {
            let [] = self.launch(0, x).update(x)?.run()?;
            return Ok(x.clone());
        }
        Ok(self.value(x)?.into_tensor())
    }

    pub fn value(self, x: &Tensor) -> Result<Fresh> {
        self.derivative(x, &[])
    }

    pub fn gradient(self, x: &Tensor, grad: &Tensor) -> Result<Fresh> {
        self.derivative(x, &[grad])
    }

    /// Turns `grad`, which nothing else may hold, into the gradient.
    pub fn gradient_in_place(self, x: &Tensor, grad: &Tensor) -> Result<()> {
        self.launch(1, x).read(x)?.update(grad)?.run().map(|[]| ())
    }

    fn launch<'a>(&'a self, order: usize, x: &'a Tensor) -> Launch<'a> {
        let launch = Launch::new(self.kernels.name, &self.kernels.derivatives[order], x);
        launch.options(&self.options[..self.option_count]).noise_key(self.noise_key)
    }

    /// The derivative whose order is the number of `grads`, times all of them.
    pub(crate) fn derivative(self, x: &Tensor, grads: &[&Tensor]) -> Result<Fresh> {
        let launch = grads.iter().try_fold(self.launch(grads.len(), x).read(x)?, |launch, grad| launch.read(grad))?;
        let [output] = launch.write(x.dtype()).run()?;
        Ok(output)
    }

    fn backward(self, x: &Tensor, grad: &Tensor) -> Result<Tensor> {
        let gradient = self.gradient(x, grad)?;
        if !keeps_backward_graph() {
            return Ok(gradient.into_tensor());
        }
        let (name, inputs) = (self.kernels.name, [x.clone(), grad.clone()]);
        record_differentiable(name, &[x, grad], gradient, move |_, outer| {
            let [x, grad] = &inputs;
            let by_x = record_final(name, "third", &[x, grad, outer], self.derivative(x, &[grad, outer])?)?;
            // The gradient is linear in `grad`.
            let by_grad = grad.track_op().then(|| self.backward(x, outer)).transpose()?;
            Ok(vec![Some(by_x), by_grad])
        })
    }
}
