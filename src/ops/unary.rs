//! Elementwise functions of one tensor: from a formula to a twice-differentiable op.

use candle_core::{Result, Tensor};

use crate::autograd::{Gradient, Op, Term, creates_graph, requires_grad};
use crate::backend::{FormulaLength, Kernel, Launch, MAX_OPTIONS};
use crate::formula::{Derivative, Formula};
use crate::tensor::{Fresh, Order};

/// A formula's value and its first two derivatives.
pub struct UnaryKernels {
    name: &'static str,
    derivatives: [Kernel; 3],
}

impl UnaryKernels {
    /// With `RANDOM`, the formula's last option is each element's uniform draw.
    pub const fn of<F: Formula<N>, const N: usize, const RANDOM: bool>() -> Self {
        let derivatives = [
            Kernel::map_with_halves::<Derivative<F, 0, RANDOM>, 1, 1, N>(),
            Kernel::map_with_halves::<Derivative<F, 1, RANDOM>, 2, 1, N>(),
            Kernel::map::<Derivative<F, 2, RANDOM>, 3, 1, N>(),
        ];
        Self { name: F::NAME, derivatives }
    }

    /// For a long formula whose `backward` is `grad` times a slope. Half types then look both up.
    pub const fn tabulated<F: Formula>(length: FormulaLength) -> Self {
        let mut kernels = Self::of::<F, 0, false>();
        kernels.derivatives[0] = Kernel::tabulated_values::<Derivative<F, 0, false>>(length);
        kernels.derivatives[1] = Kernel::tabulated_slopes::<Derivative<F, 1, false>>();
        kernels
    }
}

/// One application of a formula: its options, and the key of its random numbers.
#[derive(Clone, Copy)]
pub struct Unary {
    kernels: &'static UnaryKernels,
    options: [f64; MAX_OPTIONS],
    option_count: usize,
    rng_key: u64,
    saves_output: bool,
}

impl Unary {
    pub fn new<F: Formula<N>, const N: usize>(options: [f64; N]) -> Self {
        Self::with_kernels(const { &UnaryKernels::of::<F, N, false>() }, &options, 0)
    }

    pub fn with_kernels(kernels: &'static UnaryKernels, given: &[f64], rng_key: u64) -> Self {
        let mut options = [0.0; MAX_OPTIONS];
        options[..given.len()].copy_from_slice(given);
        Self { kernels, options, option_count: given.len(), rng_key, saves_output: false }
    }

    /// For a formula whose slope at its output is that at its input. The next layer often saves the output anyway.
    pub(crate) fn saving_output(self, saves_output: bool) -> Self {
        Self { saves_output, ..self }
    }

    /// The op as autograd sees it. `inplace` is ignored where overwriting `x` would be wrong.
    pub fn apply(self, x: &Tensor, inplace: bool) -> Result<Tensor> {
        if requires_grad(x) {
            let op = Op::new(self.kernels.name, &[x]).twice_differentiable();
            if self.saves_output && !creates_graph() {
                return op.record_saving_output(self.value(x)?, move |y, grad| Ok(vec![Some(self.backward(y, grad)?)]));
            }
            let input = op.save(x);
            return op.record(self.value(x)?, move |grad| Ok(vec![Some(self.backward(&input, grad)?)]));
        }
        if inplace && !x.track_op() && !x.layout().has_internal_overlap() {
            let [] = self.launch(0, x).update(x)?.run()?;
            return Ok(x.clone());
        }
        Ok(self.value(x)?.into_tensor())
    }

    /// The values, untracked.
    pub fn value(&self, x: &Tensor) -> Result<Fresh> {
        self.derivative(&[x])
    }

    /// `grad` times the slope at `x`, untracked.
    pub fn gradient(&self, x: &Tensor, grad: &Tensor) -> Result<Fresh> {
        self.derivative(&[x, grad])
    }

    /// Turns `grad`, which nothing else may hold, into the gradient.
    pub fn gradient_in_place(&self, x: &Tensor, grad: &Tensor) -> Result<()> {
        let [] = self.launch(1, x).read(x)?.update(grad)?.run()?;
        Ok(())
    }

    fn launch<'a>(&self, order: usize, x: &'a Tensor) -> Box<Launch<'a>> {
        let launch = Launch::new(self.kernels.name, &self.kernels.derivatives[order], x);
        launch.options(&self.options[..self.option_count]).rng_key(self.rng_key)
    }

    /// The first of `operands` is the input. The derivative's order is the number of the others, which multiply it.
    pub fn derivative(&self, operands: &[&Tensor]) -> Result<Fresh> {
        let x = operands[0];
        let kernel = &self.kernels.derivatives[operands.len() - 1];
        let order = Order::inherited(operands);
        if order == Order::RowMajor
            && let Some(output) =
                kernel.map_contiguous(self.kernels.name, &self.options[..self.option_count], operands)?
        {
            return Ok(output);
        }
        let launch = self.launch(operands.len() - 1, x).read_all(operands.iter().copied())?;
        let [output] = launch.write_in(order, x.dtype()).run()?;
        Ok(output)
    }

    fn backward(&self, x: &Tensor, grad: Gradient) -> Result<Term> {
        if creates_graph() {
            return Ok(Gradient::shared(self.tracked_gradient(x, &grad)?).into());
        }
        if grad.is_exclusive() && (grad.is_contiguous() || Order::of(&grad).holds(&grad)) {
            self.gradient_in_place(x, &grad)?;
            return Ok(grad.into());
        }
        Ok(self.gradient(x, &grad)?.into())
    }

    /// The gradient as an op of its own, whose backward pass gives the second derivative.
    fn tracked_gradient(self, x: &Tensor, grad: &Tensor) -> Result<Tensor> {
        let name = self.kernels.name;
        let op = Op::new(name, &[x, grad]).twice_differentiable();
        let grad_needs_grad = op.needs_grad(1);
        let values = self.gradient(x, grad)?;
        let x = op.save(x);
        let grad = op.save(grad);
        op.record(values, move |outer| {
            let curvature = self.derivative(&[&x, &grad, &outer])?;
            let by_x = Op::new(name, &[&x, &grad, &outer]).record_not_differentiable("third", curvature)?;
            // The gradient is linear in `grad`.
            let by_grad = if grad_needs_grad { Some(self.backward(&x, outer)?) } else { None };
            Ok(vec![Some(Gradient::shared(by_x).into()), by_grad])
        })
    }
}
