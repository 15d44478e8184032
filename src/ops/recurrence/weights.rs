//! The parameters of one direction of one layer.

use candle_core::{Result, Tensor};

#[derive(Clone)]
pub struct RecurrentWeights {
    pub input: Tensor,
    pub hidden: Tensor,
    /// The input's bias and the hidden state's.
    pub biases: Option<[Tensor; 2]>,
    /// What an LSTM's output goes through before it is the hidden state.
    pub projection: Option<Tensor>,
}

impl RecurrentWeights {
    pub fn map(&self, function: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let biases = match &self.biases {
            Some([input, hidden]) => Some([function(input)?, function(hidden)?]),
            None => None,
        };
        let projection = self.projection.as_ref().map(&function).transpose()?;
        Ok(Self { input: function(&self.input)?, hidden: function(&self.hidden)?, biases, projection })
    }
}
