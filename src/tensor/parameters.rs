//! What is known of each parameter, beside its values. A tensor has no room for that, so a table keeps a record for as
//! long as the tensor lives.
//!
//! An optimiser sees only gradients, and a layer doesn't see its parent. The records let the one find out that its
//! model has changed, and let a model find out that a change to one layer has cut a tie.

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
    /// Since when it has been a layer's trainable parameter. Any other variable may be an input or a buffer.
    parameter_since: Option<Time>,
    /// Each is alive while there is a [`Held`] of its kind.
    optimisers: Weak<Tensor>,
    accumulators: Weak<Tensor>,
    /// Of a variable: how a model last froze it, unless one has unfrozen it since.
    freezing: Option<Freezing>,
    /// Of a frozen parameter: the variable that it was.
    variable: WeakTensor,
    /// Whether training has made its values, so that the program can't build or load them again.
    is_trained: bool,
    /// Alive while a layer adds a LoRA update to it.
    adapter: Weak<()>,
    history: History,
}

/// A clone of the model may go on training the variable, so a gradient for it is wrong only if it is from before.
#[derive(Clone, Copy)]
pub struct Freezing {
    at: Time,
    /// Whether the variable's latest gradient came from an op that had run by then.
    has_older_gradient: bool,
}

impl Freezing {
    /// Whether it came after the work on the variable's gradient, which is known to have `begun` by this time.
    pub fn came_after(self, begun: Time) -> bool {
        self.has_older_gradient || self.at > begun
    }
}

fn write<T>(tensor: &Tensor, change: impl FnOnce(&mut Record) -> T) -> T {
    let mut table = lock(&TABLE);
    if table.records.len() >= table.next_sweep {
        table.records.retain(|_, record| record.tensor.strong_count() > 0);
        table.next_sweep = 2 * table.records.len() + 64;
    }
    let new = || Record { tensor: WeakTensor::new(tensor), ..Record::default() };
    change(table.records.entry(tensor.id()).or_insert_with(new))
}

fn read<T>(id: TensorId, look: impl FnOnce(&Record) -> T) -> Option<T> {
    lock(&TABLE).records.get(&id).map(look)
}

/// Says that these are a layer's parameters. Each that is trainable needs an optimiser.
pub fn register<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) {
    for variable in tensors.into_iter().filter(|tensor| tensor.is_variable()) {
        write(variable, |record| *record.parameter_since.get_or_insert(Time::of(variable)));
    }
}

/// [`register`], for one whose path is known.
pub fn register_at(path: &str, parameter: &Tensor) {
    register([parameter]);
    write(parameter, |record| record.path = Some(path.into()));
}

/// What errors call a parameter.
pub fn describe(parameter: &Tensor) -> String {
    match read(parameter.id(), |record| record.path.clone()).flatten() {
        Some(path) => path.to_string(),
        None => format!("a parameter of shape {:?}", parameter.dims()),
    }
}

/// Says that `new` has taken the place of the parameter `old`, at `path` in the layer that was changed.
pub fn record_replacement(path: &str, old: &Tensor, new: &Tensor) {
    let history = history_of(old).followed_by(new);
    let inherited = read(old.id(), |old| (old.path.clone(), old.variable.clone(), old.is_trained));
    let (known_path, variable, is_trained) = inherited.unwrap_or_default();
    let since = new.is_variable().then(Time::now);
    write(new, |record| {
        record.path = known_path.or_else(|| Some(path.into()));
        record.parameter_since = since;
        record.freezing = None;
        if record.variable.strong_count() == 0 {
            record.variable = variable;
        }
        record.is_trained |= is_trained;
        record.history = history;
    });
}

/// Says that a model now holds `frozen` in the place of `variable`.
pub fn record_freezing(variable: &Tensor, frozen: &Tensor) {
    write(variable, |record| record.freezing = Some(Freezing { at: Time::now(), has_older_gradient: false }));
    set_variable_of(frozen, variable);
}

/// Says that `variable` has got a gradient from an op that read it at this `time`.
pub fn record_gradient(variable: &Tensor, time: Time) {
    let mut table = lock(&TABLE);
    if let Some(Record { freezing: Some(freezing), .. }) = table.records.get_mut(&variable.id()) {
        freezing.has_older_gradient = time < freezing.at;
    }
}

pub fn set_variable_of(frozen: &Tensor, variable: &Tensor) {
    write(frozen, |record| record.variable = WeakTensor::new(variable));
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
        "{first} and {second} were tied, with shape {:?}, and came apart when one layer alone got new tensors, as \
         from a cast; do that to the model that holds both, or untie them with a `deep_clone` of one layer",
        parameters[indexes[0]].1.dims()
    )
}

pub fn mark_trained(parameter: &Tensor) {
    write(parameter, |record| record.is_trained = true);
}

pub fn is_trained(parameter: &Tensor) -> bool {
    read(parameter.id(), |record| record.is_trained).unwrap_or(false)
}

/// Says that `weight` has an adapter for as long as `adapter` lives.
pub fn set_adapter(weight: &Tensor, adapter: &Arc<()>) {
    write(weight, |record| record.adapter = Arc::downgrade(adapter));
}

pub fn has_adapter(weight: &Tensor) -> bool {
    read(weight.id(), |record| record.adapter.strong_count() > 0).unwrap_or(false)
}

#[derive(Clone, Copy)]
pub enum Holder {
    Optimiser,
    Accumulator,
}

/// A variable that an optimiser or an accumulator is responsible for, until this is dropped. All of one kind share one
/// clone of the tensor.
#[derive(Clone, Debug)]
pub struct Held(Arc<Tensor>);

impl Held {
    pub fn new(holder: Holder, variable: &Tensor) -> Self {
        write(variable, |record| {
            let holders = match holder {
                Holder::Optimiser => &mut record.optimisers,
                Holder::Accumulator => &mut record.accumulators,
            };
            let shared = holders.upgrade().unwrap_or_else(|| Arc::new(variable.clone()));
            *holders = Arc::downgrade(&shared);
            Self(shared)
        })
    }
}

impl std::ops::Deref for Held {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.0
    }
}

/// Where a variable stands.
pub struct Status {
    pub variable: Tensor,
    pub parameter_since: Option<Time>,
    pub freezing: Option<Freezing>,
    pub has_optimiser: bool,
    pub has_accumulator: bool,
    /// Whether anything else holds it, such as a model.
    pub has_other_holder: bool,
}

impl Status {
    /// `None` for any tensor but a live variable that has a record.
    pub fn of(id: TensorId) -> Option<Self> {
        read(id, |record| {
            // First, since another thread may drop a holder meanwhile.
            let clones = record.tensor.strong_count();
            let has_optimiser = record.optimisers.strong_count() > 0;
            let has_accumulator = record.accumulators.strong_count() > 0;
            Some(Self {
                variable: record.tensor.upgrade().filter(Tensor::is_variable)?,
                parameter_since: record.parameter_since,
                freezing: record.freezing,
                has_optimiser,
                has_accumulator,
                has_other_holder: clones > usize::from(has_optimiser) + usize::from(has_accumulator),
            })
        })?
    }
}
