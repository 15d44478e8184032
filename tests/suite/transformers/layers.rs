//! The transformer layers in the tree and in configs.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::{DType, ModuleT, Tensor};
use candle_layers::*;
use candle_nn::{VarBuilder, VarMap};
use serde_json::{Value, from_value, json};

use crate::common::*;
use crate::{CPU, snapshot};

fn seeded<T: serde::de::DeserializeOwned>(name: &str) -> T {
    let configs: Value = serde_json::from_str(include_str!("../../data/seeded-transformers.json")).unwrap();
    from_value(configs[name].clone()).unwrap()
}

fn build(layers: Value) -> Result<Sequential> {
    Ok(from_value::<ModelConfig>(json!({"layers": layers}))?.build(DType::F32, CPU, &mut Generator::new(0))?)
}

fn unmasked() -> AttentionMasks<'static> {
    AttentionMasks::default()
}

#[test]
fn a_seed_gives_the_weights_of_pytorch_under_its_names_when_built_and_when_reset() -> Result<()> {
    let generator = &mut Generator::new(6);
    let mut layers = vec![
        seeded::<ModelConfig>("model").build(DType::F32, CPU, generator)?.boxed(),
        seeded::<MultiheadAttentionOptions>("attention").build(DType::F32, CPU, generator)?.boxed(),
        seeded::<TransformerDecoderLayerOptions>("decoder").build(DType::F32, CPU, generator)?.boxed(),
    ];
    let built = snapshot(&layers);
    assert_eq!(built.len(), 1 + 12 + 8 + 18);
    for (name, actual) in &built {
        check_close(actual, &values(&answer(&format!("seeded transformers/{name}"))), 1e-5, 1e-6)?;
    }
    layers.reset(&mut Generator::new(7))?;
    assert_ne!(snapshot(&layers), built);
    layers.reset(&mut Generator::new(6))?;
    assert_eq!(snapshot(&layers), built);
    Ok(())
}

#[test]
fn a_var_builder_gives_or_makes_the_same_names() -> Result<()> {
    let options = seeded::<TransformerDecoderLayerOptions>("decoder").activation(PReLU::default());
    let built = options.build(DType::F32, CPU, &mut Generator::new(0))?;
    let stored = VarBuilder::from_tensors(HashMap::from_iter(built.named_parameters()), DType::F32, CPU);
    assert_eq!(snapshot(&options.build_from(stored)?), snapshot(&built));

    let map = VarMap::new();
    let made = options.bias(false).build_from(VarBuilder::from_varmap(&map, DType::F32, CPU))?;
    assert_eq!((map.all_vars().len(), made.trainable_variables().len()), (10, 10));
    assert!(snapshot(&made).iter().all(|(_, values)| largest(values) > 0.0));
    Ok(())
}

#[test]
fn dropout_follows_the_mode_and_resumes_from_a_checkpoint() -> Result<()> {
    let mut model = seeded::<ModelConfig>("model").build(DType::F32, CPU, &mut Generator::new(0))?;
    let ids = Tensor::new(&[[1u32, 2], [3, 10], [5, 6]], CPU)?;
    let run = |model: &Sequential| model.forward(&ids).map(|y| values(&y));
    let first = run(&model)?;
    let file = tempfile::NamedTempFile::new()?;
    model.save(file.path())?;
    let second = run(&model)?;
    assert_ne!(first, second);
    assert_eq!(run(&Sequential::open(file.path(), CPU)?)?, second);

    let evaluated = values(&model.forward_t(&ids, false)?);
    model.eval();
    assert_eq!(run(&model)?, evaluated);
    assert_ne!(values(&model.forward_t(&ids, true)?), evaluated);
    Ok(())
}

#[test]
fn the_weights_that_are_returned_are_those_that_were_used() -> Result<()> {
    let options = MultiheadAttentionOptions::new(3, 1).dropout(0.5).bias(false);
    let identity = Tensor::eye(3, DType::F32, CPU)?;
    let tensors = HashMap::from([("in_proj_weight", identity.repeat((3, 1))?), ("out_proj.weight", identity)]);
    let file = tempfile::NamedTempFile::new()?;
    candle_core::safetensors::save(&tensors, file.path())?;
    let mut layer = options.build(DType::F32, CPU, &mut Generator::new(0))?;
    layer.load(file.path())?;
    let x = random((300, 3), 0);
    let (y, weights) = layer.forward_with_weights(&x, &x, &x, unmasked(), true)?;
    assert!(values(&weights).contains(&0.0));
    check_close(&values(&y), &values(&weights.matmul(&x)?), 0.0, 1e-5)
}

#[test]
fn a_refused_call_draws_nothing() -> Result<()> {
    let build = || seeded::<TransformerDecoderLayerOptions>("decoder").build(DType::F32, CPU, &mut Generator::new(0));
    let generator = &mut Generator::new(0);
    let options = seeded::<TransformerDecoderLayerOptions>("decoder");
    assert_refused(options.build(DType::U8, CPU, generator), &["u8"]);
    assert_refused(options.clone().dim_feedforward(1 << 40).build(DType::F32, CPU, generator), &["1099511627776"]);
    let layer = options.build(DType::F32, CPU, generator)?;
    let x = random((3, 2, 4), 0);
    let run = |layer: &TransformerDecoderLayer, memory: &[usize], masks| {
        layer.forward(&x, &random(memory, 1), unmasked(), masks)
    };
    assert_refused(run(&layer, &[5, 2, 6], unmasked()), &["kdim is 4", "[5, 2, 6]"]);
    assert_refused(run(&layer, &[2, 5, 4], unmasked()), &["share a batch", "batch_first is false"]);
    let mask = random((5, 2), 2);
    assert_refused(run(&layer, &[5, 2, 4], unmasked().key_padding_mask(&mask)), &["key_padding_mask", "[2, 5]"]);
    assert_refused(run(&layer, &[5, 2, 4], unmasked().attn_mask(&mask)), &["attn_mask", "[3, 5] or [4, 3, 5]"]);
    assert_eq!(values(&run(&layer, &[5, 2, 4], unmasked())?), values(&run(&build()?, &[5, 2, 4], unmasked())?));
    Ok(())
}

#[test]
fn configs_round_trip_and_name_their_faults() -> Result<()> {
    let encoder = |extra: Value| {
        let mut layer = json!({"type": "transformer_encoder_layer", "d_model": 8, "nhead": 2});
        layer.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        layer
    };
    let table = |size| json!({"type": "embedding", "num_embeddings": 5, "embedding_dim": size});
    let model =
        build(json!([table(8), {"type": "RotaryEmbedding", "dim": 4}, encoder(json!({"activation": "prelu"}))]))?;
    let config = ModelConfig::describing(&model).unwrap();
    assert_eq!(serde_json::from_str::<ModelConfig>(&serde_json::to_string(&config)?)?, config);
    // Opening counts the config's parameters against the file's.
    let file = tempfile::NamedTempFile::new()?;
    model.save(file.path())?;
    assert_eq!(snapshot(&Sequential::open(file.path(), CPU)?), snapshot(&model));

    assert_refused(build(json!([table(6), encoder(json!({}))])), &["layers[1]", "d_model is 8, not 6"]);
    assert_refused(build(json!([encoder(json!({"nhead": 3}))])), &["d_model", "nhead (3)"]);
    assert_refused(build(json!([encoder(json!({"nhead": 0}))])), &["nhead", "at least 1"]);
    assert_refused(build(json!([encoder(json!({"activation": "swiglu"}))])), &["activation", "swiglu"]);
    assert_refused(build(json!([encoder(json!({"d_model": 1u64 << 62}))])), &["limit"]);
    assert_refused(build(json!([table(1u64 << 40)])), &["limit"]);
    Ok(())
}
