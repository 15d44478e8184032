//! Elementwise functions of tensors that broadcast: from a formula to an op with three derivatives.
//!
//! A call may sum its results as it computes them. So a gradient is one more call, of a derivative's kernel, that sums
//! to its input's shape, and nothing of the broadcast shape is stored for it.

use candle_core::{DType, Result, Shape, Tensor, bail};
use smallvec::SmallVec;

use super::integers::{narrowed, widened};
use super::operand::Argument;
use crate::autograd::{Context, Gradient, Op, Term, Terms};
use crate::backend::{Kernel, Mapped, filled};
use crate::formula::{Elementwise, HIGHER_OPTIONS, HigherPartial, MAX_FORMULA_OPTIONS, Partial, Value};
use crate::tensor::{broadcast_shape, check_float, check_same_device, check_same_dtype, compute_dtype, download};

const MAX_INPUTS: usize = 3;

/// A formula's value and its first three derivatives.
struct Kernels {
    name: &'static str,
    reads: [[bool; MAX_INPUTS]; MAX_INPUTS],
    masks: &'static [usize],
    value: Kernel,
    /// One for each input.
    partials: [Option<Kernel>; MAX_INPUTS],
    /// The second and the third. `None` if they are zero.
    higher_partials: Option<[Kernel; 2]>,
}

impl Kernels {
    const fn of<F: Elementwise<I, N>, const I: usize, const N: usize>() -> Self {
        assert!(N <= MAX_FORMULA_OPTIONS, "an elementwise formula takes at most 8 options");
        // Rust can't add to a generic number.
        match I {
            1 => Self::with_operands::<F, I, N, 2, 3, 4>(),
            2 => Self::with_operands::<F, I, N, 3, 4, 5>(),
            3 => Self::with_operands::<F, I, N, 4, 5, 6>(),
            _ => panic!("an elementwise formula takes from 1 to 3 tensors"),
        }
    }

    /// The last three are the numbers of operands of the three derivatives.
    const fn with_operands<F, const I: usize, const N: usize, const D1: usize, const D2: usize, const D3: usize>()
    -> Self
    where
        F: Elementwise<I, N>,
    {
        let mut reads = [[false; MAX_INPUTS]; MAX_INPUTS];
        let mut input = 0;
        while input < I {
            reads[input].split_at_mut(I).0.copy_from_slice(&F::READS[input]);
            input += 1;
        }
        let floats = I - F::MASKS.len();
        let partials = [
            Some(Kernel::map_with_halves::<Partial<F, I, 0>, D1, 1, N>()),
            if floats > 1 { Some(Kernel::map_with_halves::<Partial<F, I, 1>, D1, 1, N>()) } else { None },
            if floats > 2 { Some(Kernel::map_with_halves::<Partial<F, I, 2>, D1, 1, N>()) } else { None },
        ];
        let higher_partials = if F::IS_PIECEWISE_LINEAR {
            None
        } else {
            Some([
                Kernel::map::<HigherPartial<F, I, N>, D2, 1, HIGHER_OPTIONS>(),
                Kernel::map::<HigherPartial<F, I, N>, D3, 1, HIGHER_OPTIONS>(),
            ])
        };
        let value = Kernel::map_with_halves::<Value<F>, I, 1, N>();
        Self { name: F::NAME, reads, masks: F::MASKS, value, partials, higher_partials }
    }
}

/// A formula with its options.
#[derive(Clone)]
pub struct Function {
    name: &'static str,
    kernels: &'static Kernels,
    options: SmallVec<[f64; 2]>,
}

impl Function {
    pub fn new<F: Elementwise<I, N>, const I: usize, const N: usize>(options: [f64; N]) -> Self {
        let kernels = const { &Kernels::of::<F, I, N>() };
        Self { name: kernels.name, kernels, options: SmallVec::from_slice(&options) }
    }

    /// For a formula that serves several functions.
    pub fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    /// The function of a user's arguments. Apart from the masks, which come last, the tensors have one dtype.
    pub fn apply(self, arguments: &[Argument]) -> Result<Tensor> {
        let name = self.name;
        let (values, masks) = arguments.split_at(arguments.len() - self.kernels.masks.len());
        let first_value = values.iter().find_map(|value| value.tensor());
        let first = arguments.iter().find_map(|argument| argument.tensor()).expect("one is a tensor");
        let dtype = first_value.map_or(DType::F32, Tensor::dtype);
        for other in values.iter().filter_map(|value| value.tensor()) {
            check_same_dtype(name, ("first tensor", first), ("other", other))?;
            check_same_device(name, ("first tensor", first), ("other", other))?;
        }
        for mask in masks.iter().filter_map(|mask| mask.tensor()) {
            check_same_device(name, ("input", first), ("mask", mask))?;
            if !mask.dtype().is_int() {
                bail!(
                    "{name}: the mask must hold integers, as a comparison gives, but has dtype {}",
                    mask.dtype().as_str()
                )
            }
        }
        if dtype.is_int() && self.kernels.higher_partials.is_none() {
            return narrowed(name, &self.of_integers(values, masks)?, dtype, first);
        }
        check_float(name, dtype)?;

        let as_tensor = |argument: &Argument| match *argument {
            Argument::Tensor(tensor) => Ok(tensor.clone()),
            Argument::Number(number) => filled(number, (), compute_dtype(dtype), first.device()),
        };
        let inputs: Vec<Tensor> = arguments.iter().map(as_tensor).collect::<Result<_>>()?;
        self.map(&Vec::from_iter(&inputs), dtype)
    }

    fn of_integers(self, values: &[Argument], masks: &[Argument]) -> Result<Tensor> {
        let value = |value: &Argument| match *value {
            Argument::Tensor(tensor) => widened(self.name, tensor),
            Argument::Number(number) => Tensor::new(number, &candle_core::Device::Cpu),
        };
        let masks = masks.iter().filter_map(|mask| mask.tensor()).map(download);
        let inputs: Vec<Tensor> = values.iter().map(value).chain(masks).collect::<Result<_>>()?;
        self.map(&Vec::from_iter(&inputs), DType::F64)
    }

    /// The results in `dtype`, for inputs that are all f64 or all of other floats.
    pub fn map(self, inputs: &[&Tensor], dtype: DType) -> Result<Tensor> {
        let shape = broadcast_shape(self.name, &Vec::from_iter(inputs.iter().map(|input| input.dims())))?;
        Call { function: self, by: SmallVec::new(), shape: shape.clone() }.run(inputs, &shape, dtype)
    }

    /// Their sums over each dimension that `shape` has as 1.
    pub fn sum(self, inputs: &[&Tensor], shape: &Shape, dtype: DType) -> Result<Tensor> {
        let whole = broadcast_shape(self.name, &Vec::from_iter(inputs.iter().map(|input| input.dims())))?;
        Call { function: self, by: SmallVec::new(), shape: whole }.run(inputs, shape, dtype)
    }
}

/// A function or one of its derivatives. The operands are the function's inputs, and then a factor for each order.
#[derive(Clone)]
struct Call {
    function: Function,
    /// The input that each derivative is taken by.
    by: SmallVec<[usize; 3]>,
    /// What the operands broadcast to.
    shape: Shape,
}

/// What a backward pass knows of an operand.
struct Saved {
    /// `None` if no gradient reads it.
    tensor: Option<Tensor>,
    shape: Shape,
    dtype: DType,
}

impl Call {
    /// The results, summed to `shape`.
    fn run(self, operands: &[&Tensor], shape: &Shape, dtype: DType) -> Result<Tensor> {
        let name = self.function.name;
        let mut op = Op::new(name, operands)?;
        let mut saved = Vec::new();
        for (index, operand) in operands.iter().enumerate() {
            let is_read_for = |by: usize| op.needs_grad(by) && self.function.kernels.reads[by][index];
            let is_read = !self.by.is_empty() || (0..operands.len()).any(is_read_for);
            let tensor = is_read.then(|| op.save(operand));
            saved.push(Saved { tensor, shape: operand.shape().clone(), dtype: operand.dtype() });
        }
        let (kernel, options) = self.kernel()?;
        let values = Mapped { name, kernel, operands, options: &options, shape: &self.shape }.sum_to(shape, dtype)?;
        op.record_with_context(values, move |context, grad| self.terms(context, &saved, &grad))
    }

    fn kernel(&self) -> Result<(&'static Kernel, SmallVec<[f64; HIGHER_OPTIONS]>)> {
        let Function { name, kernels, ref options } = self.function;
        let mut options = SmallVec::from_slice(options);
        let kernel = match self.by[..] {
            [] => Some(&kernels.value),
            [by] => kernels.partials[by].as_ref(),
            _ => {
                options.resize(MAX_FORMULA_OPTIONS, 0.0);
                options.extend(self.by.iter().map(|&by| by as f64));
                options.resize(HIGHER_OPTIONS, 0.0);
                kernels.higher_partials.as_ref().and_then(|higher| higher.get(self.by.len() - 2))
            }
        };
        match kernel {
            Some(kernel) => Ok((kernel, options)),
            None => bail!("{name}: derivatives past the third are not supported"),
        }
    }

    fn terms(&self, context: &Context, saved: &[Saved], grad: &Gradient) -> Result<Terms> {
        (0..saved.len()).map(|index| context.wants(index).then(|| self.term(index, saved, grad)).transpose()).collect()
    }

    fn term(&self, index: usize, saved: &[Saved], grad: &Tensor) -> Result<Term> {
        let kernels = self.function.kernels;
        let inputs = saved.len() - self.by.len();
        let mut call = self.clone();
        // An input that the kernel doesn't read still needs an operand.
        let unread = grad.detach();
        let mut operands = Vec::from_iter(saved.iter().map(|saved| saved.tensor.as_ref().unwrap_or(&unread)));
        if index >= inputs {
            // It is linear in each factor, so the gradient takes that one's place.
            operands[index] = grad;
        } else if !self.by.is_empty() && kernels.higher_partials.is_none() {
            return Ok(Term::Zero);
        } else {
            call.by.push(index);
            operands.push(grad);
        }
        call.run(&operands, &saved[index].shape, saved[index].dtype).map(Term::made_by_op)
    }
}

/// Runs `formula` on `inputs`, which broadcast, as one kernel. Its gradients and two more derivatives come with it.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// use candle_layers::{Elementwise, Real, functional};
///
/// struct Modulate;
///
/// impl Elementwise<3> for Modulate {
///     const NAME: &str = "modulate";
///
///     #[inline(always)]
///     fn value<R: Real>([x, scale, shift]: [R; 3], _: [R; 0]) -> R {
///         x * (scale + 1.0) + shift
///     }
/// }
///
/// let x = Tensor::new(&[[1f32, 2.0], [3.0, 4.0]], &Device::Cpu)?;
/// let row = Tensor::new(&[1f32, 0.0], &Device::Cpu)?;
/// let y = functional::fuse(Modulate, [&x, &row, &row], [])?;
/// assert_eq!(y.to_vec2::<f32>()?, [[3.0, 2.0], [7.0, 4.0]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn fuse<F: Elementwise<I, N>, const I: usize, const N: usize>(
    _formula: F,
    inputs: [&Tensor; I],
    options: [f64; N],
) -> Result<Tensor> {
    if let Some(index) = options.iter().position(|option| option.is_nan()) {
        bail!("{}: option {index} is NaN", F::NAME)
    }
    Function::new::<F, I, N>(options).apply(&inputs.map(Argument::Tensor))
}
