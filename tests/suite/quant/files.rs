//! Loading and saving quantised models.

use std::collections::BTreeMap;

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_layers::quant::{self, QuantizeOptions};
use candle_layers::*;
use tempfile::NamedTempFile;

use super::{Model, names};
use crate::common::quantized::{SHAPES, float_linear, stored_linears, stored_tensors};
use crate::common::*;
use crate::{CPU, snapshot};

type Tensors = BTreeMap<String, Tensor>;

const STATE: &str = "7.weight.quant_state.bitsandbytes__nf4";

fn file_of(tensors: impl IntoIterator<Item = (String, Tensor)>) -> Result<NamedTempFile> {
    let file = NamedTempFile::new()?;
    checkpoint::save(&Vec::from_iter(tensors), file.path(), &SaveOptions::default())?;
    Ok(file)
}

fn float_layers() -> candle_core::Result<Vec<Linear>> {
    SHAPES.into_iter().map(|shape| float_linear(shape, DType::F32, CPU)).collect()
}

fn load_layers(tensors: Tensors) -> Result<Vec<Linear>> {
    Ok(quant::build_and_load(file_of(tensors)?.path(), &LoadOptions::default(), float_layers)?.0)
}

/// The stored tensors, with some text of one NF4 layer's state replaced.
fn with_state(old: &str, new: &str) -> Result<Tensors> {
    let mut tensors = stored_tensors()?;
    let state = String::from_utf8(tensors[STATE].to_vec1()?)?;
    assert!(state.contains(old), "{state}");
    tensors.insert(STATE.into(), Tensor::new(state.replace(old, new).as_bytes(), CPU)?);
    Ok(tensors)
}

#[test]
fn a_save_has_the_tensors_that_were_loaded() -> Result<()> {
    let file = NamedTempFile::new()?;
    stored_linears(DType::BF16, CPU)?.save(file.path())?;
    let contents =
        |tensors: Tensors| Vec::from_iter(tensors.into_iter().map(|(name, x)| (name, x.dtype(), values(&x))));
    assert_eq!(contents(checkpoint::read(file.path(), CPU)?), contents(stored_tensors()?));
    Ok(())
}

#[test]
fn a_model_loads_under_the_usual_rules_with_its_head_tied() -> Result<()> {
    let saved = Model::quantized(0)?;
    let file = file_of(saved.named_parameters().into_iter().map(|(name, tensor)| (format!("model.{name}"), tensor)))?;
    let (model, report) = quant::build_and_load(file.path(), &LoadOptions::transformers(), || Model::new(1))?;
    assert_eq!(snapshot(&model), snapshot(&saved));
    assert_eq!(model.logits()?, saved.logits()?);
    assert!(report.loaded.contains(&"lm_head.scales".into()));
    assert_eq!(model.trainable_variables().len(), 4);

    let mut in_place = Model::quantized(1)?;
    in_place.load_from(file.path(), &LoadOptions::transformers())?;
    assert_eq!(in_place.logits()?, saved.logits()?);
    assert_refused(Model::new(1)?.load_from(file.path(), &LoadOptions::transformers()), &["quant::build_and_load"]);
    Ok(())
}

#[test]
fn a_quantised_sequential_opens_from_its_file() -> Result<()> {
    let mut model = Sequential::new().with(float_linear([3, 128], DType::F32, CPU)?);
    quant::quantize(&mut model, &QuantizeOptions::default())?;
    let file = NamedTempFile::new()?;
    model.save(file.path())?;
    assert_eq!(snapshot(&Sequential::open(file.path(), CPU)?), snapshot(&model));
    Ok(())
}

/// As floats, these layers would take 16 TiB.
#[test]
fn a_file_that_does_not_fit_is_refused_before_the_model_is_allocated() -> Result<()> {
    let huge =
        || (0..1024).map(|_| float_linear([4, 1 << 30], DType::F32, CPU)).collect::<candle_core::Result<Vec<_>>>();
    let file = file_of(Model::quantized(0)?.named_parameters())?;
    assert_refused(quant::build_and_load(file.path(), &LoadOptions::default(), huge), &["1024 missing"]);
    Ok(())
}

#[test]
fn a_file_of_floats_loads_as_it_is_or_quantised() -> Result<()> {
    let saved = Model::new(0)?;
    let transposed = |(name, tensor): (String, Tensor)| {
        let tensor = if name == "up.weight" { tensor.t().unwrap() } else { tensor };
        (name, tensor)
    };
    let file = file_of(saved.named_parameters().into_iter().map(transposed))?;
    let rules = LoadOptions::default().transpose("up");
    let (floats, _) = quant::build_and_load(file.path(), &rules, || Model::new(1))?;
    assert_eq!(snapshot(&floats), snapshot(&saved));
    assert_eq!(floats.trainable_variables().len(), 6);

    let load = |rules: &LoadOptions, options| quant::build_and_quantize(file.path(), rules, &options, || Model::new(1));
    assert_eq!(snapshot(&load(&rules, QuantizeOptions::default())?.0), snapshot(&Model::quantized(0)?));
    assert_refused(load(&LoadOptions::default(), QuantizeOptions::default()), &["up.weight is [64, 24] in the file"]);
    assert_refused(load(&rules, QuantizeOptions::default().group_size(128)), &["no Linear or Embedding"]);
    Ok(())
}

#[test]
fn a_weight_that_the_file_lacks_is_drawn_as_its_layer_asks() -> Result<()> {
    let mut tensors = Model::quantized(0)?.named_parameters();
    tensors.retain(|(name, _)| !name.starts_with("embed"));
    let rules = LoadOptions::default().allow_missing("embed").allow_missing("lm_head");
    let (model, _) = quant::build_and_load(file_of(tensors)?.path(), &rules, || Model::new(1))?;

    let floats = file_of(Model::new(0)?.named_parameters().into_iter().skip(1))?;
    let (expected, _) = build_and_load(floats.path(), &rules, || Model::new(1))?;
    assert_eq!(snapshot(&model.embed), snapshot(&expected.embed));
    assert_eq!(values(&model.embed.weight().get(3)?), [0.0; 64]);
    assert!(model.embed.weight().is_variable() && !names(&model).contains(&"lm_head.weight".into()));
    Ok(())
}

#[test]
fn a_head_that_differs_from_its_embedding_is_not_dropped() -> Result<()> {
    #[derive(Clone)]
    struct Headless {
        embed: Embedding,
    }
    impl_layer!(Headless { embed });

    let mut saved = Model::new(0)?;
    saved.lm_head = Model::new(1)?.lm_head;
    quant::quantize(&mut saved.lm_head, &QuantizeOptions::default().bits(8))?;
    quant::quantize(&mut saved, &QuantizeOptions::default())?;
    let file = file_of(saved.named_parameters())?;
    let rules = LoadOptions::transformers().ignore("up").ignore("down").ignore("norm");
    let headless = quant::build_and_load(file.path(), &rules, || Ok(Headless { embed: Model::new(0)?.embed }));
    assert_refused(headless, &["unexpected", "lm_head.weight"]);
    assert_refused(
        quant::build_and_load(file.path(), &LoadOptions::transformers(), || Model::new(0)),
        &["lm_head.weight"],
    );
    Ok(())
}

#[test]
fn a_part_that_is_missing_or_has_another_size_or_dtype_is_named() -> Result<()> {
    let stored = stored_tensors()?;
    for (name, tensor) in &stored {
        let last = tensor.rank() - 1;
        let longer = Tensor::cat(&[tensor, &tensor.narrow(last, 0, 1)?], last)?;
        let changes = [None, Some(tensor.narrow(0, 1, tensor.dim(0)? - 1)?), Some(longer), Some(tensor.unsqueeze(0)?)];
        for change in changes.into_iter().chain([Some(tensor.to_dtype(DType::I64)?)]) {
            let mut tensors = stored.clone();
            tensors.remove(name);
            tensors.extend(change.map(|changed| (name.clone(), changed)));
            assert_refused(load_layers(tensors), &[&format!("{}weight", &name[..2])]);
        }
    }
    Ok(())
}

#[test]
fn damaged_values_and_states_are_refused() -> Result<()> {
    let changed = |name: &str, factor: f64| {
        let mut tensors = stored_tensors()?;
        tensors.insert(name.into(), (&tensors[name] * factor)?);
        load_layers(tensors)
    };
    assert_refused(changed("0.scales", f64::NAN), &["0.weight", "scales", "not finite"]);
    assert_refused(changed("7.weight.nested_absmax", f64::INFINITY), &["nested_absmax", "not finite"]);
    assert_refused(changed("5.weight.quant_map", 2.0), &["quant_map", "NF4's values"]);
    for (old, new, cause) in [
        ("{", "[", "not valid"),
        ("\"nf4\"", "\"fp4\"", "fp4"),
        ("\"blocksize\": 32", "\"blocksize\": 0", "blocksize"),
        ("\"blocksize\": 32", "\"blocksize\": 64", "absmax"),
        ("[33, 288]", "[288, 33]", "[288, 33] in the file"),
        ("\"nested_blocksize\": 256", "\"nested_blocksize\": 64", "nested_blocksize"),
    ] {
        assert_refused(load_layers(with_state(old, new)?), &["7.weight", cause]);
    }
    Ok(())
}

#[test]
fn a_load_in_place_refuses_another_nf4_state() -> Result<()> {
    let mut layers = stored_linears(DType::F32, CPU)?;
    layers.load(file_of(stored_tensors()?)?.path())?;
    let other = file_of(with_state("\"nested_offset\": 0", "\"nested_offset\": 1")?)?;
    assert_refused(layers.load(other.path()), &[STATE, "quant::build_and_load"]);
    // A state of another length is passed over, and its codes must not load without it.
    let longer = file_of(with_state("\"nested_offset\": 0", "\"nested_offset\": 10")?)?;
    assert_refused(layers.load_from(longer.path(), &LoadOptions::default().strict(false)), &[STATE]);
    Ok(())
}

#[test]
fn any_other_format_or_width_is_named() -> Result<()> {
    use DType::{F32, U8, U32};
    let refuses = |parts: &[(&str, [usize; 2], DType)], cause| -> Result<()> {
        let zeros = |&(name, shape, dtype): &(&str, [usize; 2], DType)| {
            (name.into(), Tensor::zeros(&shape, dtype, CPU).unwrap())
        };
        let file = file_of(parts.iter().map(zeros))?;
        assert_refused(
            quant::build_and_load(file.path(), &LoadOptions::default(), || float_linear([2, 64], F32, CPU)),
            &[cause],
        );
        Ok(())
    };
    for bits in [2, 3, 5, 6] {
        let parts = [("weight", [2, 2 * bits], U32), ("scales", [2, 1], F32), ("biases", [2, 1], F32)];
        refuses(&parts, format!("{bits} bits").leak())?;
    }
    refuses(&[("weight", [2, 8], U32), ("scales", [2, 4], F32), ("biases", [2, 4], F32)], "not of 16")?;
    refuses(&[("weight", [2, 8], U32), ("scales", [2, 2], U8)], "mxfp4")?;
    refuses(&[("weight", [64, 1], U8), ("weight.quant_state.bitsandbytes__fp4", [1, 1], U8)], "FP4")?;
    refuses(&[("weight", [2, 64], U8), ("SCB", [2, 1], F32)], "LLM.int8")?;
    refuses(&[("qweight", [8, 2], U32), ("scales", [1, 2], F32)], "GPTQ or AWQ")?;
    refuses(&[("weight", [2, 64], F32), ("weight_scale_inv", [1, 1], F32)], "FP8")
}
