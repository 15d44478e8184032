//! Frozen 4-bit and 8-bit weights, on which [LoRA](crate::lora) adapters can be trained.
//!
//! A quantised weight lives inside its [`Linear`](crate::Linear) or [`Embedding`](crate::Embedding), so the model's
//! struct and its forward pass stay as they are.
//!
//! ```
//! use candle_core::{DType, Device};
//! use candle_layers::quant::{self, QuantizeOptions};
//! use candle_layers::{Generator, Layer, LinearOptions};
//!
//! let mut layer = LinearOptions::new(128, 10).build(DType::F32, &Device::Cpu, &mut Generator::new(0))?;
//! quant::quantize(&mut layer, &QuantizeOptions::default())?;
//! assert_eq!((layer.weight().dtype(), layer.weight().dims()), (DType::U32, &[10, 16][..]));
//! # Ok::<(), candle_core::Error>(())
//! ```

// `matrices` finds the weights and replaces them. `convert` gives it those of a model in memory, and `load` those that
// `stored` reads from a file.

mod convert;
mod load;
mod matrices;
mod options;
mod stored;

pub use convert::{dequantize, formats, quantize};
pub(crate) use load::build_for;
pub use load::{build_and_load, build_and_quantize};
pub use options::QuantizeOptions;

pub use crate::backend::{Format, QuantizedWeight};
