//! Follows parameters to the new variables that casting, moving or unfreezing puts in their place.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use candle_core::{Tensor, TensorId};

use super::identity::storage_address;

/// All that are alive. A tensor has no room to say that it has been replaced.
static WATCHES: Mutex<Vec<Weak<Mutex<Family>>>> = Mutex::new(Vec::new());

/// The heirs of some parameters, from the time that it was made.
#[derive(Debug)]
pub struct Watch(Arc<Mutex<Family>>);

/// A variable that stands where a watched parameter stood.
#[derive(Clone, Debug)]
pub struct Heir {
    pub id: TensorId,
    /// Its path from the layer that was changed.
    pub path: String,
    /// The index of the watched variable. `None` if the parameter was frozen.
    pub of: Option<usize>,
}

#[derive(Debug)]
struct Family {
    /// Freezing keeps a variable's storage, so however often that is done, it adds nothing here.
    by_storage: HashMap<usize, usize>,
    by_id: HashMap<TensorId, Option<usize>>,
    heirs: Vec<Heir>,
}

impl Watch {
    /// The caller keeps `variables` for as long as the watch, so that nothing else can take their addresses.
    pub fn new<'a, 'b>(variables: impl Iterator<Item = &'a Tensor>, frozen: impl Iterator<Item = &'b Tensor>) -> Self {
        let family = Arc::new(Mutex::new(Family {
            by_storage: variables.map(storage_address).zip(0..).collect(),
            by_id: frozen.map(|tensor| (tensor.id(), None)).collect(),
            heirs: Vec::new(),
        }));
        let mut watches = WATCHES.lock().unwrap_or_else(PoisonError::into_inner);
        watches.retain(|watch| watch.strong_count() > 0);
        watches.push(Arc::downgrade(&family));
        Self(family)
    }

    /// Whether `tensor` lies in the storage of a watched variable.
    pub fn has_storage_of(&self, tensor: &Tensor) -> bool {
        let address = storage_address(tensor);
        self.0.lock().unwrap_or_else(PoisonError::into_inner).by_storage.contains_key(&address)
    }

    pub fn heirs(&self) -> Vec<Heir> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).heirs.clone()
    }
}

/// Tells every watch that `new` has taken the place of `old` at `path`.
pub fn record_heir(path: &str, old: &Tensor, new: &Tensor) {
    let [old_storage, new_storage] = [old, new].map(storage_address);
    for family in WATCHES.lock().unwrap_or_else(PoisonError::into_inner).iter().filter_map(Weak::upgrade) {
        let mut family = family.lock().unwrap_or_else(PoisonError::into_inner);
        let of = match (family.by_storage.get(&old_storage), family.by_id.get(&old.id())) {
            (Some(_), _) if new_storage == old_storage => continue,
            (Some(&index), _) => Some(index),
            (None, Some(&of)) => of,
            (None, None) => continue,
        };
        family.by_id.insert(new.id(), of);
        if new.is_variable() {
            family.heirs.push(Heir { id: new.id(), path: path.into(), of });
        }
    }
}
