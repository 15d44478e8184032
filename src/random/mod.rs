//! Seeded randomness: PyTorch's stream for initialisers, and counter-based streams for RReLU and Dropout.

mod distributions;
mod generator;
mod seed;
mod stream;

pub(crate) use distributions::Draw;
pub use generator::Generator;
pub(crate) use seed::derive;
pub(crate) use stream::Stream;
