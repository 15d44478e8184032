//! A stored sample of each format, which every later release must open whole. Never write these files again.

use std::path::Path;

use anyhow::Result;
use candle_core::DType;
use candle_layers::optim::{
    AdamW, AveragedModel, AveragedModelOptions, LBFGS, LBFGSOptions, OptimizerConfig, Run, Schedule,
};
use candle_layers::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::common::*;
use crate::recipe::lbfgs::rosenbrock;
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

/// A run in bf16 whose groups have SGD, Adam, AdamW, RMSprop and Muon, with its weights as they were three steps later.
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

/// Its groups have Adagrad, Adadelta, Adafactor, NAdam, RAdam and AdamW8bit, and its schedule is a sequence.
#[test]
fn a_stored_run_of_the_other_optimisers_resumes_as_it_went_on() -> Result<()> {
    let mut model = Sequential::open(format!("{FOLDER}/adaptive-run"), CPU)?;
    let mut run = Run::resume(&mut model, format!("{FOLDER}/adaptive-run"))?;
    train(&model, &mut run, 3)?;
    let later = checkpoint::read(format!("{FOLDER}/adaptive-run-three-steps-later.safetensors"), CPU)?;
    // On another processor, one of the 8-bit moments may be rounded the other way.
    let bound = |name: &str| if name == "4.0.weight" { 1e-3 } else { 1e-4 };
    snapshot(&model).iter().try_for_each(|(name, actual)| check_close(actual, &values(&later[name]), 0.0, bound(name)))
}

/// It was on its way down Rosenbrock's valley.
#[test]
fn stored_lbfgs_state_resumes_as_it_went_on() -> Result<()> {
    let mut model = Container::new();
    let point = model.register_parameter("w", &vector(&[0.0; 2], CPU, DType::F64))?;
    model.load(format!("{FOLDER}/lbfgs-model.safetensors"))?;
    let mut optimiser = LBFGS::new(model.trainable_variables(), LBFGSOptions::default())?;
    optimiser.load(&model, format!("{FOLDER}/lbfgs.safetensors"))?;
    optimiser.step(|| rosenbrock(&point))?;
    let later = checkpoint::read(format!("{FOLDER}/lbfgs-one-step-later.safetensors"), CPU)?;
    check_close(&values(&point), &values(&later["w"]), 0.0, 1e-9)
}

/// It has averaged a weight of 1 and one of 3.
#[test]
fn a_stored_average_goes_on() -> Result<()> {
    let mut model = Container::new();
    model.register_parameter("w", &vector(&[8.0], CPU, DType::F32))?;
    let mut average = AveragedModel::new(&model, AveragedModelOptions::default())?;
    average.load(format!("{FOLDER}/average.safetensors"))?;
    average.update_parameters(&model)?;
    check_close(&snapshot(&average)[0].1, &[4.0], 1e-6, 0.0)
}

/// `y` is its output for `x`, in training, just after it was stored.
#[test]
fn a_stored_recurrent_model_goes_on() -> Result<()> {
    let model = Sequential::open(format!("{FOLDER}/recurrent.safetensors"), CPU)?;
    let next = checkpoint::read(format!("{FOLDER}/recurrent-next.safetensors"), CPU)?;
    check_close(&values(&model.forward(&next["x"])?), &values(&next["y"]), 0.0, 1e-5)
}

/// They were written from `model.safetensors`.
#[test]
fn stored_shards_hold_their_model() -> Result<()> {
    let whole = Sequential::open(format!("{FOLDER}/model.safetensors"), CPU)?;
    for name in ["shards", "shards-with-one-config"] {
        let sharded = Sequential::open(format!("{FOLDER}/{name}"), CPU)?;
        assert_eq!(ModelConfig::describing(&sharded), ModelConfig::describing(&whole));
        assert_eq!(snapshot(&sharded), snapshot(&whole));
    }
    Ok(())
}

/// Their base is `model.safetensors`. The second has a copy of it, as the first release's runs do.
#[test]
fn a_stored_lora_run_resumes_as_it_went_on() -> Result<()> {
    for name in ["lora-run", "lora-run-with-base"] {
        let mut model = Sequential::open(format!("{FOLDER}/model.safetensors"), CPU)?;
        lora::load(&mut model, format!("{FOLDER}/lora-run"))?;
        let mut run = Run::resume(&mut model, format!("{FOLDER}/{name}"))?;
        train(&model, &mut run, 2)?;
        let later = checkpoint::read(format!("{FOLDER}/{name}-two-steps-later.safetensors"), CPU)?;
        for (name, actual) in snapshot(&model) {
            check_close(&actual, &values(&later[&name]), 0.0, 1e-5)?;
        }
    }
    Ok(())
}

/// A save of the adapter of `lora-run` was killed while it moved its files into place.
#[test]
fn a_stored_pending_save_is_the_new_one() -> Result<()> {
    let adapted = |name: &str| -> Result<_> {
        let mut model = Sequential::open(format!("{FOLDER}/model.safetensors"), CPU)?;
        lora::load(&mut model, format!("{FOLDER}/{name}"))?;
        Ok((snapshot(&model), model.summary()))
    };
    assert_eq!(adapted("interrupted-adapter")?, adapted("lora-run")?);
    Ok(())
}

/// Three runs were saved there, at steps 1, 2 and 3. The last was killed before it had renamed `previous`.
#[test]
fn a_stored_pending_run_is_finished_by_the_next_save() -> Result<()> {
    let folder = tempfile::tempdir()?;
    copy_folder(format!("{FOLDER}/interrupted-run").as_ref(), folder.path())?;
    let mut model = Sequential::open(&folder, CPU)?;
    model.save(folder.path().join("copy.safetensors"))?;
    for (step, path) in (1..).zip(["previous-1", "previous", "."]) {
        assert_eq!(Run::resume(&mut model, folder.path().join(path))?.step, step);
    }
    Ok(())
}

fn copy_folder(from: &Path, to: &Path) -> std::io::Result<()> {
    if from.is_file() {
        return std::fs::copy(from, to).map(drop);
    }
    std::fs::create_dir_all(to)?;
    from.read_dir()?.try_for_each(|entry| {
        let entry = entry?;
        copy_folder(&entry.path(), &to.join(entry.file_name()))
    })
}

/// It has rank 2, an alpha of 3, and factors full of 0.5 and 0.25. Its base is the first layer of `model.safetensors`.
#[test]
fn a_stored_adapter_adds_what_it_did() -> Result<()> {
    let mut model = Sequential::open(format!("{FOLDER}/model.safetensors"), CPU)?;
    let first_weight = |model: &Sequential| values(&model.named_parameters()[0].1);
    let expected = Vec::from_iter(first_weight(&model).iter().map(|base| base + 3.0 / 2.0 * 2.0 * 0.5 * 0.25));
    lora::load(&mut model, format!("{FOLDER}/adapter"))?;
    lora::merge(&mut model)?;
    check_close(&first_weight(&model), &expected, 0.0, 1e-6)
}

#[test]
fn stored_configs_of_every_type_lose_no_field() -> Result<()> {
    fn check<T: Serialize + DeserializeOwned>(name: &str, count: usize) -> Result<()> {
        let stored: Vec<Value> = serde_json::from_str(&std::fs::read_to_string(format!("{FOLDER}/{name}"))?)?;
        assert_eq!(stored.len(), count);
        for stored in stored {
            let written = serde_json::to_value(T::deserialize(&stored)?)?;
            for (field, value) in stored.as_object().unwrap() {
                assert_eq!(&written[field], value, "{field} of {stored}");
            }
        }
        Ok(())
    }
    check::<LayerConfig>("layers.json", 73)?;
    check::<Init>("initialisers.json", 14)?;
    check::<OptimizerConfig>("optimisers.json", 7)?;
    check::<loss::Loss>("losses.json", 14)?;
    check::<Schedule>("schedules.json", 11)?;
    check::<LayerConfig>("layers-2.json", 20)?;
    check::<OptimizerConfig>("optimisers-2.json", 6)?;
    check::<loss::Loss>("losses-2.json", 9)?;
    check::<Schedule>("schedules-2.json", 3)
}

/// It was saved from the first of the layers that MLX quantised.
#[test]
fn a_stored_quantised_model_opens_with_its_values() -> Result<()> {
    let path = format!("{FOLDER}/quantized.safetensors");
    let mut model = Sequential::open(path, CPU)?;
    model.to_dtype(DType::F32)?;
    quant::dequantize(&mut model)?;
    let expected = checkpoint::read("tests/data/quantized/expected.safetensors", CPU)?;
    assert_eq!(snapshot(&model), [("0.weight".into(), values(&expected["0.values"]))]);
    Ok(())
}
