//! Convolutions in f32 with no matrix of patches: a block of pixels is padded once, stays in the cache, and is read
//! through tables of offsets.

mod buffers;
mod correlate;
mod filters;
pub mod pairing;
mod pass;
mod source;

pub use correlate::correlate;
pub use pass::convolve;
