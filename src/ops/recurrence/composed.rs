//! A recurrence from ops that can be differentiated again.

use candle_core::{Result, Tensor};

use super::cell::{Cell, State, order};
use super::weights::RecurrentWeights;
use crate::ops::cat::cat;
use crate::ops::linear::linear;
use crate::ops::views::{narrow, reshape};

/// The hidden state after each step, and the last cell state if the cell has one.
pub fn run(
    cell: &dyn Cell,
    weights: &RecurrentWeights,
    x: &Tensor,
    first: State,
    is_reversed: bool,
) -> Result<Vec<Tensor>> {
    let (length, batch, _) = x.dims3()?;
    let [input_bias, hidden_bias] = [0, 1].map(|index| weights.biases.as_ref().map(|biases| &biases[index]));
    let input_gates = linear(x, &weights.input, input_bias)?;
    let width = input_gates.dim(2)?;

    let mut state = first;
    let mut hiddens = Vec::new();
    for time in order(length, is_reversed) {
        let of_input = reshape(&narrow(&input_gates, 0, time, 1)?, (batch, width))?;
        state = cell.composed_step(&of_input, &linear(&state.hidden, &weights.hidden, hidden_bias)?, &state)?;
        if let Some(projection) = &weights.projection {
            state.hidden = linear(&state.hidden, projection, None)?;
        }
        hiddens.push(state.hidden.clone());
    }
    if is_reversed {
        hiddens.reverse();
    }
    let sequence = reshape(&cat(&hiddens, 0)?, (length, batch, state.hidden.dim(1)?))?;
    Ok(std::iter::once(sequence).chain(state.cell_state).collect())
}
