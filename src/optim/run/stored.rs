//! A run as a folder holds it.

use std::path::{Path, PathBuf};

use candle_core::Result;
use serde::{Deserialize, Serialize};

use super::base::Base;
use crate::checkpoint::names::{ADAPTER_WEIGHTS, RUN_WITHOUT_BASE, STATES, WEIGHTS};
use crate::checkpoint::{Folder, RUN_RECORD, Source, file_error, find_run, state_name};
use crate::lora::peft_folder::path_of_key;
use crate::optim::scaler::GradScaler;
use crate::optim::schedule::Schedule;
use crate::random::Generator;

/// It is in the metadata of the file of the model's tensors.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    pub step: usize,
    /// The checksum of the optimiser's record.
    pub optimiser_crc32: u32,
    pub schedule: Schedule,
    pub scaler: GradScaler,
    pub generator: Generator,
    /// What the run leaves out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<Base>,
}

impl Record {
    pub fn file_name(&self) -> &'static str {
        if self.base.is_some() { RUN_WITHOUT_BASE } else { WEIGHTS }
    }

    /// The optimiser's file. Its name tells one save from another.
    pub fn state_file(&self) -> PathBuf {
        Path::new(STATES).join(state_name(self.step, self.optimiser_crc32))
    }

    pub fn has_peft_files(&self) -> bool {
        self.base.as_ref().is_some_and(|base| base.has_peft_files)
    }
}

pub struct Stored {
    pub record: Record,
    /// All the tensors that it has of the model, by their paths there.
    pub model: Source,
}

impl Stored {
    pub fn open(folder: &Folder) -> Result<Self> {
        let mut model = match find_run(folder) {
            Some(model) => model,
            // Opening it says what is wrong.
            None => Source::file_in(folder, if folder.has(RUN_WITHOUT_BASE)? { RUN_WITHOUT_BASE } else { WEIGHTS })?,
        };
        let Some(record) = model.record::<Record>(RUN_RECORD)? else {
            return Err(file_error(&model.path, "it was saved as a model alone, so there is no run to resume"));
        };
        if record.has_peft_files() {
            let adapters = Source::file_in(folder, ADAPTER_WEIGHTS)?.entries;
            model.entries.extend(adapters.into_iter().map(|(key, entry)| (path_of_key(&key), entry)));
        }
        Ok(Self { record, model })
    }
}
