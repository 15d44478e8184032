//! `f(gate) · up` in one kernel, with no tensor in between.

use std::marker::PhantomData;

use candle_core::{Result, Tensor, bail};

use crate::autograd::record;
use crate::backend::{Kernel, Launch};
use crate::formula::{Formula, Map, Real};
use crate::tensor::{Fresh, check_same_dtype, resolve_dim};

pub struct Gate {
    name: &'static str,
    forward: Kernel,
    backward: Kernel,
}

impl Gate {
    pub const fn of<F: Formula>(name: &'static str) -> Self {
        Self {
            name,
            forward: Kernel::map_with_bf16::<Gated<F>, 2, 1, 0>(),
            backward: Kernel::map_with_bf16::<Gated<F>, 3, 2, 0>(),
        }
    }

    fn value(&'static self, gate: &Tensor, up: &Tensor) -> Result<Fresh> {
        let [y] = Launch::new(self.name, &self.forward, gate).read(gate)?.read(up)?.write(gate.dtype()).run()?;
        Ok(y)
    }

    fn gradients<'a>(&'static self, gate: &'a Tensor, up: &'a Tensor, grad: &'a Tensor) -> Result<Launch<'a>> {
        Launch::new(self.name, &self.backward, gate).read(gate)?.read(up)?.read(grad)
    }

    pub fn over_pair(&'static self, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        if gate.shape() != up.shape() {
            bail!("{}: the gate has shape {:?} but the other input has {:?}", self.name, gate.dims(), up.dims())
        }
        check_same_dtype(self.name, ("gate", gate), ("other input", up))?;
        let inputs = (gate.detach(), up.detach());
        record(self.name, &[gate, up], self.value(gate, up)?, move |_, grad| {
            let gradients: [Fresh; 2] =
                self.gradients(&inputs.0, &inputs.1, grad)?.write(grad.dtype()).write(grad.dtype()).run()?;
            Ok(gradients.map(|gradient| Some(gradient.into_tensor())).into())
        })
    }

    pub fn over_halves(&'static self, x: &Tensor, dim: isize, gate_first: bool) -> Result<Tensor> {
        let axis = resolve_dim(self.name, x, dim)?;
        let Some(half) = x.dims().get(axis).filter(|size| size.is_multiple_of(2)).map(|size| size / 2) else {
            bail!("{}: dim {dim} of shape {:?} must have an even size", self.name, x.dims())
        };
        let (first, second) = (x.detach().narrow(axis, 0, half)?, x.detach().narrow(axis, half, half)?);
        let (gate, up) = if gate_first { (first, second) } else { (second, first) };
        record(self.name, &[x], self.value(&gate, &up)?, move |_, grad| {
            let [gradient] = self.gradients(&gate, &up, grad)?.write_halves(grad.dtype(), axis, !gate_first).run()?;
            Ok(vec![Some(gradient.into_tensor())])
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

impl<F: Formula> Map<3, 2, 0> for Gated<F> {
    #[inline(always)]
    fn apply<R: Real>([gate, up, grad]: [R; 3], _: [R; 0]) -> [R; 2] {
        // A closed gate, or a zero beside it, stops even an infinite gradient.
        let (value, by_gate) = (F::value(gate, []), R::select(up.equals(0.0), 0.0, F::backward(gate, grad, []) * up));
        [R::select(gate.is_nan(), gate, by_gate), R::select(value.equals(0.0), 0.0, value * grad)]
    }
}
