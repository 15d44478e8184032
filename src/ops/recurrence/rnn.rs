//! Elman's cell, which has no gates but one nonlinearity.

use candle_core::{Result, Tensor};

use super::cell::{Backward, Cell, Forward, State, tanh, tanh_slope};
use crate::backend::{Kernel, Launch, add_product_into};
use crate::formula::{Map, Real};
use crate::ops::arithmetic::add;
use crate::ops::select::clamp;

pub struct RnnCell {
    /// Otherwise it is tanh.
    pub is_relu: bool,
}

impl Cell for RnnCell {
    fn name(&self) -> &'static str {
        "RNN"
    }

    fn gate_count(&self) -> usize {
        1
    }

    fn has_cell_state(&self) -> bool {
        false
    }

    fn gates_are_additive(&self) -> bool {
        true
    }

    fn forward(&self, gates: &Tensor, before: &State, weight: &Tensor, _: Option<&Tensor>) -> Result<Forward> {
        const KERNEL: Kernel = Kernel::map::<Step, _, _, _>();
        add_product_into(gates, &before.hidden, weight)?;
        let launch = Launch::new(self.name(), &KERNEL, gates).options(&[self.is_relu.into()]).read(gates)?;
        let [hidden] = launch.write(gates.dtype()).run()?.map(|hidden| hidden.into_tensor());
        Ok(Forward { after: State { hidden: hidden.clone(), cell_state: None }, saved: Some(hidden) })
    }

    fn backward(&self, _: &Tensor, _: &State, saved: Option<&Tensor>, grad: &State) -> Result<Backward> {
        const KERNEL: Kernel = Kernel::map::<StepBack, _, _, _>();
        let hidden = saved.expect("the forward step saved its output");
        let launch = Launch::new(self.name(), &KERNEL, hidden).options(&[self.is_relu.into()]).read(hidden)?;
        let [gates] = launch.read(&grad.hidden)?.write(hidden.dtype()).run()?;
        Ok(Backward { gates: gates.into_tensor(), hidden_gates: None, hidden: None, cell_state: None })
    }

    fn composed_step(&self, of_input: &Tensor, of_hidden: &Tensor, _: &State) -> Result<State> {
        let sum = add(of_input, of_hidden)?;
        let hidden = if self.is_relu { clamp(&sum, 0.0, f64::INFINITY)? } else { tanh(&sum)? };
        Ok(State { hidden, cell_state: None })
    }
}

struct Step;

impl Map<1, 1, 1> for Step {
    #[inline(always)]
    fn apply<R: Real>([sum]: [R; 1], [is_relu]: [R; 1]) -> [R; 1] {
        [R::select(is_relu.equals(1.0), sum.max(0.0), sum.tanh())]
    }
}

/// From the output of [`Step`] and its gradient to that of the input.
struct StepBack;

impl Map<2, 1, 1> for StepBack {
    #[inline(always)]
    fn apply<R: Real>([hidden, grad]: [R; 2], [is_relu]: [R; 1]) -> [R; 1] {
        [R::select(is_relu.equals(1.0), R::select(hidden.less_eq(0.0), 0.0, grad), grad * tanh_slope(hidden))]
    }
}
