//! The LSTM's cell. Its gates are input, forget, candidate and output.

use candle_core::{Result, Tensor};

use super::cell::{Backward, Cell, Forward, State, sigmoid, sigmoid_slope, split, tanh, tanh_slope};
use crate::backend::{Kernel, Launch, add_product_into};
use crate::formula::{Map, Real};
use crate::ops::arithmetic::{add, mul};

pub struct LstmCell;

impl Cell for LstmCell {
    fn name(&self) -> &'static str {
        "LSTM"
    }

    fn gate_count(&self) -> usize {
        4
    }

    fn has_cell_state(&self) -> bool {
        true
    }

    fn gates_are_additive(&self) -> bool {
        true
    }

    fn forward(&self, gates: &Tensor, before: &State, weight: &Tensor, _: Option<&Tensor>) -> Result<Forward> {
        const KERNEL: Kernel = Kernel::map::<Step, _, _, _>();
        add_product_into(gates, &before.hidden, weight)?;
        let parts = split::<4>(gates)?;
        let launch = Launch::new(self.name(), &KERNEL, &parts[0]).read_all(&parts)?.read_all(&before.cell_state)?;
        let [hidden, cell_state] = launch.write(gates.dtype()).write(gates.dtype()).run()?;
        Ok(Forward {
            after: State { hidden: hidden.into_tensor(), cell_state: Some(cell_state.into_tensor()) },
            saved: None,
        })
    }

    fn backward(&self, gates: &Tensor, before: &State, _: Option<&Tensor>, grad: &State) -> Result<Backward> {
        const KERNEL: Kernel = Kernel::map::<StepBack, _, _, _>();
        let parts = split::<4>(gates)?;
        let launch = Launch::new(self.name(), &KERNEL, &parts[0]).read_all(&parts)?.read_all(&before.cell_state)?;
        let launch = launch.read(&grad.hidden)?.read_all(&grad.cell_state)?;
        let [gates, cell_state] = launch.write_parts(gates.dtype(), 1, &[0, 1, 2, 3]).write(gates.dtype()).run()?;
        Ok(Backward {
            gates: gates.into_tensor(),
            hidden_gates: None,
            hidden: None,
            cell_state: Some(cell_state.into_tensor()),
        })
    }

    fn composed_step(&self, of_input: &Tensor, of_hidden: &Tensor, before: &State) -> Result<State> {
        let gates = split::<4>(&add(of_input, of_hidden)?)?;
        let kept = mul(&sigmoid(&gates[1])?, before.cell_state.as_ref().expect("an LSTM has one"))?;
        let cell_state = add(&kept, &mul(&sigmoid(&gates[0])?, &tanh(&gates[2])?)?)?;
        Ok(State { hidden: mul(&sigmoid(&gates[3])?, &tanh(&cell_state)?)?, cell_state: Some(cell_state) })
    }
}

/// From the gates and the cell state to the new hidden state and cell state.
struct Step;

impl Map<5, 2, 0> for Step {
    #[inline(always)]
    fn apply<R: Real>([input, forget, candidate, output, cell_state]: [R; 5], _: [R; 0]) -> [R; 2] {
        let cell_state = forget.sigmoid().mul_add(cell_state, input.sigmoid() * candidate.tanh());
        [output.sigmoid() * cell_state.tanh(), cell_state]
    }
}

/// From the inputs of [`Step`] and the gradients of its outputs to those of its inputs.
struct StepBack;

impl Map<7, 5, 0> for StepBack {
    #[inline(always)]
    fn apply<R: Real>(inputs: [R; 7], _: [R; 0]) -> [R; 5] {
        let [input, forget, candidate, output, cell_state, of_hidden, of_cell_state] = inputs;
        let input = input.sigmoid();
        let forget = forget.sigmoid();
        let candidate = candidate.tanh();
        let output = output.sigmoid();
        let cell_state_tanh = forget.mul_add(cell_state, input * candidate).tanh();
        let of_cell_state = (of_hidden * output).mul_add(tanh_slope(cell_state_tanh), of_cell_state);
        [
            of_cell_state * candidate * sigmoid_slope(input),
            of_cell_state * cell_state * sigmoid_slope(forget),
            of_cell_state * input * tanh_slope(candidate),
            of_hidden * cell_state_tanh * sigmoid_slope(output),
            of_cell_state * forget,
        ]
    }
}
