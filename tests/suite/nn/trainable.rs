//! A model that is built through a `VarBuilder`, in the tree.

use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Module, ModuleT, Tensor};
use candle_layers::lora::{self, LoraOptions, TargetModules};
use candle_layers::nn::{self, VarBuilder};
use candle_layers::optim::{AdamW, AdamWOptions, Optimizer, OptimizerConfig, Run, Schedule};
use candle_layers::{Generator, Layer, LoadOptions, LoadReport, Trainable, autograd, checkpoint, functional as f};

use crate::common::{check_close, message, random, values};
use crate::{CPU, snapshot};

/// Written as candle's users write one, with private fields and a head that is tied unless the checkpoint has its own.
struct Model {
    embedding: nn::Embedding,
    layers: Vec<nn::Linear>,
    norm: nn::BatchNorm,
    /// Computed from a weight, once.
    gain: Tensor,
    dropout: nn::Dropout,
    head: nn::Linear,
}

impl Model {
    fn new(vb: VarBuilder) -> candle_core::Result<Self> {
        let embedding = nn::embedding(6, 4, vb.pp("embed"))?;
        let layers = (0..2).map(|index| nn::linear(4, 4, vb.pp("layers").pp(index).pp("proj")));
        let layers = layers.collect::<candle_core::Result<_>>()?;
        let head = match vb.contains_tensor("lm_head.weight") {
            true => nn::linear_no_bias(4, 6, vb.pp("lm_head"))?,
            false => nn::Linear::new(embedding.embeddings().clone(), None),
        };
        let norm = nn::batch_norm(4, 1e-5, vb.pp("norm"))?;
        Ok(Self { embedding, layers, norm, gain: vb.get(4, "log_gain")?.exp()?, dropout: nn::Dropout::new(0.25), head })
    }

    fn logits(&self, train: bool) -> candle_core::Result<Tensor> {
        let mut hidden = self.embedding.forward(&Tensor::new(&[0u32, 3, 5, 1, 2], CPU)?)?;
        for layer in &self.layers {
            hidden = layer.forward(&hidden)?.tanh()?;
        }
        let hidden = self.norm.forward_t(&hidden, train)?.broadcast_mul(&self.gain)?;
        self.head.forward(&self.dropout.forward(&hidden, train)?)
    }
}

fn new(seed: u64) -> Trainable<Model> {
    Trainable::new(DType::F32, CPU, &mut Generator::new(seed), Model::new).unwrap()
}

fn open(path: &Path, options: LoadOptions) -> candle_core::Result<(Trainable<Model>, LoadReport)> {
    Trainable::open(path, &options, DType::F32, CPU, &mut Generator::new(9), Model::new)
}

fn predictions(model: &Trainable<Model>) -> Vec<f64> {
    values(&model.instance().unwrap().logits(false).unwrap())
}

fn loss(model: &Trainable<Model>) -> candle_core::Result<Tensor> {
    nn::loss::cross_entropy(&model.instance()?.logits(true)?, &Tensor::new(&[1u32, 4, 0, 2, 3], CPU)?)
}

/// The names of the parameters that some steps change.
fn train(model: &Trainable<Model>) -> Result<Vec<String>> {
    let before = snapshot(model);
    let mut optimiser = AdamW::new_lr(model.trainable_variables(), 0.05)?;
    for _ in 0..3 {
        optimiser.backward_step(&loss(model)?)?;
    }
    Ok(snapshot(model).into_iter().filter(|parameter| !before.contains(parameter)).map(|(name, _)| name).collect())
}

#[test]
fn the_tree_has_the_paths_of_the_builder_and_the_seed_decides_the_weights() {
    let model = new(0);
    let names = |tensors: Vec<(String, Tensor)>| Vec::from_iter(tensors.into_iter().map(|(name, _)| name)).join(" ");
    assert_eq!(
        names(model.named_parameters()),
        "log_gain embed.weight layers.0.proj.weight layers.0.proj.bias layers.1.proj.weight layers.1.proj.bias \
         norm.weight norm.bias"
    );
    assert_eq!(names(model.named_buffers()), "norm.running_mean norm.running_var");
    assert!(model.to_string().starts_with("Model(") && model.to_string().contains("Linear(in_features=4"), "{model}");
    assert_eq!(snapshot(&model), snapshot(&new(0)));
    assert_ne!(snapshot(&model), snapshot(&new(1)));
}

#[test]
fn what_the_constructor_computes_from_a_weight_follows_it() -> Result<()> {
    let model = new(0);
    assert_eq!(train(&model)?.len(), 8);
    let expected = Vec::from_iter(values(&model.parameters()[0]).into_iter().map(f64::exp));
    check_close(&values(&model.instance()?.gain), &expected, 1e-6, 0.0)?;

    let stale = model.instance()?;
    let mut optimiser = AdamW::new_lr(model.trainable_variables(), 0.05)?;
    optimiser.backward_step(&stale.logits(true)?)?;
    assert!(message(optimiser.backward_step(&stale.logits(true)?)).contains("which has changed since"));
    Ok(())
}

#[test]
fn freezing_casting_and_copying_reach_the_model() -> Result<()> {
    let mut model = new(0);
    for path in ["embed", "layers.0", "log_gain", "norm.bias"] {
        model.freeze(path)?;
    }
    assert_eq!(train(&model)?, ["layers.1.proj.weight", "layers.1.proj.bias", "norm.weight"]);
    assert_eq!(autograd::backward(&loss(&model)?)?.get_ids().count(), 3);

    let statistics = || Vec::from_iter(model.buffers().iter().map(values));
    let before = statistics();
    assert!(!model.inference_copy()?.instance()?.logits(true)?.track_op());
    train(&model.deep_clone()?)?;
    assert_eq!(statistics(), before);

    let in_f32 = predictions(&model);
    model.unfreeze("")?;
    model.to_dtype(DType::F64)?;
    assert_eq!(model.instance()?.logits(false)?.dtype(), DType::F64);
    check_close(&predictions(&model), &in_f32, 1e-4, 1e-5)?;
    assert_eq!(train(&model)?.len(), 8);
    Ok(())
}

#[test]
fn opening_is_strict_and_the_constructor_sees_the_checkpoint() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    let saved = new(0);
    train(&saved)?;
    saved.save(&path)?;
    let (opened, report) = open(&path, LoadOptions::default())?;
    assert_eq!((predictions(&opened), report.loaded.len()), (predictions(&saved), 10));

    let mut tensors = Vec::from_iter(saved.named_parameters().into_iter().chain(saved.named_buffers()));
    tensors.push(("lm_head.weight".into(), Tensor::zeros((6, 4), DType::F32, CPU)?));
    let save = |tensors: &[(String, Tensor)]| candle_core::safetensors::save(&tensors.iter().cloned().collect(), &path);
    save(&tensors)?;
    assert_eq!(predictions(&open(&path, LoadOptions::default())?.0), [0.0; 30]);

    tensors.retain(|(name, _)| !name.starts_with("layers.1."));
    tensors.push(("stray".into(), random(2, 0)));
    save(&tensors)?;
    let refusal = message(open(&path, LoadOptions::default()));
    assert!(
        ["layers.1.proj.weight", "layers.1.proj.bias", "stray"].iter().all(|name| refusal.contains(name)),
        "{refusal}"
    );
    let (partly_new, report) = open(&path, LoadOptions::default().allow_missing("layers.1").ignore("stray"))?;
    assert_eq!(report.loaded.len(), 9);
    let drawn = values(partly_new.instance()?.layers[1].weight());
    assert!(drawn.iter().all(|value| value.is_normal()), "{drawn:?}");

    let adapted = |options: LoraOptions| {
        let mut model = partly_new.clone();
        lora::attach(&mut model, &options, &mut Generator::new(0))?;
        model.instance().map(drop)
    };
    let options = LoraOptions::new(["0.proj"]);
    assert!(message(adapted(options.clone())).contains("layers.1.proj.weight is in neither the checkpoint nor"));
    adapted(options.modules_to_save(vec!["layers.1".into()]))?;
    Ok(())
}

#[test]
fn a_layer_that_the_checkpoint_lacks_stays_optional_beside_a_new_head() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    random((2, 3), 0).save_safetensors("module.body.weight", &path)?;
    let constructor = |vb: VarBuilder| {
        let optional = vb.get(2, "body.optional").ok();
        let body = vb.get((3, 2), "body.weight").or_else(|_| vb.get_unchecked("body.weight"))?;
        Ok((body, optional, nn::linear(2, 5, vb.pp("head"))?))
    };
    let options = LoadOptions::default().strip_prefix("module.").strict(false);
    let (model, _) = Trainable::open(&path, &options, DType::F32, CPU, &mut Generator::new(0), constructor)?;
    let (body, optional, _) = model.instance()?.into_inner();
    assert!(values(&body) == values(&random((2, 3), 0)) && optional.is_none());
    Ok(())
}

#[test]
fn adapters_change_the_model_as_their_formula_says() -> Result<()> {
    let mut generator = Generator::new(0);
    let mut model = Trainable::new(DType::F32, CPU, &mut generator, |vb| {
        let layer = nn::linear(3, 2, vb.pp("a.b"))?;
        let as_a_row = layer.bias().map(|bias| bias.unsqueeze(0)).transpose()?;
        Ok([nn::Linear::new(layer.weight().clone(), as_a_row), layer])
    })?;
    lora::attach(&mut model, &LoraOptions::new(["b"]).r(2).lora_alpha(6.0), &mut generator)?;
    let [weight, bias, down, up] = <[Tensor; 4]>::try_from(model.parameters()).unwrap();
    candle_layers::Init::Ones.fill(&up, &mut generator)?;
    let x = random((5, 3), 0);
    let expected = f::linear(&x, &(weight + (up.matmul(&down)? * 3.0)?)?, Some(&bias))?;
    model
        .instance()?
        .iter()
        .try_for_each(|layer| check_close(&values(&layer.forward(&x)?), &values(&expected), 1e-5, 1e-6))
}

#[test]
fn adapters_train_alone_and_are_saved_under_the_names_of_peft() -> Result<()> {
    let mut model = new(0);
    let mut generator = Generator::new(1);
    let refusal = message(lora::attach(&mut model, &LoraOptions::new(["embed"]), &mut generator));
    assert!(refusal.contains("embed is of type Module"), "{refusal}");
    let options = LoraOptions::new(TargetModules::AllLinear).lora_dropout(0.5);
    lora::attach(&mut model, &options.modules_to_save(vec!["norm".into()]), &mut generator)?;
    assert_eq!(train(&model)?.len(), 6);
    assert_ne!(predictions(&model), predictions(&model));
    model.eval();

    let folder = tempfile::tempdir()?;
    lora::save(&model, &folder)?;
    let saved = checkpoint::read(folder.path().join("adapter_model.safetensors"), CPU)?;
    assert!(saved.contains_key("base_model.model.layers.1.proj.lora_B.weight") && saved.len() == 8);
    let mut other = new(0);
    lora::load(&mut other, &folder)?;
    other.eval();
    assert_eq!(predictions(&other), predictions(&model));
    lora::merge(&mut other)?;
    check_close(&predictions(&other), &predictions(&model), 1e-4, 1e-5)
}

#[test]
fn what_would_silently_be_another_model_is_refused() -> Result<()> {
    let mut generator = Generator::new(0);
    let mut tied = new(0);
    lora::attach(&mut tied, &LoraOptions::new(["proj"]).modules_to_save(vec!["embed".into()]), &mut generator)?;
    assert!(message(tied.instance()).contains("embed.weight can't be among the modules_to_save"));

    let in_f32 = |vb: VarBuilder| nn::linear(2, 2, vb.pp("kept").to_dtype(DType::F32));
    let mut cast = Trainable::new(DType::F32, CPU, &mut generator, in_f32)?;
    cast.to_dtype(DType::F64)?;
    lora::attach(&mut cast, &LoraOptions::new(["kept"]), &mut generator)?;
    assert!(message(cast.instance()).contains("the adapter of kept would have no effect"));

    let mut cast =
        Trainable::new(DType::F32, CPU, &mut generator, |vb| nn::batch_norm(2, 0.1, vb.to_dtype(DType::F32)))?;
    cast.to_dtype(DType::F64)?;
    assert!(message(cast.instance()).contains("it would update a copy"));

    let folder = tempfile::tempdir()?;
    random(2, 0).save_safetensors("weight", folder.path().join("model.safetensors"))?;
    let constructor = |vb: VarBuilder| vb.get(2, "weight")? * vb.get(2, "rotary_emb.inv_freq")?;
    let opened = Trainable::open(&folder, &LoadOptions::transformers(), DType::F32, CPU, &mut generator, constructor);
    assert!(message(opened).contains("rotary_emb.inv_freq, which the checkpoint lacks"));
    Ok(())
}

#[test]
fn a_reset_draws_as_the_constructor_asked() -> Result<()> {
    let constructor = |vb: VarBuilder| {
        let weight = vb.get_with_hints((1, 2), "head.weight", nn::Init::Const(3.0))?;
        Ok((nn::Linear::new(weight, None), vb.get_with_hints(1, "gain", nn::Init::Const(5.0))?))
    };
    let mut generator = Generator::new(0);
    let mut model = Trainable::new(DType::F32, CPU, &mut generator, constructor)?;
    model.parameters().iter().try_for_each(|parameter| candle_layers::Init::Zeros.fill(parameter, &mut generator))?;
    model.reset(&mut generator)?;
    assert_eq!(Vec::from_iter(model.parameters().iter().flat_map(values)), [5.0, 3.0, 3.0]);
    Ok(())
}

#[test]
fn a_run_resumes_bit_for_bit_with_its_dropout() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let model = new(0);
    let optimiser = OptimizerConfig::new(AdamWOptions::default().lr(0.05)).build(&model)?;
    let mut run = Run::new(optimiser, Schedule::default(), Generator::new(0));
    run.optimiser.backward_step(&loss(&model)?)?;
    run.save(&model, &folder)?;

    let mut other = new(1);
    let mut resumed = Run::resume(&mut other, &folder)?;
    for _ in 0..3 {
        run.optimiser.backward_step(&loss(&model)?)?;
        resumed.optimiser.backward_step(&loss(&other)?)?;
    }
    assert_eq!((snapshot(&other), predictions(&other)), (snapshot(&model), predictions(&model)));
    Ok(())
}

#[test]
fn the_layers_also_stand_in_a_struct_of_ones_own() -> Result<()> {
    #[derive(Clone)]
    struct Block {
        proj: nn::Linear,
        norm: nn::RmsNorm,
    }
    candle_layers::impl_layer!(Block { proj, norm });

    let builder = VarBuilder::zeros(DType::F32, CPU);
    let mut block = Block { proj: nn::linear(2, 2, builder.clone())?, norm: nn::rms_norm(2, 0.1, builder)? };
    lora::attach(&mut block, &LoraOptions::new(["proj"]), &mut Generator::new(0))?;
    assert_eq!(block.parameters().len(), 5);
    assert!(block.proj.forward(&random((1, 2), 0))?.track_op());
    Ok(())
}
