//! Puts off the drawing of weights that a checkpoint is about to overwrite.

use std::cell::Cell;
use std::collections::HashSet;

use candle_core::{Result, Tensor};

use super::scheme::Init;
use crate::random::Generator;
use crate::tensor::{elements, storage_address, visit_value, with_value};

thread_local!(static POSTPONED: Cell<Option<Postponed>> = const { Cell::new(None) });

#[derive(Default)]
struct Postponed {
    draws: Vec<PostponedDraw>,
    storages: HashSet<usize>,
}

/// A fill that was put off.
pub struct PostponedDraw {
    pub init: Init,
    pub target: Tensor,
    pub seed: u64,
}

/// Runs `build`, in which new random parameters are NaN. Gives the fills that would make them right, in order.
pub fn postponing<T>(build: impl FnOnce() -> T) -> (T, Vec<PostponedDraw>) {
    let (built, postponed) = with_value(&POSTPONED, Some(Postponed::default()), build);
    (built, postponed.unwrap_or_default().draws)
}

pub fn is_postponing() -> bool {
    visit_value(&POSTPONED, |_| ()).is_some()
}

/// Whether `tensor` has a postponed draw. If so, any later fill must be postponed too, to keep their order.
pub fn is_postponed(tensor: &Tensor) -> Result<bool> {
    let is_listed = visit_value(&POSTPONED, |postponed| postponed.storages.contains(&storage_address(tensor)));
    if is_listed != Some(true) || tensor.elem_count() == 0 {
        return Ok(false);
    }
    // It may have been loaded since.
    let first = (0..tensor.rank()).try_fold(tensor.detach(), |part, dim| part.narrow(dim, 0, 1))?;
    Ok(elements::<f32>(&first)?[0].is_nan())
}

pub fn postpone(init: &Init, target: &Tensor, generator: &mut Generator) {
    visit_value(&POSTPONED, |postponed| {
        postponed.storages.insert(storage_address(target));
        postponed.draws.push(PostponedDraw { init: init.clone(), target: target.clone(), seed: generator.next_seed() });
    });
}
