//! What the losses share that compare an input with a target, element by element.

use std::marker::PhantomData;
use std::sync::Arc;

use candle_core::{Result, Tensor, bail};

use super::reduction::Reduction;
use crate::autograd::{Context, Op, Term, Terms};
use crate::backend::{Kernel, Launch, total};
use crate::formula::{Dual, Map, Real, Row, RowMap, mul_or_zero, pass};
use crate::ops::{mul_as, sum_to};
use crate::tensor::{Order, check_float, check_same_device, check_same_dtype, compute_dtype};

/// The loss of one element. Its `N` operands are the input, the target and any weights.
pub trait Pointwise<const N: usize>: 'static {
    /// The loss times `share`, which is at most 1 and comes in early enough to prevent an overflow.
    fn loss<R: Real>(operands: [R; N], options: [R; 3], share: R) -> R;

    /// Its derivatives with respect to the input and the target.
    fn slopes<R: Real>(operands: [R; N], options: [R; 3]) -> [R; 2];
}

/// A [`Pointwise`] loss, compiled.
pub struct Kernels {
    each: Kernel,
    sum: Kernel,
    /// By the input, and by the target.
    gradients: [Kernel; 2],
    /// The second and the third, by any of those.
    higher_derivatives: [Kernel; 2],
}

impl Kernels {
    /// `WITH_GRADIENT` is `N + 1`.
    pub const fn of<L: Pointwise<N>, const N: usize, const WITH_GRADIENT: usize>() -> Self {
        assert!(WITH_GRADIENT == N + 1);
        Self {
            each: Kernel::map::<Losses<L>, N, 1, 4>(),
            sum: Kernel::rows::<Losses<L>, N, 4>(),
            gradients: [
                Kernel::map::<GradientOf<L, N, 0>, WITH_GRADIENT, 1, 4>(),
                Kernel::map::<GradientOf<L, N, 1>, WITH_GRADIENT, 1, 4>(),
            ],
            higher_derivatives: [
                Kernel::map::<SecondDerivative<L, N>, WITH_GRADIENT, 1, 6>(),
                Kernel::map::<ThirdDerivative<L, N>, WITH_GRADIENT, 1, 7>(),
            ],
        }
    }

    /// The loss of `operands`, the first two of which must have passed [`check_pair`].
    pub fn apply(
        &'static self,
        name: &'static str,
        operands: &[&Tensor],
        [a, b, c]: [f64; 3],
        reduction: Reduction,
    ) -> Result<Tensor> {
        let mut op = Op::new(name, &operands[..2])?;
        let saved = Vec::from_iter(operands.iter().map(|operand| op.save(operand)));
        let input = operands[0];
        let dtype = input.dtype();
        let order = Order::inherited(&operands[..2]);
        let share = match reduction {
            Reduction::BatchMean => Reduction::Mean.scale(input.dims().first().map_or(1, |&batch| batch)),
            _ => reduction.scale(input.elem_count()),
        };
        let options = [a, b, c, share];
        let loss = if reduction == Reduction::None {
            let launch = Launch::new(name, &self.each, input).options(&options).read_all(&saved)?;
            let [losses] = launch.write_in(order, dtype).run()?;
            losses
        } else {
            total(name, &self.sum, operands, &options, reduction.result_dtype(dtype))?
        };

        let call = Arc::new(Call { name, kernels: self, operands: saved, options, order });
        op.record_with_context(loss, move |context, grad| call.terms(context, &[], &grad))
    }
}

/// What the derivatives of one call read.
struct Call {
    name: &'static str,
    kernels: &'static Kernels,
    operands: Vec<Tensor>,
    options: [f64; 4],
    order: Order,
}

impl Call {
    /// The terms for the input and the target, of an op whose output is a derivative `by` some of them.
    fn terms(self: &Arc<Self>, context: &Context, by: &[usize], grad: &Tensor) -> Result<Terms> {
        let term = |index: usize| self.derivative([by, &[index]].concat(), grad).map(Term::made_by_op);
        (0..2).map(|index| context.wants(index).then(|| term(index)).transpose()).collect()
    }

    /// Each element's derivative `by` the input (0) or the target (1), one after another, times `factor`.
    fn derivative(self: &Arc<Self>, by: Vec<usize>, factor: &Tensor) -> Result<Tensor> {
        let Self { name, kernels, ref operands, order, .. } = **self;
        let mut options = self.options.to_vec();
        let kernel = match by[..] {
            [index] => &kernels.gradients[index],
            [_, _] | [_, _, _] => {
                options.extend(by.iter().map(|&index| index as f64));
                &kernels.higher_derivatives[by.len() - 2]
            }
            _ => bail!("{name}: derivatives past the third are not supported"),
        };
        let mut op = Op::new(name, &[&operands[0], &operands[1], factor])?;
        operands.iter().for_each(|operand| drop(op.save(operand)));
        let factor = op.save(factor);
        let launch = Launch::new(name, kernel, &operands[0]).options(&options).read_all(operands)?.read(&factor)?;
        let [values] = launch.write_in(order, operands[0].dtype()).run()?;

        let call = self.clone();
        op.record_with_context(values, move |context, outer| {
            let product = mul_as(&outer, &factor, outer.shape(), compute_dtype(outer.dtype()))?;
            let mut terms = call.terms(context, &by, &product)?;
            if context.wants(2) {
                let by_factor = sum_to(&call.derivative(by.clone(), &outer)?, factor.shape(), factor.dtype())?;
                terms.push(Some(Term::made_by_op(by_factor)));
            }
            Ok(terms)
        })
    }
}

/// Nothing is broadcast: an input of `(N, 1)` and a target of `(N)` would give the loss of all `N²` pairs.
pub fn check_pair(name: &str, input: &Tensor, target: &Tensor) -> Result<()> {
    if input.shape() != target.shape() {
        bail!(
            "{name}: the input has shape {:?} and the target has shape {:?}, but they must be the same",
            input.dims(),
            target.dims()
        )
    }
    check_float(name, input.dtype())?;
    check_same_dtype(name, ("input", input), ("target", target))?;
    check_same_device(name, ("input", input), ("target", target))
}

struct Losses<L>(PhantomData<L>);

impl<L: Pointwise<N>, const N: usize> Map<N, 1, 4> for Losses<L> {
    #[inline(always)]
    fn apply<R: Real>(operands: [R; N], [options @ .., share]: [R; 4]) -> [R; 1] {
        [L::loss(operands, options, share)]
    }
}

impl<L: Pointwise<N>, const N: usize> RowMap<N, 4> for Losses<L> {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, N>, [options @ .., share]: [R; 4]) {
        let sum = pass!(row.sums(|operands| [L::loss(operands, options, share)]));
        row.finish(sum);
    }
}

/// From the operands and the loss's gradient to that of the operand at `INDEX`.
struct GradientOf<L, const N: usize, const INDEX: usize>(PhantomData<L>);

impl<L: Pointwise<N>, const N: usize, const INDEX: usize, const I: usize> Map<I, 1, 4> for GradientOf<L, N, INDEX> {
    #[inline(always)]
    fn apply<R: Real>(inputs: [R; I], [options @ .., share]: [R; 4]) -> [R; 1] {
        [mul_or_zero(L::slopes(operands_of(inputs), options)[INDEX], inputs[N] * share)]
    }
}

/// The operands, of which the input (0) or the target (1) varies.
#[inline(always)]
fn varying<R: Real, const N: usize>(operands: [R; N], index: R) -> [Dual<R>; N] {
    let mut duals = Dual::constants(operands);
    duals[0] = Dual::moving(operands[0], R::from(1.0) - index);
    duals[1] = Dual::moving(operands[1], index);
    duals
}

/// The derivative of `L` by the operand at `first`, and then by that at `second`.
#[inline(always)]
fn curvature<L: Pointwise<N>, R: Real, const N: usize>(
    operands: [R; N],
    options: [R; 3],
    [first, second]: [R; 2],
) -> R {
    let [by_input, by_target] = L::slopes(varying(operands, second), Dual::constants(options));
    R::select(first.equals(0.0), by_input.slope(), by_target.slope())
}

/// Like [`GradientOf`], but its last options are the operands to differentiate by.
struct SecondDerivative<L, const N: usize>(PhantomData<L>);

impl<L: Pointwise<N>, const N: usize, const I: usize> Map<I, 1, 6> for SecondDerivative<L, N> {
    #[inline(always)]
    fn apply<R: Real>(inputs: [R; I], [options @ .., share, first, second]: [R; 6]) -> [R; 1] {
        [mul_or_zero(curvature::<L, R, N>(operands_of(inputs), options, [first, second]), inputs[N] * share)]
    }
}

struct ThirdDerivative<L, const N: usize>(PhantomData<L>);

impl<L: Pointwise<N>, const N: usize, const I: usize> Map<I, 1, 7> for ThirdDerivative<L, N> {
    #[inline(always)]
    fn apply<R: Real>(inputs: [R; I], [options @ .., share, first, second, third]: [R; 7]) -> [R; 1] {
        let operands = varying(operands_of(inputs), third);
        let varying = curvature::<L, _, N>(operands, Dual::constants(options), Dual::constants([first, second]));
        [mul_or_zero(varying.slope(), inputs[N] * share)]
    }
}

/// All but the last input, which is the gradient.
#[inline(always)]
fn operands_of<R: Real, const I: usize, const N: usize>(inputs: [R; I]) -> [R; N] {
    let mut operands = [inputs[0]; N];
    operands.copy_from_slice(&inputs[..N]);
    operands
}
