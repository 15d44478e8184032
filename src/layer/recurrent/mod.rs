//! RNN, LSTM and GRU, and their cells.

mod call;
mod cells;
mod declare;
mod gru;
mod lstm;
mod plan;
mod rnn;
mod stack;
mod state;

pub use cells::{GRUCell, GRUCellOptions, LSTMCell, LSTMCellOptions, RNNCell, RNNCellOptions};
pub use gru::{GRU, GRUOptions, gru};
pub use lstm::{LSTM, LSTMOptions, lstm};
pub use rnn::{RNN, RNNNonlinearity, RNNOptions, rnn};
pub use state::LSTMState;
