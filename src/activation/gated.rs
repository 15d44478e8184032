//! Gated linear units: `f(gate) · up` in one kernel, with no tensor in between.

use std::marker::PhantomData;

use candle_core::{Result, Tensor, bail};

use super::declare::{FormulaOf, forward_by, module};
use super::gelu::{ExactGELU, TanhGELU};
use super::{GELUApproximation, GELUOptions, ReLU, SiLU, Sigmoid, resolve_dim};
use crate::config::options;
use crate::kernel::{Formula, Fresh, Kernel, Launch, Map, Real, check_same_dtype, record};

options! {
    /// The options of [`GLU`] and [`glu`].
    #[derive(Copy)]
    GLUOptions {
        /// The dimension to halve.
        dim: isize = -1,
    }
}

module! {
    /// `a · σ(b)`, where `a` is the first half along `dim` and `b` the second.
    #[derive(Default)]
    GLU(GLUOptions) {}
}
forward_by!(GLU, glu);

/// `a · σ(b)`, where `a` is the first half along `dim` and `b` the second.
pub fn glu(x: &Tensor, options: GLUOptions) -> Result<Tensor> {
    SIGMOID.over_halves(x, options.dim, false)
}

macro_rules! gated_unit {
    (
        $formula:literal, $name:ident, $function:ident, $options:ident { $($extra:tt)* },
        |$bound:pat_param| $gate:expr
    ) => {
        options! {
            #[doc = concat!("The options of [`", stringify!($name), "`] and [`", stringify!($function), "`].")]
            #[derive(Copy)]
            $options {
                /// The dimension to halve.
                dim: isize = -1,
                /// Whether the gate is the first half, as in candle-nn and fused `gate_up` weights, or the second.
                gate_first: bool = true,
                $($extra)*
            }
        }

        module! {
            #[doc = concat!("`", $formula, "(gate) · up`, over the two halves of a tensor.")]
            #[derive(Default)]
            $name($options) {}
        }
        forward_by!($name, $function);

        #[doc = concat!("`", $formula, "(gate) · up`, over the two halves of `x`.")]
        pub fn $function(x: &Tensor, options: $options) -> Result<Tensor> {
            let $bound = options;
            $gate.over_halves(x, options.dim, options.gate_first)
        }
    };
}

gated_unit!("silu", SwiGLU, swiglu, SwiGLUOptions {}, |_| SILU);
gated_unit!("relu", ReGLU, reglu, ReGLUOptions {}, |_| RELU);
gated_unit!(
    "gelu",
    GeGLU,
    geglu,
    GeGLUOptions {
        /// The exact GELU, or its tanh approximation.
        approximate: GELUApproximation = GELUApproximation::None,
    },
    |options| Gate::gelu(options.approximate)
);

/// `silu(gate) · up`, over two tensors of one shape.
pub fn swiglu_pair(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    SILU.over_pair(gate, up)
}

/// `relu(gate) · up`, over two tensors of one shape.
pub fn reglu_pair(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    RELU.over_pair(gate, up)
}

/// `gelu(gate) · up`, over two tensors of one shape.
pub fn geglu_pair(gate: &Tensor, up: &Tensor, options: GELUOptions) -> Result<Tensor> {
    Gate::gelu(options.approximate).over_pair(gate, up)
}

/// `σ(gate) · up`, over two tensors of one shape.
pub fn glu_pair(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    SIGMOID.over_pair(gate, up)
}

static SIGMOID: Gate = Gate::of::<FormulaOf<Sigmoid>>("glu");
static SILU: Gate = Gate::of::<FormulaOf<SiLU>>("swiglu");
static RELU: Gate = Gate::of::<FormulaOf<ReLU>>("reglu");
static EXACT_GELU: Gate = Gate::of::<ExactGELU>("geglu");
static TANH_GELU: Gate = Gate::of::<TanhGELU>("geglu");

struct Gate {
    name: &'static str,
    forward: Kernel,
    backward: Kernel,
}

impl Gate {
    const fn of<F: Formula>(name: &'static str) -> Self {
        Self { name, forward: Kernel::hot_map::<Gated<F>, 2, 1, 0>(), backward: Kernel::hot_map::<Gated<F>, 3, 2, 0>() }
    }

    fn gelu(approximate: GELUApproximation) -> &'static Self {
        match approximate {
            GELUApproximation::None => &EXACT_GELU,
            GELUApproximation::Tanh => &TANH_GELU,
        }
    }

    fn value(&'static self, gate: &Tensor, up: &Tensor) -> Result<Fresh> {
        let [y] = Launch::new(self.name, &self.forward, gate).read(gate)?.read(up)?.write(gate.dtype()).run()?;
        Ok(y)
    }

    fn gradients<'a>(&'static self, gate: &'a Tensor, up: &'a Tensor, grad: &'a Tensor) -> Result<Launch<'a>> {
        Launch::new(self.name, &self.backward, gate).read(gate)?.read(up)?.read(grad)
    }

    fn over_pair(&'static self, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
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

    fn over_halves(&'static self, x: &Tensor, dim: isize, gate_first: bool) -> Result<Tensor> {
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
