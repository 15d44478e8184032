//! What a recurrent layer carries from step to step, as its callers see it.

use candle_core::Tensor;

use crate::autograd::Detach;
use crate::ops::CellState;

/// A hidden state, or an [`LSTMState`].
pub trait State {
    fn to_cell(&self) -> CellState;

    fn from_cell(state: CellState) -> Self;
}

impl State for Tensor {
    fn to_cell(&self) -> CellState {
        CellState { hidden: self.clone(), cell_state: None }
    }

    fn from_cell(state: CellState) -> Self {
        state.hidden
    }
}

/// What an [`LSTM`](crate::LSTM) or an [`LSTMCell`](crate::LSTMCell) carries from step to step.
#[derive(Clone, Debug)]
pub struct LSTMState {
    /// The hidden state.
    pub h: Tensor,
    /// The cell state.
    pub c: Tensor,
}

impl LSTMState {
    /// The same values with no history, so that the next part of a long sequence has a backward pass of its own.
    #[must_use]
    pub fn detach(&self) -> Self {
        Self { h: self.h.detach(), c: self.c.detach() }
    }
}

impl Detach for LSTMState {
    fn detached(self) -> Self {
        self.detach()
    }
}

impl State for LSTMState {
    fn to_cell(&self) -> CellState {
        CellState { hidden: self.h.clone(), cell_state: Some(self.c.clone()) }
    }

    fn from_cell(state: CellState) -> Self {
        Self { h: state.hidden, c: state.cell_state.expect("an LSTM has one") }
    }
}
