//! Gated recurrent units.

use candle_core::{Result, Tensor};

use super::declare::recurrent_layer;
use super::plan::{Plan, check_options};
use crate::config::options;
use crate::ops::GruCell;

options! {
    /// The options of a [`GRU`].
    #[derive(Copy)]
    GRUOptions(
        /// The last size of the input.
        input_size: usize,
        /// The size of the hidden state.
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
    }
    check { check_options(input_size, hidden_size, num_layers, dropout)?; }
}

impl GRUOptions {
    pub(super) fn plan(&self) -> Plan {
        let Self { input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional } = *self;
        Plan {
            cell: &GruCell,
            input_size,
            hidden_size,
            num_layers,
            bias,
            batch_first,
            dropout,
            bidirectional,
            proj_size: 0,
            is_cell: false,
        }
    }
}

recurrent_layer! {
    /// PyTorch's `GRU`. With gates `r` and `z` that are linear in the input and in `h`, a step is
    /// `n = tanh(W·x + b + σ(r)·(U·h + d))` and `h = (1 − σ(z))·n + σ(z)·h`.
    GRU(GRUOptions), gru, Tensor
}
