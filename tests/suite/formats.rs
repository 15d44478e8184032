//! A stored sample of each format, which every later release must open whole. Never write these files again.

use anyhow::Result;
use candle_core::DType;
use candle_layers::optim::{AdamW, Run};
use candle_layers::*;

use crate::common::*;
use crate::recipe::runs::train;
use crate::training::take_steps;
use crate::{CPU, snapshot};

const FOLDER: &str = "tests/data/format-1";

#[test]
fn a_stored_run_resumes_as_it_went_on() -> Result<()> {
    let model = Sequential::open(format!("{FOLDER}/model.safetensors"), CPU)?;
    assert_eq!(ModelConfig::describing(&model), Some(ModelConfig::from_file(format!("{FOLDER}/config.json"))?));
    let mut optimiser = AdamW::new_lr(model.trainable_variables(), 1.0)?;
    optimiser.load(&model, format!("{FOLDER}/adamw.safetensors"))?;

    // These steps depend on the moments, the step counts, and what RReLU and Dropout draw next.
    take_steps(&model, &mut optimiser, 2)?;
    let later = checkpoint::read(format!("{FOLDER}/two-steps-later.safetensors"), CPU)?;
    snapshot(&model).iter().try_for_each(|(name, actual)| check_close(actual, &values(&later[name]), 0.0, 1e-5))
}

/// It was stored after one uniform from seed 0, so PyTorch's next two follow.
#[test]
fn a_stored_generator_goes_on() -> Result<()> {
    let mut generator: Generator = serde_json::from_str(&std::fs::read_to_string(format!("{FOLDER}/generator.json"))?)?;
    let next = Init::Uniform(UniformOptions::default()).sample(2, DType::F32, CPU, &mut generator)?;
    check_close(&values(&next), &[0.7682218, 0.0884774], 0.0, 5e-8)
}

#[test]
fn a_later_format_is_refused_by_its_version() -> Result<()> {
    let (mut bytes, file) = (std::fs::read(format!("{FOLDER}/model.safetensors"))?, tempfile::NamedTempFile::new()?);
    let key = br#""candle_layers.version":""#;
    let at = bytes.windows(key.len()).position(|window| window == key).unwrap();
    bytes[at + key.len()] = b'9';
    std::fs::write(file.path(), bytes)?;
    assert_refused(Sequential::open(file.path(), CPU), &["version is 9"]);
    Ok(())
}

/// Its config has a layer of each spatial family. `y` is its output for `x`, in training, just after it was stored.
#[test]
fn a_stored_convolutional_model_goes_on() -> Result<()> {
    let model = Sequential::open(format!("{FOLDER}/convolutional.safetensors"), CPU)?;
    let next = checkpoint::read(format!("{FOLDER}/convolutional-next.safetensors"), CPU)?;
    check_close(&values(&model.forward(&next["x"])?), &values(&next["y"]), 0.0, 1e-4)?;
    model
        .named_buffers()
        .iter()
        .try_for_each(|(name, buffer)| check_close(&values(buffer), &values(&next[name]), 0.0, 1e-5))
}

/// `y` is its output for `ids`, in training, just after it was stored. So it pins which weights attention drops too.
#[test]
fn a_stored_transformer_goes_on() -> Result<()> {
    let model = Sequential::open(format!("{FOLDER}/transformer.safetensors"), CPU)?;
    let next = checkpoint::read(format!("{FOLDER}/transformer-next.safetensors"), CPU)?;
    check_close(&values(&model.forward(&next["ids"])?), &values(&next["y"]), 0.0, 1e-4)
}

/// A run in bf16 whose groups have every optimiser, with its weights as they were three steps later.
#[test]
fn a_stored_whole_run_resumes_as_it_went_on() -> Result<()> {
    let mut model = Sequential::open(format!("{FOLDER}/run"), CPU)?;
    let mut run = Run::resume(&mut model, format!("{FOLDER}/run"))?;
    assert_eq!((run.step, run.scaler.current_scale(), &*run.metadata["note"]), (4, 8192.0, "kept"));
    assert_eq!(run.optimiser.learning_rates(), [0.025, 0.05, 0.005, 0.01, 0.025]);
    train(&model, &mut run, 3)?;
    let later = checkpoint::read(format!("{FOLDER}/run-three-steps-later.safetensors"), CPU)?;
    snapshot(&model)
        .iter()
        .try_for_each(|(name, actual)| check_close(actual, &values(&later[name]), epsilon(DType::BF16), 1e-4))
}

/// `y` is its output for `x`, in training, just after it was stored.
#[test]
fn a_stored_recurrent_model_goes_on() -> Result<()> {
    let model = Sequential::open(format!("{FOLDER}/recurrent.safetensors"), CPU)?;
    let next = checkpoint::read(format!("{FOLDER}/recurrent-next.safetensors"), CPU)?;
    check_close(&values(&model.forward(&next["x"])?), &values(&next["y"]), 0.0, 1e-5)
}

// TEMP
#[test]
#[ignore]
fn write_samples() -> Result<()> {
    use serde_json::{from_value, json};
    let model = crate::network(0, DType::BF16, CPU);
    let config: optim::OptimizerConfig = from_value(
        json!({"type": "AdamW", "lr": 0.05, "eps": 1e-3, "amsgrad": true, "decay_biases_and_norms": false, "groups": [
      {"type": "SGD", "params": ["0.bias"], "lr": 0.1, "momentum": 0.9}, {"type": "RMSprop", "params": ["*.bias"], "eps": 1e-3, "momentum": 0.5, "centered": true},
      {"type": "Muon", "params": ["0.weight"], "lr": 0.02}, {"type": "Adam", "params": ["3"], "lr": 0.05, "eps": 1e-3}]}),
    )?;
    let mut run = Run::new(
        config.build(&model)?,
        from_value(
            json!({"type": "ReduceLROnPlateau", "patience": 1, "factor": 0.5, "warmup_steps": 2, "warmup_start_factor": 0.5, "min_factor": 0.01}),
        )?,
        Generator::new(5),
    );
    run.scaler = from_value(json!({"init_scale": 4096, "growth_interval": 3}))?;
    run.metadata.insert("note".into(), "kept".into());
    train(&model, &mut run, 4)?;
    run.save(&model, format!("{FOLDER}/run"))?;
    train(&model, &mut run, 3)?;
    checkpoint::save(
        &model.named_parameters(),
        format!("{FOLDER}/run-three-steps-later.safetensors"),
        &Default::default(),
    )?;
    let config: ModelConfig = from_value(
        json!({"layers": [{"type": "LSTM", "input_size": 2, "hidden_size": 3, "num_layers": 2, "dropout": 0.5, "proj_size": 2, "bidirectional": true, "batch_first": true}, {"type": "GRU", "input_size": 4, "hidden_size": 2, "bias": false}]}),
    )?;
    let model = config.build(DType::F32, CPU, &mut Generator::new(1))?;
    let x = random((2, 3, 2), 0);
    model.forward(&x)?;
    model.save(format!("{FOLDER}/recurrent.safetensors"))?;
    Ok(checkpoint::save(
        &[("y".into(), model.forward(&x)?), ("x".into(), x)],
        format!("{FOLDER}/recurrent-next.safetensors"),
        &Default::default(),
    )?)
}
