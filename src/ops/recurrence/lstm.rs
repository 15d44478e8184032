//! The LSTM's cell. Its gates are input, forget, candidate and output.

use candle_core::{Result, Tensor};

use super::cell::{Backward, Cell, Forward, State, sigmoid_slope, split, tanh_slope};
use crate::backend::{Kernel, Launch, add_product_into};
use crate::formula::{Map, Real};

pub struct LstmCell;

impl Cell for LstmCell {
    fn name(&self) -> &'static str {
        "LSTM"
    }

    fn gate_count(&self) -> usize {
        4
    }

    fn has_memory(&self) -> bool {
        true
    }

    fn sums_its_parts(&self) -> bool {
        true
    }

    fn forward(&self, gates: &Tensor, before: &State, weight: &Tensor, _: Option<&Tensor>) -> Result<Forward> {
        const KERNEL: Kernel = Kernel::map::<Step, _, _, _>();
        add_product_into(gates, &before.hidden, weight)?;
        let parts = split::<4>(gates)?;
        let launch = Launch::new(self.name(), &KERNEL, &parts[0]).read_all(&parts)?.read_all(&before.memory)?;
        let [hidden, memory] = launch.write(gates.dtype()).write(gates.dtype()).run()?;
        Ok(Forward { after: State { hidden: hidden.into_tensor(), memory: Some(memory.into_tensor()) }, kept: None })
    }

    fn backward(&self, gates: &Tensor, before: &State, _: Option<&Tensor>, grad: &State) -> Result<Backward> {
        const KERNEL: Kernel = Kernel::map::<StepBack, _, _, _>();
        let parts = split::<4>(gates)?;
        let launch = Launch::new(self.name(), &KERNEL, &parts[0]).read_all(&parts)?.read_all(&before.memory)?;
        let launch = launch.read(&grad.hidden)?.read_all(&grad.memory)?;
        let [gates, memory] = launch.write_parts(gates.dtype(), 1, &[0, 1, 2, 3]).write(gates.dtype()).run()?;
        Ok(Backward {
            gates: gates.into_tensor(),
            hidden_gates: None,
            hidden: None,
            memory: Some(memory.into_tensor()),
        })
    }
}

/// From the gates and the memory to the hidden state and the new memory.
struct Step;

impl Map<5, 2, 0> for Step {
    #[inline(always)]
    fn apply<R: Real>([input, forget, candidate, output, memory]: [R; 5], _: [R; 0]) -> [R; 2] {
        let memory = forget.sigmoid().mul_add(memory, input.sigmoid() * candidate.tanh());
        [output.sigmoid() * memory.tanh(), memory]
    }
}

/// From the inputs of [`Step`] and the gradients of its outputs to those of its inputs.
struct StepBack;

impl Map<7, 5, 0> for StepBack {
    #[inline(always)]
    fn apply<R: Real>(inputs: [R; 7], _: [R; 0]) -> [R; 5] {
        let [input, forget, candidate, output, memory, of_hidden, of_memory] = inputs;
        let input = input.sigmoid();
        let forget = forget.sigmoid();
        let candidate = candidate.tanh();
        let output = output.sigmoid();
        let memory_tanh = forget.mul_add(memory, input * candidate).tanh();
        let of_memory = (of_hidden * output).mul_add(tanh_slope(memory_tanh), of_memory);
        [
            of_memory * candidate * sigmoid_slope(input),
            of_memory * memory * sigmoid_slope(forget),
            of_memory * input * tanh_slope(candidate),
            of_hidden * memory_tanh * sigmoid_slope(output),
            of_memory * forget,
        ]
    }
}
