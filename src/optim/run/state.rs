//! The [`Run`].

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use candle_core::{Error, Result, bail};

use super::base::Base;
use super::divergence;
use super::files::make_way;
use super::stored::{Record, Stored};
use crate::checkpoint::names::{RUN_WITHOUT_BASE, WEIGHTS};
use crate::checkpoint::{FileSet, Folder, LoadOptions, RUN_RECORD, Records, Source, add_tensors, file_error};
use crate::config::listing;
use crate::lora::active_scales;
use crate::lora::peft_folder::PeftFiles;
use crate::optim::base::AnyOptimizer;
use crate::optim::scaler::GradScaler;
use crate::optim::schedule::Schedule;
use crate::optim::state_file::{Saved, Snapshot};
use crate::random::Generator;
use crate::tensor::{Named, parameters};
use crate::tree::{Kind, Layer, load_from, records_of, tensors};

/// The state of a training run, apart from its model.
///
/// Its folder holds `model.safetensors`, which loads as any checkpoint does, and the optimiser's state. Of a model with
/// [LoRA](crate::lora) adapters it holds those, as PEFT saves them, and not the frozen base. Whenever a save is killed
/// or fails, the folder still has a whole one.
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
    /// Other files to save in its folder, by name, such as a config. [`resume`](Self::resume) doesn't read them.
    pub files: BTreeMap<String, Vec<u8>>,
    /// By folder, the optimiser's files of this run's last save and of any that failed since. A save that has another
    /// is another run's.
    saves: HashMap<PathBuf, HashSet<PathBuf>>,
}

impl Run {
    /// A run at step 0, whose optimiser has the schedule's first rates.
    pub fn new(mut optimiser: AnyOptimizer, schedule: Schedule, generator: Generator) -> Self {
        optimiser.follow(&schedule, 0);
        let scaler = GradScaler::default();
        Self {
            optimiser,
            schedule,
            scaler,
            generator,
            step: 0,
            metadata: BTreeMap::new(),
            files: BTreeMap::new(),
            saves: HashMap::new(),
        }
    }

    /// Counts a step, and gives the optimiser the schedule's rates for the next.
    pub fn advance(&mut self) {
        self.step = self.step.saturating_add(1);
        self.optimiser.follow(&self.schedule, self.step);
    }

    /// Saves the model and the run in `folder`, which is made if it is missing. It refuses NaN, and infinity where the
    /// last save has a finite value.
    ///
    /// This run's last save there is replaced. Any other run or model that is in the way moves to the subfolder
    /// `previous`, which is then returned. One that was in `previous` moves to `previous-1`, `previous-2` and so on,
    /// and none is ever deleted.
    pub fn save(&mut self, model: &dyn Layer, folder: impl AsRef<Path>) -> Result<Option<PathBuf>> {
        let folder = folder.as_ref();
        let state = self.optimiser.snapshot(model)?;
        self.check_holds_all(model)?;
        let records = records_of(model)?;
        self.write(model, records, &state, folder).map_err(|cause| file_error(folder, cause))
    }

    fn write(
        &mut self,
        model: &dyn Layer,
        mut records: Records,
        state: &Snapshot,
        folder: &Path,
    ) -> Result<Option<PathBuf>> {
        let mut set = FileSet::begin(folder)?;
        let identity = folder.canonicalize()?;
        let earlier = Stored::open(set.folder()).ok();
        let earlier_record = earlier.as_ref().map(|earlier| &earlier.record);
        let own_states = self.saves.entry(identity.clone()).or_default();
        let own = earlier_record.filter(|record| own_states.contains(&record.state_file()));

        let (base, peft_files) = split_off_base(model, earlier_record, own.is_some())?;
        let mut kept = tensors(model, Kind::Saved);
        kept.retain(|(name, _)| base.as_ref().is_none_or(|base| !base.weights.contains_key(name)));
        divergence::check_model(&kept, earlier.as_ref(), own.is_some())?;
        divergence::check_optimiser(&state.tensors)?;

        let record = Record {
            step: self.step,
            optimiser_crc32: state.checksum()?,
            schedule: self.schedule.clone(),
            scaler: self.scaler.clone(),
            generator: self.generator.clone(),
            base,
        };
        records.push((RUN_RECORD, serde_json::to_string(&record).map_err(Error::wrap)?));

        set.write_users_files(&self.files)?;
        add_tensors(&mut set, record.state_file(), &state.tensors, &BTreeMap::new(), state.records()?)?;
        if let Some(files) = peft_files {
            files.add_to(&mut set)?;
            let in_those = files.paths();
            kept.retain(|(name, _)| !in_those.contains(name));
        }
        add_tensors(&mut set, record.file_name(), &kept, &self.metadata, records)?;
        let previous = make_way(&mut set, own, &record, self.files.keys())?;

        // A commit may fail after it has taken effect.
        let own_states = self.saves.entry(identity).or_default();
        own_states.insert(record.state_file());
        set.commit_run()?;
        *own_states = HashSet::from([record.state_file()]);
        Ok(previous)
    }

    /// Loads the model in place from a folder that [`save`](Self::save) wrote, and gives the rest of the run. Freeze
    /// what was frozen then, first. If it had adapters, load the same base and attach them. If anything doesn't fit,
    /// nothing changes.
    pub fn resume(model: &mut dyn Layer, folder: impl AsRef<Path>) -> Result<Self> {
        let folder = Folder::open(folder.as_ref())?;
        let Stored { record, model: source } = Stored::open(&folder)?;
        let mut options = LoadOptions::default();
        if let Some(base) = &record.base {
            base.check(model, &source).map_err(|cause| file_error(folder.path(), cause))?;
            options = options.allow_missing("*");
        }
        let state = record.state_file();
        if !folder.has(&state)? {
            let cause = "the optimiser's state is missing, so the model can be loaded but not resumed";
            return Err(file_error(&folder.path().join(state), cause));
        }
        let saved = Saved::read(Source::file_in(&folder, &state)?)?;
        saved.check_saved_with(&source, record.optimiser_crc32)?;
        let mut optimiser = saved.config().build(model)?;
        optimiser.restore(model, saved)?;
        let saves = HashMap::from([(folder.path().canonicalize()?, HashSet::from([state]))]);
        let mut metadata = load_from(model, &source, &options)?.metadata;
        for (name, parameter) in tensors(model, Kind::Parameter) {
            // The run may have the only copy, so its next save must have it too.
            if source.entries.contains_key(&name) {
                parameters::mark_trained(&parameter);
            }
        }
        // Every save adds that entry.
        metadata.retain(|key, value| key != "format" || value != "pt");

        let Record { step, schedule, scaler, generator, .. } = record;
        Ok(Self { optimiser, schedule, scaler, generator, step, metadata, files: BTreeMap::new(), saves })
    }

    /// Whether `folder` holds a run, or a model that was saved alone.
    pub fn exists(folder: impl AsRef<Path>) -> bool {
        let has = |folder: &Folder, name| folder.has(name).unwrap_or(false);
        Folder::open(folder.as_ref()).is_ok_and(|folder| has(&folder, WEIGHTS) || has(&folder, RUN_WITHOUT_BASE))
    }

    fn check_holds_all(&self, model: &dyn Layer) -> Result<()> {
        let trainable = model.named_parameters().into_iter().filter(|(_, tensor)| tensor.is_variable());
        let lacking = trainable.filter(|(_, tensor)| tensor.dtype().is_float() && !self.optimiser.holds(tensor.id()));
        let lacking = Vec::from_iter(lacking.map(|(name, _)| name));
        if !lacking.is_empty() {
            bail!("Run: the optimiser doesn't hold {}; freeze them, or make it again", listing(&lacking))
        }
        Ok(())
    }
}

/// What a save leaves out of a model with adapters, and PEFT's files for those if they can hold all that trains.
fn split_off_base(
    model: &dyn Layer,
    earlier: Option<&Record>,
    is_own: bool,
) -> Result<(Option<Base>, Option<PeftFiles>)> {
    // A whole model in the folder may be the only copy of the base.
    let replaces_whole_model = earlier.is_some_and(|earlier| earlier.base.is_none());
    if replaces_whole_model || active_scales(model).is_empty() {
        return Ok((None, None));
    }
    let files = PeftFiles::of(model).ok();
    let in_files = files.as_ref().map(PeftFiles::paths).unwrap_or_default();
    let mut base = Base::of(model, &in_files, earlier.filter(|_| is_own).and_then(|own| own.base.as_ref()))?;
    if base.weights.is_empty() {
        return Ok((None, None));
    }
    let is_held = |(name, _): &Named| in_files.contains(name) || base.weights.contains_key(name);
    let files = files.filter(|_| tensors(model, Kind::Parameter).iter().all(is_held));
    base.has_peft_files = files.is_some();
    Ok((Some(base), files))
}
