//! A fused AdamW, and a gradient accumulator for any optimiser.

mod accumulator;
mod adamw;

pub use accumulator::Accumulator;
pub use adamw::AdamW;
pub use candle_nn::{Optimizer, ParamsAdamW};
