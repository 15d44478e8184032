//! Follows parameters to the new variables that casting, moving or unfreezing puts in their place.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, Weak};

use candle_core::backprop::GradStore;
use candle_core::{Tensor, TensorId};

use super::identity::storage_address;
use super::locking::lock;

/// A program may cast a clone of its model at every step, so the oldest heirs are forgotten.
const HEIRS_PER_PARAMETER: usize = 8;

/// All that are alive. A tensor has no room to say that it has been replaced.
static WATCHES: Mutex<Vec<Weak<Mutex<Family>>>> = Mutex::new(Vec::new());

/// The heirs of some parameters, from the time that it was made.
#[derive(Clone, Debug)]
pub struct Watch(Arc<Mutex<Family>>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Watcher {
    Optimiser,
    Accumulator,
}

/// A tensor that stands where a watched parameter stood.
#[derive(Clone, Debug)]
pub struct Heir {
    pub id: TensorId,
    /// Its path from the layer that was changed.
    pub path: String,
    /// The index of the watched variable. `None` if the parameter was frozen.
    pub of: Option<usize>,
    is_variable: bool,
    storage: usize,
}

#[derive(Debug)]
struct Family {
    watcher: Watcher,
    variables: Vec<Tensor>,
    /// Freezing keeps a variable's storage, so however often that is done, it adds no heir.
    by_storage: HashMap<usize, usize>,
    /// The frozen parameters, and the heirs.
    by_id: HashMap<TensorId, Option<usize>>,
    heirs: VecDeque<Heir>,
    most_heirs: usize,
}

fn all_families() -> Vec<Arc<Mutex<Family>>> {
    lock(&WATCHES).iter().filter_map(Weak::upgrade).collect()
}

impl Watch {
    pub fn new(watcher: Watcher, variables: Vec<Tensor>, frozen: &[(String, Tensor)]) -> Self {
        let family = Arc::new(Mutex::new(Family {
            watcher,
            by_storage: variables.iter().map(storage_address).zip(0..).collect(),
            by_id: frozen.iter().map(|(_, tensor)| (tensor.id(), None)).collect(),
            heirs: VecDeque::new(),
            most_heirs: HEIRS_PER_PARAMETER * (variables.len() + frozen.len()),
            variables,
        }));
        let mut watches = lock(&WATCHES);
        watches.retain(|watch| watch.strong_count() > 0);
        watches.push(Arc::downgrade(&family));
        Self(family)
    }

    /// Whether `tensor` lies in the storage of a watched variable.
    pub fn has_storage_of(&self, tensor: &Tensor) -> bool {
        let address = storage_address(tensor);
        lock(&self.0).by_storage.contains_key(&address)
    }

    /// The heirs that got a gradient in the place of a watched parameter. One that was frozen at first doesn't count if
    /// another watcher of the same kind has taken it on.
    pub fn usurpers(&self, gradients: &GradStore) -> Vec<Heir> {
        let family = lock(&self.0);
        let is_passed_over = |index: usize| gradients.get(&family.variables[index]).is_none();
        let reached = family.heirs.iter().filter(|heir| heir.is_variable && gradients.get_id(heir.id).is_some());
        let mut heirs = Vec::from_iter(reached.filter(|heir| heir.of.is_none_or(is_passed_over)).cloned());
        let watcher = family.watcher;
        drop(family);

        heirs.retain(|heir| heir.of.is_some() || !is_watched_by(watcher, heir.storage));
        heirs
    }
}

/// Whether any watcher of this kind has a variable in `storage`. It locks each family, so the caller must hold none.
fn is_watched_by(watcher: Watcher, storage: usize) -> bool {
    all_families().iter().any(|family| {
        let family = lock(family);
        family.watcher == watcher && family.by_storage.contains_key(&storage)
    })
}

/// Tells every watch that `new` has taken the place of `old` at `path`.
pub fn record_heir(path: &str, old: &Tensor, new: &Tensor) {
    let old_storage = storage_address(old);
    let storage = storage_address(new);
    for family in all_families() {
        let mut family = lock(&family);
        let of = match (family.by_storage.get(&old_storage), family.by_id.get(&old.id())) {
            (Some(_), _) if storage == old_storage => continue,
            (Some(&index), _) => Some(index),
            (None, Some(&of)) => of,
            (None, None) => continue,
        };
        family.by_id.insert(new.id(), of);
        family.heirs.push_back(Heir { id: new.id(), path: path.into(), of, is_variable: new.is_variable(), storage });
        if family.heirs.len() > family.most_heirs
            && let Some(oldest) = family.heirs.pop_front()
        {
            family.by_id.remove(&oldest.id);
        }
    }
}
