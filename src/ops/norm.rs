//! The forward and backward passes of LayerNorm and RMSNorm.

use candle_core::{Result, Shape, Tensor, bail};

use super::arithmetic::{add, mul};
use super::channel_norm::ChannelNorm;
use super::composition::fused_op;
use super::norm_formulas::{Backward, Scale, ScaleAndShift};
use super::views::reshape;
use crate::autograd::{Gradient, Op, Terms};
use crate::backend::{Kernel, Launch, filled, reshaped, sum_partials};
use crate::tensor::check_same_dtype;

/// One normalisation, over the trailing dimensions `shape`.
pub struct Normalisation<'a> {
    pub name: &'static str,
    pub shape: &'a [usize],
    pub weight: Option<&'a Tensor>,
    pub bias: Option<&'a Tensor>,
    pub eps: f64,
    /// Whether the mean is subtracted.
    pub centred: bool,
}

struct Kernels {
    forward: Kernel,
    by_all: Kernel,
    by_input: Kernel,
    by_parameters: Kernel,
}

impl Kernels {
    const fn with<const FULL: bool>(forward: Kernel) -> Self {
        Self {
            forward,
            by_all: Kernel::rows::<Backward<FULL, true, true>, _, _>(),
            by_input: Kernel::rows::<Backward<FULL, true, false>, _, _>(),
            by_parameters: Kernel::rows::<Backward<FULL, false, true>, _, _>(),
        }
    }
}

/// For a norm that neither subtracts the mean nor adds a bias.
static PLAIN: Kernels = Kernels::with::<false>(Kernel::rows::<Scale, _, _>());
/// For a norm that does either.
static FULL: Kernels = Kernels::with::<true>(Kernel::rows::<ScaleAndShift, _, _>());

impl Normalisation<'_> {
    pub fn apply(self, x: &Tensor) -> Result<Tensor> {
        self.check(x)?;
        let Self { name, shape, weight, bias, eps, centred } = self;
        let op = self.op(x)?;
        let length: usize = shape.iter().product();
        let mut rows = x.detach();
        // Keeping the batch's dimensions spares a strided input its copy.
        if shape.len() > 1 {
            let count: usize = x.dims()[..x.rank() - shape.len()].iter().product();
            rows = reshaped(&rows, (count, length))?;
        }
        let scale = match weight {
            Some(weight) => weight.detach().reshape(length)?,
            None => filled(1.0, length, x.dtype(), x.device())?,
        };
        let shift = match bias {
            Some(bias) => Some(bias.detach().reshape(length)?),
            None if centred => Some(filled(0.0, length, x.dtype(), x.device())?),
            None => None,
        };

        let kernels = if shift.is_some() { &FULL } else { &PLAIN };
        let options = [eps, f64::from(centred)];
        let launch = Launch::new(name, &kernels.forward, &rows).options(&options).read(&rows)?.read(&scale)?;
        let [y] = launch.read_all(&shift)?.write(x.dtype()).run()?;

        let bias_index = if weight.is_some() { 2 } else { 1 };
        let parameters = [weight.map(|_| op.needs_grad(1)), bias.map(|_| op.needs_grad(bias_index))];
        let saved = Saved {
            name,
            kernels,
            options,
            rows,
            scale,
            column_sums: if shift.is_some() { 2 } else { 1 },
            input_shape: op.needs_grad(0).then(|| x.shape().clone()),
            parameter_shape: shape.into(),
            parameters,
        };
        op.record(y.with_shape(x.shape()), move |grad| saved.terms(grad))
    }

    /// Under `grad` each row is a channel of a [`ChannelNorm`], which has higher derivatives.
    fn op(&self, x: &Tensor) -> Result<Op> {
        let Self { name, shape, weight, bias, eps, centred } = *self;
        let rows: usize = x.dims()[..x.rank() - shape.len()].iter().product();
        let length: usize = shape.iter().product();
        let [has_weight, has_bias] = [weight, bias].map(|parameter| parameter.is_some());
        fused_op(name, &Vec::from_iter([Some(x), weight, bias].into_iter().flatten()), move |inputs| {
            let norm = ChannelNorm {
                name,
                groups: None,
                weight: None,
                bias: None,
                running: None,
                training: true,
                eps,
                centred,
            };
            let mut y = reshape(&norm.apply(&reshape(&inputs[0], (1, rows, length))?)?, inputs[0].shape())?;
            if has_weight {
                y = mul(&y, &inputs[1])?;
            }
            if has_bias {
                y = add(&y, &inputs[inputs.len() - 1])?;
            }
            Ok(vec![y])
        })
    }

    fn check(&self, x: &Tensor) -> Result<()> {
        let Self { name, shape, eps, .. } = *self;
        if eps.is_nan() || eps < 0.0 {
            bail!("{name}: eps must be at least 0, but is {eps}")
        }
        if shape.is_empty() || !x.dims().ends_with(shape) {
            bail!("{name}: the input's shape {:?} does not end with normalized_shape {shape:?}", x.dims())
        }
        for (role, tensor) in [("weight", self.weight), ("bias", self.bias)] {
            let Some(tensor) = tensor else { continue };
            if tensor.dims() != shape {
                bail!("{name}: the {role} has shape {:?}, but normalized_shape is {shape:?}", tensor.dims())
            }
            check_same_dtype(name, ("input", x), (role, tensor))?;
        }
        Ok(())
    }
}

/// What the backward pass needs.
struct Saved {
    name: &'static str,
    kernels: &'static Kernels,
    options: [f64; 2],
    rows: Tensor,
    scale: Tensor,
    column_sums: usize,
    /// `None` if the input needs no gradient.
    input_shape: Option<Shape>,
    parameter_shape: Shape,
    /// For the weight and the bias, if there is one: whether it needs a gradient.
    parameters: [Option<bool>; 2],
}

impl Saved {
    fn terms(&self, mut grad: Gradient) -> Result<Terms> {
        let Self { rows, kernels, .. } = self;
        if grad.shape() != rows.shape() {
            grad = grad.rearranged(|grad| reshaped(grad, rows.shape()))?;
        }
        let input_needs_grad = self.input_shape.is_some();
        let parameters_need_grad = self.parameters.contains(&Some(true));
        let kernel = match (input_needs_grad, parameters_need_grad) {
            (true, true) => &kernels.by_all,
            (true, false) => &kernels.by_input,
            (false, _) => &kernels.by_parameters,
        };
        let in_place = grad.is_exclusive() && grad.is_contiguous();
        let launch = Launch::new(self.name, kernel, rows).options(&self.options).read(rows)?.read(&self.scale)?;
        let mut launch = match (input_needs_grad, in_place) {
            (true, true) => launch.update(&grad)?,
            (true, false) => launch.read(&grad)?.write(rows.dtype()),
            (false, _) => launch.read(&grad)?,
        };
        if parameters_need_grad {
            launch = (0..self.column_sums).fold(launch, |launch, _| launch.column_sums());
        }
        let mut created = launch.run_for_all()?.into_iter();

        let by_input = match &self.input_shape {
            Some(shape) if in_place => Some(grad.rearranged(|grad| grad.reshape(shape))?.into()),
            Some(shape) => created.next().map(|by_input| by_input.with_shape(shape).into()),
            None => None,
        };
        let mut terms = vec![by_input];
        for needs_grad in self.parameters {
            match (needs_grad, created.next()) {
                (Some(true), Some(partials)) => {
                    terms.push(Some(sum_partials(partials, rows.dtype())?.with_shape(&self.parameter_shape).into()));
                }
                (Some(_), _) => terms.push(None),
                (None, _) => {}
            }
        }
        Ok(terms)
    }
}
