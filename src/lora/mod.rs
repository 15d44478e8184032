//! LoRA: fine-tunes a frozen model through low-rank updates of its [`Linear`](crate::Linear) and
//! [`Embedding`](crate::Embedding) layers, in PEFT's format.
//!
//! An adapter lives inside its layer, so the model's struct and its forward pass stay as they are.
//!
//! ```
//! use candle_core::Device;
//! use candle_layers::lora::{self, LoraOptions};
//! use candle_layers::{Generator, Layer, Sequential};
//!
//! let mut model = Sequential::open("models/digits", &Device::Cpu)?;
//! lora::attach(&mut model, &LoraOptions::new(["0"]).r(4), &mut Generator::new(0))?;
//! assert_eq!(model.trainable_variables().len(), 2);
//! # Ok::<(), candle_core::Error>(())
//! ```

// `targets` finds the layers, `plan` makes their adapters, and `attach` puts them in. The adapter is a part of
// its layer: see `layer::adapter`.

mod attach;
mod merge;
mod mlx_folder;
mod options;
mod peft_config;
pub(crate) mod peft_folder;
mod plan;
mod regex;
mod targets;

pub use attach::{attach, remove};
pub use merge::{merge, unmerge};
pub use mlx_folder::export_to_mlx;
pub use options::{LoraOptions, TargetModules};
pub use peft_folder::{load, save};

pub(crate) use attach::active_scales;
