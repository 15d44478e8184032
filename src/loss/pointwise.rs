//! What the losses share that compare an input with a target, element by element.

use std::marker::PhantomData;

use candle_core::{Result, Tensor, bail};

use super::reduction::Reduction;
use crate::autograd::{Op, Term};
use crate::backend::{Kernel, Launch, total};
use crate::formula::{Map, Real, Row, RowMap, mul_or_zero, pass};
use crate::tensor::{Order, check_float, check_same_device, check_same_dtype};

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
    gradients: [Kernel; 2],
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
        let op = Op::new(name, &operands[..2]);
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
            total(name, &self.sum, operands, &options, dtype)?
        };

        let backward_kernels = [0, 1].map(|index| op.needs_grad(index).then_some(&self.gradients[index]));
        op.record(loss, move |grad| {
            let term = |kernel| -> Result<Term> {
                let launch = Launch::new(name, kernel, &saved[0]).options(&options).read_all(&saved)?.read(&grad)?;
                let [gradient] = launch.write_in(order, dtype).run()?;
                Ok(gradient.into())
            };
            backward_kernels.into_iter().map(|kernel| kernel.map(term).transpose()).collect()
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
        let mut operands = [inputs[0]; N];
        operands.copy_from_slice(&inputs[..N]);
        [mul_or_zero(L::slopes(operands, options)[INDEX], inputs[N] * share)]
    }
}
