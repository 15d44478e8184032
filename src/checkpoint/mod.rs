//! Safetensors files in and out.
//!
//! Models use [`Layer::save`](crate::Layer::save) and [`Layer::load`](crate::Layer::load). This module has their
//! options, and the same guarantees for plain named tensors.

// A load opens a `source`, pairs its tensors with the model's in `matching`, and then `load` checks and copies them.
// A `save` puts what `write` or `shards` gives into a `file_set`, which writes it in `staging` and commits it by a
// `journal`. A reader looks through a `folder`, which knows of that journal.

mod disk;
mod dtypes;
mod entry;
mod error;
mod file;
mod file_set;
mod folder;
mod journal;
mod load;
mod load_options;
mod load_report;
mod lock;
mod matching;
mod mismatch;
mod model_files;
pub(crate) mod names;
mod quantized;
mod read;
mod records;
mod renaming;
mod run_files;
mod save;
mod shards;
mod source;
mod staging;
mod text;
mod transformers;
mod write;

pub use load_options::{LoadOptions, LoadRule};
pub use load_report::{LoadReport, RuleReport};
pub use read::{describe, metadata, read, read_bytes};
pub use save::{SaveOptions, save};

pub(crate) use entry::Entry;
pub(crate) use error::file_error;
pub(crate) use file_set::FileSet;
pub(crate) use folder::Folder;
pub(crate) use load::Load;
pub(crate) use matching::{Candidate, Matching};
pub(crate) use model_files::files_of_model;
pub(crate) use quantized::{has_quantized_weights, unsupported_format};
pub(crate) use run_files::{RUN_RECORD, files_of_run, find_run, is_state_name, state_name};
pub(crate) use save::{Records, add_tensors, save_with_records};
pub(crate) use source::Source;
pub(crate) use text::{read_text, read_text_in};
