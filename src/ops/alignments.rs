//! The sum over all paths through a lattice in which each step stays, moves on by one state, or may skip one.
//!
//! All values are logarithms. One launch takes a step for every state of every sample.

use candle_core::{Result, Tensor};

use super::arithmetic::add;
use super::composition::fused_op;
use super::extremes::log_sum_exp;
use super::pad::{PadMode, pad};
use super::shapes::stack;
use super::views::{narrow, reshape};
use crate::autograd::Term;
use crate::backend::{Kernel, Launch, cast};
use crate::formula::{Map, Real, lowest_score};

const NAME: &str = "ctc_loss";
const IMPOSSIBLE: f64 = f64::NEG_INFINITY;
/// The most states that a step moves on by.
const REACH: usize = 2;

/// Each is `(batch, states)`, and holds 0 for "yes" and −∞ for "no".
#[derive(Clone)]
pub struct Lattice {
    /// Whether a path is there before its first step.
    pub starts: Tensor,
    /// Whether it is there after its last. The last step's emissions must allow no other state.
    pub ends: Tensor,
    /// Whether the state can be reached from the one two before it.
    pub skips: Tensor,
}

impl Lattice {
    /// For each sample, the logarithm of the total weight of its paths. `emissions` is `(steps, batch, states)`, in f32
    /// or f64.
    pub fn log_total(&self, emissions: &Tensor) -> Result<Tensor> {
        const POSTERIOR: Kernel = Kernel::map::<Posterior, _, _, _>();
        let lattice = self.clone();
        let op = fused_op(NAME, &[emissions], move |inputs| Ok(vec![lattice.composed(&inputs[0])?]))?;
        let emissions = &emissions.detach();
        // Both sweeps add to it. It ends as the weight of the paths through each state at each step.
        let through = cast(emissions, emissions.dtype())?.into_tensor();
        let totals = log_sum_exp(&add(&self.sweep(emissions, &through, false)?, &self.ends)?, 1)?;
        if op.needs_any_grad() {
            self.sweep(emissions, &through, true)?;
        }
        op.record(cast(&totals, totals.dtype())?, move |grad| {
            let of_samples = [totals.unsqueeze(1)?, grad.unsqueeze(1)?];
            let launch = Launch::new(NAME, &POSTERIOR, &through).read(&through)?.read_all(&of_samples)?;
            let [gradient] = launch.write(through.dtype()).run()?;
            Ok(vec![Some(Term::from(gradient))])
        })
    }

    /// Adds to `through` the weight of all that leads to each state, or in reverse that follows it. Gives the weights
    /// after the last step that it takes.
    fn sweep(&self, emissions: &Tensor, through: &Tensor, is_reversed: bool) -> Result<Tensor> {
        const STEP: Kernel = Kernel::map::<Step, _, _, _>();
        let (steps, _, states) = emissions.dims3()?;
        let bordered = |x| pad(x, &[REACH as isize; 2], PadMode::Constant(IMPOSSIBLE));
        // A matrix as it is, and moved by one state and by two.
        let views = |x: Tensor| -> Result<Vec<Tensor>> {
            (0..=REACH)
                .map(|shift| x.narrow(1, if is_reversed { REACH + shift } else { REACH - shift }, states))
                .collect()
        };
        let first = if is_reversed { &self.ends } else { &self.starts };
        let skips = if is_reversed { views(bordered(&self.skips)?)?.remove(REACH) } else { self.skips.clone() };
        let (mut before, mut after) = (views(bordered(first)?)?, views(bordered(first)?)?);
        for turn in 0..steps {
            let step = if is_reversed { steps - 1 - turn } else { turn };
            let [emission, total] = [emissions, through].map(|all| all.narrow(0, step, 1)?.squeeze(0));
            let (emission, total) = (emission?, total?);
            let launch = Launch::new(NAME, &STEP, &total).read_all(&before)?.read(&skips)?.read(&emission)?;
            let [] = launch.update(&total)?.update(&after[0])?.run()?;
            std::mem::swap(&mut before, &mut after);
        }
        Ok(before.remove(0))
    }

    /// [`log_total`](Self::log_total) from ops that can be differentiated again.
    fn composed(&self, emissions: &Tensor) -> Result<Tensor> {
        let mut weights = self.starts.clone();
        for step in 0..emissions.dim(0)? {
            let bordered = pad(&weights, &[REACH as isize, 0], PadMode::Constant(IMPOSSIBLE))?;
            let moved = |shift: usize| narrow(&bordered, 1, REACH - shift, weights.dim(1)?);
            let arrivals = stack(&[moved(0)?, moved(1)?, add(&moved(2)?, &self.skips)?], 0)?;
            weights = add(&log_sum_exp(&arrivals, 0)?, reshape(&narrow(emissions, 0, step, 1)?, weights.shape())?)?;
        }
        log_sum_exp(&add(&weights, &self.ends)?, 1)
    }
}

/// From the weights of a state and of the two before it, to its new total and its new weight.
struct Step;

impl Map<7, 2, 0> for Step {
    #[inline(always)]
    fn apply<R: Real>([same, next, skipped, skip, emission, total, _]: [R; 7], _: [R; 0]) -> [R; 2] {
        let skipped = skipped + skip;
        let largest = same.max(next).max(skipped).max(lowest_score::<R>());
        let arriving = ((same - largest).exp() + (next - largest).exp() + (skipped - largest).exp()).ln() + largest;
        [total + arriving, emission + arriving]
    }
}

/// The gradient times a state's share of the paths. It is NaN where there is no path, unless the gradient is 0.
struct Posterior;

impl Map<3, 1, 0> for Posterior {
    #[inline(always)]
    fn apply<R: Real>([through, total, grad]: [R; 3], _: [R; 0]) -> [R; 1] {
        [R::select(grad.equals(0.0), 0.0, grad * (through - total).exp())]
    }
}
