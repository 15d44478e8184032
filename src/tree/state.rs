//! Operations that change the state of a tree's layers, and keep its tensors.

use candle_core::{Result, bail};

use super::layer::Layer;
use super::walk::{apply, join, quantized_weights, visit_children_mut};
use crate::random::Generator;

#[inline(never)]
pub fn set_training(root: &mut dyn Layer, training: bool) {
    set_training_at(root, 0, training);
}

fn set_training_at(layer: &mut dyn Layer, depth: usize, training: bool) {
    layer.set_own_mode(training);
    if let Some(mode) = layer.stored_mode_mut() {
        mode.depth = depth;
    }
    // Only a visitor that replaces a tensor can fail.
    let _ = visit_children_mut(layer, &mut |_, child| {
        set_training_at(child, depth + 1, training);
        Ok(())
    });
}

pub fn set_borrows_statistics(root: &mut dyn Layer, borrows: bool) -> Result<()> {
    apply(root, "", &mut |_, layer| {
        layer.set_borrows_statistics(borrows);
        Ok(())
    })
}

/// Draws in PyTorch's order.
#[inline(never)]
pub fn reset(layer: &mut dyn Layer, generator: &mut Generator) -> Result<()> {
    if let Some((path, _)) = quantized_weights(layer).first() {
        bail!("{} is quantised, so it can't be drawn again; call `quant::dequantize` first", join(path, "weight"))
    }
    draw(layer, generator)
}

fn draw(layer: &mut dyn Layer, generator: &mut Generator) -> Result<()> {
    if let Some(stream) = layer.stream_mut() {
        *stream = stream.resumed(generator.stream().position());
    }
    layer.reset_own(generator)?;
    visit_children_mut(layer, &mut |_, child| draw(child, generator))?;
    layer.reset_after_children(generator)
}
