//! Lets a layer know that a tensor of its own is tied to a sibling's, which a call on the layer alone can't see.
//!
//! A walk over a tree gives the tied layers one shared bond. If a later walk finds fewer holders than the bond has, the
//! rest are outside that tree.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::config::listing;
use crate::tensor::{Named, lock, ties};

type Bond = Arc<TieFacts>;

/// A tie, as the tree that holds all of it saw it.
#[derive(Clone)]
pub struct TieFacts {
    pub names: String,
    pub has_views: bool,
}

/// One layer's bonds, by the names of its tensors.
#[doc(hidden)]
#[derive(Default)]
pub struct Bonds(Mutex<Vec<(String, Bond)>>);

/// A clone is in no tree yet.
impl Clone for Bonds {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl fmt::Debug for Bonds {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("..")
    }
}

/// One tensor of a layer that keeps bonds.
pub struct Holder<'a> {
    pub bonds: &'a Bonds,
    pub name: String,
}

impl Holder<'_> {
    fn all(&self) -> MutexGuard<'_, Vec<(String, Bond)>> {
        lock(&self.bonds.0)
    }

    fn read<T>(&self, look: impl FnOnce(&Bond) -> T) -> Option<T> {
        self.all().iter().find(|(name, _)| *name == self.name).map(|(_, bond)| look(bond))
    }

    fn set(&self, bond: Option<Bond>) {
        let mut all = self.all();
        all.retain(|(name, _)| *name != self.name);
        all.extend(bond.map(|bond| (self.name.clone(), bond)));
    }
}

/// Bonds the tied ones among a whole tree's `tensors`, each of which has an entry in `holders`. Gives, by the name of
/// each tensor that is tied to one outside the tree, the facts of that tie.
pub fn renew(tensors: &[Named], holders: &[Option<Holder>]) -> HashMap<String, TieFacts> {
    let mut holders_inside: HashMap<*const TieFacts, usize> = HashMap::new();
    for address in holders.iter().flatten().filter_map(|holder| holder.read(Arc::as_ptr)) {
        *holders_inside.entry(address).or_default() += 1;
    }
    let facts_if_outside = |bond: &Bond| {
        let inside = holders_inside.get(&Arc::as_ptr(bond)).copied().unwrap_or(0);
        (inside < Arc::strong_count(bond)).then(|| TieFacts::clone(bond))
    };

    let mut outside = HashMap::new();
    let mut renewals = Vec::new();
    for tie in ties(tensors) {
        let names = || tie.members().map(|(name, _)| name);
        let held = Vec::from_iter(tie.indexes().filter_map(|index| holders[index].as_ref()));
        match held.iter().find_map(|holder| holder.read(facts_if_outside).flatten()) {
            Some(facts) => outside.extend(names().map(|name| (name.clone(), facts.clone()))),
            None if held.len() > 1 => {
                let facts = TieFacts { names: listing(&Vec::from_iter(names())), has_views: tie.has_views() };
                renewals.push((held, Some(Arc::new(facts))));
            }
            None => renewals.push((held, None)),
        }
    }
    // Only now, since dropping an old bond changes the counts that `facts_if_outside` compares.
    for (held, bond) in renewals {
        held.iter().for_each(|holder| holder.set(bond.clone()));
    }
    outside
}

/// The [`Layer`](crate::Layer) method of a type whose `bonds` field is [`Bonds`].
macro_rules! stored_bonds {
    () => {
        fn bonds(&self) -> Option<&$crate::tree::Bonds> {
            Some(&self.bonds)
        }
    };
}
pub(crate) use stored_bonds;
