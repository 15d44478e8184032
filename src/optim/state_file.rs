//! An optimiser's file. `docs/checkpoints.md` describes it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use candle_core::{Error, Result, Tensor, bail};
use serde::{Deserialize, Serialize};

use super::adam::AdamWOptions;
use super::config::OptimizerConfig;
use super::groups::{Assignment, assignments};
use super::slot::{REMAINDER, Slot};
use crate::checkpoint::{LoadOptions, Records, SaveOptions, Source, file_error, save_with_records};
use crate::config::{Setting, listing};
use crate::tensor::{crc32_of, storage_address};
use crate::tree::Layer;

const RECORD: &str = "optimiser";
/// The record of an older format, which is only read.
const ADAMW_RECORD: &str = "adamw";

/// What the file holds besides the tensors.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Record {
    config: OptimizerConfig,
    rates: Vec<f64>,
    parameters: BTreeMap<String, Parameter>,
    /// The checksum of the tensors, in the order of their names.
    state_crc32: Option<u32>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Parameter {
    steps: u64,
    weight: Option<Fingerprint>,
}

/// Tells a weight at one step from the same weight at another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fingerprint {
    dtype: String,
    crc32: u32,
}

impl Fingerprint {
    pub fn of(weight: &Tensor) -> Result<Self> {
        Ok(Self { dtype: weight.dtype().as_str().into(), crc32: crc32_of([Ok(weight.clone())])? })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AdamWRecord {
    lr: f64,
    beta1: f64,
    beta2: f64,
    eps: f64,
    weight_decay: f64,
    steps: BTreeMap<String, u64>,
}

impl From<AdamWRecord> for Record {
    fn from(AdamWRecord { lr, beta1, beta2, eps, weight_decay, steps }: AdamWRecord) -> Self {
        let options = AdamWOptions::default().lr(lr).betas([beta1, beta2]).eps(eps).weight_decay(weight_decay);
        let parameters = steps.into_iter().map(|(name, steps)| (name, Parameter { steps, weight: None }));
        Self {
            config: OptimizerConfig::new(options),
            rates: vec![lr],
            parameters: parameters.collect(),
            state_crc32: None,
        }
    }
}

impl Record {
    fn to_json(&self) -> Result<String> {
        serde_json::to_string(self).map_err(Error::wrap)
    }

    /// The record holds checksums of the weights and the state, so this one tells one step's save from another's.
    fn checksum(&self) -> Result<u32> {
        Ok(crc32fast::hash(self.to_json()?.as_bytes()))
    }
}

/// The slots, each with the name that `model` gives its weight. The returned slots share their tensors with `slots`.
pub fn named(slots: &[Slot], model: &dyn Layer, optimiser: &str) -> Result<Vec<(String, Slot)>> {
    // Match by storage, because freezing keeps it. Skip tracked views of a variable, which share its storage.
    let tensors = model.named_parameters().into_iter().chain(model.named_buffers());
    let tensors = tensors.filter(|(_, tensor)| tensor.is_variable() || !tensor.track_op()).rev();
    let mut names: HashMap<_, _> = tensors.map(|(name, tensor)| (storage_address(&tensor), name)).collect();
    let with_name = |slot: &Slot| match names.remove(&storage_address(&slot.weight)) {
        Some(name) => Ok((name, slot.clone())),
        None => bail!(
            "{optimiser}: its variable {}of shape {:?} is not in this {}; was the model cast, moved or replaced since?",
            slot.name.as_ref().map_or(String::new(), |name| format!("{name} ")),
            slot.weight.dims(),
            model.name()
        ),
    };
    slots.iter().map(with_name).collect()
}

fn state_of(name: &str, slot: &Slot, config: &OptimizerConfig) -> impl Iterator<Item = (String, Tensor)> {
    let kinds = config.method(slot.assignment.group).state(slot.weight.dims());
    let state = kinds.into_iter().map(|kind| kind.name).zip(&slot.state);
    let remainder = slot.remainder.iter().map(|remainder| (REMAINDER, remainder));
    state.chain(remainder).map(move |(kind, tensor)| (format!("{name}.{kind}"), tensor.clone()))
}

/// An optimiser's state, ready to be written.
pub struct Snapshot {
    record: Record,
    pub tensors: Vec<(String, Tensor)>,
}

impl Snapshot {
    pub fn new(config: &OptimizerConfig, rates: &[f64], slots: &[(String, Slot)]) -> Result<Self> {
        let mut parameters = BTreeMap::new();
        for (name, slot) in slots {
            let weight = Some(Fingerprint::of(&slot.weight)?);
            parameters.insert(name.clone(), Parameter { steps: slot.steps, weight });
        }
        let tensors = BTreeMap::from_iter(slots.iter().flat_map(|(name, slot)| state_of(name, slot, config)));
        let state_crc32 = Some(crc32_of(tensors.values().cloned().map(Ok))?);
        let record = Record { config: config.clone(), rates: rates.into(), parameters, state_crc32 };
        Ok(Self { record, tensors: Vec::from_iter(tensors) })
    }

    pub fn checksum(&self) -> Result<u32> {
        self.record.checksum()
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        save_with_records(&self.tensors, path, &SaveOptions::default(), self.records()?)
    }

    pub fn records(&self) -> Result<Records> {
        Ok(vec![(RECORD, self.record.to_json()?)])
    }
}

/// An optimiser's file, opened and checked.
pub struct Saved {
    source: Source,
    record: Record,
}

impl Saved {
    pub fn open(path: &Path) -> Result<Self> {
        Self::read(Source::open(path)?)
    }

    pub fn read(source: Source) -> Result<Self> {
        let record = match source.record(RECORD)? {
            Some(record) => Some(record),
            None => source.record::<AdamWRecord>(ADAMW_RECORD)?.map(Record::from),
        };
        let Some(record) = record else {
            return Err(file_error(&source.path, "the file holds no AdamW state, nor any other optimiser's"));
        };
        record.config.check().map_err(|cause| file_error(&source.path, cause))?;
        if record.rates.len() != record.config.groups.len() + 1 {
            return Err(file_error(&source.path, "its learning rates don't fit its groups"));
        }
        if let Some(crc32) = record.state_crc32
            && crc32 != crc32_of(source.entries.values().map(|entry| entry.read()))?
        {
            return Err(file_error(&source.path, "the file is damaged: its tensors don't have their checksum"));
        }
        Ok(Self { source, record })
    }

    pub fn path(&self) -> &Path {
        &self.source.path
    }

    pub fn config(&self) -> &OptimizerConfig {
        &self.record.config
    }

    /// Fails unless this state was saved together with the file `model`. `checksum` is the one that `model` records.
    pub fn check_saved_with(&self, model: &Source, checksum: u32) -> Result<()> {
        // Hash the stored text, since a later release might serialise the record differently.
        if self.source.record_text(RECORD).map(|text| crc32fast::hash(text.as_bytes())) != Some(checksum) {
            let cause = "the state was saved beside another model file: that of another step, or another run";
            return Err(file_error(self.path(), cause));
        }
        for (name, parameter) in &self.record.parameters {
            if let (Some(saved), Some(entry)) = (&parameter.weight, model.entries.get(name))
                && *saved != Fingerprint::of(&entry.read()?)?
            {
                let cause = format!("the file is damaged: {name} has changed since it was saved");
                return Err(file_error(&model.path, cause));
            }
        }
        Ok(())
    }

    /// The saved weight's fingerprint, unless the slot's weight has another dtype.
    fn fingerprint(&self, name: &str, slot: &Slot) -> Option<&Fingerprint> {
        let fingerprint = self.record.parameters.get(name)?.weight.as_ref();
        fingerprint.filter(|fingerprint| fingerprint.dtype == slot.weight.dtype().as_str())
    }

    /// Refuses weights other than those that the state was saved with. A weight that has been cast can't be checked.
    pub fn check_weights(&self, slots: &[(String, Slot)]) -> Result<()> {
        for (name, slot) in slots {
            if let Some(saved) = self.fingerprint(name, slot)
                && *saved != Fingerprint::of(&slot.weight)?
            {
                let cause = format!(
                    "the state was saved beside other weights: {name} is from another step, or another run; \
                     load the model first"
                );
                return Err(file_error(self.path(), cause));
            }
        }
        Ok(())
    }

    /// Returns the file's options and rates, and the slots filled with its state, in place where possible.
    pub fn fill(
        mut self,
        slots: Vec<(String, Slot)>,
        model: &dyn Layer,
    ) -> Result<(OptimizerConfig, Vec<f64>, Vec<Slot>)> {
        let path = self.source.path.clone();
        self.forget_frozen(&slots, model);
        self.check_names(&slots)?;
        let config = &self.record.config;
        let assignments = assignments(model, config).map_err(|cause| file_error(&path, cause))?;

        let mut filled = Vec::new();
        let mut targets = Vec::new();
        for (name, mut slot) in slots {
            let remainder = format!("{name}.{REMAINDER}");
            let keeps_remainder = self.fingerprint(&name, &slot).is_some();
            if !keeps_remainder {
                self.source.entries.remove(&remainder);
                slot.remainder = None;
            }
            slot.assignment =
                assignments.get(&name).copied().unwrap_or_else(|| Assignment::of_unnamed(&slot.weight, config));
            slot.steps = self.record.parameters[&name].steps;
            slot.name = Some(name.clone());
            let slot = slot.with_initial_state(config).map_err(|cause| file_error(&path, cause))?;
            targets.extend(state_of(&name, &slot, config).filter(|(key, _)| keeps_remainder || *key != remainder));
            filled.push(slot);
        }
        self.source.load_into(&targets, &LoadOptions::default())?;
        Ok((self.record.config, self.record.rates, filled))
    }

    /// Drops the saved state of parameters that are frozen now, which a new optimiser has no slot for.
    fn forget_frozen(&mut self, slots: &[(String, Slot)], model: &dyn Layer) {
        let held: HashSet<&String> = slots.iter().map(|(name, _)| name).collect();
        let frozen =
            model.named_parameters().into_iter().filter(|(name, tensor)| !tensor.is_variable() && !held.contains(name));
        let frozen: HashSet<String> = frozen.map(|(name, _)| name).collect();
        self.record.parameters.retain(|name, _| !frozen.contains(name));
        self.source.entries.retain(|key, _| key.rsplit_once('.').is_none_or(|(name, _)| !frozen.contains(name)));
    }

    fn check_names(&self, slots: &[(String, Slot)]) -> Result<()> {
        let held: HashSet<&String> = slots.iter().map(|(name, _)| name).collect();
        let saved = &self.record.parameters;
        let absent = Vec::from_iter(slots.iter().map(|(name, _)| name).filter(|&name| !saved.contains_key(name)));
        let unexpected = Vec::from_iter(saved.keys().filter(|name| !held.contains(name)));
        let cause = match (&absent[..], &unexpected[..]) {
            ([], []) => return Ok(()),
            ([], names) => format!("the file has state for {}, which the optimiser doesn't train", listing(names)),
            (names, _) => format!("the file has no state for {}; were they frozen when it was saved?", listing(names)),
        };
        Err(file_error(&self.source.path, cause))
    }
}
