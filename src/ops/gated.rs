//! `f(gate) · up` in one kernel, with no tensor in between.

use std::marker::PhantomData;

use candle_core::{Result, Tensor, bail};

use super::arithmetic::mul;
use super::composition::fused_op;
use super::pair::PairGradients;
use super::unary::Unary;
use crate::autograd::Term;
use crate::backend::{Kernel, Launch};
use crate::formula::{Formula, Map, Real};
use crate::tensor::{Fresh, check_same_dtype, resolve_dim};

pub struct Gate {
    name: &'static str,
    forward: Kernel,
    backward: PairGradients,
    /// `f` alone.
    activation: fn() -> Unary,
}

impl Gate {
    pub const fn of<F: Formula>(name: &'static str) -> Self {
        Self {
            name,
            forward: Kernel::map_with_halves::<Gated<F>, 2, 1, 0>(),
            backward: PairGradients::of::<GatedBackward<F>, 0>(),
            activation: || Unary::new::<F, 0>([]),
        }
    }

    fn value(&'static self, gate: &Tensor, up: &Tensor) -> Result<Fresh> {
        let [y] = Launch::new(self.name, &self.forward, gate).read(gate)?.read(up)?.write(gate.dtype()).run()?;
        Ok(y)
    }

    fn composed(&self, gate: &Tensor, up: &Tensor) -> Result<Vec<Tensor>> {
        Ok(vec![mul(&(self.activation)().apply(gate)?, up)?])
    }

    pub fn over_pair(&'static self, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        if gate.shape() != up.shape() {
            bail!("{}: the gate has shape {:?} but the other input has {:?}", self.name, gate.dims(), up.dims())
        }
        check_same_dtype(self.name, ("gate", gate), ("other input", up))?;
        let op = fused_op(self.name, &[gate, up], |inputs| self.composed(&inputs[0], &inputs[1]))?;
        let grad_dtypes = [0, 1].map(|input| op.needs_grad(input).then_some(gate.dtype()));
        let [gate, up] = [gate, up].map(Tensor::clone);
        op.record(self.value(&gate, &up)?, move |grad| {
            let gradients = self.backward.run(self.name, [&gate, &up, &grad], &[], grad_dtypes)?;
            Ok(gradients.map(|gradient| gradient.map(Term::from)).into())
        })
    }

    pub fn over_halves(&'static self, x: &Tensor, dim: isize, gate_first: bool) -> Result<Tensor> {
        let axis = resolve_dim(self.name, x, dim)?;
        let Some(half) = x.dims().get(axis).filter(|size| size.is_multiple_of(2)).map(|size| size / 2) else {
            bail!("{}: dim {dim} of shape {:?} must have an even size", self.name, x.dims())
        };
        let starts = if gate_first { [0, half] } else { [half, 0] };
        let halves = move |x: &Tensor| starts.map(|start| x.narrow(axis, start, half));
        let op = fused_op(self.name, &[x], move |inputs| {
            let [gate, up] = halves(&inputs[0]);
            self.composed(&gate?, &up?)
        })?;
        let [gate, up] = halves(&x.detach());
        let [gate, up] = [gate?, up?];
        op.record(self.value(&gate, &up)?, move |grad| {
            let launch = Launch::new(self.name, &self.backward.both, &gate).read(&gate)?.read(&up)?.read(&grad)?;
            let [gradient] =
                launch.write_parts(grad.dtype(), axis, if gate_first { &[0, 1] } else { &[1, 0] }).run()?;
            Ok(vec![Some(gradient.into())])
        })
    }
}

struct Gated<F>(PhantomData<F>);

impl<F: Formula> Map<2, 1, 0> for Gated<F> {
    #[inline(always)]
    fn apply<R: Real>([gate, up]: [R; 2], _: [R; 0]) -> [R; 1] {
        [F::value(gate, []) * up]
    }
}

struct GatedBackward<F>(PhantomData<F>);

impl<F: Formula> Map<3, 2, 0> for GatedBackward<F> {
    #[inline(always)]
    fn apply<R: Real>([gate, up, grad]: [R; 3], _: [R; 0]) -> [R; 2] {
        // A zero factor gives a zero gradient, even if `grad` is infinite.
        let value = F::value(gate, []);
        let by_gate = R::select(up.equals(0.0), 0.0, F::backward(gate, grad, []) * up);
        [R::select(gate.is_nan(), gate, by_gate), R::select(value.equals(0.0), 0.0, value * grad)]
    }
}
