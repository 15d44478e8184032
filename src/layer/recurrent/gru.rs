//! Gated recurrent units.

use candle_core::{Result, Tensor};

use super::declare::recurrent_layer;
use super::plan::{Plan, check_options};
use super::stack::run_without_dropout;
use crate::config::{Options, options};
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
    fn plan(&self) -> Plan {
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
        }
    }
}

recurrent_layer! {
    /// PyTorch's `GRU`. With gates `r` and `z` that are linear in the input and in `h`, a step is
    /// `n = tanh(W·x + b + σ(r)·(U·h + d))` and `h = (1 − σ(z))·n + σ(z)·h`.
    GRU(GRUOptions)
}

impl GRU {
    /// The output and the last hidden state, from `state` or from zeros, in the stored mode. A state is
    /// `(layers · directions, batch, hidden_size)`, without the batch if the input has none.
    pub fn forward_with_state(&self, x: &Tensor, state: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        self.forward_with_state_t(x, state, self.mode.is_training())
    }

    /// [`forward_with_state`](Self::forward_with_state) in the given mode.
    pub fn forward_with_state_t(&self, x: &Tensor, state: Option<&Tensor>, train: bool) -> Result<(Tensor, Tensor)> {
        let (output, mut states) = self.stack.forward(&self.options.plan(), x, state.as_slice(), train)?;
        Ok((output, states.remove(0)))
    }
}

/// One call of a [`GRU`] with no dropout. The `parameters` are in the order in which the layer lists them.
pub fn gru(x: &Tensor, state: Option<&Tensor>, parameters: &[Tensor], options: GRUOptions) -> Result<(Tensor, Tensor)> {
    let (output, mut states) = run_without_dropout(&options.checked("gru")?.plan(), x, state.as_slice(), parameters)?;
    Ok((output, states.remove(0)))
}
