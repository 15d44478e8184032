//! Times saving and loading beside `VarMap`'s own, each in a process of its own.

mod common;

use std::process::Command;
use std::time::Instant;

use anyhow::Result;
use candle_core::{DType, Device};
use candle_layers::{Generator, Layer, Linear, LinearOptions, LoadOptions, build_and_load};
use candle_nn::{Init, VarMap};
use clap::Parser;
use common::{Args, Peer, ROUNDS, Table, memory_mib};
use serde_json::json;

/// 10 MB of f32.
const TENSOR: (usize, usize) = (2500, 1000);

const ACTIONS: [&str; 8] = [
    "save: VarMap",
    "save: VarMap, then fsync",
    "save: ours",
    "load: VarMap",
    "load: ours",
    "build, then load",
    "build_and_load",
    "build_and_load, cast to bf16",
];

/// Answers one request with the seconds that the action took and the MiB that its peak added to the model.
fn contend(action: &str) -> Result<()> {
    let (tensors, path): (usize, String) =
        serde_json::from_str(&std::io::stdin().lines().next().transpose()?.unwrap_or_default())?;
    if action.starts_with("build") {
        return build(action, tensors, &path);
    }
    let mut map = VarMap::new();
    for index in 0..tensors {
        map.get(TENSOR, &format!("{index}.weight"), Init::Uniform { lo: -1.0, up: 1.0 }, DType::F32, &Device::Cpu)?;
    }
    let (before, start) = (memory_mib("VmRSS"), Instant::now());
    match action {
        "save: ours" => Layer::save(&map, &path)?,
        "save: VarMap" => map.save(&path)?,
        "save: VarMap, then fsync" => map.save(&path).and_then(|()| Ok(std::fs::File::open(&path)?.sync_all()?))?,
        "load: ours" => Layer::load(&mut map, &path)?,
        _ => map.load(&path)?,
    }
    println!("{} {}", start.elapsed().as_secs_f64(), memory_mib("VmHWM") - before);
    Ok(())
}

/// The same for a model that is yet to be made. Its weights don't count as extra memory.
fn build(action: &str, tensors: usize, path: &str) -> Result<()> {
    let dtype = if action.ends_with("bf16") { DType::BF16 } else { DType::F32 };
    let layer = LinearOptions::new(TENSOR.1, TENSOR.0).bias(false);
    let mut generator = Generator::new(0);
    let mut layers = || (0..tensors).map(|_| layer.build(dtype, &Device::Cpu, &mut generator)).collect();
    let before = memory_mib("VmRSS");
    let start = Instant::now();
    let model: Vec<Linear> = if action.starts_with("build_and_load") {
        build_and_load(path, &LoadOptions::default(), layers)?.0
    } else {
        let mut model: Vec<Linear> = layers()?;
        model.load(path)?;
        model
    };
    let weights = (model.parameter_count() * dtype.size_in_bytes()) as f64 / f64::from(1 << 20);
    println!("{} {}", start.elapsed().as_secs_f64(), memory_mib("VmHWM") - before - weights);
    Ok(())
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(action) = &args.child {
        return contend(action);
    }
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let path = folder.path().join("model.safetensors");
    let mut table = Table::new(&["Model of 10 MB tensors", "time, ms", "peak extra memory, MiB"]);
    for (size, tensors) in [("100 MB", 10), ("1 GB", 100)].into_iter().filter(|(size, _)| args.wants(size)) {
        for action in ACTIONS {
            let (mut seconds, mut memory) = (f64::NAN, f64::NAN);
            for _ in 0..ROUNDS {
                if action.starts_with("save") && path.exists() {
                    std::fs::remove_file(&path)?;
                }
                let answer = Peer::start(Command::new(std::env::current_exe()?).args(["--child", action]))?
                    .ask(&json!([tensors, path]))?;
                (seconds, memory) = (seconds.min(answer[0]), memory.max(answer[1]));
            }
            table.row(&format!("{size}, {action}"), &[seconds * 1e3, memory]);
        }
    }
    args.publish("checkpoints", &table.0)
}
