//! What a `Linear` and an `Embedding` hold of [`lora`](crate::lora).
//!
//! Each has an adaptable `weight`, which may have a `low_rank` update of two `factor`s.

mod factor;
mod low_rank;
mod weight;

pub use factor::Factor;
pub use low_rank::{Adapter, AdapterOrigin, Host};
pub use weight::{AdaptableWeight, Lora};
