//! Seeded randomness: PyTorch's stream for initialisers, and counter-based streams for RReLU and Dropout.
//!
//! [`Generator`] is the first, and fills slices by [`Draw`]. A [`Stream`] is one layer's seed and count of calls, and
//! [`derive()`] makes one seed from another.

mod distributions;
mod generator;
mod seed;
mod stream;

pub(crate) use distributions::Draw;
pub use generator::Generator;
pub(crate) use seed::derive;
pub(crate) use stream::Stream;
