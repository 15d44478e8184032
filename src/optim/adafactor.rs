//! Adafactor, which keeps the mean squares of a matrix's rows and columns in place of its elements'.

use candle_core::{D, DType, Result, Shape, Tensor};

use super::lerp::move_toward;
use super::method::{Common, Method, Pending, State, Update, require_non_negative, run_now};
use super::sgd::descend;
use crate::backend::{Combine, Kernel, Launch, Mapped, filled, mul_into};
use crate::config::{options, require};
use crate::formula::{Map, Real};
use crate::ops::{div, maximum, mean_keepdim, mul, sqrt};
use crate::tensor::with_size;

const NAME: &str = "Adafactor";

options! {
    /// PyTorch's `Adafactor`. It has no momentum, and a step's size is relative to its weight's.
    AdafactorOptions {
        /// The most that a step's root mean square is, as a share of the weight's.
        lr: f64 = 1e-2,
        /// At step `t`, the mean squares move toward the gradient's by `t` to this power.
        beta2_decay: f64 = -0.8,
        /// The least that a gradient is divided by, and the least size that a weight counts as. With none, the first is
        /// the machine epsilon of f32, or of f64 for such weights.
        eps: (Option<f64>, f64) = (None, 1e-3),
        /// The most that the divided gradient's root mean square may be.
        d: f64 = 1.0,
        /// Each step takes `lr · weight_decay` of the weight.
        weight_decay: f64 = 0.0,
        /// Whether to go up the gradient.
        maximize: bool = false,
    }
    check {
        require_non_negative!(lr, weight_decay);
        require!(beta2_decay <= 0.0, beta2_decay, "at most 0");
        require!(eps.0.is_none_or(|least| least >= 0.0) && eps.1 >= 0.0, eps, "at least 0");
        require!(d >= 1.0, d, "at least 1");
    }
}

impl Method for AdafactorOptions {
    fn name(&self) -> &'static str {
        NAME
    }

    fn common(&self) -> Common {
        let Self { lr, weight_decay, maximize, .. } = *self;
        Common { lr, weight_decay, is_decoupled: true, maximize }
    }

    fn state(&self, dims: &[usize]) -> Vec<State> {
        match dims.len() {
            0 | 1 => State::each(&["variance"], dims),
            rank => [("row_var", rank - 1), ("col_var", rank - 2)]
                .map(|(name, along)| State { name, dims: with_size(dims, along, 1), dtype: None })
                .into(),
        }
    }

    fn step<'a>(&self, update: Update<'a>) -> Result<Pending<'a>> {
        if update.weight.elem_count() == 0 {
            return Ok(None);
        }
        let count = update.count as f64;
        let wide = update.state[0].dtype();
        for variance in update.state {
            let squares = mean_squares(update.gradient, variance.shape(), wide)?;
            let [] = move_toward(NAME, variance, &squares, libm::pow(count, self.beta2_decay))?.run()?;
        }
        let direction = self.divided_gradient(update)?;

        let size = |x: &Tensor| sqrt(&mean_squares(x, &().into(), wide)?);
        let excess = maximum(&mul(&size(&direction)?, self.d.recip())?, 1.0)?;
        mul_into(&direction, &div(&maximum(&size(update.weight)?, self.eps.1)?, excess)?)?;
        let rate = update.common.lr.min(count.sqrt().recip());
        run_now(descend(Update { gradient: &direction, state: &[], ..update }, rate)?).map(|()| None)
    }
}

impl AdafactorOptions {
    /// The gradient over the root of each element's estimated mean square.
    fn divided_gradient(&self, Update { gradient, state, .. }: Update) -> Result<Tensor> {
        const KERNEL: Kernel = Kernel::map::<Divide, _, _, _>();
        let wide = state[0].dtype();
        let least = self.eps.0.unwrap_or(if wide == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() });
        let factors = match state {
            [rows, columns] => [div(rows, maximum(&mean_keepdim(rows, D::Minus2)?, least)?)?, columns.clone()],
            _ => [state[0].clone(), filled(1.0, (), wide, gradient.device())?],
        };
        let launch = Launch::new(NAME, &KERNEL, gradient).options(&[least]).read(gradient)?.read_all(&factors)?;
        let [divided] = launch.write(wide).run()?;
        Ok(divided.into_tensor())
    }
}

/// The means of the squares of `x`, over each dimension that `shape` lacks or has as 1.
fn mean_squares(x: &Tensor, shape: &Shape, dtype: DType) -> Result<Tensor> {
    static KERNEL: Kernel = Kernel::map::<FiniteSquare, _, _, _>();
    let squares = Mapped { name: NAME, kernel: &KERNEL, operands: &[x], options: &[], shape: x.shape() };
    Ok(squares.reduce_to(shape, Combine::Sum, (x.elem_count() / shape.elem_count()) as f64, dtype)?.into_tensor())
}

/// Passes over a mask's infinity, and a gradient that isn't finite, which gets here only under `defer_checks`.
struct FiniteSquare;

impl Map<1, 1, 0> for FiniteSquare {
    #[inline(always)]
    fn apply<R: Real>([x]: [R; 1], _: [R; 0]) -> [R; 1] {
        [R::select(x.abs().less(f64::INFINITY), x * x, 0.0)]
    }
}

struct Divide;

impl Map<3, 1, 1> for Divide {
    #[inline(always)]
    fn apply<R: Real>([gradient, row, column]: [R; 3], [least]: [R; 1]) -> [R; 1] {
        [R::select(gradient.equals(0.0), 0.0, gradient / (row * column).sqrt().max(least))]
    }
}
