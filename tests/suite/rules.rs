//! A load's rules, its hints, and building a model in order to load it.

use std::path::PathBuf;

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_layers::checkpoint::LoadRule;
use candle_layers::*;
use candle_nn::VarMap;
use tempfile::{TempDir, tempdir};

use crate::common::*;
use crate::{CPU, network, snapshot};

/// A model with tensors of these names, all of one shape.
fn model_of(names: &[&str]) -> Result<VarMap> {
    let map = VarMap::new();
    for name in names {
        map.get((2, 3), name, candle_nn::Init::Const(-1.0), DType::F32, CPU)?;
    }
    Ok(map)
}

/// Each tensor is filled with its place in the list.
fn file_of(folder: &TempDir, names: &[&str]) -> Result<PathBuf> {
    let tensors =
        (0u8..).zip(names).map(|(place, &name)| Ok((name.to_owned(), Tensor::full(f32::from(place), (2, 3), CPU)?)));
    save(folder, &tensors.collect::<Result<Vec<_>>>()?)
}

fn save(folder: &TempDir, tensors: &[(String, Tensor)]) -> Result<PathBuf> {
    let path = folder.path().join("model.safetensors");
    checkpoint::save(tensors, &path, &SaveOptions::default())?;
    Ok(path)
}

/// For each of the model's names, the place in the file that it was filled from, or −1.
fn places(in_file: &[&str], in_model: &[&str], options: &LoadOptions) -> Result<Vec<f64>> {
    let mut model = model_of(in_model)?;
    model.load_from(file_of(&tempdir()?, in_file)?, options)?;
    let loaded: std::collections::HashMap<_, _> = snapshot(&model).into_iter().collect();
    Ok(in_model.iter().map(|&name| loaded[name][0]).collect())
}

#[test]
fn a_part_is_renamed_from_dot_to_dot() -> Result<()> {
    let cases = [
        ("gamma", "weight", "gamma.x.gamma.gamma", "weight.x.weight.weight"),
        ("beta", "bias", "beta_proj.alphabeta.beta", "beta_proj.alphabeta.bias"),
        ("layer_*.attention", "blocks.*.attn", "net.layer_12.attention.w", "net.blocks.12.attn.w"),
        ("*_to_*", "*.*", "a_to_b.w", "a.b.w"),
        ("_orig_mod", "", "_orig_mod.a._orig_mod.w", "a.w"),
        (".module.", ".", "a.module.w", "a.w"),
        ("(a+)", "$1", "(a+).aa", "$1.aa"),
    ];
    for (from, to, in_file, in_model) in cases {
        assert_eq!(places(&[in_file], &[in_model], &LoadOptions::default().rename_part(from, to))?, [0.0]);
    }
    assert_refused(places(&["a"], &["a"], &LoadOptions::default().rename_part("a", "b*")), &["rename_part", "`*`"]);
    assert_refused(places(&["a"], &["a"], &LoadOptions::default().rename_part("", "b")), &["empty"]);
    Ok(())
}

#[test]
fn the_report_says_what_each_rule_did() -> Result<()> {
    let folder = tempdir()?;
    let path = file_of(&folder, &["net.a.gamma", "net.h.0.mask", "net.h.1.mask", "net.head.w"])?;
    let options = LoadOptions::default()
        .strip_prefix("net.")
        .rename_part("gamma", "weight")
        .ignore("h.*.mask")
        .ignore("net.head")
        .allow_missing("head")
        .ignore("absent");
    let report = model_of(&["a.weight", "head.w"])?.load_from(path, &options)?;
    assert!(report.loaded == ["a.weight"] && report.missing.is_empty() && report.unexpected.is_empty());
    assert_eq!(report.rules[2].rule, LoadRule::Ignore("h.*.mask".into()));
    let expected = r#"loaded 1 tensors
  strip_prefix("net.") renamed 4, such as net.a.gamma to a.gamma
  rename_part("gamma", "weight") renamed 1, such as a.gamma to a.weight
  ignore("h.*.mask") ignored net.h.0.mask, net.h.1.mask
  ignore("net.head") ignored net.head.w
  allow_missing("head") excused head.w
  ignore("absent") did nothing"#;
    assert_eq!(report.to_string(), expected);
    Ok(())
}

#[test]
fn a_transposing_rule_takes_matrices_square_ones_too() -> Result<()> {
    let folder = tempdir()?;
    let shapes = [("h.fc.weight", vec![3, 2]), ("h.proj.weight", vec![2, 2]), ("h.proj.bias", vec![2])];
    let stored = Vec::from_iter((0..).zip(shapes).map(|(seed, (name, dims))| (name.to_owned(), random(dims, seed))));
    let path = save(&folder, &stored)?;
    for (device, dtype) in targets() {
        let mut model = VarMap::new();
        for (name, tensor) in &stored {
            model.get(
                Vec::from_iter(tensor.dims().iter().rev().copied()),
                name,
                candle_nn::init::ZERO,
                dtype,
                &device,
            )?;
        }
        assert_refused(Layer::load(&mut model, &path), &[r#"transpose("*.fc.weight")"#, "square"]);
        let report = model.load_from(&path, &LoadOptions::default().transpose("h"))?;
        assert_eq!(report.rules[0].transposed, ["h.fc.weight", "h.proj.weight"]);
        let expected = [stored[0].1.t()?, stored[2].1.clone(), stored[1].1.t()?];
        for ((_, actual), expected) in snapshot(&model).iter().zip(expected) {
            assert_eq!(*actual, values(&expected.to_dtype(dtype)?));
        }
    }
    Ok(())
}

#[test]
fn the_preset_forgives_what_transformers_does_and_no_more() -> Result<()> {
    let preset = LoadOptions::transformers();
    let pretrained = [
        "bert.embeddings.LayerNorm.gamma",
        "bert.embeddings.LayerNorm.beta",
        "bert.scale.gamma",
        "bert.embeddings.position_ids",
        "bert.pooler.dense.weight",
        "cls.predictions.bias",
    ];
    let base = ["embeddings.LayerNorm.weight", "embeddings.LayerNorm.bias", "scale.gamma", "rotary.inv_freq"];
    assert_eq!(places(&pretrained, &base, &preset)?, [0.0, 1.0, 2.0, -1.0]);
    assert_eq!(
        places(&["a.w", "b.w", "position_ids"], &["bert.a.w", "bert.b.w", "bert.position_ids"], &preset)?,
        [0.0, 1.0, 2.0]
    );

    let renewing = preset.clone().ignore("a").allow_missing("a");
    assert_eq!(places(&["bert.a.w", "bert.b.w"], &["a.w", "b.w"], &renewing)?, [-1.0, 1.0]);

    let unforgiven: [(&[&str], &[&str], &str); 7] = [
        (&["cls.p.bias", "cls.p.dense.w"], &["cls.p.dense.w"], "unexpected: cls.p.bias"),
        (&["a.w"], &["a.w", "classifier.weight"], "missing: classifier.weight"),
        (&["h.0.w", "h.1.w"], &["h.0.w"], "unexpected: h.1.w"),
        (&["classifier.weight", "classifier.bias"], &["classifier.weight"], "unexpected: classifier.bias"),
        (&["attn.weight", "attn.bias"], &["attn.weight"], "unexpected: attn.bias"),
        (&["attn.weight"], &["attn.weight", "attn.bias"], "missing: attn.bias"),
        (&["encoder.a.w", "decoder.a.w"], &["a.w"], "missing: a.w"),
    ];
    for (in_file, in_model, fault) in unforgiven {
        assert_refused(places(in_file, in_model, &preset), &[fault]);
    }
    Ok(())
}

#[test]
fn the_preset_drops_only_what_cannot_change_a_result() -> Result<()> {
    let folder = tempdir()?;
    let embedding = random((2, 3), 0);
    let zeros = Tensor::zeros(2, DType::F32, CPU)?;
    let tied = ("lm_head.weight", embedding.clone());
    let cases = [
        (vec![tied.clone()], true),
        (vec![("lm_head.weight", random((2, 3), 1))], false),
        (vec![("embed_out.weight", random((2, 3), 1))], false),
        // The model has no matrix that it could use in this one's place.
        (vec![("lm_head.weight", random((4, 3), 1))], true),
        (vec![tied.clone(), ("lm_head.bias", zeros.clone())], true),
        (vec![tied, ("lm_head.bias", random(2, 0))], false),
        (vec![("final_logits_bias", zeros)], true),
        (vec![("final_logits_bias", random(2, 0))], false),
        (vec![("h.0.attn.bias", Tensor::tril2(2, DType::U8, CPU)?.reshape((1, 1, 2, 2))?)], true),
        (vec![("h.0.attn.bias", random(2, 0))], false),
    ];
    for (extra, is_dropped) in cases {
        let last = extra.last().unwrap().0;
        let tensors = extra.into_iter().chain([("model.embed.weight", embedding.clone())]);
        let file = save(&folder, &Vec::from_iter(tensors.map(|(name, tensor)| (name.to_owned(), tensor))))?;
        for name in ["model.embed.weight", "embed.weight"] {
            let result = model_of(&[name])?.load_from(&file, &LoadOptions::transformers());
            if is_dropped {
                result?;
            } else {
                assert_refused(result, &[&format!("unexpected: {last}"), "ignore("]);
            }
        }
    }
    Ok(())
}

#[test]
fn a_mismatch_suggests_the_rule_that_mends_it() {
    let cases: [(&[&str], &[&str], &str); 6] = [
        (&["bert.a.gamma", "cls.w"], &["a.weight"], "LoadOptions::transformers() would mend 3"),
        (&["h.0.self.w", "h.1.self.w"], &["h.0.attn.w", "h.1.attn.w"], r#"rename_part("self", "attn") would match 2"#),
        (&["h.0.w", "h.0.mask", "h.1.w", "h.1.mask"], &["h.0.w", "h.1.w"], r#"ignore("h.*.mask")"#),
        (&["h.0.w", "h.1.w"], &["h.0.w"], r#"ignore("h.1")"#),
        (&["a.w", "extra.x.w", "extra.y.w"], &["a.w"], r#"ignore("extra")"#),
        (&["a.w"], &["a.w", "head.weight", "head.bias"], r#"allow_missing("head")"#),
    ];
    for (in_file, in_model, hint) in cases {
        assert_refused(places(in_file, in_model, &LoadOptions::default()), &[hint]);
    }
}

#[test]
fn no_hint_throws_away_what_loads_or_was_trained() {
    let in_file = ["transformer.h.0.w", "transformer.h.1.w"];
    let options = LoadOptions::transformers().transpose("w");
    assert_refused(
        places(&in_file, &["h.0.w"], &options),
        &[r#"ignore("transformer.h.1")"#, r#"transpose("w") matched nothing"#],
    );

    let refusal = message(places(&["a.weight", "a.lora_A.weight"], &["a.weight"], &LoadOptions::default()));
    assert!(refusal.contains("`lora::attach`") && !refusal.contains("ignore("), "{refusal}");
}

#[test]
fn a_mismatch_of_very_many_tensors_is_short() -> Result<()> {
    let folder = tempdir()?;
    let one = random(1, 0);
    let path = save(&folder, &Vec::from_iter((0..20_000).map(|index| (format!("file.{index}.a"), one.clone()))))?;
    let mut model = Container::new();
    for index in 0..20_000 {
        model.register_buffer(&format!("model{index}"), &one.copy()?)?;
    }
    let message = message(model.load(path));
    let message = message.split("   0: ").next().unwrap();
    assert!(
        message.len() < 2000 && message.contains("20000 missing") && message.contains("20000 unexpected"),
        "{message}"
    );
    Ok(())
}

#[test]
fn a_model_built_for_loading_is_the_saved_one() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("model.safetensors");
    for (device, dtype) in targets() {
        let saved = network(0, dtype, &device);
        saved.save(&path)?;
        let (model, report) = build_and_load(&path, &LoadOptions::default(), || Ok(network(1, dtype, &device)))?;
        assert_eq!((snapshot(&model), report.loaded.len()), (snapshot(&saved), saved.parameters().len()));
        assert_eq!(model.trainable_variables().len(), saved.parameters().len());
    }
    Ok(())
}

#[test]
fn what_the_file_lacks_is_drawn_as_its_layer_asks() -> Result<()> {
    let folder = tempdir()?;
    let path = save(&folder, &[("0.weight".into(), random((4, 4), 0))])?;
    let build = |seed| {
        let generator = &mut Generator::new(seed);
        let first = LinearOptions::new(4, 4).bias(false).build(DType::F32, CPU, generator)?;
        assert!(values(first.weight()).iter().all(|value| value.is_nan()), "nothing is drawn yet");
        let second = LinearOptions::new(4, 500).build(DType::F32, CPU, generator)?;
        let table = EmbeddingOptions::new(3, 2).padding_idx(1).build(DType::F32, CPU, generator)?;
        Ok(Sequential::new().with(first).with(second).with(table))
    };
    assert_refused(build_and_load(&path, &LoadOptions::default(), || build(0)), &["missing: 1.weight"]);

    let options = LoadOptions::default().allow_missing("1").allow_missing("2");
    let load = |seed| build_and_load(&path, &options, || build(seed)).map(|(model, _)| snapshot(&model));
    let model = load(0)?;
    assert!(model == load(0)? && model[1] != load(1)?[1] && model[0].1 == values(&random((4, 4), 0)));
    assert!((0.49..=0.5).contains(&largest(&model[1].1)), "PyTorch's bound is 1/√4");
    assert_eq!(Vec::from_iter(model[3].1.iter().map(|&value| value == 0.0)), [false, false, true, true, false, false]);

    let cast = || build(0).and_then(|mut model| model.to_dtype(DType::F16).map(|()| model));
    assert_refused(build_and_load(&path, &options, cast), &["1.weight was neither loaded nor initialised"]);
    assert!(snapshot(&network(0, DType::F32, CPU))[0].1[0].is_finite(), "afterwards, layers draw again");
    Ok(())
}

#[test]
fn what_the_closure_loads_itself_is_kept() -> Result<()> {
    let folder = tempdir()?;
    let encoder = network(0, DType::F32, CPU);
    encoder.save(folder.path().join("encoder"))?;
    let build = || {
        let mut model = network(1, DType::F32, CPU);
        model.load(folder.path().join("encoder"))?;
        Init::Ones.fill(&model.parameters()[0], &mut Generator::new(0))?;
        Ok(model)
    };
    let (model, _) = build_and_load(save(&folder, &[])?, &LoadOptions::default().allow_missing("*"), build)?;
    assert_eq!(snapshot(&model)[1..], snapshot(&encoder)[1..]);
    assert!(snapshot(&model)[0].1.iter().all(|&value| value == 1.0));
    Ok(())
}
