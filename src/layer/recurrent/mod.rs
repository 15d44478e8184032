//! LSTM and GRU.

mod declare;
mod gru;
mod lstm;
mod plan;
mod stack;

pub use gru::{GRU, GRUOptions, gru};
pub use lstm::{LSTM, LSTMOptions, LSTMState, lstm};
