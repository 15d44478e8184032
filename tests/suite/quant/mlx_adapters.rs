//! Adapters to and from mlx-lm's folders. `tests/pytorch/check_quantized.py` holds them to mlx-lm itself.

use std::path::Path;

use anyhow::Result;
use candle_core::Module;
use candle_layers::*;
use serde_json::{Value, json};

use super::{Model, attach, names};
use crate::CPU;
use crate::common::*;

fn write_config(folder: &Path, config: Value) -> Result<()> {
    Ok(std::fs::write(folder.join("adapter_config.json"), config.to_string())?)
}

/// An adapter on `up`, as mlx-lm stores one: its update is `20 · x · a · b`.
fn stored() -> Result<(tempfile::TempDir, [candle_core::Tensor; 2])> {
    let folder = tempfile::tempdir()?;
    let [a, b] = [(64, 2), (2, 24)].map(|shape| place(&random(shape, 0), CPU, candle_core::DType::F32));
    let factors = [("up.lora_a".into(), a.clone()), ("up.lora_b".into(), b.clone())];
    checkpoint::save(&factors, folder.path().join("adapters.safetensors"), &SaveOptions::default())?;
    write_config(folder.path(), json!({"iters": 5, "num_layers": 16, "lora_parameters": {"rank": 2, "scale": 20.0}}))?;
    Ok((folder, [a, b]))
}

#[test]
fn an_adapter_of_mlx_lm_adds_its_update() -> Result<()> {
    let (folder, [a, b]) = stored()?;
    let mut model = Model::quantized(0)?;
    let x = place(&random((3, 64), 1), CPU, a.dtype());
    let expected = (model.up.forward(&x)? + (x.matmul(&a)?.matmul(&b)? * 20.0)?)?;
    lora::load(&mut model, folder.path())?;
    assert_eq!(model.trainable_variables().len(), 2);
    check_close(&values(&model.up.forward(&x)?), &values(&expected), 1e-5, 1e-4)
}

#[test]
fn a_folder_that_does_not_fit_changes_nothing() -> Result<()> {
    let (folder, _) = stored()?;
    let mut model = Model::quantized(0)?;
    for (config, cause) in [
        (json!({"fine_tune_type": "dora"}), "dora"),
        (json!({"use_dora": true}), "dora"),
        (json!({"fine_tune_type": "full"}), "full"),
        (json!({}), "lora_parameters"),
        (json!({"lora_parameters": {"rank": 2, "alpha": 4}}), "scale"),
        (json!({"lora_parameters": {"rank": 60000, "scale": 1}}), "rank is 60000"),
        (json!({"lora_parameters": {"rank": 24, "scale": 1}}), "wrong shape"),
        (json!({"lora_parameters": {"rank": 2, "scale": 1, "dropout": 2}}), "dropout"),
    ] {
        write_config(folder.path(), config)?;
        assert_refused(lora::load(&mut model, folder.path()), &[cause]);
    }
    assert_eq!(names(&model), names(&Model::quantized(0)?));
    Ok(())
}

#[test]
fn an_export_has_the_same_updates_and_never_replaces_the_original() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let [peft, mlx] = ["peft", "mlx"].map(|name| scratch.path().join(name));
    let mut model = Model::quantized(0)?;
    attach(&mut model, &["up", "down"])?;
    lora::save(&model, &peft)?;
    lora::export_to_mlx(&peft, &mlx)?;
    let mut other = Model::quantized(0)?;
    lora::load(&mut other, &mlx)?;
    assert_eq!(other.logits()?, model.logits()?);

    assert_refused(lora::export_to_mlx(&peft, &peft), &["would be lost"]);
    assert_refused(lora::save(&other, &mlx), &["would be lost"]);
    assert_refused(lora::export_to_mlx(&mlx, &peft), &["already"]);
    let mut model = Model::quantized(0)?;
    lora::attach(
        &mut model,
        &lora::LoraOptions::new(["up"]).modules_to_save(vec!["norm".into()]),
        &mut Generator::new(0),
    )?;
    lora::save(&model, &peft)?;
    assert_refused(lora::export_to_mlx(&peft, &mlx), &["no place", "norm.weight"]);
    Ok(())
}
