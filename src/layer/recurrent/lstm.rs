//! Long short-term memory.

use candle_core::{Result, Tensor};

use super::declare::recurrent_layer;
use super::plan::{Plan, check_options};
use super::stack::run_without_dropout;
use crate::autograd::Detach;
use crate::config::{Options, options, require};
use crate::ops::LstmCell;

options! {
    /// The options of an [`LSTM`].
    #[derive(Copy)]
    LSTMOptions(
        /// The last size of the input.
        input_size: usize,
        /// The size of the cell state, and without a projection that of the hidden state.
        hidden_size: usize,
    ) {
        /// How many are stacked, each reading the output of the one before. At most 1,024.
        num_layers: usize = 1,
        /// Whether the gates have biases.
        bias: bool = true,
        /// Whether inputs and outputs have the batch first. States never have.
        batch_first: bool = false,
        /// The chance, in training, that an element is zeroed between two layers.
        dropout: f64 = 0.0,
        /// Whether each layer also reads the sequence backwards, with weights of its own.
        bidirectional: bool = false,
        /// If it isn't 0, the size that the hidden state is projected to.
        proj_size: usize = 0,
    }
    check {
        check_options(input_size, hidden_size, num_layers, dropout)?;
        require!(proj_size < hidden_size, proj_size, "less than hidden_size ({hidden_size})");
    }
}

impl LSTMOptions {
    fn plan(&self) -> Plan {
        let Self { input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, proj_size } = *self;
        Plan {
            cell: &LstmCell,
            input_size,
            hidden_size,
            num_layers,
            bias,
            batch_first,
            dropout,
            bidirectional,
            proj_size,
        }
    }
}

/// What an [`LSTM`] carries from step to step. Each is `(layers · directions, batch, size)`, without the batch if the
/// input has none.
#[derive(Clone, Debug)]
pub struct LSTMState {
    /// The hidden state.
    pub h: Tensor,
    /// The cell state.
    pub c: Tensor,
}

impl Detach for LSTMState {
    fn detached(self) -> Self {
        self.detach()
    }
}

impl LSTMState {
    /// The same values with no history, so that the next part of a long sequence has a backward pass of its own.
    #[must_use]
    pub fn detach(&self) -> Self {
        Self { h: self.h.detach(), c: self.c.detach() }
    }

    fn parts(state: Option<&Self>) -> Vec<&Tensor> {
        state.into_iter().flat_map(|state| [&state.h, &state.c]).collect()
    }

    fn from_parts(states: &[Tensor]) -> Self {
        Self { h: states[0].clone(), c: states[1].clone() }
    }
}

recurrent_layer! {
    /// PyTorch's `LSTM`. With gates `i`, `f`, `g` and `o` that are linear in the input and in `h`, a step is
    /// `c = σ(f)·c + σ(i)·tanh(g)` and `h = σ(o)·tanh(c)`.
    LSTM(LSTMOptions)
}

impl LSTM {
    /// The output and the last state, from `state` or from zeros, in the stored mode.
    pub fn forward_with_state(&self, x: &Tensor, state: Option<&LSTMState>) -> Result<(Tensor, LSTMState)> {
        self.forward_with_state_t(x, state, self.mode.is_training())
    }

    /// [`forward_with_state`](Self::forward_with_state) in the given mode.
    pub fn forward_with_state_t(
        &self,
        x: &Tensor,
        state: Option<&LSTMState>,
        train: bool,
    ) -> Result<(Tensor, LSTMState)> {
        let (output, states) = self.stack.forward(&self.options.plan(), x, &LSTMState::parts(state), train)?;
        Ok((output, LSTMState::from_parts(&states)))
    }
}

/// One call of an [`LSTM`] with no dropout. The `parameters` are in the order in which the layer lists them.
pub fn lstm(
    x: &Tensor,
    state: Option<&LSTMState>,
    parameters: &[Tensor],
    options: LSTMOptions,
) -> Result<(Tensor, LSTMState)> {
    let plan = options.checked("lstm")?.plan();
    let (output, states) = run_without_dropout(&plan, x, &LSTMState::parts(state), parameters)?;
    Ok((output, LSTMState::from_parts(&states)))
}
