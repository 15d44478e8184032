//! Quantised matrices. `decode` turns codes into vectors of values, which `jobs` and the matrix product then store or
//! multiply. `pack` makes the codes.

mod decode;
mod jobs;
mod pack;

pub use decode::Decoder;
pub use jobs::run_quantized;
pub use pack::{Grid, pack};
