//! All that a training run needs to go on, saved and resumed as one.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use candle_core::{Error, Result, Tensor, bail};
use serde::{Deserialize, Serialize};

use super::base::AnyOptimizer;
use super::run_folder::{Folder, StateName};
use super::scaler::GradScaler;
use super::schedule::Schedule;
use super::state_file::Saved;
use crate::backend::first_not_finite;
use crate::checkpoint::{LoadOptions, SaveOptions, Source, file_error};
use crate::config::listing;
use crate::random::Generator;
use crate::tensor::{check_float, elements};
use crate::tree::{Kind, Layer, load_from, save_with, tensors};

const RECORD: &str = "run";

/// The state of a training run, apart from its model.
///
/// Its folder holds `model.safetensors`, which loads as any checkpoint does, and the optimiser's state. Whenever a save
/// is killed or fails, the folder still has the last one whole.
///
/// ```
/// # use candle_core::{DType, Device};
/// # use candle_layers::{Generator, LinearOptions};
/// use candle_layers::optim::{AdamWOptions, OptimizerConfig, Run, Schedule};
///
/// # let folder = tempfile::tempdir()?;
/// # let mut generator = Generator::new(0);
/// # let mut model = LinearOptions::new(4, 2).build(DType::F32, &Device::Cpu, &mut generator)?;
/// let optimiser = OptimizerConfig::new(AdamWOptions::default()).build(&model)?;
/// let mut run = Run::new(optimiser, Schedule::default(), generator);
/// run.advance();
/// run.save(&model, &folder)?;
/// assert_eq!(Run::resume(&mut model, &folder)?.step, 1);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Run {
    /// It must hold all of the model's trainable parameters.
    pub optimiser: AnyOptimizer,
    /// What [`advance`](Self::advance) follows.
    pub schedule: Schedule,
    /// For a run in f16. Others needn't use it.
    pub scaler: GradScaler,
    /// For shuffling the data. The model's file holds the state of its own dropout.
    pub generator: Generator,
    /// How often the run has advanced.
    pub step: usize,
    /// Anything else, such as a place in the data. It is the metadata of the model's file.
    pub metadata: BTreeMap<String, String>,
    /// What this run last saved in each folder, or resumed from it. Anything else there is another run's.
    own: HashMap<PathBuf, StateName>,
}

/// Stored in the model's file. Renaming that file into place completes a save.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Record {
    step: usize,
    /// The checksum of the optimiser's record.
    optimiser_crc32: u32,
    schedule: Schedule,
    scaler: GradScaler,
    generator: Generator,
}

impl Record {
    fn state_name(&self) -> StateName {
        StateName { step: self.step, crc32: self.optimiser_crc32 }
    }
}

impl Run {
    /// A run at step 0, whose optimiser has the schedule's first rates.
    pub fn new(mut optimiser: AnyOptimizer, schedule: Schedule, generator: Generator) -> Self {
        optimiser.follow(&schedule, 0);
        let scaler = GradScaler::default();
        Self { optimiser, schedule, scaler, generator, step: 0, metadata: BTreeMap::new(), own: HashMap::new() }
    }

    /// Counts a step, and gives the optimiser the schedule's rates for the next.
    pub fn advance(&mut self) {
        self.step = self.step.saturating_add(1);
        self.optimiser.follow(&self.schedule, self.step);
    }

    /// Saves the model and the run in `folder`, which is made if it is missing. It refuses a model that holds NaN.
    ///
    /// This run's last save there is replaced. Any other run or model there moves to the subfolder `previous`, which is
    /// then returned. One that was in `previous` moves to `previous-1`, `previous-2` and so on, and none is ever
    /// deleted.
    pub fn save(&mut self, model: &dyn Layer, folder: impl AsRef<Path>) -> Result<Option<PathBuf>> {
        let state = self.optimiser.snapshot(model)?;
        self.check_resumable(model)?;
        let record = Record {
            step: self.step,
            optimiser_crc32: state.checksum()?,
            schedule: self.schedule.clone(),
            scaler: self.scaler.clone(),
            generator: self.generator.clone(),
        };
        let name = record.state_name();
        let records = vec![(RECORD, serde_json::to_string(&record).map_err(Error::wrap)?)];
        let options = SaveOptions { metadata: self.metadata.clone(), ..SaveOptions::default() };

        let folder = Folder::create(folder.as_ref())?;
        let own = self.own_save_in(&folder);
        let set_aside =
            folder.replace(own, name, |path| state.write(path), |path| save_with(model, path, &options, records))?;
        self.own.insert(folder.identity().into(), name);
        Ok(set_aside)
    }

    /// Loads the model in place from a folder that [`save`](Self::save) wrote, and gives the rest of the run. Freeze
    /// what was frozen then, first. If anything doesn't fit, nothing changes.
    pub fn resume(model: &mut dyn Layer, folder: impl AsRef<Path>) -> Result<Self> {
        let folder = Folder::open(folder.as_ref())?;
        let source = Source::open(&folder.model())?;
        let Some(record) = source.record::<Record>(RECORD)? else {
            return Err(file_error(&source.path, "it was saved as a model alone, so there is no run to resume"));
        };
        let name = record.state_name();
        let state = folder.state(name);
        if !state.exists() {
            let cause = "the optimiser's state is missing, so the model can be loaded but not resumed";
            return Err(file_error(&state, cause));
        }
        let saved = Saved::open(&state)?;
        saved.check_saved_with(&source, name.crc32)?;
        let mut optimiser = saved.config().build(model)?;
        optimiser.restore(model, saved)?;
        let mut metadata = load_from(model, &source, &LoadOptions::default())?.metadata;
        // Every save adds that entry.
        metadata.retain(|key, value| key != "format" || value != "pt");

        let Record { step, schedule, scaler, generator, .. } = record;
        let own = HashMap::from([(folder.identity().into(), name)]);
        Ok(Self { optimiser, schedule, scaler, generator, step, metadata, own })
    }

    /// Whether `folder` holds a run, or any model that a new run would set aside.
    pub fn exists(folder: impl AsRef<Path>) -> bool {
        Folder::open(folder.as_ref()).is_ok_and(|folder| folder.model().exists())
    }

    /// The save that `folder` holds, if this run made it or resumed from it. An unreadable save counts as another
    /// run's.
    fn own_save_in(&self, folder: &Folder) -> Option<StateName> {
        let source = Source::open(&folder.model()).ok()?;
        let record = source.record::<Record>(RECORD).ok().flatten()?;
        let own = *self.own.get(folder.identity())?;
        if record.state_name() == own { Some(own) } else { None }
    }

    fn check_resumable(&self, model: &dyn Layer) -> Result<()> {
        let held = self.optimiser.weight_ids();
        let trainable = model.named_parameters().into_iter().filter(|(_, tensor)| tensor.is_variable());
        let lacking = trainable.filter(|(_, tensor)| tensor.dtype().is_float() && !held.contains(&tensor.id()));
        let lacking = Vec::from_iter(lacking.map(|(name, _)| name));
        if !lacking.is_empty() {
            bail!("Run: the optimiser doesn't hold {}; freeze them, or make it again", listing(&lacking))
        }
        for (name, tensor) in tensors(model, Kind::Saved) {
            if has_nan(&tensor)? {
                bail!("Run: {name} holds NaN, so the run was not saved")
            }
        }
        Ok(())
    }
}

/// Infinity is allowed, since a mask may hold it.
fn has_nan(tensor: &Tensor) -> Result<bool> {
    let is_suspect = check_float("Run", tensor.dtype()).is_ok() && first_not_finite(&[tensor])?.is_some();
    Ok(is_suspect && elements::<f32>(tensor)?.iter().any(|value| value.is_nan()))
}
