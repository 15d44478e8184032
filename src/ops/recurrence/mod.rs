//! One direction of one layer of an RNN, an LSTM or a GRU, over a whole sequence, as one op.

mod cell;
mod composed;
mod gru;
mod lstm;
mod ragged;
mod rnn;
mod sweep;
mod weights;

pub use cell::{Cell, State as CellState};
pub use gru::GruCell;
pub use lstm::LstmCell;
pub use ragged::Lengths;
pub use rnn::RnnCell;
pub use sweep::Recurrence;
pub use weights::RecurrentWeights;
