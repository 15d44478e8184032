//! L-BFGS, which takes all the weights as one `vector`. Its `history` gives a direction, and `line_search` a distance.

mod file;
mod history;
mod line_search;
mod optimiser;
mod options;
mod vector;

pub use optimiser::LBFGS;
pub use options::{LBFGSOptions, LineSearch};
