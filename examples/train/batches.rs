//! Cuts an epoch so that no rank gets a lone sample, since BatchNorm can't train on one.

use std::ops::Range;

use candle_layers::parallel::World;

/// This rank's places in each batch of an epoch with `count` samples.
pub fn shares(count: usize, batch_size: usize, world: &World) -> impl Iterator<Item = Range<usize>> {
    batches(count, batch_size).map(|batch| share(batch, world))
}

/// A lone last sample joins the batch before it.
fn batches(count: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    let starts_end = if count % size == 1 { count - 1 } else { count };
    let starts = (0..starts_end).step_by(size);
    starts.map(move |start| start..if starts_end - start <= size { count } else { start + size })
}

/// The samples are dealt in pairs, and rank 0 gets the odd one.
fn share(batch: Range<usize>, world: &World) -> Range<usize> {
    let pairs = world.share(batch.len() / 2);
    let first_pair = batch.start + batch.len() % 2;
    let start = if world.rank() == 0 { batch.start } else { first_pair + 2 * pairs.start };
    start..first_pair + 2 * pairs.end
}
