//! PEFT's folders, both ways.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use candle_core::DType;
use candle_layers::lora::LoraOptions;
use candle_layers::optim::{AdamW, Optimizer};
use candle_layers::*;
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use super::{CASES, FOLDER, Model, Nested, answers, check_near, options_of};
use crate::common::*;
use crate::{CPU, snapshot};

/// A copy of one of PEFT's folders, with some fields of its config changed.
fn edited(case: &str, changes: Value) -> Result<TempDir> {
    let folder = tempdir()?;
    let original = Path::new(FOLDER).join(case);
    fs::copy(original.join("adapter_model.safetensors"), folder.path().join("adapter_model.safetensors"))?;
    let mut config: Value = serde_json::from_slice(&fs::read(original.join("adapter_config.json"))?)?;
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(folder.path().join("adapter_config.json"), format!("\u{feff}{config}"))?;
    Ok(folder)
}

#[test]
fn pefts_adapters_give_pefts_outputs_and_gradients() -> Result<()> {
    for (device, dtype) in targets() {
        for case in CASES {
            let model = Model::adapted(case, dtype, &device)?;
            check_near(&model.run()?, &answers(case, "y")?[""], dtype)
                .with_context(|| format!("{case} in {dtype:?}"))?;
            let expected = answers(case, "gradient/")?;
            let gradients = autograd::backward(&model.loss()?)?;
            assert!(model.trained().keys().eq(expected.keys()), "{case}: {:?}", model.trained().keys());
            for (name, parameter) in model.trained() {
                let is_widened = name.contains("lora_") && dtype != DType::F64;
                assert_eq!(parameter.dtype(), if is_widened { DType::F32 } else { dtype });
                check_near(gradients.get(&parameter).unwrap(), &expected[&name], dtype)
                    .with_context(|| format!("{case}: {name} in {dtype:?}"))?;
            }
        }
    }
    Ok(())
}

#[test]
fn training_moves_only_what_is_saved() -> Result<()> {
    let folder = tempdir()?;
    for case in CASES {
        let mut model = Model::base(DType::BF16, CPU)?;
        lora::attach(&mut model, &options_of(case), &mut Generator::new(0))?;
        let before = model.loss()?;
        let mut optimiser = AdamW::new_lr(model.trainable_variables(), 0.02)?;
        (0..5).try_for_each(|_| -> Result<()> { Ok(optimiser.backward_step(&model.loss()?)?) })?;
        assert!(values(&model.loss()?) < values(&before));

        let path = folder.path().join("new").join(case);
        lora::save(&model, &path)?;
        assert_eq!(path.read_dir()?.count(), 2);
        let mut loaded = Model::base(DType::BF16, CPU)?;
        lora::load(&mut loaded, &path)?;
        assert_eq!((loaded.state(), values(&loaded.run()?)), (model.state(), values(&model.run()?)));
    }
    Ok(())
}

#[test]
fn an_option_that_would_change_the_results_is_named() -> Result<()> {
    let refused = [
        (json!({"layers_to_transform": -1}), "layers_to_transform"),
        (json!({"use_dora": true}), "missing: base_model.model.blocks.0.up.lora_magnitude_vector"),
        (json!({"bias": "all"}), "bias"),
        (json!({"lora_bias": true}), "lora_bias"),
        (json!({"rank_pattern": {"up": 4}}), "rank_pattern"),
        (json!({"alpha_pattern": {"up": 4}}), "alpha_pattern"),
        (json!({"init_lora_weights": "pissa"}), "init_lora_weights"),
        (json!({"peft_type": "IA3", "feedforward_modules": ["up"]}), "peft_type"),
        (json!({"from_the_future": 2}), "from_the_future"),
        (json!({"target_modules": ["gate"]}), "no such Linear"),
        (json!({"target_modules": ["up"]}), "unexpected: base_model.model.blocks.1.down.lora_A.weight"),
        (json!({"target_modules": ["up", "down"]}), "missing: base_model.model.blocks.0.down.lora_A.weight"),
        (json!({"r": 50000}), "r is 50000"),
        (json!({"lora_dropout": 2}), "lora_dropout"),
    ];
    let mut model = Model::base(DType::F32, CPU)?;
    let before = model.state();
    for (changes, cause) in refused {
        assert_refused(lora::load(&mut model, edited("names", changes)?.path()), &["adapter_", cause]);
        assert_eq!(model.state(), before);
    }
    let harmless = json!({
        "peft_version": "9.0", "inference_mode": false, "auto_mapping": {"base_model_class": "Model"}, "revision": "main",
        "init_lora_weights": false, "fan_in_fan_out": true, "modules_to_save": ["score"], "from_the_future": null,
        "target_modules": ["up", "blocks.1.down", "gate"], "ensure_weight_tying": true,
    });
    lora::load(&mut model, edited("names", harmless)?.path())?;
    check_near(&model.run()?, &answers("names", "y")?[""], DType::F32)?;
    assert_refused(lora::load(&mut model, format!("{FOLDER}/names")), &["has an adapter already"]);
    assert_refused(lora::save(&model.blocks[1], tempdir()?.path()), &["as a whole"]);
    Ok(())
}

#[test]
fn all_linear_is_saved_so_that_it_chooses_the_same_layers_again() -> Result<()> {
    let folder = tempdir()?;
    let linear = || LinearOptions::new(2, 2).build(DType::F32, CPU, &mut Generator::new(0));
    let base = Sequential::new().with(linear()?).with(Sequential::new().with(ReLU::default()).with(linear()?));
    let mut model = base.clone();
    lora::attach(&mut model, &LoraOptions::new("all-linear"), &mut Generator::new(0))?;
    lora::save(&model, folder.path())?;
    let mut loaded = base;
    lora::load(&mut loaded, folder.path())?;
    assert_eq!(snapshot(&loaded), snapshot(&model));
    Ok(())
}

#[test]
fn adapters_under_another_prefix_are_refused_with_the_reason() -> Result<()> {
    let folder = tempdir()?;
    let mut bare = Container::new();
    bare.register_module("q", LinearOptions::new(2, 2).build(DType::F32, CPU, &mut Generator::new(0))?)?;
    let mut wrapped = Container::new();
    wrapped.register_module("bert", bare.clone())?;
    lora::attach(&mut wrapped, &LoraOptions::new(["q"]), &mut Generator::new(0))?;
    lora::save(&wrapped, folder.path())?;
    assert_refused(lora::load(&mut bare, folder.path()), &["model.bert.q.lora_A", "model.q.lora_A", "prefix included"]);
    Ok(())
}

#[test]
fn embeddings_that_peft_saved_are_saved_again() -> Result<()> {
    let folder = tempdir()?;
    lora::save(&Model::adapted("tied-head", DType::F32, CPU)?, folder.path())?;
    let read = |folder: &Path| -> Result<Vec<_>> {
        Ok(checkpoint::read(folder, CPU)?.into_iter().map(|(name, tensor)| (name, values(&tensor))).collect())
    };
    let ours = read(folder.path())?;
    assert!(ours == read(&Path::new(FOLDER).join("tied-head"))? && ours.len() > 2);
    Ok(())
}

#[test]
#[ignore = "`.ci/check-hub` has PEFT read what it writes"]
fn peft_reads() -> Result<()> {
    let folder = PathBuf::from(std::env::var("HUB_CASES")?);
    for case in CASES.into_iter().chain(["layers"]) {
        let mut nested = Nested { model: Model::base(DType::F32, CPU)? };
        let root: &mut dyn Layer = if case == "layers" { &mut nested } else { &mut nested.model };
        let mut generator = Generator::new(2);
        lora::attach(root, &options_of(case), &mut generator)?;
        for variable in root.trainable_variables() {
            Init::Normal(NormalOptions::default().std(0.5)).fill(&variable, &mut generator)?;
        }
        lora::save(root, folder.join(format!("ours-{case}")))?;
        let path = folder.join(format!("ours-{case}.safetensors"));
        checkpoint::save(&[("y".into(), nested.model.run()?)], path, &SaveOptions::default())?;
    }
    Ok(())
}

#[test]
fn ensure_weight_tying_keeps_a_head_tied_to_the_embedding_that_is_trained() -> Result<()> {
    let base = || -> Result<Container> {
        let Model { embed, blocks, head, .. } = Model::base(DType::F32, CPU)?;
        let mut model = Container::new();
        model.register_module("embed_tokens", embed)?;
        model.register_module("blocks", blocks)?;
        model.register_module("lm_head", head)?;
        Ok(model)
    };
    for is_tied in [false, true] {
        let (mut model, mut loaded, folder) = (base()?, base()?, tempdir()?);
        let options =
            LoraOptions::new(["up"]).modules_to_save(vec!["embed_tokens".into()]).ensure_weight_tying(is_tied);
        lora::attach(&mut model, &options, &mut Generator::new(0))?;
        Init::Ones.fill(&model.trainable_variables()[0], &mut Generator::new(0))?;
        lora::save(&model, &folder)?;
        lora::load(&mut loaded, &folder)?;
        let head = loaded.module("lm_head").unwrap().parameters().remove(0);
        assert_eq!((values(&head) == [1.0; 20], head.is_variable()), (is_tied, is_tied));
        assert_eq!(fs::read_to_string(folder.path().join("adapter_config.json"))?.contains("tying"), is_tied);
    }
    Ok(())
}
