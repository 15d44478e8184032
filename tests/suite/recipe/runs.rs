//! Saving and resuming a whole run.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_layers::optim::*;
use candle_layers::*;
use serde_json::{Value, json};

use super::optimisers::all_configs;
use super::parse;
use crate::common::*;
use crate::{CPU, Snapshot, network, snapshot};

fn start(config: Value, seed: u64, dtype: DType, device: &Device) -> Result<(Sequential, Run)> {
    let model = network(seed, dtype, device);
    let schedule = parse(json!({"type": "ReduceLROnPlateau", "patience": 1, "factor": 0.5, "warmup_steps": 2}));
    let mut run = Run::new(parse::<OptimizerConfig>(config).build(&model)?, schedule, Generator::new(seed));
    run.scaler = parse(json!({"init_scale": 4096, "growth_interval": 3}));
    Ok((model, run))
}

fn plain(seed: u64) -> Result<(Sequential, Run)> {
    start(json!("AdamW"), seed, DType::F32, CPU)
}

/// Each step depends on every part of the run.
pub fn train(model: &Sequential, run: &mut Run, steps: usize) -> Result<()> {
    let first = &model.parameters()[0];
    for _ in 0..steps {
        let x =
            Init::Normal(NormalOptions::default()).sample((8, 6), first.dtype(), first.device(), &mut run.generator)?;
        let classes = Tensor::from_iter((0..8u32).map(|row| row % 3), first.device())?;
        let mut gradients = Accumulator::new(model);
        gradients.backward(&run.scaler.scale(&loss::cross_entropy(&model.forward(&x)?, &classes)?)?)?;
        if run.scaler.unscale(&mut gradients)? {
            gradients.step(&mut run.optimiser)?;
        }
        run.schedule.observe(run.step as f64);
        run.advance();
    }
    Ok(())
}

/// The step and the weights that `folder` resumes to.
fn resumed(folder: &Path) -> Result<(usize, Snapshot)> {
    let mut model = network(99, DType::F32, CPU);
    Ok((Run::resume(&mut model, folder)?.step, snapshot(&model)))
}

fn states_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder.join("optimiser"))?.map(|entry| entry.unwrap().path());
    Ok(paths.collect())
}

#[test]
fn a_resumed_run_gives_the_bits_of_an_unbroken_one() -> Result<()> {
    for (config, (device, dtype)) in
        all_configs().into_iter().flat_map(|config| targets().into_iter().map(move |target| (config.clone(), target)))
    {
        let folder = tempfile::tempdir()?;
        let (model, mut run) = start(config, 0, dtype, &device)?;
        run.metadata.insert("note".into(), "\"quoted\"\n".into());
        for _ in 0..2 {
            train(&model, &mut run, 2)?;
            assert_eq!(run.save(&model, &folder)?, None);
        }
        assert_eq!(states_in(folder.path())?.len(), 1);
        train(&model, &mut run, 5)?;

        let mut other = network(1, dtype, &device);
        let mut again = Run::resume(&mut other, &folder)?;
        train(&other, &mut again, 5)?;
        assert_eq!(snapshot(&other), snapshot(&model), "{dtype:?}, {:?}", run.optimiser.config());
        assert_eq!((again.step, &again.scaler, &again.schedule), (9, &run.scaler, &run.schedule));
        assert_eq!(again.metadata, run.metadata);
        assert_eq!(again.save(&other, folder.path().join("optimiser/.."))?, None);
    }
    Ok(())
}

#[test]
fn a_new_run_never_deletes_an_earlier_one() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    network(7, DType::F32, CPU).save(folder.join("model.safetensors"))?;
    assert_refused(resumed(folder), &["model alone"]);
    let mut saved = Vec::new();
    for seed in 0..3 {
        let (model, mut run) = plain(seed)?;
        train(&model, &mut run, 2)?;
        assert_eq!(run.save(&model, folder)?, Some(folder.join("previous")));
        saved.push((2, snapshot(&model)));
    }
    for (path, expected) in ["previous-2", "previous", "."].into_iter().zip(saved) {
        assert_eq!(resumed(&folder.join(path))?, expected, "{path}");
        assert_eq!(states_in(&folder.join(path))?.len(), 1);
    }
    assert_eq!(snapshot(&Sequential::open(folder.join("previous-1"), CPU)?), snapshot(&network(7, DType::F32, CPU)));
    Ok(())
}

#[test]
fn a_new_run_sets_shards_aside() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let earlier = network(7, DType::F32, CPU);
    earlier.save_to(&folder, &SaveOptions::default().max_shard_size(600))?;
    let (model, mut run) = plain(0)?;
    assert_eq!(snapshot(&Sequential::open(run.save(&model, &folder)?.unwrap(), CPU)?), snapshot(&earlier));
    assert_eq!(folder.path().read_dir()?.count(), 3);
    Ok(())
}

/// A reserved key fails a save between its two files, as a kill or a full disk may.
#[test]
fn a_save_that_fails_half_way_leaves_the_last_one() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    let (model, mut run) = plain(0)?;
    train(&model, &mut run, 2)?;
    run.save(&model, folder)?;
    let good = (2, snapshot(&model));

    let (other_model, mut other) = plain(1)?;
    for (model, run) in [(&model, &mut run), (&other_model, &mut other)] {
        run.metadata.insert("candle_layers.spoilt".into(), String::new());
        for _ in 0..2 {
            train(model, run, 1)?;
            assert_refused(run.save(model, folder), &["reserved"]);
            assert_eq!(resumed(folder)?, good);
        }
    }
    assert!(!folder.join("previous").exists() && states_in(folder)?.len() == 1);
    run.metadata.clear();
    fs::write(folder.join("optimiser/.partial-step-1"), "what a kill leaves")?;
    run.save(&model, folder)?;
    assert_eq!((resumed(folder)?.0, states_in(folder)?.len()), (4, 1));
    Ok(())
}

fn fill(tensor: &Tensor, value: f64) -> Result<()> {
    Ok(candle_core::Var::from_tensor(tensor)?.set(&tensor.detach().zeros_like()?.affine(1.0, value)?)?)
}

#[test]
fn a_run_that_has_diverged_leaves_its_last_save() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (model, mut run) = plain(0)?;
    run.save(&model, &folder)?;
    let good = resumed(folder.path())?;
    for (value, cause) in [(f64::INFINITY, "infinite"), (f64::NEG_INFINITY, "infinite"), (f64::NAN, "NaN")] {
        fill(&model.parameters()[1], value)?;
        assert_refused(run.save(&model, &folder), &["0.bias", cause]);
        let mut new = Run::new(run.optimiser.config().build(&model)?, Schedule::default(), Generator::new(0));
        assert_refused(new.save(&model, &folder), &["0.bias", cause]);
    }
    // The gradient is finite, and its square isn't.
    fill(&model.parameters()[1], 0.0)?;
    run.optimiser.step(&super::gradients_of(&model, 1e30)?)?;
    assert_refused(run.save(&model, &folder), &["exp_avg_sq"]);
    assert_eq!(resumed(folder.path())?, good);
    Ok(())
}

#[test]
fn a_mask_may_hold_infinity_where_it_always_did() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (mut model, _) = super::lone_weight(&[0.0, f64::NEG_INFINITY], DType::F32)?;
    let mask = vector(&[0.0, f64::NEG_INFINITY], CPU, DType::F32);
    model.register_buffer("mask", &mask)?;
    let mut run =
        Run::new(parse::<OptimizerConfig>(json!("AdamW")).build(&model)?, Schedule::default(), Generator::new(0));
    for _ in 0..2 {
        run.optimiser.step(&super::gradients_of(&model, 1.0)?)?;
        run.save(&model, &folder)?;
    }
    Init::Constant(ConstantOptions::new(f64::INFINITY)).fill(&mask, &mut Generator::new(0))?;
    assert_refused(run.save(&model, &folder), &["mask has become infinite"]);
    Ok(())
}

#[test]
fn no_other_save_spoils_a_run() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (model, mut run) = plain(0)?;
    run.files.insert("config.json".into(), b"first".into());
    run.save(&model, &folder)?;
    let weights = folder.path().join("model.safetensors");
    assert_refused(model.save(&weights), &["belongs to a run"]);
    assert_refused(run.optimiser.save(&model, &weights), &["belongs to a run"]);
    assert_refused(model.save_to(&folder, &SaveOptions::default().max_shard_size(100)), &["belongs to a run"]);
    assert_refused(model.save(&states_in(folder.path())?[0]), &["belongs to a run"]);
    model.save(folder.path().join("run.safetensors"))?;
    fs::copy(&weights, folder.path().join("best.safetensors"))?;
    model.save(folder.path().join("best.safetensors"))?;
    assert_eq!(resumed(folder.path())?, (0, snapshot(&model)));

    let (model, mut run) = plain(1)?;
    run.files.insert("config.json".into(), b"second".into());
    let previous = run.save(&model, &folder)?.unwrap();
    assert_eq!(fs::read(previous.join("config.json"))?, b"first");
    assert_eq!(fs::read(folder.path().join("config.json"))?, b"second");
    Ok(())
}

#[test]
fn parts_of_different_steps_are_refused_and_change_nothing() -> Result<()> {
    let [early, late] = [tempfile::tempdir()?, tempfile::tempdir()?];
    let (model, mut run) = plain(0)?;
    run.save(&model, &early)?;
    train(&model, &mut run, 5)?;
    run.save(&model, &late)?;
    let state = states_in(late.path())?.remove(0);
    fs::copy(&states_in(early.path())?[0], &state)?;

    let mut other = network(1, DType::F32, CPU);
    let before = snapshot(&other);
    assert_refused(Run::resume(&mut other, &late), &["another step"]);
    fs::remove_file(&state)?;
    assert_refused(Run::resume(&mut other, &late), &["step-5-"]);
    assert_refused(Run::resume(&mut other, late.path().join("missing")), &["missing"]);
    assert_eq!(snapshot(&other), before);
    Ok(())
}

#[test]
fn a_damaged_byte_is_refused_and_a_state_without_its_model_is_kept() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (model, mut run) = plain(0)?;
    run.save(&model, &folder)?;
    let weights = folder.path().join("model.safetensors");
    for path in [&states_in(folder.path())?[0], &weights] {
        let whole = fs::read(path)?;
        fs::write(path, [&whole[..whole.len() - 1], &[0x55]].concat())?;
        assert_refused(resumed(folder.path()), &["damaged", &path.display().to_string()]);
        fs::write(path, whole)?;
    }

    fs::rename(&weights, folder.path().join("best.safetensors"))?;
    let (other, mut run) = plain(1)?;
    let earlier = run.save(&other, &folder)?.unwrap();
    fs::rename(folder.path().join("best.safetensors"), earlier.join("model.safetensors"))?;
    assert_eq!(resumed(&earlier)?, (0, snapshot(&model)));
    Ok(())
}

#[test]
fn what_was_frozen_must_be_frozen_again() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (mut model, mut run) = plain(0)?;
    model.freeze("0")?;
    run.save(&model, &folder)?;
    assert!(Run::exists(&folder) && !Run::exists(folder.path().join("optimiser")));

    let mut run = Run::resume(&mut model, &folder)?;
    run.save(&model, &folder)?;
    assert_refused(resumed(folder.path()), &["no state for 0.weight, 0.bias", "frozen"]);
    model.unfreeze("0.bias")?;
    assert_refused(run.save(&model, &folder), &["doesn't hold 0.bias"]);
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_save_spares_what_a_link_leads_to_and_the_users_own_files() -> Result<()> {
    let [good, folder] = [tempfile::tempdir()?, tempfile::tempdir()?];
    let (model, mut run) = plain(0)?;
    run.save(&model, &good)?;
    std::os::unix::fs::symlink(good.path().join("model.safetensors"), folder.path().join("model.safetensors"))?;

    let (other, mut run) = plain(1)?;
    run.save(&other, &folder)?;
    let own = folder.path().join("optimiser/step-100.safetensors");
    run.optimiser.save(&other, &own)?;
    train(&other, &mut run, 1)?;
    run.save(&other, &folder)?;
    assert!(own.exists());
    assert_eq!(resumed(good.path())?, (0, snapshot(&model)));
    Ok(())
}
