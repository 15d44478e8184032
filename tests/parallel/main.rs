//! Data-parallel training, in real processes. `.ci/check-mpi` runs this under `mpirun`.
//!
//! With no argument it runs every check. Each rank also trains a model by itself on the whole batches, with no
//! `Replica`, and that is the expected answer. `fail`, `panic`, `leave` or `detach` (its loss) makes the last rank do
//! so in mid-training.

#[path = "../common/mod.rs"]
mod common;

mod answers;
mod dealing;
mod differences;
mod state;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use candle_layers::optim::Accumulator;
use candle_layers::parallel::{self, LocalLoss, Replica, World};
use candle_layers::{Generator, Layer, ModelConfig, Sequential};
use serde_json::{Value, json};

const CPU: &Device = &Device::Cpu;

type Check = (&'static str, fn(&World) -> Result<()>);

fn build(layers: Value, seed: u64) -> Result<Sequential> {
    let config: ModelConfig = serde_json::from_value(json!({"layers": layers}))?;
    Ok(config.build(DType::F32, CPU, &mut Generator::new(seed))?)
}

fn linear(inputs: usize, outputs: usize) -> Value {
    json!({"type": "linear", "in_features": inputs, "out_features": outputs})
}

fn is_last(world: &World) -> bool {
    world.rank() == world.size() - 1
}

/// Each rank's `values`. The sum is exact, as all terms but one are zero.
fn gather(world: &World, values: &[f64]) -> Result<Vec<Vec<f64>>> {
    let mut all = vec![0.0; values.len() * world.size()];
    all[world.rank() * values.len()..][..values.len()].copy_from_slice(values);
    Ok(world.sum(all)?.chunks(values.len()).map(Vec::from).collect())
}

fn state_of(model: &dyn Layer) -> Vec<f64> {
    model.parameters().iter().chain(&model.buffers()).flat_map(common::values).collect()
}

fn check_equal_on_all_ranks(world: &World, model: &dyn Layer) -> Result<()> {
    let own = state_of(model);
    ensure!(gather(world, &own)?.iter().all(|other| *other == own), "the ranks' models have come apart");
    Ok(())
}

fn break_down(world: &World, how: &str) -> Result<()> {
    let mut model = build(json!([linear(2, 2)]), 0)?;
    let mut replica = Replica::new(world, &mut model)?;
    for step in 0..5 {
        let mut loss = model.forward(&Tensor::ones((1, 2), DType::F32, CPU)?)?;
        if step == 3 && is_last(world) {
            match how {
                "fail" => bail!("the last rank fails"),
                "panic" => panic!("the last rank panics"),
                "detach" => loss = loss.detach(),
                _ => return Ok(()),
            }
        }
        replica.backward(&loss, LocalLoss::MeanOf(1.0), &mut Accumulator::new(&model))?;
    }
    Ok(())
}

fn main() -> Result<()> {
    parallel::run(|world| {
        ensure!(world.size() > 1, "run this under mpirun, as .ci/check-mpi does");
        if let Some(how) = std::env::args().nth(1) {
            return break_down(world, &how);
        }
        let checks = [answers::CHECKS, dealing::CHECKS, differences::CHECKS, state::CHECKS].concat();
        for (name, check) in &checks {
            check(world).with_context(|| format!("on rank {}: {name}", world.rank()))?;
        }
        if world.rank() == 0 {
            println!("{} checks passed on {} ranks", checks.len(), world.size());
        }
        Ok(())
    })
}
