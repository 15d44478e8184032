//! Puts off the drawing of weights that a checkpoint is about to overwrite.

use std::cell::Cell;
use std::collections::HashMap;

use candle_core::{Result, Tensor, bail};

use super::scheme::Init;
use crate::backend::fresh_filled;
use crate::random::Generator;
use crate::tensor::{elements, parameters, storage_address, visit_value, with_value};

thread_local!(static POSTPONED: Cell<Option<Postponed>> = const { Cell::new(None) });

#[derive(Default)]
struct Postponed {
    draws: Vec<PostponedDraw>,
    /// By address, whether each is a placeholder's.
    storages: HashMap<usize, bool>,
    makes_placeholders: bool,
}

/// A fill that was put off.
pub struct PostponedDraw {
    pub init: Init,
    pub target: Tensor,
    pub seed: u64,
    pub is_of_placeholder: bool,
}

/// Runs `build`, in which new random parameters are NaN. Gives the fills that would make them right, in order.
pub fn postponing<T>(build: impl FnOnce() -> T) -> (T, Vec<PostponedDraw>) {
    within(Postponed::default(), build)
}

/// [`postponing`], in which a weight that may be quantised is a *placeholder*: one column, broadcast to its shape.
pub fn with_placeholders<T>(build: impl FnOnce() -> T) -> (T, Vec<PostponedDraw>) {
    within(Postponed { makes_placeholders: true, ..Postponed::default() }, build)
}

fn within<T>(start: Postponed, build: impl FnOnce() -> T) -> (T, Vec<PostponedDraw>) {
    let (built, postponed) = with_value(&POSTPONED, Some(start), build);
    (built, postponed.unwrap_or_default().draws)
}

pub fn makes_placeholders() -> bool {
    visit_value(&POSTPONED, |postponed| postponed.makes_placeholders) == Some(true)
}

pub fn is_postponing() -> bool {
    visit_value(&POSTPONED, |_| ()).is_some()
}

/// Whether `tensor` has a postponed draw. If so, any later fill must be postponed too, to keep their order.
pub fn is_postponed(tensor: &Tensor) -> Result<bool> {
    let is_listed = visit_value(&POSTPONED, |postponed| postponed.storages.contains_key(&storage_address(tensor)));
    if is_listed != Some(true) || tensor.elem_count() == 0 {
        return Ok(false);
    }
    // It may have been loaded since.
    let first = (0..tensor.rank()).try_fold(tensor.detach(), |part, dim| part.narrow(dim, 0, 1))?;
    Ok(elements::<f32>(&first)?[0].is_nan())
}

pub fn postpone(init: &Init, target: &Tensor, generator: &mut Generator) {
    visit_value(&POSTPONED, |postponed| {
        // A storage's first draw covers all of it, and only a placeholder's columns all lie in one place.
        let is_of_placeholder = *postponed.storages.entry(storage_address(target)).or_insert(target.stride() == [1, 0]);
        let seed = generator.next_seed();
        postponed.draws.push(PostponedDraw { init: init.clone(), target: target.clone(), seed, is_of_placeholder });
    });
}

/// A variable of NaN to take the place of one placeholder. Its `own` draws join the `others`, as draws of that.
pub fn allocate(own: Vec<PostponedDraw>, others: &mut Vec<PostponedDraw>) -> Result<Tensor> {
    let placeholder = own[0].target.clone();
    let shape = placeholder.shape().clone();
    let variable = fresh_filled(f64::NAN, shape, placeholder.dtype(), placeholder.device())?.into_variable();
    parameters::register([&variable]);
    for draw in own {
        let layout = draw.target.layout();
        if layout.stride() != placeholder.stride() || layout.dims()[1] != variable.dim(1)? {
            bail!("while a model is built to be quantised, only whole rows of a layer's weight can be filled")
        }
        let target = variable.detach().narrow(0, layout.start_offset(), layout.dims()[0])?;
        others.push(PostponedDraw { target, is_of_placeholder: false, ..draw });
    }
    Ok(variable)
}
