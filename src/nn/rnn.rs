//! Recurrent layers, one step at a time. [`crate::LSTM`] and [`crate::GRU`] take a whole sequence in one op.

use candle_core::{Result, Tensor};
pub use candle_nn::rnn::{Direction, GRUConfig, GRUState, LSTMConfig, LSTMState, RNN};
use candle_nn::{Init, VarBuilder};

use crate::backend::filled;
use crate::layer::{self, GRUOptions, LSTMOptions, functions};
use crate::ops::{cat, squeeze, stack, unsqueeze};
use crate::tensor::parameters;

/// One direction of one layer of an LSTM.
#[derive(Clone, Debug)]
pub struct LSTM {
    weights: Weights,
    options: LSTMOptions,
    config: LSTMConfig,
}

impl LSTM {
    /// A layer around the tensors of `vb`, which have PyTorch's names.
    pub fn new(in_dim: usize, hidden_dim: usize, config: LSTMConfig, vb: VarBuilder) -> Result<Self> {
        let LSTMConfig { w_ih_init, w_hh_init, b_ih_init, b_hh_init, layer_idx, direction } = config;
        let suffix = match direction {
            Direction::Forward => format!("l{layer_idx}"),
            Direction::Backward => format!("l{layer_idx}_reverse"),
        };
        let inits = [Some(w_ih_init), Some(w_hh_init), b_ih_init, b_hh_init];
        let weights = Weights::new(4, in_dim, hidden_dim, inits, &suffix, &vb)?;
        Ok(Self { weights, options: LSTMOptions::new(in_dim, hidden_dim), config })
    }

    /// The config.
    pub fn config(&self) -> &LSTMConfig {
        &self.config
    }
}

/// [`LSTM::new`]
pub fn lstm(in_dim: usize, hidden_dim: usize, config: LSTMConfig, vb: VarBuilder) -> Result<LSTM> {
    LSTM::new(in_dim, hidden_dim, config, vb)
}

impl RNN for LSTM {
    type State = LSTMState;

    fn zero_state(&self, batch_dim: usize) -> Result<LSTMState> {
        let zeros = self.weights.zero_state(batch_dim)?;
        Ok(LSTMState::new(zeros.clone(), zeros))
    }

    fn step(&self, input: &Tensor, state: &LSTMState) -> Result<LSTMState> {
        let state = layer::LSTMState { h: unsqueeze(&state.h, 0)?, c: unsqueeze(&state.c, 0)? };
        let (h, next) = functions::lstm(&unsqueeze(input, 0)?, Some(&state), &self.weights.0, self.options)?;
        Ok(LSTMState::new(squeeze(&h, 0)?, squeeze(&next.c, 0)?))
    }

    /// `(batch, length, hidden_dim)`
    fn states_to_tensor(&self, states: &[LSTMState]) -> Result<Tensor> {
        stack(&Vec::from_iter(states.iter().map(LSTMState::h)), 1)
    }
}

/// One direction of one layer of a GRU.
#[derive(Clone, Debug)]
pub struct GRU {
    weights: Weights,
    options: GRUOptions,
    config: GRUConfig,
}

impl GRU {
    /// A layer around the tensors of `vb`, which have PyTorch's names.
    pub fn new(in_dim: usize, hidden_dim: usize, config: GRUConfig, vb: VarBuilder) -> Result<Self> {
        let inits = [Some(config.w_ih_init), Some(config.w_hh_init), config.b_ih_init, config.b_hh_init];
        let weights = Weights::new(3, in_dim, hidden_dim, inits, "l0", &vb)?;
        Ok(Self { weights, options: GRUOptions::new(in_dim, hidden_dim), config })
    }

    /// The config.
    pub fn config(&self) -> &GRUConfig {
        &self.config
    }
}

/// [`GRU::new`]
pub fn gru(in_dim: usize, hidden_dim: usize, config: GRUConfig, vb: VarBuilder) -> Result<GRU> {
    GRU::new(in_dim, hidden_dim, config, vb)
}

impl RNN for GRU {
    type State = GRUState;

    fn zero_state(&self, batch_dim: usize) -> Result<GRUState> {
        Ok(GRUState { h: self.weights.zero_state(batch_dim)? })
    }

    fn step(&self, input: &Tensor, state: &GRUState) -> Result<GRUState> {
        let state = unsqueeze(&state.h, 0)?;
        let (h, _) = functions::gru(&unsqueeze(input, 0)?, Some(&state), &self.weights.0, self.options)?;
        Ok(GRUState { h: squeeze(&h, 0)? })
    }

    /// `(batch, length · hidden_dim)`, as in candle-nn.
    fn states_to_tensor(&self, states: &[GRUState]) -> Result<Tensor> {
        cat(&Vec::from_iter(states.iter().map(GRUState::h)), 1)
    }
}

/// The input's weight, the hidden state's, and their biases.
#[derive(Clone, Debug)]
struct Weights(Vec<Tensor>);

impl Weights {
    /// A bias that has no `Init` is zeros.
    fn new(
        gates: usize,
        in_dim: usize,
        hidden_dim: usize,
        inits: [Option<Init>; 4],
        suffix: &str,
        vb: &VarBuilder,
    ) -> Result<Self> {
        let rows = gates.saturating_mul(hidden_dim);
        let names = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"];
        let shapes = [vec![rows, in_dim], vec![rows, hidden_dim], vec![rows], vec![rows]];
        let mut tensors = Vec::new();
        for ((name, shape), init) in names.into_iter().zip(shapes).zip(inits) {
            tensors.push(match init {
                Some(init) => vb.get_with_hints(shape, &format!("{name}_{suffix}"), init)?,
                None => filled(0.0, shape, vb.dtype(), vb.device())?,
            });
        }
        parameters::register(&tensors);
        Ok(Self(tensors))
    }

    fn zero_state(&self, batch: usize) -> Result<Tensor> {
        let hidden_weight = &self.0[1];
        Tensor::zeros((batch, hidden_weight.dim(1)?), hidden_weight.dtype(), hidden_weight.device())
    }
}
