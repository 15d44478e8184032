//! `Layer`, the containers, configs, checkpoints and adapters.

use std::path::Path;

use candle_core::{DType, Result, Tensor};
use candle_layers::checkpoint::{LoadRule, RuleReport};
use candle_layers::lora::{LoraOptions, TargetModules};
use candle_layers::*;

use crate::{CPU, close, line, matrix, variable, vector};

/// A layer with every method that a user writes by hand.
#[derive(Clone)]
struct ByHand {
    scale: Tensor,
    count: Tensor,
    act: ReLU,
    training: bool,
}

impl Layer for ByHand {
    fn name(&self) -> String {
        "Scale".into()
    }

    fn own_settings(&self) -> String {
        "size=1".into()
    }

    fn visit<'a>(&'a self, visitor: Visitor<'_, 'a>) {
        visitor("scale", Member::Parameter(self.scale.clone()));
        visitor("count", Member::Buffer(self.count.clone()));
        visitor("act", Member::Child(&self.act));
    }

    fn visit_mut(&mut self, visitor: VisitorMut) -> Result<()> {
        visitor("scale", MemberMut::Parameter(&mut self.scale))?;
        visitor("count", MemberMut::Buffer(&mut self.count))?;
        visitor("act", MemberMut::Child(&mut self.act))
    }

    fn own_mode(&self) -> Option<bool> {
        Some(self.training)
    }

    fn set_own_mode(&mut self, training: bool) {
        self.training = training;
    }

    fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
        Init::Ones.fill(&self.scale, generator)
    }
}

#[derive(Clone)]
struct Block {
    inner: Box<dyn Layer>,
    stock: Option<candle_nn::Linear>,
    mask: Tensor,
}

impl_layer!(Block { inner, stock }, buffers: { mask as "bias" });

fn names<T>(named: impl IntoIterator<Item = (String, T)>) -> Vec<String> {
    named.into_iter().map(|(name, _)| name).collect()
}

pub fn run(folder: &Path) -> Result<()> {
    methods()?;
    containers()?;
    checkpoints(folder)?;
    adapters()
}

fn methods() -> Result<()> {
    let inner = ByHand { scale: variable(vector(&[2.0])), count: vector(&[7.0]), act: ReLU::default(), training: true };
    let mut block = Block { inner: inner.boxed(), stock: None, mask: vector(&[8.0]) };
    assert_eq!(names(block.named_buffers()), ["bias", "inner.count"]);
    assert_eq!(names(block.named_modules()), ["", "inner", "inner.act"]);
    assert_eq!(names(block.named_children()), ["inner"]);
    assert_eq!(names(block.named_children_mut()), ["inner"]);
    assert_eq!((block.buffers().len(), block.modules().len(), block.children().len()), (2, 3, 1));
    assert!(block.as_layer().to_string().contains("(inner): Scale(size=1"));

    let copy = block.deep_clone()?;
    block.reset(&mut Generator::new(0))?;
    close(&Tensor::cat(&[block.parameters(), copy.parameters()].concat(), 0)?, &[1.0, 2.0]);
    block.to_device(CPU)?;
    block.apply(&mut |path, layer| if path == "inner" { layer.freeze("") } else { Ok(()) })?;
    assert!(block.trainable_variables().is_empty());
    block.unfreeze("inner.scale")?;
    assert_eq!(block.trainable_variables().len(), 1);
    block.inner.as_layer_mut().downcast_mut::<ByHand>().unwrap().training = false;
    block.train();
    assert!(block.inner.downcast_ref::<ByHand>().unwrap().training);

    let map = candle_nn::VarMap::new();
    candle_nn::linear(2, 1, candle_nn::VarBuilder::from_varmap(&map, DType::F64, CPU))?;
    assert_eq!(Layer::parameter_count(&map), 3);
    Ok(())
}

fn containers() -> Result<()> {
    let mut container = Container::new();
    container.register_module("act", ReLU::default())?;
    container.register_buffer("mask", &vector(&[3.0]))?;
    assert!(container.register_parameter("weight", &vector(&[1.0]))?.is_variable());
    close(container.tensor("mask").unwrap(), &[3.0]);
    container.module_mut("act").unwrap().eval();
    assert!(!container.module("act").unwrap().is_training());
    assert_eq!(container.unregister_module("act")?.name(), "ReLU");

    let config = ModelConfig::new([LayerConfig::Activation(ReLU::default().into())]);
    let mut model = config.build(DType::F64, CPU, &mut Generator::new(0))?;
    assert_eq!(ModelConfig::describing(&model).unwrap().layers, config.layers);
    model.push(Functional::new(|x| x + 1.0));
    close(&model.forward(&vector(&[-3.0]))?, &[1.0]);
    assert_eq!((model.len(), model.is_empty(), Sequential::default().is_empty()), (2, false, true));
    assert!(model.get_mut(0).unwrap().is_serializable() && !model.get(1).unwrap().is_serializable());
    Ok(())
}

fn checkpoints(folder: &Path) -> Result<()> {
    let (path, mut model) = (folder.join("plain.safetensors"), Sequential::new().with(line()));
    let tensors = [("old.layer_0.weight".to_owned(), matrix([[3.0], [4.0]])), ("step".to_owned(), vector(&[9.0]))];
    checkpoint::save(&tensors, &path, &SaveOptions::default().metadata("epoch", "3"))?;
    close(&checkpoint::read(&path, CPU)?["step"], &[9.0]);
    assert_eq!(checkpoint::metadata(&path)?["epoch"], "3");

    let options = LoadOptions::default().rename("old.", "").rename_part("layer_*", "*").transpose("0.weight");
    let options = options.ignore("step").allow_missing("*.bias").strict(false).random_state(false);
    assert!(!options.strict && !options.random_state && options.renames.len() == 1 && options.rules.len() == 4);
    let LoadReport { loaded, unexpected, mismatched, rules, .. } = model.as_layer_mut().load_with(&path, &options)?;
    assert!(loaded == ["0.weight"] && unexpected.is_empty() && mismatched.is_empty());
    let RuleReport { rule, renamed, .. } = &rules[1];
    assert_eq!((rule, renamed.len()), (&LoadRule::RenamePart("layer_*".into(), "*".into()), 1));
    assert!(rules[2].transposed.len() == 1 && rules[3].ignored == ["step"] && rules[4].excused == ["0.bias"]);

    let (path, options) = (folder.join("shards"), SaveOptions::default().max_shard_size(16));
    assert!(options.max_shard_size == Some(16) && options.metadata.is_empty());
    line().as_layer().save_with(&path, &options)?;
    line().load(path)
}

/// With factors of ones, the update adds `lora_alpha / r` to each weight.
fn adapters() -> Result<()> {
    assert_eq!(TargetModules::from("all-linear"), TargetModules::AllLinear);
    assert_eq!(TargetModules::from("q|v"), TargetModules::Regex("q|v".into()));
    assert_eq!(TargetModules::from(vec!["q"]), TargetModules::Names(vec!["q".into()]));

    let (mut model, mut generator) = (Sequential::new().with(line()), Generator::new(0));
    let options = LoraOptions::new(["0"]).r(1).lora_alpha(2.0).task_type("CAUSAL_LM").base_model_name_or_path("gpt2");
    lora::attach(&mut model, &options, &mut generator)?;
    model.trainable_variables().iter().try_for_each(|factor| Init::Ones.fill(factor, &mut generator))?;
    lora::merge(&mut model)?;
    close(&model.parameters()[0], &[3.0, 4.0]);
    lora::unmerge(&mut model)?;
    lora::remove(&mut model)?;
    close(&model.forward(&matrix([[1.0, 1.0]]))?, &[8.0]);
    Ok(())
}
