//! Runs that train adapters, and leave their base out.

use anyhow::Result;
use candle_core::DType;
use candle_layers::lora::{self, LoraOptions};
use candle_layers::optim::*;
use candle_layers::*;
use serde_json::json;

use super::parse;
use super::runs::train;
use crate::CPU;
use crate::common::*;

fn base(seed: u64) -> Result<Sequential> {
    let linear = |inputs, outputs| json!({"type": "linear", "in_features": inputs, "out_features": outputs});
    let norm = json!({"type": "batch_norm1d", "num_features": 256});
    let layers = json!([linear(6, 256), norm, "relu", linear(256, 256), "dropout", linear(256, 3)]);
    Ok(parse::<ModelConfig>(json!({"layers": layers})).build(DType::F32, CPU, &mut Generator::new(seed))?)
}

fn options() -> LoraOptions {
    LoraOptions::new(["3"]).r(2).lora_dropout(0.25).modules_to_save(vec!["5".into()])
}

fn adapted(base_seed: u64, seed: u64) -> Result<Sequential> {
    let mut model = base(base_seed)?;
    lora::attach(&mut model, &options(), &mut Generator::new(seed))?;
    Ok(model)
}

fn config() -> OptimizerConfig {
    OptimizerConfig::new(AdamWOptions::default().lr(0.01))
}

fn start(model: &Sequential) -> Result<Run> {
    Ok(Run::new(config().build(model)?, Schedule::default(), Generator::new(0)))
}

fn all_values(model: &Sequential) -> Vec<Vec<f64>> {
    model.parameters().iter().chain(&model.buffers()).map(values).collect()
}

#[test]
fn it_stores_the_adapters_as_peft_does_and_resumes_to_the_same_bits() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let model = adapted(0, 0)?;
    let mut run = start(&model)?;
    for _ in 0..2 {
        train(&model, &mut run, 2)?;
        assert_eq!(run.save(&model, &folder)?, None);
    }
    // The adapters and the head, their two moments, and the norm's statistics. The rest is JSON.
    let floats = 3 * (2 * 2 * 256 + 3 * 257) + 2 * 256;
    assert!((0..16_000).contains(&(bytes_in(folder.path()) - 4 * floats)));
    let mut loaded = base(0)?;
    lora::load(&mut loaded, &folder)?;
    assert_eq!(crate::snapshot(&loaded), crate::snapshot(&model));

    let mut other = adapted(0, 1)?;
    assert!(Run::exists(&folder));
    let mut again = Run::resume(&mut other, &folder)?;
    train(&model, &mut run, 3)?;
    train(&other, &mut again, 3)?;
    assert_eq!(all_values(&other), all_values(&model));
    assert_eq!(again.save(&other, &folder)?, None);
    Ok(())
}

#[test]
fn another_base_or_other_adapters_are_refused() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let model = adapted(0, 0)?;
    start(&model)?.save(&model, &folder)?;

    let mut scaled = base(0)?;
    lora::attach(&mut scaled, &options().lora_alpha(1.0), &mut Generator::new(0))?;
    let mut longer = adapted(0, 0)?;
    longer.push(Linear::new(random((3, 3), 0), None));
    let cases = [
        (adapted(1, 0)?, "another base"),
        (base(0)?, "lora::attach"),
        (scaled, "same options"),
        (longer, "no 6.weight"),
    ];
    for (mut other, cause) in cases {
        let before = all_values(&other);
        assert_refused(Run::resume(&mut other, &folder), &[cause]);
        assert_eq!(all_values(&other), before);
    }
    Ok(())
}

#[test]
fn whatever_of_the_base_has_changed_is_stored() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut model = adapted(0, 0)?;
    let mut run = start(&model)?;
    run.save(&model, &folder)?;
    model.unfreeze("0")?;
    run.optimiser = config().rebuild(&model, &run.optimiser)?;
    train(&model, &mut run, 2)?;
    assert_refused(
        lora::save(&model, tempfile::tempdir()?),
        &["lack the trainable 0.weight, 0.bias", "modules_to_save"],
    );
    model.freeze("0")?;
    run.optimiser = config().rebuild(&model, &run.optimiser)?;

    // Each folder's run is resumed, and saved in the next.
    for folder in [folder, tempfile::tempdir()?, tempfile::tempdir()?] {
        run.save(&model, &folder)?;
        let mut other = adapted(0, 1)?;
        run = Run::resume(&mut other, &folder)?;
        assert_eq!(all_values(&other), all_values(&model));
        assert!(
            !folder.path().join("adapter_model.safetensors").exists(),
            "PEFT would load it without the first layer"
        );
        model = other;
    }
    Ok(())
}

#[test]
fn a_weight_of_the_base_that_diverges_leaves_the_last_save() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut model = adapted(0, 0)?;
    let mut run = start(&model)?;
    run.save(&model, &folder)?;
    model.unfreeze("0.bias")?;
    run.optimiser = OptimizerConfig::new(SGDOptions::default().lr(1e30)).build(&model)?;
    run.optimiser.backward_step(&(&model.parameters()[1] * 1e30)?)?;
    assert_refused(run.save(&model, &folder), &["0.bias has become infinite"]);
    Ok(())
}

#[test]
fn a_base_that_the_program_has_trained_is_stored() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut model = base(0)?;
    let mut run = start(&model)?;
    train(&model, &mut run, 2)?;
    lora::attach(&mut model, &options(), &mut Generator::new(0))?;
    run.optimiser = config().build(&model)?;
    run.save(&model, &folder)?;

    let mut other = adapted(1, 1)?;
    Run::resume(&mut other, &folder)?;
    assert_eq!(all_values(&other), all_values(&model));
    Ok(())
}

#[test]
fn no_save_hides_the_shards_of_its_base() -> Result<()> {
    let folder = tempfile::tempdir()?;
    base(0)?.save_to(&folder, &SaveOptions::default().max_shard_size(1 << 16))?;
    let model = adapted(0, 0)?;
    start(&model)?.save(&model, &folder)?;
    assert_refused(base(1)?.save(folder.path().join("model.safetensors")), &["only copy of the base"]);
    assert_eq!(all_values(&Sequential::open(&folder, CPU)?), all_values(&base(0)?));
    Ok(())
}

#[test]
fn it_shares_a_folder_with_its_base_and_loses_no_adapter() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    base(0)?.save(folder.join("model.safetensors"))?;
    lora::save(&adapted(0, 5)?, folder)?;
    let mut model = adapted(0, 0)?;
    let mut run = start(&model)?;
    let previous = run.save(&model, folder)?.unwrap();
    let mut earlier = Sequential::open(folder, CPU)?;
    lora::load(&mut earlier, previous)?;
    assert_eq!(all_values(&earlier), all_values(&adapted(0, 5)?));

    lora::save(&model, folder)?;
    train(&model, &mut run, 1)?;
    assert_refused(lora::save(&model, folder), &["adapter_model.safetensors belongs to a run"]);

    base(0)?.save(folder.join("model.safetensors"))?;
    lora::merge(&mut model)?;
    assert_refused(model.save(folder.join("model.safetensors")), &["only copy of the base"]);
    assert_refused(model.save_to(folder, &SaveOptions::default().max_shard_size(1 << 20)), &["only copy of the base"]);
    model.unfreeze("")?;
    run.optimiser = config().build(&model)?;
    let previous = run.save(&model, folder)?.unwrap();
    assert_eq!(all_values(&Sequential::open(previous, CPU)?), all_values(&base(0)?));
    let mut other = base(1)?;
    Run::resume(&mut other, folder)?;
    assert_eq!(all_values(&other), all_values(&model));
    Ok(())
}
