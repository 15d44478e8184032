//! Load rules and their reports, shards, `build_and_load`, and LoRA.

use candle_core::{DType, Result};
use candle_layers::checkpoint::{self, LoadRule, RuleReport};
use candle_layers::lora::{self, LoraOptions, TargetModules};
use candle_layers::{
    Generator, Init, Layer, Linear, LinearOptions, LoadOptions, SaveOptions, Sequential, build_and_load,
};

use crate::check::{CPU, Folder, close, matrix, names, plain_data, vector};
use crate::making::line;

pub fn run(folder: &Folder) -> Result<()> {
    rules(folder)?;
    transformers(folder)?;
    shards(folder)?;
    adapters(folder)
}

fn rules(folder: &Folder) -> Result<()> {
    let path = folder.join("rules.safetensors");
    let tensors = [("net.layer_0.weight".to_owned(), matrix([[3.0], [4.0]])), ("step".to_owned(), vector(&[9.0]))];
    checkpoint::save(&tensors, &path, &SaveOptions::default())?;

    let renaming = LoadOptions::default().strip_prefix("net.").rename_part("layer_*", "*");
    let options = renaming.transpose("0.weight").ignore("step").allow_missing("*.bias");
    let expected = [
        LoadRule::RenamePart("layer_*".to_owned(), "*".to_owned()),
        LoadRule::Transpose("0.weight".to_owned()),
        LoadRule::Ignore("step".to_owned()),
        LoadRule::AllowMissing("*.bias".to_owned()),
    ];
    assert_eq!(options.rules, expected);

    let mut model = Sequential::new().with(line());
    let report = model.load_from(path, &options)?;
    close(&model.forward(&matrix([[1.0, 10.0]]))?, &[48.0]);

    let reports: &[RuleReport] = &report.rules;
    assert_eq!(reports[0].rule, LoadRule::Rename("net.".to_owned(), String::new()));
    assert_eq!(reports[1].renamed, [("layer_0.weight".to_owned(), "0.weight".to_owned())]);
    assert_eq!(reports[2].transposed, ["net.layer_0.weight"]);
    assert_eq!(reports[3].ignored, ["step"]);
    assert_eq!(reports[4].excused, ["0.bias"]);
    assert_eq!(reports[3].rule.to_string(), r#"ignore("step")"#);
    assert!(report.to_string().contains(&reports[3].to_string()));
    plain_data(&reports[0]);
    Ok(())
}

fn transformers(folder: &Folder) -> Result<()> {
    let path = folder.join("transformers.safetensors");
    let tensors = [("bert.weight", matrix([[3.0, 4.0]])), ("bert.bias", vector(&[6.0])), ("cls.bias", vector(&[0.0]))];
    checkpoint::save(&tensors.map(|(name, tensor)| (name.to_owned(), tensor)), &path, &SaveOptions::default())?;

    let (mut layer, options) = (line(), LoadOptions::transformers());
    assert_eq!(options.rules, [LoadRule::Transformers]);
    assert_eq!(layer.load_from(path, &options)?.rules[0].ignored, ["cls.bias"]);
    close(layer.weight(), &[3.0, 4.0]);
    Ok(())
}

/// The weight takes 16 bytes, so the bias goes into a second shard.
fn shards(folder: &Folder) -> Result<()> {
    let (path, options) = (folder.join("shards"), SaveOptions::default().max_shard_size(16));
    assert_eq!((options.max_shard_size, SaveOptions::default().max_shard_size), (Some(16u64), None));
    line().save_to(&path, &options)?;
    assert!(path.join("model.safetensors.index.json").is_file());
    assert_eq!(names(checkpoint::read(path.join("model-00002-of-00002.safetensors"), CPU)?), ["bias"]);

    let build = || LinearOptions::new(2, 1).build(DType::F64, CPU, &mut Generator::new(0));
    let (layer, report) = build_and_load(path, &LoadOptions::default(), build)?;
    assert_eq!(report.loaded, ["weight", "bias"]);
    close(layer.weight(), &[1.0, 2.0]);
    Ok(())
}

fn adapters(folder: &Folder) -> Result<()> {
    assert_eq!(TargetModules::from(vec!["q"]), TargetModules::Names(vec!["q".to_owned()]));
    assert_eq!(TargetModules::from("q|v"), TargetModules::Regex("q|v".to_owned()));

    let (x, path, mut generator) = (matrix([[1.0, 1.0]]), folder.join("adapter"), Generator::new(0));
    let mut model = Sequential::new().with(line());
    lora::attach(&mut model, &LoraOptions::new(["0"]).r(1).lora_alpha(2.0), &mut generator)?;
    assert_eq!(names(model.named_parameters()), ["0.weight", "0.bias", "0.lora_A.weight", "0.lora_B.weight"]);
    close(&model.forward(&x)?, &[8.0]);

    // With factors of ones, the update adds `lora_alpha / r` to each weight.
    for factor in model.trainable_variables() {
        Init::Ones.fill(factor.as_tensor(), &mut generator)?;
    }
    let adapted: &Linear = model.get(0).unwrap().downcast_ref().unwrap();
    close(&adapted.forward_t(&x, false)?, &[12.0]);
    lora::save(&model, &path)?;

    lora::merge(&mut model)?;
    close(&model.parameters()[0], &[3.0, 4.0]);
    lora::unmerge(&mut model)?;
    lora::remove(&mut model)?;
    close(&model.forward(&x)?, &[8.0]);
    lora::load(&mut model, path)?;
    close(&model.forward(&x)?, &[12.0]);
    Ok(())
}
