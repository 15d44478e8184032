//! Each kind of save. All its files depend on a version, so a reader can tell which one it got, and a mix from any.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_layers::lora::{self, LoraOptions};
use candle_layers::optim::{AdamWOptions, OptimizerConfig, Run, Schedule};
use candle_layers::*;

const CPU: &Device = &Device::Cpu;
const WEIGHTS: &str = "model.safetensors";

pub struct Kind {
    pub name: &'static str,
    pub save: fn(&Path, u8) -> Result<()>,
    /// The version that the folder holds.
    pub read: fn(&Path) -> Result<u8>,
    /// `read`, or as much of it as takes one call. Another process may save between two.
    pub read_at_once: fn(&Path) -> Result<u8>,
    /// Whether each save sets the last one aside, so that the folder grows.
    pub keeps_all: bool,
}

const fn kind(name: &'static str, save: fn(&Path, u8) -> Result<()>, read: fn(&Path) -> Result<u8>) -> Kind {
    Kind { name, save, read, read_at_once: read, keeps_all: false }
}

pub const KINDS: [Kind; 8] = [
    kind("file", save_file, read_model),
    kind("shards", save_shards, read_model),
    kind(
        "shards over a file",
        |folder, version| [save_shards, save_file][usize::from(version == 1)](folder, version),
        read_model,
    ),
    Kind { read_at_once: read_model, ..kind("model and config", save_with_config, read_with_config) },
    kind("adapter", |folder, version| Ok(lora::save(&adapted(version, version)?, folder)?), read_adapter),
    kind("run", |folder, version| go_on(model(version)?, folder, version), read_whole_run),
    kind(
        "LoRA run",
        |folder, version| go_on(adapted(version, 1)?, folder, version),
        |folder| read_run(adapted(0, 1)?, folder),
    ),
    Kind { read_at_once: read_whole_run, keeps_all: true, ..kind("new run", save_new_run, read_every_run) },
];

pub fn named(name: &str) -> Result<&'static Kind> {
    KINDS.iter().find(|kind| kind.name == name).context("no such kind")
}

fn fill(model: &Sequential, version: u8) -> Result<()> {
    let constant = Init::Constant(ConstantOptions::new(version.into()));
    Ok(model.trainable_variables().iter().try_for_each(|weight| constant.fill(weight, &mut Generator::new(0)))?)
}

fn model(version: u8) -> Result<Sequential> {
    let linear = || LinearOptions::new(1, 1).bias(false).build(DType::F32, CPU, &mut Generator::new(0));
    let model = Sequential::new().with(linear()?).with(linear()?);
    fill(&model, version).map(|()| model)
}

/// The first layer's weight is 1, and its update is `alpha · version²`.
fn adapted(version: u8, alpha: u8) -> Result<Sequential> {
    let mut model = model(1)?;
    lora::attach(&mut model, &LoraOptions::new(["0"]).r(1).lora_alpha(alpha.into()), &mut Generator::new(0))?;
    fill(&model, version).map(|()| model)
}

fn version_of(model: &Sequential) -> Result<u8> {
    let weights = model
        .trainable_variables()
        .iter()
        .map(|weight| Ok(weight.to_vec2::<f32>()?[0][0]))
        .collect::<Result<Vec<_>>>()?;
    ensure!(weights.iter().all(|&weight| weight == weights[0]), "a mix of weights: {weights:?}");
    Ok(weights[0] as u8)
}

fn save_file(folder: &Path, version: u8) -> Result<()> {
    Ok(model(version)?.save(folder.join(WEIGHTS))?)
}

fn save_shards(folder: &Path, version: u8) -> Result<()> {
    Ok(model(version)?.save_to(folder, &SaveOptions::default().max_shard_size(1))?)
}

fn read_model(folder: &Path) -> Result<u8> {
    version_of(&Sequential::open(folder, CPU)?)
}

fn save_with_config(folder: &Path, version: u8) -> Result<()> {
    let options = SaveOptions::default().file("config.json", [version]).file("vocab.txt", "the same");
    Ok(model(version)?.save_to(folder.join(WEIGHTS), &options.metadata("version", version.to_string()))?)
}

fn read_with_config(folder: &Path) -> Result<u8> {
    let version = read_model(&folder.join(WEIGHTS))?;
    ensure!(checkpoint::read_bytes(folder.join("config.json"))? == [version], "another version's config");
    ensure!(checkpoint::read_bytes(folder.join("vocab.txt"))? == b"the same");

    // As another program sees it.
    if let (Ok(config), Ok(weights)) = (fs::read(folder.join("config.json")), fs::read(folder.join(WEIGHTS))) {
        let weight = &candle_core::safetensors::load_buffer(&weights, CPU)?["0.weight"];
        ensure!(weight.to_vec2::<f32>()? == [[f32::from(config[0])]], "other programs find a mix");
    }
    Ok(version)
}

fn read_adapter(folder: &Path) -> Result<u8> {
    let mut model = model(1)?;
    lora::load(&mut model, folder)?;
    let version = version_of(&model)?;
    let first = model.get(0).and_then(|layer| layer.downcast_ref::<Linear>()).context("it is linear")?;
    let output = first.forward(&Tensor::ones((1, 1), DType::F32, CPU)?)?.to_vec2::<f32>()?[0][0];
    ensure!(output == 1.0 + f32::from(version).powi(3), "another version's config");
    Ok(version)
}

fn new_run(model: &Sequential) -> Result<Run> {
    Ok(Run::new(OptimizerConfig::new(AdamWOptions::default()).build(model)?, Schedule::default(), Generator::new(0)))
}

/// Saves over the folder's run as that run itself.
fn go_on(mut model: Sequential, folder: &Path, version: u8) -> Result<()> {
    let mut run = if version == 1 { new_run(&model)? } else { Run::resume(&mut model, folder)? };
    fill(&model, version)?;
    run.step = version.into();
    run.save(&model, folder)?;
    Ok(())
}

fn read_run(mut model: Sequential, folder: &Path) -> Result<u8> {
    let step = Run::resume(&mut model, folder)?.step;
    let version = version_of(&model)?;
    ensure!(step == usize::from(version), "step {step} with the weights of {version}");
    Ok(version)
}

fn read_whole_run(folder: &Path) -> Result<u8> {
    read_run(model(0)?, folder)
}

fn save_new_run(folder: &Path, version: u8) -> Result<()> {
    if version == 1 {
        // So that the next save finds `previous` taken.
        save_new_run(folder, 0)?;
    }
    let model = model(version)?;
    let mut run = new_run(&model)?;
    run.step = version.into();
    run.save(&model, folder)?;
    Ok(())
}

/// Unless a save is still moving its files, the subfolders must have the earlier runs, in their order.
fn read_every_run(folder: &Path) -> Result<u8> {
    let version = read_whole_run(folder)?;
    if !folder.join(".pending-save").exists() {
        let earlier = set_aside_in(folder).iter().map(|run| read_whole_run(run)).collect::<Result<Vec<_>>>()?;
        ensure!(earlier.starts_with(&[0, 1][..usize::from(version.min(2))]), "the earlier runs are {earlier:?}");
        ensure!(folder.join("previous").exists(), "the newest of the earlier runs is not in `previous`");
    }
    Ok(version)
}

/// The subfolders with earlier runs, from the oldest on.
pub fn set_aside_in(folder: &Path) -> Vec<PathBuf> {
    let numbered = (1..).map(|number| folder.join(format!("previous-{number}"))).take_while(|path| path.exists());
    numbered.chain([folder.join("previous")].into_iter().filter(|path| path.exists())).collect()
}

/// How many files there are at any depth. A hidden one is an error.
pub fn count_files(folder: &Path) -> Result<usize> {
    let mut count = 0;
    for entry in folder.read_dir()? {
        let entry = entry?;
        ensure!(!entry.file_name().to_string_lossy().starts_with('.'), "{} is left", entry.path().display());
        count += if entry.path().is_dir() { count_files(&entry.path())? } else { 1 };
    }
    Ok(count)
}
