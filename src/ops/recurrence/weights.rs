//! The parameters of one direction of one layer.

use candle_core::Tensor;

#[derive(Clone)]
pub struct RecurrentWeights {
    pub input: Tensor,
    pub hidden: Tensor,
    /// The input's bias and the hidden state's.
    pub biases: Option<[Tensor; 2]>,
    /// What an LSTM's output goes through before it is the hidden state.
    pub projection: Option<Tensor>,
}
