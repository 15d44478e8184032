//! Elementwise functions of one tensor: from a formula to an op with three derivatives.

use candle_core::{Result, Tensor, bail};

use crate::autograd::{Context, Edge, Gradient, Op, Term, Terms, is_recording};
use crate::backend::{FormulaLength, Kernel, Launch, MAX_OPTIONS};
use crate::formula::{Derivative, Formula};
use crate::tensor::{Fresh, Order};

/// A formula's value and its first three derivatives.
pub struct UnaryKernels {
    name: &'static str,
    value_and_slope: [Kernel; 2],
    /// The second and the third. `None` if they are zero.
    higher_derivatives: Option<[Kernel; 2]>,
}

impl UnaryKernels {
    /// With `RANDOM`, the formula's last option is each element's uniform draw.
    pub const fn of<F: Formula<N>, const N: usize, const RANDOM: bool>() -> Self {
        let value_and_slope = [
            Kernel::map_with_halves::<Derivative<F, 0, RANDOM>, 1, 1, N>(),
            Kernel::map_with_halves::<Derivative<F, 1, RANDOM>, 2, 1, N>(),
        ];
        let higher_derivatives = if F::IS_PIECEWISE_LINEAR {
            None
        } else {
            Some([
                Kernel::map::<Derivative<F, 2, RANDOM>, 3, 1, N>(),
                Kernel::map::<Derivative<F, 3, RANDOM>, 4, 1, N>(),
            ])
        };
        Self { name: F::NAME, value_and_slope, higher_derivatives }
    }

    /// For a long formula whose `backward` is `grad` times a slope. Half types then look both up.
    pub const fn tabulated<F: Formula>(length: FormulaLength) -> Self {
        let mut kernels = Self::of::<F, 0, false>();
        kernels.value_and_slope[0] = Kernel::tabulated_values::<Derivative<F, 0, false>>(length);
        kernels.value_and_slope[1] = Kernel::tabulated_slopes::<Derivative<F, 1, false>>();
        kernels
    }

    fn of_order(&self, order: usize) -> Result<&Kernel> {
        match self.value_and_slope.iter().chain(self.higher_derivatives.iter().flatten()).nth(order) {
            Some(kernel) => Ok(kernel),
            None => bail!("{}: derivatives past the third are not supported", self.name),
        }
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

    /// Whether every derivative after the first is zero.
    pub fn is_piecewise_linear(&self) -> bool {
        self.kernels.higher_derivatives.is_none()
    }

    /// The op as autograd sees it.
    pub fn apply(self, x: &Tensor) -> Result<Tensor> {
        let mut op = Op::new(self.kernels.name, &[x])?;
        if self.saves_output {
            return op.record_saving_output(self.value(x)?, move |context, grad| {
                self.backward(context, context.output(), grad)
            });
        }
        let x = op.save(x);
        op.record_with_context(self.value(&x)?, move |context, grad| self.backward(context, &x, grad))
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
        let [] = self.launch(self.kernels.of_order(1)?, x).read(x)?.update(grad)?.run()?;
        Ok(())
    }

    fn launch<'a>(&self, kernel: &'static Kernel, x: &'a Tensor) -> Box<Launch<'a>> {
        let launch = Launch::new(self.kernels.name, kernel, x);
        launch.options(&self.options[..self.option_count]).rng_key(self.rng_key)
    }

    /// The first of `operands` is the input. The derivative's order is the number of the others, which multiply it.
    pub fn derivative(&self, operands: &[&Tensor]) -> Result<Fresh> {
        let x = operands[0];
        let kernel = self.kernels.of_order(operands.len() - 1)?;
        let order = Order::inherited(operands);
        if order == Order::RowMajor
            && let Some(output) =
                kernel.map_contiguous(self.kernels.name, &self.options[..self.option_count], operands)?
        {
            return Ok(output);
        }
        let launch = self.launch(kernel, x).read_all(operands.iter().copied())?;
        let [output] = launch.write_in(order, x.dtype()).run()?;
        Ok(output)
    }

    fn backward(&self, context: &Context, x: &Tensor, grad: Gradient) -> Result<Terms> {
        let term = if is_recording() {
            self.recorded_derivative(&context.inputs[0], x, &[&grad])?
        } else if grad.is_exclusive() && (grad.is_contiguous() || Order::of(&grad).holds(&grad)) {
            self.gradient_in_place(x, &grad)?;
            grad.into()
        } else {
            self.gradient(x, &grad)?.into()
        };
        Ok(vec![Some(term)])
    }

    /// [`derivative`](Self::derivative) as an op of its own. `x` gives the input's values, and `of_x` its edge.
    fn recorded_derivative(self, of_x: &Edge, x: &Tensor, factors: &[&Tensor]) -> Result<Term> {
        let name = self.kernels.name;
        if factors.len() > 1 && self.is_piecewise_linear() {
            return Ok(Term::Zero);
        }
        let of_x = if is_recording() { of_x.clone() } else { Edge::NoGrad };
        let mut op = Op::on_edges(name, vec![of_x]).and(factors)?;
        let x = op.save(x);
        let factors = Vec::from_iter(factors.iter().map(|factor| op.save(factor)));
        let values = self.derivative(&Vec::from_iter([&x].into_iter().chain(&factors)))?;
        let derivative = op.record_with_context(values, move |context, outer| {
            // It is linear in each factor, so `outer` takes that one's place. For `x` it joins them.
            let term = |index: usize| {
                let others = (1..).zip(&factors).filter(|&(other, _)| other != index).map(|(_, factor)| factor);
                self.recorded_derivative(&context.inputs[0], &x, &Vec::from_iter(others.chain([&*outer])))
            };
            (0..=factors.len()).map(|index| context.wants(index).then(|| term(index)).transpose()).collect()
        })?;
        Ok(Term::made_by_op(derivative))
    }
}
