//! The one answer to which of a model's tensors are the same weight: those that share stored elements.

use std::cmp::Reverse;
use std::collections::HashMap;

use candle_core::{Result, Tensor, bail};

use super::footprint::{Footprint, storage_order};
use super::identity::storage_address;
use super::nesting::inverse_permutation;

pub type Named = (String, Tensor);

/// One weight, under all its names: clones of a tensor, frozen or not, and views of it. Most have one member.
pub struct Tie<'a> {
    /// In the order of the list that they came from, each with its index there.
    members: Vec<(usize, &'a Named)>,
    base: &'a Named,
}

/// Each of `tensors` is in one tie. The ties are in the order of their first members.
pub fn ties(tensors: &[Named]) -> Vec<Tie<'_>> {
    let mut by_storage: HashMap<usize, Vec<usize>> = HashMap::with_capacity(tensors.len());
    for (index, (_, tensor)) in tensors.iter().enumerate() {
        by_storage.entry(storage_address(tensor)).or_default().push(index);
    }
    let groups = by_storage.into_values().flat_map(|indexes| split_by_overlap(indexes, tensors));
    let mut ties = Vec::from_iter(groups.map(|indexes| Tie::new(indexes, tensors)));
    ties.sort_by_key(|tie| tie.members[0].0);
    ties
}

/// Splits tensors of one storage, such as the slices of a fused weight, into groups that share no element.
fn split_by_overlap(indexes: Vec<usize>, tensors: &[Named]) -> Vec<Vec<usize>> {
    if indexes.len() == 1 {
        return vec![indexes];
    }
    let mut placed = Vec::from_iter(indexes.into_iter().map(|index| (Footprint::of(tensors[index].1.layout()), index)));
    placed.sort_by_key(|(footprint, _)| footprint.start);
    let mut finished = Vec::new();
    let mut open: Vec<Group> = Vec::new();
    for (footprint, index) in placed {
        finished.extend(open.extract_if(.., |group| group.ends_before(&footprint)));
        if let Some(group) = open.iter_mut().find(|group| group.covers(&footprint)) {
            group.indexes.push(index);
            continue;
        }
        let mut joined = Group::default();
        for group in open.extract_if(.., |group| group.may_meet(&footprint)) {
            joined.footprints.extend(group.footprints);
            joined.indexes.extend(group.indexes);
        }
        joined.footprints.push(footprint);
        joined.indexes.push(index);
        open.push(joined);
    }
    finished.into_iter().chain(open).map(|group| group.indexes).collect()
}

#[derive(Default)]
struct Group {
    /// Together they cover all the members.
    footprints: Vec<Footprint>,
    indexes: Vec<usize>,
}

impl Group {
    fn ends_before(&self, footprint: &Footprint) -> bool {
        self.footprints.iter().all(|known| known.end() <= footprint.start)
    }

    fn covers(&self, footprint: &Footprint) -> bool {
        self.footprints.iter().any(|known| known.covers(footprint))
    }

    fn may_meet(&self, footprint: &Footprint) -> bool {
        self.footprints.iter().any(|known| known.may_meet(footprint))
    }
}

impl<'a> Tie<'a> {
    fn new(mut indexes: Vec<usize>, tensors: &'a [Named]) -> Self {
        indexes.sort_unstable();
        // Reversed, because `max_by_key` would take the last of equals.
        let best_first = |(_, tensor): &&Named| {
            let size_if_dense = storage_order(tensor).map(|_| tensor.elem_count());
            Reverse((tensor.is_variable(), size_if_dense, tensor.is_contiguous()))
        };
        let base = match indexes[..] {
            [only] => &tensors[only],
            _ => indexes.iter().map(|&index| &tensors[index]).min_by_key(best_first).expect("a tie has a member"),
        };
        Self { members: indexes.into_iter().map(|index| (index, &tensors[index])).collect(), base }
    }

    /// The member that the others are views of: the variable if there is one, and otherwise the first of the largest.
    pub fn base(&self) -> &'a Named {
        self.base
    }

    pub fn members(&self) -> impl ExactSizeIterator<Item = &'a Named> {
        self.members.iter().map(|&(_, member)| member)
    }

    /// Where the members are in the list that they came from.
    pub fn indexes(&self) -> impl Iterator<Item = usize> {
        self.members.iter().map(|&(index, _)| index)
    }

    /// The base, and any member that reaches outside it.
    pub fn distinct(&self) -> impl Iterator<Item = &'a Named> {
        self.members().filter(|&member| std::ptr::eq(member, self.base) || !covers(&self.base.1, &member.1))
    }

    /// Given a `copy` of the base, the view of it that `member` is of the base. It shares the copy's storage.
    pub fn view_like(&self, (name, member): &Named, copy: &Tensor) -> Result<Tensor> {
        let (base_name, base) = self.base;
        if member.layout() == base.layout() {
            return Ok(copy.clone());
        }
        let Some(order) = storage_order(member).filter(|_| base.is_contiguous() && covers(base, member)) else {
            bail!(
                "{name} is tied to {base_name} by a view that can't be taken again, and would come apart from it; \
                 take the view in the forward pass"
            )
        };
        let start = member.layout().start_offset() - base.layout().start_offset();
        let run = copy.flatten_all()?.narrow(0, start, member.elem_count())?;
        let stored = run.reshape(member.layout().permute(&order)?.shape())?;
        stored.permute(inverse_permutation(&order))
    }
}

/// Whether `whole` holds every element of `part`, which is tied to it.
pub fn covers(whole: &Tensor, part: &Tensor) -> bool {
    Footprint::of(whole.layout()).covers(&Footprint::of(part.layout()))
}
