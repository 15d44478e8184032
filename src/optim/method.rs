//! What an optimiser is: its options, and how they update one weight.

use std::marker::PhantomData;

use candle_core::{DType, Result, Tensor};

use crate::backend::{Kernel, Launch};
use crate::formula::{Map, Real};

/// An optimiser's options.
pub trait Method {
    /// The name of PyTorch's class.
    fn name(&self) -> &'static str;

    fn common(&self) -> Common;

    /// The tensors that it keeps for a weight of this shape. They start at zero.
    fn state(&self, dims: &[usize]) -> Vec<State>;

    /// Why it can't train a weight of this shape, if it can't.
    fn unsupported_shape(&self, _dims: &[usize]) -> Option<&'static str> {
        None
    }

    fn step<'a>(&self, update: Update<'a>) -> Result<Pending<'a>>;
}

/// One of the tensors that an optimiser keeps for a weight.
#[derive(PartialEq)]
pub struct State {
    /// PyTorch's.
    pub name: &'static str,
    pub dims: Vec<usize>,
    /// With none, the f32 or f64 that the weight is computed in.
    pub dtype: Option<DType>,
}

impl State {
    /// Floats of one shape.
    pub fn each(names: &[&'static str], dims: &[usize]) -> Vec<Self> {
        names.iter().map(|name| Self { name, dims: dims.into(), dtype: None }).collect()
    }
}

/// The launch that is still to take a weight's step, if any. A GPU runs those of many weights as one.
pub type Pending<'a> = Option<Box<Launch<'a>>>;

/// The options that every optimiser has.
#[derive(Clone, Copy)]
pub struct Common {
    pub lr: f64,
    pub weight_decay: f64,
    /// Whether the decay shrinks the weight directly. Otherwise it joins the gradient.
    pub is_decoupled: bool,
    pub maximize: bool,
}

/// One step of one weight.
#[derive(Clone, Copy)]
pub struct Update<'a> {
    pub name: &'static str,
    /// With this step's learning rate, and this weight's decay.
    pub common: Common,
    pub gradient: &'a Tensor,
    pub weight: &'a Tensor,
    pub state: &'a [Tensor],
    /// The rounding error of a half-precision weight, carried to the next step.
    pub remainder: Option<&'a Tensor>,
    /// How many steps the weight has taken, including this one.
    pub count: u64,
}

/// The formula of an optimiser that keeps `S` tensors for each weight.
pub trait Rule<const S: usize>: 'static {
    /// Updates the state, and returns what to subtract from the weight.
    fn step<R: Real>(gradient: R, state: &mut [R; S], options: [R; 6]) -> R;
}

/// A [`Rule`], compiled for weights without a remainder and with one. [`kernels!`] makes it.
pub struct Kernels {
    pub plain: Kernel,
    pub with_remainder: Kernel,
}

/// `kernels!(Rule, S)`. It is a macro because stable Rust can't add to a generic constant.
macro_rules! kernels {
    ($rule:ty, $state:literal) => {{
        use $crate::backend::Kernel;
        use $crate::optim::method::{Kernels, Step};
        static KERNELS: Kernels = Kernels {
            plain: Kernel::map::<Step<$rule, $state>, { $state + 2 }, { $state + 1 }, _>(),
            with_remainder: Kernel::map_with_mixed_dtypes::<Step<$rule, $state>, { $state + 3 }, { $state + 2 }, _>(),
        };
        &KERNELS
    }};
}
pub(super) use kernels;

impl<'a> Update<'a> {
    /// The launch that updates the weight and its state in one pass. `options` are the rule's, at most six.
    pub fn apply(self, kernels: &'static Kernels, options: &[f64]) -> Result<Pending<'a>> {
        let Common { lr, weight_decay, is_decoupled, maximize } = self.common;
        let sign = if maximize { -1.0 } else { 1.0 };
        let penalty = if is_decoupled { 0.0 } else { weight_decay };
        let shrinkage = if is_decoupled { lr * weight_decay } else { 0.0 };
        // `Step` takes five options of its own, and hands the other six to the rule.
        let mut all = [0.0; 11];
        all[..3].copy_from_slice(&[sign, penalty, shrinkage]);
        all[3..5].copy_from_slice(&rounding_of(self.weight.dtype()));
        all[5..][..options.len()].copy_from_slice(options);

        let kernel = if self.remainder.is_some() { &kernels.with_remainder } else { &kernels.plain };
        let launch = Launch::new(self.name, kernel, self.weight).options(&all).read(self.gradient)?;
        let mut updated = std::iter::once(self.weight).chain(self.state).chain(self.remainder);
        updated.try_fold(launch, Launch::update).map(Some)
    }
}

/// Takes a step at once, as one must whose operands are temporary.
pub fn run_now(pending: Pending) -> Result<()> {
    pending.map(Launch::run::<0>).transpose().map(drop)
}

/// Reads the gradient, and updates the weight, its state and any remainder.
pub struct Step<U, const S: usize>(PhantomData<U>);

impl<U: Rule<S>, const S: usize, const I: usize, const O: usize> Map<I, O, 11> for Step<U, S> {
    #[inline(always)]
    fn apply<R: Real>(inputs: [R; I], options: [R; 11]) -> [R; O] {
        let [sign, penalty, shrinkage, splitter, least_normal, options @ ..] = options;
        let gradient = inputs[0];
        let weight = inputs[1];
        let mut state = [weight; S];
        state.copy_from_slice(&inputs[2..2 + S]);
        let step = U::step(weight.mul_add(penalty, gradient * sign), &mut state, options);
        let change = -weight.mul_add(shrinkage, step);

        let mut outputs = [weight + change; O];
        outputs[1..1 + S].copy_from_slice(&state);
        let has_remainder = O > S + 1;
        if has_remainder {
            let unapplied = inputs[I - 1] + change;
            outputs[0] = rounded(weight + unapplied, splitter, least_normal);
            outputs[O - 1] = (weight - outputs[0]) + unapplied;
        }
        // A gradient that isn't finite gets here only under `defer_checks`. An infinite weight is a mask, and stays.
        let is_finite = gradient.abs().less(f64::INFINITY) & weight.abs().less(f64::INFINITY);
        for index in 0..O {
            outputs[index] = R::select(is_finite, outputs[index], inputs[index + 1]);
        }
        outputs
    }
}

/// The arguments of [`rounded`]: `2ⁿ + 1`, where f32 has `n` more mantissa bits than `dtype`, and the value below which
/// `dtype` is subnormal.
fn rounding_of(dtype: DType) -> [f64; 2] {
    if dtype == DType::F16 { [8193.0, half::f16::MIN_POSITIVE.into()] } else { [65537.0, 0.0] }
}

/// The nearest value of a half type, by Veltkamp's splitting, so that storing it rounds no further. Past 10³³ it is
/// `x`.
#[inline(always)]
fn rounded<R: Real>(x: R, splitter: R, least_normal: R) -> R {
    let large = x * splitter;
    let normal = R::select(large.abs().less(f64::INFINITY), large - (large - x), x);
    // Near 0.75, f32 has the spacing of f16's subnormals.
    R::select(x.abs().less(least_normal), (x + 0.75) - 0.75, normal)
}

/// `1 − βᶜᵒᵘⁿᵗ`: how much of a running mean that began at zero is its terms'.
pub fn bias_correction(beta: f64, count: u64) -> f64 {
    1.0 - libm::pow(beta, count as f64)
}

/// Refuses an option that is negative or infinite.
macro_rules! require_non_negative {
    ($($field:ident),+) => {$(
        $crate::config::require!($field.is_finite() && $field >= 0.0, $field, "finite and at least 0");
    )+};
}
pub(super) use require_non_negative;
