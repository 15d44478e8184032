//! Elman's recurrent network.

use candle_core::{Result, Tensor};

use super::declare::recurrent_layer;
use super::plan::{Plan, check_options};
use crate::config::{choice, options};
use crate::ops::RnnCell;

choice! {
    /// What a step of an [`RNN`] ends in.
    RNNNonlinearity, "nonlinearity" {
        /// The hyperbolic tangent.
        Tanh = "tanh",
        /// `max(x, 0)`
        ReLU = "relu",
    }
}

options! {
    /// The options of an [`RNN`].
    #[derive(Copy)]
    RNNOptions(
        /// The last size of the input.
        input_size: usize,
        /// The size of the hidden state.
        hidden_size: usize,
    ) {
        /// How many are stacked, each reading the output of the one before. At most 1,024.
        num_layers: usize = 1,
        /// What each step ends in.
        nonlinearity: RNNNonlinearity = RNNNonlinearity::Tanh,
        /// Whether there are biases.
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

impl RNNOptions {
    pub(super) fn plan(&self) -> Plan {
        let Self { input_size, hidden_size, num_layers, nonlinearity, bias, batch_first, dropout, bidirectional } =
            *self;
        Plan {
            cell: match nonlinearity {
                RNNNonlinearity::Tanh => &RnnCell { is_relu: false },
                RNNNonlinearity::ReLU => &RnnCell { is_relu: true },
            },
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
    /// PyTorch's `RNN`. A step is `h = nonlinearity(W·x + b + U·h + d)`.
    RNN(RNNOptions), rnn, Tensor
}
