//! Long short-term memory.

use candle_core::{Result, Tensor};

use super::declare::recurrent_layer;
use super::plan::{Plan, check_options};
use super::state::LSTMState;
use crate::config::{options, require};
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
    pub(super) fn plan(&self) -> Plan {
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
            is_cell: false,
        }
    }
}

recurrent_layer! {
    /// PyTorch's `LSTM`. With gates `i`, `f`, `g` and `o` that are linear in the input and in `h`, a step is
    /// `c = σ(f)·c + σ(i)·tanh(g)` and `h = σ(o)·tanh(c)`.
    LSTM(LSTMOptions), lstm, LSTMState
}
