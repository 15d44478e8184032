//! Safetensors files in and out.
//!
//! Models use [`Layer::save`](crate::Layer::save) and [`Layer::load`](crate::Layer::load). This module has their
//! options, and the same guarantees for plain named tensors.

// A load opens a `source`, pairs its tensors with the model's in `matching`, and then `load` checks and copies them.
// A `save` goes through `write` or `shards`, and `replace` keeps the old file whole meanwhile.

mod dtypes;
mod entry;
mod error;
mod file;
mod load;
mod load_options;
mod load_report;
mod matching;
mod mismatch;
mod read;
mod records;
mod renaming;
mod replace;
mod save;
mod shards;
mod source;
mod text;
mod transformers;
mod write;

pub use load_options::{LoadOptions, LoadRule};
pub use load_report::{LoadReport, RuleReport};
pub use read::{metadata, read};
pub use save::{SaveOptions, save};

pub(crate) use replace::{PARTIAL_PREFIX, replace_with_json, staging_in, sync_folder};
pub(crate) use {error::file_error, save::save_with_records, source::Source, text::read_text};
