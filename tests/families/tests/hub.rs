//! Real checkpoints in candle-transformers' own models. tests/pytorch/check_ported.py holds the results to those of
//! `transformers` and PEFT.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor, safetensors};
use candle_layers::lora::{self, LoraOptions};
use candle_layers::optim::{AdamW, Optimizer};
use candle_layers::{Generator, Layer, LoadOptions, Trainable, autograd, check_gradients, functional as f, loss};
use families::inputs::CPU;
use ported::models::{bert, llama};

fn folder() -> Result<PathBuf> {
    Ok(std::env::var_os("PORTED_CASES").context("run .ci/check-families")?.into())
}

fn config<T: serde::de::DeserializeOwned>(model: &Path) -> Result<T> {
    Ok(serde_json::from_str(&std::fs::read_to_string(model.join("config.json"))?)?)
}

fn save_loss_and_gradients(model: &dyn Layer, loss: &Tensor, path: PathBuf) -> Result<()> {
    let mut gradients = autograd::backward(loss)?;
    let mut results = HashMap::from([("loss".to_owned(), loss.detach())]);
    for (name, parameter) in model.named_parameters() {
        results.insert(name, gradients.remove(&parameter).context("a parameter has no gradient")?);
    }
    Ok(safetensors::save(&results, path)?)
}

#[test]
#[ignore = "it needs the hub's files"]
fn smollm2() -> Result<()> {
    let folder = folder()?;
    let config = llama::LlamaConfig::into_config(config(&folder.join("smollm2"))?, false);
    let mut cache = llama::Cache::new(false, DType::F32, &config, CPU)?;
    let mut generator = Generator::new(0);
    let constructor = move |vb| llama::Llama::load(vb, &config);
    let (mut model, _) =
        Trainable::open(folder.join("smollm2"), &LoadOptions::default(), DType::F32, CPU, &mut generator, constructor)?;

    let batch = safetensors::load(folder.join("smollm2-batch.safetensors"), CPU)?;
    let mut loss_of = |model: &Trainable<llama::Llama>| {
        loss::cross_entropy(&model.instance()?.forward(&batch["ids"], 0, &mut cache)?, &batch["next"])
    };
    save_loss_and_gradients(&model, &loss_of(&model)?, folder.join("smollm2-results.safetensors"))?;

    lora::attach(&mut model, &LoraOptions::new(["q_proj", "v_proj"]), &mut generator)?;
    let mut optimiser = AdamW::new_lr(model.trainable_variables(), 1e-3)?;
    for _ in 0..2 {
        optimiser.backward_step(&loss_of(&model)?)?;
    }
    lora::save(&model, folder.join("adapter"))?;
    Ok(loss_of(&model)?.save_safetensors("loss", folder.join("adapter-results.safetensors"))?)
}

#[test]
#[ignore = "it needs the hub's files"]
fn minilm() -> Result<()> {
    let folder = folder()?;
    let config: bert::Config = config(&folder.join("minilm"))?;
    let options = LoadOptions::transformers().ignore("pooler");
    let constructor = move |vb| bert::BertModel::load(vb, &config);
    let (model, _) =
        Trainable::open(folder.join("minilm"), &options, DType::F32, CPU, &mut Generator::new(0), constructor)?;

    let batch = safetensors::load(folder.join("minilm-batch.safetensors"), CPU)?;
    let loss = || {
        let hidden = model.instance()?.forward(&batch["ids"], &batch["ids"].zeros_like()?, Some(&batch["mask"]))?;
        loss::cross_entropy(&f::squeeze(&f::narrow(&hidden, 1, 0, 1)?, 1)?, &batch["classes"])
    };
    let report = check_gradients(&model, loss)?;
    println!("MiniLM: {report}");
    ensure!(report.is_ok() && report.right.len() > 80, "{report}");
    save_loss_and_gradients(&model, &loss()?, folder.join("minilm-results.safetensors"))
}
