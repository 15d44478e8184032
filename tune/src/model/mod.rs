//! One decoder for every supported family, with the names that `transformers` gives its weights.

mod attention;
mod block;
mod config;
mod fields;
mod language_model;
mod parts;
mod rope;

pub use config::Config;
pub use fields::Fields;
pub use language_model::{Batch, LanguageModel, PassOptions, has_adapter};
