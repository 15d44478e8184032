//! The GRU's cell. Its gates are reset, update and candidate.

use candle_core::{Result, Tensor};

use super::cell::{Backward, Cell, Forward, State, sigmoid, sigmoid_slope, split, tanh, tanh_slope};
use crate::backend::{Kernel, Launch, matmul};
use crate::formula::{Map, Real};
use crate::ops::arithmetic::{add, mul, sub};

pub struct GruCell;

impl Cell for GruCell {
    fn name(&self) -> &'static str {
        "GRU"
    }

    fn gate_count(&self) -> usize {
        3
    }

    fn has_cell_state(&self) -> bool {
        false
    }

    fn gates_are_additive(&self) -> bool {
        false
    }

    fn forward(&self, gates: &Tensor, before: &State, weight: &Tensor, bias: Option<&Tensor>) -> Result<Forward> {
        const KERNEL: Kernel = Kernel::map::<Step, _, _, _>();
        let hidden_gates = matmul(&before.hidden, weight, bias)?.into_tensor();
        let parts = [split::<3>(gates)?, split::<3>(&hidden_gates)?].concat();
        let launch = Launch::new(self.name(), &KERNEL, &before.hidden).read_all(&parts)?.read(&before.hidden)?;
        let [hidden] = launch.write(gates.dtype()).run()?;
        Ok(Forward { after: State { hidden: hidden.into_tensor(), cell_state: None }, saved: Some(hidden_gates) })
    }

    fn backward(&self, gates: &Tensor, before: &State, saved: Option<&Tensor>, grad: &State) -> Result<Backward> {
        const KERNEL: Kernel = Kernel::map::<StepBack, _, _, _>();
        let dtype = gates.dtype();
        let parts = [split::<3>(gates)?, split::<3>(saved.expect("the forward step saved its gates"))?].concat();
        let launch = Launch::new(self.name(), &KERNEL, &before.hidden).read_all(&parts)?.read(&before.hidden)?;
        let launch = launch.read(&grad.hidden)?.write_parts(dtype, 1, &[0, 1, 2]).write_parts(dtype, 1, &[0, 1, 2]);
        let [gates, hidden_gates, hidden] = launch.write(dtype).run()?.map(|gradient| gradient.into_tensor());
        Ok(Backward { gates, hidden_gates: Some(hidden_gates), hidden: Some(hidden), cell_state: None })
    }

    fn composed_step(&self, of_input: &Tensor, of_hidden: &Tensor, before: &State) -> Result<State> {
        let [of_input, of_hidden] = [split::<3>(of_input)?, split::<3>(of_hidden)?];
        let reset = sigmoid(&add(&of_input[0], &of_hidden[0])?)?;
        let update = sigmoid(&add(&of_input[1], &of_hidden[1])?)?;
        let candidate = tanh(&add(&of_input[2], &mul(&reset, &of_hidden[2])?)?)?;
        let hidden = add(&candidate, &mul(&update, &sub(&before.hidden, &candidate)?)?)?;
        Ok(State { hidden, cell_state: None })
    }
}

/// The three gates, from the input's parts and then the hidden state's.
#[inline(always)]
fn gate_values<R: Real>(parts: [R; 6]) -> [R; 3] {
    let [input_reset, input_update, input_candidate, hidden_reset, hidden_update, hidden_candidate] = parts;
    let reset = (input_reset + hidden_reset).sigmoid();
    let update = (input_update + hidden_update).sigmoid();
    let candidate = reset.mul_add(hidden_candidate, input_candidate).tanh();
    [reset, update, candidate]
}

/// From the gates' parts and the hidden state to the next.
struct Step;

impl Map<7, 1, 0> for Step {
    #[inline(always)]
    fn apply<R: Real>([parts @ .., hidden]: [R; 7], _: [R; 0]) -> [R; 1] {
        let [_, update, candidate] = gate_values(parts);
        [(hidden - candidate).mul_add(update, candidate)]
    }
}

/// From the inputs of [`Step`] and the gradient of its output to those of its inputs.
struct StepBack;

impl Map<8, 7, 0> for StepBack {
    #[inline(always)]
    fn apply<R: Real>([parts @ .., hidden, grad]: [R; 8], _: [R; 0]) -> [R; 7] {
        let [reset, update, candidate] = gate_values(parts);
        let [.., hidden_candidate] = parts;
        let of_candidate = grad.mul_add(-update, grad) * tanh_slope(candidate);
        let of_reset = of_candidate * hidden_candidate * sigmoid_slope(reset);
        let of_update = grad * (hidden - candidate) * sigmoid_slope(update);
        [of_reset, of_update, of_candidate, of_reset, of_update, of_candidate * reset, grad * update]
    }
}
