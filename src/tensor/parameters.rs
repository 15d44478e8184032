//! What is known of each parameter, beside its values. A tensor has no room for that, so a table keeps a record for as
//! long as the tensor lives.
//!
//! An optimiser sees only gradients, and a layer doesn't see its parent. The records let the one find out that its model
//! has changed, and let a model find out that a change to one layer has cut a tie.

use std::sync::{Arc, LazyLock, Mutex, Weak};

use candle_core::{Result, Tensor, TensorId, bail};
use rustc_hash::FxHashMap;

use super::history::{History, find_cut_tie};
use super::locking::lock;
use super::ties::Named;
use super::version::Time;
use super::weak::WeakTensor;

static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Table {
    records: FxHashMap<TensorId, Record>,
    /// At this many records, those of dropped tensors are removed.
    next_sweep: usize,
}

#[derive(Default)]
struct Record {
    tensor: WeakTensor,
    /// For errors. It is known once a model has been changed or given to an optimiser.
    path: Option<Arc<str>>,
    /// Each counts the [`Held`] of its kind.
    optimisers: Weak<()>,
    accumulators: Weak<()>,
    /// Of a variable: when a model last froze it, unless one has unfrozen it since.
    frozen_at: Option<Time>,
    /// Of a frozen parameter: the variable that it was.
    variable: WeakTensor,
    /// Whether its layer adds a LoRA update to it.
    has_adapter: bool,
    history: History,
}

impl Table {
    fn record(&mut self, tensor: &Tensor) -> &mut Record {
        if self.records.len() >= self.next_sweep {
            self.records.retain(|_, record| record.tensor.strong_count() > 0);
            self.next_sweep = 2 * self.records.len() + 64;
        }
        self.records
            .entry(tensor.id())
            .or_insert_with(|| Record { tensor: WeakTensor::new(tensor), ..Record::default() })
    }
}

fn read<T>(id: TensorId, look: impl FnOnce(&Record) -> T) -> Option<T> {
    lock(&TABLE).records.get(&id).map(look)
}

/// Says that these are a layer's parameters. Any other variable may be an input, which no optimiser need hold.
pub fn register<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) {
    for variable in tensors.into_iter().filter(|tensor| tensor.is_variable()) {
        lock(&TABLE).record(variable);
    }
}

pub fn set_path(parameter: &Tensor, path: &str) {
    lock(&TABLE).record(parameter).path = Some(path.into());
}

/// Says that `new` has taken the place of `old`, at `path` in the layer that was changed.
pub fn record_replacement(path: &str, old: &Tensor, new: &Tensor) {
    let history = history_of(old).followed_by(new);
    let mut table = lock(&TABLE);
    let earlier = table.record(old);
    let (known_path, variable) = (earlier.path.clone(), earlier.variable.clone());
    let record = table.record(new);
    record.path = known_path.or_else(|| Some(path.into()));
    record.frozen_at = None;
    if record.variable.strong_count() == 0 {
        record.variable = variable;
    }
    record.history = history;
}

/// Says that a model now holds `frozen` in the place of `variable`.
pub fn record_freezing(variable: &Tensor, frozen: &Tensor) {
    lock(&TABLE).record(variable).frozen_at = Some(Time::now());
    set_variable_of(frozen, variable);
}

pub fn set_variable_of(frozen: &Tensor, variable: &Tensor) {
    lock(&TABLE).record(frozen).variable = WeakTensor::new(variable);
}

/// The variable that `frozen` was, if anything still holds it.
pub fn variable_of(frozen: &Tensor) -> Option<Tensor> {
    read(frozen.id(), |record| record.variable.upgrade())?
}

fn history_of(tensor: &Tensor) -> History {
    let recorded = read(tensor.id(), |record| record.history.clone());
    recorded.unwrap_or_default().until_now(tensor)
}

/// Refuses two of a model's parameters that were one weight, until a change to only one of their layers.
pub fn check_ties(parameters: &[Named]) -> Result<()> {
    let histories = Vec::from_iter(parameters.iter().map(|(_, parameter)| history_of(parameter)));
    let Some(indexes) = find_cut_tie(&histories) else { return Ok(()) };
    let [first, second] = indexes.map(|index| &parameters[index].0);
    bail!(
        "{first} and {second} were tied, and came apart when one layer alone got new tensors, as from a cast; do that \
         to the model that holds both, or untie them with a `deep_clone` of one layer"
    )
}

pub fn set_has_adapter(weight: &Tensor, has_adapter: bool) {
    lock(&TABLE).record(weight).has_adapter = has_adapter;
}

pub fn has_adapter(weight: &Tensor) -> bool {
    read(weight.id(), |record| record.has_adapter).unwrap_or(false)
}

#[derive(Clone, Copy)]
pub enum Holder {
    Optimiser,
    Accumulator,
}

/// A variable that an optimiser or an accumulator is responsible for, until this is dropped.
#[derive(Clone, Debug)]
pub struct Held {
    variable: Tensor,
    _count: Arc<()>,
}

impl Held {
    pub fn new(holder: Holder, variable: Tensor) -> Self {
        let mut table = lock(&TABLE);
        let record = table.record(&variable);
        let holders = match holder {
            Holder::Optimiser => &mut record.optimisers,
            Holder::Accumulator => &mut record.accumulators,
        };
        let count = holders.upgrade().unwrap_or_default();
        *holders = Arc::downgrade(&count);
        Self { variable, _count: count }
    }
}

impl std::ops::Deref for Held {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.variable
    }
}

/// Where a trainable parameter stands.
pub struct Status {
    pub has_optimiser: bool,
    pub has_accumulator: bool,
    /// Whether only those hold it: every model has let go of it, other than by freezing it.
    pub is_discarded: bool,
    pub frozen_at: Option<Time>,
    pub variable: Tensor,
}

impl Status {
    /// `None` for any tensor but a registered variable that is alive.
    pub fn of(id: TensorId) -> Option<Self> {
        let table = lock(&TABLE);
        let record = table.records.get(&id)?;
        let (optimisers, accumulators) = (record.optimisers.strong_count(), record.accumulators.strong_count());
        Some(Self {
            has_optimiser: optimisers > 0,
            has_accumulator: accumulators > 0,
            is_discarded: record.tensor.strong_count() == optimisers + accumulators && record.frozen_at.is_none(),
            frozen_at: record.frozen_at,
            variable: record.tensor.upgrade().filter(Tensor::is_variable)?,
        })
    }
}

/// What errors call a parameter.
pub fn describe(parameter: &Tensor) -> String {
    match read(parameter.id(), |record| record.path.clone()).flatten() {
        Some(path) => path.to_string(),
        None => format!("a parameter of shape {:?}", parameter.dims()),
    }
}
