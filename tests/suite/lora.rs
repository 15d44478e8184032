//! LoRA, against what `tests/pytorch/peft_cases.py` had PEFT write.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use candle_core::{DType, Device, Module, ModuleT, Tensor};
use candle_layers::lora::{LoraOptions, TargetModules};
use candle_layers::optim::{AdamW, Optimizer};
use candle_layers::*;
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::common::*;
use crate::{CPU, network, snapshot};

const FOLDER: &str = "tests/data/peft";
const CASES: [&str; 8] =
    ["names", "regex", "all-linear", "embeddings", "tied-head", "dora", "adapted-embedding", "dora-embedding"];

#[derive(Clone)]
struct Block {
    up: Linear,
    down: Linear,
}

impl_layer!(Block { up, down });

#[derive(Clone)]
struct Model {
    embed: Embedding,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Linear,
}

impl_layer!(Model { embed, blocks, norm, head });

impl Model {
    fn base(dtype: DType, device: &Device) -> Result<Self> {
        let generator = &mut Generator::new(0);
        let embed = EmbeddingOptions::new(5, 4).build(dtype, device, generator)?;
        let mut block = || -> Result<Block> {
            let up = LinearOptions::new(4, 6).build(dtype, device, generator)?;
            Ok(Block { up, down: LinearOptions::new(6, 4).bias(false).build(dtype, device, generator)? })
        };
        let blocks = vec![block()?, block()?];
        let head = Linear::new(embed.weight().clone(), None);
        let mut model = Self { embed, blocks, norm: LayerNormOptions::new(vec![4]).build(dtype, device)?, head };
        model.load(format!("{FOLDER}/base.safetensors"))?;
        model.eval();
        Ok(model)
    }

    fn adapted(case: &str, dtype: DType, device: &Device) -> Result<Self> {
        let mut model = Self::base(dtype, device)?;
        lora::load(&mut model, format!("{FOLDER}/{case}"))?;
        Ok(model)
    }

    fn run(&self) -> Result<Tensor> {
        let mut x = self.embed.forward(&Tensor::new(&[[0u32, 3, 1], [4, 4, 2]], self.embed.weight().device())?)?;
        for block in &self.blocks {
            x = functional::add(&x, &block.down.forward(&Tanh::default().forward(&block.up.forward(&x)?)?)?)?;
        }
        Ok(self.head.forward(&self.norm.forward(&x)?)?)
    }

    fn loss(&self) -> Result<Tensor> {
        let y = self.run()?.flatten_all()?;
        let weights = vector(&Vec::from_iter((1..=30).map(f64::from)), y.device(), y.dtype());
        Ok((y * weights)?.sum_all()?)
    }

    fn trained(&self) -> BTreeMap<String, Tensor> {
        self.named_parameters().into_iter().filter(|(_, tensor)| tensor.is_variable()).collect()
    }

    fn state(&self) -> (crate::Snapshot, String) {
        (snapshot(self), self.summary())
    }
}

/// PEFT finds no layer's index in a list that is the model's own child.
#[derive(Clone)]
struct Nested {
    model: Model,
}

impl_layer!(Nested { model });

fn answers(case: &str, kind: &str) -> Result<BTreeMap<String, Tensor>> {
    let all = checkpoint::read(format!("{FOLDER}/{case}.safetensors"), CPU)?;
    Ok(all.into_iter().filter_map(|(name, tensor)| Some((name.strip_prefix(kind)?.to_owned(), tensor))).collect())
}

/// Within some steps of `dtype`, at the size of the largest value.
fn check_near(actual: &Tensor, expected: &Tensor, dtype: DType) -> Result<()> {
    let steps = if epsilon(dtype) > 1e-6 { 16.0 } else { 64.0 };
    check_close(&values(actual), &values(expected), 0.0, steps * epsilon(dtype) * largest(&values(expected)))
}

fn options_of(case: &str) -> LoraOptions {
    match case {
        "names" => LoraOptions::new(["up", "blocks.1.down"]).r(2).lora_alpha(5.0).lora_dropout(0.25),
        "regex" => LoraOptions::new(r"(?!.*\.0\.).*\.(up|down)").r(3).use_rslora(true),
        "embeddings" => LoraOptions::new(["up"]).modules_to_save(vec!["embed".into(), "head".into()]),
        "tied-head" => LoraOptions::new(["head"]),
        "dora" => LoraOptions::new(["up", "down"]).r(2).use_dora(true),
        "adapted-embedding" => LoraOptions::new(["embed", "up"]).r(2),
        "dora-embedding" => LoraOptions::new(["embed"]).r(3).use_dora(true),
        "layers" => LoraOptions::new(["up"]).layers_to_transform([1]).layers_pattern(vec!["blocks".into()]),
        _ => LoraOptions::new(TargetModules::AllLinear).r(1).modules_to_save(vec!["norm".into(), "head".into()]),
    }
}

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
fn a_seed_gives_pefts_new_adapters_which_change_no_output() -> Result<()> {
    for case in CASES {
        let mut model = Model::base(DType::F32, CPU)?;
        let before = values(&model.run()?);
        lora::attach(&mut model, &options_of(case), &mut Generator::new(1))?;
        assert_eq!(values(&model.run()?), before, "{case}");
        let expected = answers(case, "initial/")?;
        assert!(model.trained().keys().eq(expected.keys()));
        model.trained().iter().try_for_each(|(name, actual)| check_near(actual, &expected[name], DType::F32))?;
    }
    Ok(())
}

#[test]
fn only_the_layers_to_transform_are_adapted() -> Result<()> {
    let nested = || anyhow::Ok(Nested { model: Model::base(DType::F32, CPU)? });
    let [mut loaded, mut new] = [nested()?, nested()?];
    lora::load(&mut loaded, format!("{FOLDER}/layers"))?;
    check_near(&loaded.model.run()?, &answers("layers", "y")?[""], DType::F32)?;
    lora::attach(&mut new, &options_of("layers"), &mut Generator::new(1))?;
    assert!(new.model.trained().keys().eq(answers("layers", "initial/")?.keys()));
    Ok(())
}

#[test]
fn dora_and_an_embeddings_adapter_merge_and_unmerge() -> Result<()> {
    for case in ["dora", "adapted-embedding", "dora-embedding"] {
        let mut model = Model::base(DType::F64, CPU)?;
        model.head = model.head.deep_clone()?;
        lora::load(&mut model, format!("{FOLDER}/{case}"))?;
        for change in [lora::merge, lora::unmerge] {
            change(&mut model)?;
            check_near(&model.run()?, &answers(case, "y")?[""], DType::F32).context(case)?;
        }
        lora::remove(&mut model)?;
        check_near(&model.run()?, &Model::base(DType::F64, CPU)?.run()?, DType::F32).context(case)?;
    }
    Ok(())
}

/// Against candle's own ops, whose gradients for these are right.
#[test]
fn a_base_that_is_unfrozen_learns_beside_its_adapter() -> Result<()> {
    let mut layers = vec![LinearOptions::new(4, 3).build(DType::F64, CPU, &mut Generator::new(0))?];
    lora::attach(&mut layers, &LoraOptions::new(["0"]).r(2), &mut Generator::new(0))?;
    layers.unfreeze("")?;
    let [weight, bias, down, up] = &layers.parameters()[..] else { panic!("{}", layers.summary()) };
    Init::Ones.fill(up, &mut Generator::new(0))?;
    let x = candle_core::Var::from_tensor(&random((5, 4), 0).to_dtype(DType::F64)?)?;
    let expected = x.matmul(&(weight + (up.matmul(down)? * 4.0)?)?.t()?)?.broadcast_add(bias)?.sqr()?.backward()?;
    let actual = layers[0].forward(&x)?.sqr()?.backward()?;
    [weight, bias, down, up, &x]
        .iter()
        .try_for_each(|tensor| check_near(actual.get(tensor).unwrap(), expected.get(tensor).unwrap(), DType::F64))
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
fn merging_keeps_the_outputs_and_can_be_undone() -> Result<()> {
    let folder = tempdir()?;
    for (device, dtype) in targets() {
        let mut model = Model::adapted("names", dtype, &device)?;
        let untouched = model.clone();
        let variables = Vec::from_iter(model.trained().values().map(Tensor::id));
        let expected = &answers("names", "y")?[""];
        for _ in 0..2 {
            lora::merge(&mut model)?;
            check_near(&model.run()?, expected, dtype)?;
        }
        check_near(&untouched.run()?, expected, dtype)?;
        model.save(folder.path().join("merged"))?;
        let mut plain = Model::base(dtype, &device)?;
        plain.load(folder.path().join("merged"))?;
        assert_eq!(values(&plain.run()?), values(&model.run()?));
        lora::save(&model, folder.path())?;

        let mut copy = model.deep_clone()?;
        lora::unmerge(&mut copy)?;
        assert!(copy.trained().values().all(|tensor| !variables.contains(&tensor.id())));
        let _alive = model.inference_copy()?;
        lora::unmerge(&mut model)?;
        check_near(&model.run()?, expected, dtype)?;
        assert_eq!(Vec::from_iter(model.trained().values().map(Tensor::id)), variables);
        lora::remove(&mut model)?;
        check_near(&model.run()?, &Model::base(dtype, &device)?.run()?, dtype)?;
    }
    Ok(())
}

#[test]
fn a_merge_that_would_do_harm_changes_nothing() -> Result<()> {
    let mut model = Model::base(DType::F16, CPU)?;
    assert_refused(lora::merge(&mut model), &["no adapter"]);
    lora::attach(&mut model, &LoraOptions::new(["up", "head"]), &mut Generator::new(0))?;
    let before = model.state();
    assert_refused(lora::merge(&mut model), &["head.weight", "tied", "embed.weight"]);
    assert_eq!(model.state(), before);

    let mut model = Model::adapted("names", DType::F16, CPU)?;
    Init::Constant(ConstantOptions::new(1e7))
        .fill(&model.trained()["blocks.1.down.lora_B.weight"], &mut Generator::new(0))?;
    let before = model.state();
    assert_refused(lora::merge(&mut model), &["blocks.1.down.weight", "f16"]);
    assert_eq!(model.state(), before);
    Ok(())
}

#[test]
fn an_adapters_dropout_follows_the_mode_and_the_flag() -> Result<()> {
    let mut model = Sequential::new().with(LinearOptions::new(50, 2).build(DType::F32, CPU, &mut Generator::new(0))?);
    lora::attach(&mut model, &LoraOptions::new(["0"]).lora_dropout(0.5), &mut Generator::new(0))?;
    Init::Ones.fill(&model.parameters()[3], &mut Generator::new(0))?;
    let x = random((2, 50), 0);
    let steady = values(&model.forward_t(&x, false)?);
    assert!(values(&model.forward(&x)?) != steady && ModelConfig::describing(&model).is_none());
    model.eval();
    assert!(values(&model.forward(&x)?) == steady && values(&model.forward_t(&x, true)?) != steady);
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
fn a_target_that_cannot_be_adapted_is_an_error() -> Result<()> {
    let refused = [
        (LoraOptions::new(["p"]), "\"p\" matches no layer"),
        (LoraOptions::new("up"), "whole path"),
        (LoraOptions::new("(up"), "not a usable regular expression"),
        (LoraOptions::new(["norm"]), "norm is of type LayerNorm"),
        (LoraOptions::new(["up"]).task_type("causal_lm"), "CAUSAL_LM"),
        (LoraOptions::new(["up"]).r(0), "r: must be"),
        (LoraOptions::new(Vec::<String>::new()), "at least one name"),
        (LoraOptions::new(["up"]).modules_to_save(vec!["score".into()]), "\"score\" matches no layer"),
    ];
    let mut model = Model::base(DType::F32, CPU)?;
    let before = model.state();
    for (options, cause) in refused {
        assert_refused(lora::attach(&mut model, &options, &mut Generator::new(0)), &[cause]);
        assert_eq!(model.state(), before);
    }
    let mut stock = vec![candle_nn::Linear::new(random((2, 2), 0), None)];
    assert_refused(lora::attach(&mut stock, &LoraOptions::new(["0"]), &mut Generator::new(0)), &[".into()"]);
    let mut chain = network(0, DType::F32, CPU);
    lora::attach(&mut chain, &LoraOptions::new("all-linear"), &mut Generator::new(0))?;
    assert!(chain.named_parameters().iter().all(|(name, tensor)| tensor.is_variable() == name.contains("lora_")));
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
fn a_classifying_task_trains_its_head_whole() -> Result<()> {
    let mut model = Container::new();
    for name in ["body", "pre_classifier", "classifier"] {
        model.register_module(
            name,
            LinearOptions::new(2, 2).bias(false).build(DType::F32, CPU, &mut Generator::new(0))?,
        )?;
    }
    lora::attach(&mut model, &LoraOptions::new("all-linear").task_type("SEQ_CLS"), &mut Generator::new(0))?;
    let trained = model.named_parameters().into_iter().filter(|(_, tensor)| tensor.is_variable()).map(|(name, _)| name);
    assert_eq!(
        Vec::from_iter(trained),
        ["body.lora_A.weight", "body.lora_B.weight", "pre_classifier.weight", "classifier.weight"]
    );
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
fn a_fused_loss_refuses_a_weight_whose_adapter_it_would_leave_out() -> Result<()> {
    let (x, targets) = (random((1, 4), 0), Tensor::new(&[0u32], CPU)?);
    let fused = |model: &Model| {
        let weight = model.head.weight();
        loss::linear_cross_entropy(&x.to_dtype(weight.dtype())?, weight, &targets)
    };
    let mut model = Model::base(DType::F32, CPU)?;
    model.freeze("")?;
    let reference = model.clone();
    lora::attach(&mut model, &LoraOptions::new(["head"]), &mut Generator::new(0))?;
    fused(&reference)?;
    assert_refused(fused(&model), &["LoRA adapter"]);
    assert_refused(fused(&model.deep_clone()?), &["LoRA adapter"]);
    model.to_dtype(DType::F64)?;
    model.unfreeze("")?;
    assert_refused(fused(&model), &["LoRA adapter"]);

    lora::remove(&mut model.clone())?;
    assert_refused(fused(&model), &["LoRA adapter"]);

    let _optimiser = AdamW::new_lr(model.trainable_variables(), 0.1)?;
    model.freeze("")?;
    lora::remove(&mut model)?;
    fused(&model)?;
    model.unfreeze("")?;
    fused(&model)?;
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
