//! Recurrent layers, one step at a time. [`crate::LSTM`] and [`crate::GRU`] take a whole sequence in one op.

use candle_core::{Result, Tensor, bail};
pub use candle_nn::rnn::{Direction, GRUConfig, GRUState, LSTMConfig, LSTMState, RNN};
use candle_nn::{Init, VarBuilder};

use crate::ops::{Cell, CellState, GruCell, LstmCell, cat, linear, stack};
use crate::tensor::parameters;

/// One direction of one layer of an LSTM.
#[derive(Clone, Debug)]
pub struct LSTM {
    weights: Weights,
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
        let weights = Weights::new(
            &LstmCell,
            [in_dim, hidden_dim],
            [w_ih_init, w_hh_init],
            [b_ih_init, b_hh_init],
            &suffix,
            &vb,
        )?;
        Ok(Self { weights, config })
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
        let state = CellState { hidden: state.h.clone(), cell_state: Some(state.c.clone()) };
        let next = self.weights.step(&LstmCell, input, &state)?;
        Ok(LSTMState::new(next.hidden, next.cell_state.expect("an LSTM has one")))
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
    config: GRUConfig,
}

impl GRU {
    /// A layer around the tensors of `vb`, which have PyTorch's names.
    pub fn new(in_dim: usize, hidden_dim: usize, config: GRUConfig, vb: VarBuilder) -> Result<Self> {
        let GRUConfig { w_ih_init, w_hh_init, b_ih_init, b_hh_init } = config;
        let weights =
            Weights::new(&GruCell, [in_dim, hidden_dim], [w_ih_init, w_hh_init], [b_ih_init, b_hh_init], "l0", &vb)?;
        Ok(Self { weights, config })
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
        let state = CellState { hidden: state.h.clone(), cell_state: None };
        Ok(GRUState { h: self.weights.step(&GruCell, input, &state)?.hidden })
    }

    /// `(batch, length · hidden_dim)`, as in candle-nn.
    fn states_to_tensor(&self, states: &[GRUState]) -> Result<Tensor> {
        cat(&Vec::from_iter(states.iter().map(GRUState::h)), 1)
    }
}

/// In each pair, the first is for the input and the second for the hidden state.
#[derive(Clone, Debug)]
struct Weights {
    weights: [Tensor; 2],
    biases: [Option<Tensor>; 2],
}

impl Weights {
    /// A bias that has no `Init` is left out.
    fn new(
        cell: &dyn Cell,
        sizes: [usize; 2],
        weight_inits: [Init; 2],
        bias_inits: [Option<Init>; 2],
        suffix: &str,
        vb: &VarBuilder,
    ) -> Result<Self> {
        let rows = cell.gate_count().saturating_mul(sizes[1]);
        let name = |kind: &str, side: usize| format!("{kind}_{}_{suffix}", ["ih", "hh"][side]);
        let weight = |side: usize| vb.get_with_hints((rows, sizes[side]), &name("weight", side), weight_inits[side]);
        let bias = |side: usize| bias_inits[side].map(|init| vb.get_with_hints(rows, &name("bias", side), init));
        let weights = [weight(0)?, weight(1)?];
        let biases = [bias(0).transpose()?, bias(1).transpose()?];
        parameters::register(weights.iter().chain(biases.iter().flatten()));
        Ok(Self { weights, biases })
    }

    fn zero_state(&self, batch: usize) -> Result<Tensor> {
        let [_, weight] = &self.weights;
        Tensor::zeros((batch, weight.dim(1)?), weight.dtype(), weight.device())
    }

    /// The fused op is for whole sequences: it widens half-precision weights at each call.
    fn step(&self, cell: &dyn Cell, input: &Tensor, state: &CellState) -> Result<CellState> {
        let of_input = linear(input, &self.weights[0], self.biases[0].as_ref())?;
        let of_hidden = linear(&state.hidden, &self.weights[1], self.biases[1].as_ref())?;
        if input.rank() != 2 || of_input.shape() != of_hidden.shape() {
            let (name, state) = (cell.name(), state.hidden.dims());
            bail!("{name}: the input {:?} and the state {state:?} must each have a row for each sample", input.dims())
        }
        cell.composed_step(&of_input, &of_hidden, state)
    }
}
