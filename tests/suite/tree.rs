//! The module tree.

use anyhow::Result;
use candle_core::{DType, Module, ModuleT, Tensor, Var};
use candle_layers::*;
use candle_nn::{Conv2d, Embedding, VarBuilder, VarMap};

use crate::common::*;
use crate::{CPU, network, snapshot};

/// A user's struct, whose head is tied to its embedding.
#[derive(Clone)]
pub struct Tied {
    embed: Embedding,
    blocks: Vec<Linear>,
    head: candle_nn::Linear,
    scale: Option<Tensor>,
    steps: Tensor,
    training: bool,
}

impl_layer!(Tied { embed, blocks, head, scale }, buffers: { steps }, training: training);

impl Tied {
    pub fn new(seed: u64) -> Result<Self> {
        let table = Var::from_tensor(&random((5, 2), seed))?.into_inner();
        Ok(Self {
            embed: Embedding::new(table.clone(), 2),
            blocks: vec![LinearOptions::new(2, 2).build(DType::F32, CPU, &mut Generator::new(seed))?],
            head: candle_nn::Linear::new(table, None),
            scale: Some(Var::ones((), DType::F32, CPU)?.into_inner()),
            steps: Tensor::new(&[seed as i64], CPU)?,
            training: true,
        })
    }

    pub fn is_tied(&self) -> bool {
        self.embed.embeddings().id() == self.head.weight().id()
    }
}

fn names<T>(named: Vec<(String, T)>) -> Vec<String> {
    named.into_iter().map(|(name, _)| name).collect()
}

#[test]
fn a_users_struct_joins_the_tree() -> Result<()> {
    let mut model = Tied::new(0)?;
    assert_eq!(model.name(), "Tied");
    assert_eq!(names(model.named_parameters()), ["scale", "embed.weight", "blocks.0.weight", "blocks.0.bias"]);
    assert_eq!(names(model.named_buffers()), ["steps"]);
    assert_eq!(names(model.named_children()), ["embed", "blocks", "head"]);
    assert_eq!(names(model.named_modules()), ["", "embed", "blocks", "blocks.0", "head"]);
    assert_eq!((model.parameter_count(), model.trainable_variables().len(), model.buffers().len()), (17, 4, 1));

    let mut visited = Vec::new();
    model.apply(&mut |path, layer| {
        visited.push(path.to_owned());
        layer.downcast_mut::<Linear>().map_or(Ok(()), |linear| Init::Ones.fill(linear.weight(), &mut Generator::new(0)))
    })?;
    assert_eq!(visited, names(model.named_modules()));
    assert_eq!(values(model.blocks[0].weight()), [1.0; 4]);

    model.eval();
    assert!(!model.training && !model.is_training() && !model.blocks.is_training());
    model.train();
    assert!(model.training && model.blocks[0].is_training());
    Ok(())
}

#[test]
fn the_printout_nests_and_counts() -> Result<()> {
    let mut model = Sequential::new()
        .with(Tied::new(0)?.blocks.remove(0))
        .with(Sequential::new().with(PReLU::default()).with(SiLU::default()));
    model.freeze("0.bias")?;
    let expected = "\
Sequential(
  (0): Linear(in_features=2, out_features=2, bias=true)  # 6 parameters, 2 frozen
  (1): Sequential(
    (0): PReLU(num_parameters=1)  # 1 parameter
    (1): SiLU()
  )  # 1 parameter
)  # 7 parameters, 2 frozen";
    assert_eq!(model.to_string(), expected);
    Ok(())
}

#[test]
fn ties_survive_cloning_casting_moving_and_freezing() -> Result<()> {
    let original = Tied::new(0)?;
    let mut copy = original.deep_clone()?;
    assert!(copy.is_tied() && snapshot(&copy) == snapshot(&original));
    copy.reset(&mut Generator::new(1))?;
    assert_eq!(snapshot(&original), snapshot(&Tied::new(0)?));
    assert_ne!(snapshot(&copy), snapshot(&original));

    copy.to_dtype(DType::BF16)?;
    assert!(copy.parameters().iter().all(|tensor| tensor.dtype() == DType::BF16 && tensor.is_variable()));
    assert!(copy.is_tied() && copy.steps.dtype() == DType::I64);
    for device in devices() {
        copy.to_device(&device)?;
        assert!(copy.is_tied() && copy.steps.device().same_device(&device));
    }
    copy.freeze("head")?;
    assert!(copy.is_tied() && copy.trainable_variables().len() == 3);
    copy.unfreeze("embed.weight")?;
    assert!(copy.is_tied() && copy.trainable_variables().len() == 4);
    assert_refused(copy.freeze("block"), &["\"block\""]);
    assert_refused(copy.to_dtype(DType::U8), &["u8"]);
    Ok(())
}

#[test]
fn an_inference_copy_builds_no_graph_and_follows_the_weights() -> Result<()> {
    let (mut model, x) = (network(0, DType::F32, CPU), random((2, 6), 0));
    let copy = model.inference_copy()?;
    model.reset(&mut Generator::new(1))?;
    let y = copy.forward(&x)?;
    assert!(!y.track_op() && !copy.is_training() && model.is_training() && model.forward(&x)?.track_op());
    assert_eq!(values(&y), values(&model.forward_t(&x, false)?));
    Ok(())
}

#[test]
fn reset_gives_what_build_gives() -> Result<()> {
    let (mut model, fresh, x) = (network(0, DType::F32, CPU), network(9, DType::F32, CPU), random((4, 6), 0));
    model.parameters().iter().try_for_each(|parameter| Init::Zeros.fill(parameter, &mut Generator::new(0)))?;
    model.reset(&mut Generator::new(9))?;
    assert_eq!(snapshot(&model), snapshot(&fresh));
    assert_eq!(values(&model.forward(&x)?), values(&fresh.forward(&x)?));
    Ok(())
}

#[test]
fn a_container_registers_members_at_run_time() -> Result<()> {
    let mut container = Container::new();
    container.register_module("act", Activation::from(PReLU::default()))?;
    container.register_module("spare", SiLU::default())?;
    container.register_module("last", Tanh::default())?;
    let gain = container.register_parameter("gain", &random(2, 0))?;
    container.register_buffer("mask", &random(2, 1))?;
    assert!(gain.is_variable() && container.tensor("gain").unwrap().id() == gain.id());
    assert_eq!(names(container.named_parameters()), ["gain", "act.weight"]);
    assert_refused(container.register_buffer("act", &gain), &["\"act\"", "already"]);
    assert_refused(container.register_module("a.b", SiLU::default()), &["dot"]);

    let act = container.module("act").unwrap();
    assert!(
        act.downcast_ref::<PReLU>().is_some()
            && act.downcast_ref::<Activation>().is_some()
            && act.downcast_ref::<SiLU>().is_none()
    );
    assert_eq!(container.unregister_module("spare")?.to_string(), "SiLU()");
    assert_refused(container.unregister_module("spare"), &["\"spare\""]);
    assert_eq!(container.module("last").unwrap().name(), "Tanh");

    let mut boxed: Box<dyn Layer> = Box::new(container);
    let file = tempfile::NamedTempFile::new()?;
    boxed.save(file.path())?;
    boxed.load(file.path())?;
    assert_eq!(snapshot(&boxed.deep_clone()?), snapshot(&boxed));
    assert!(boxed.downcast_mut::<Container>().is_some() && boxed.name() == "Container");
    Ok(())
}

#[test]
fn a_layer_that_is_not_serializable_is_skipped() -> Result<()> {
    let flatten = Functional::new(|x| x.flatten_all());
    let file = tempfile::NamedTempFile::new()?;
    assert_refused(flatten.save(file.path()), &["Functional", "not serializable"]);
    let model = Sequential::new().with(flatten).with(PReLU::default());
    model.save(file.path())?;
    assert_eq!(Vec::from_iter(checkpoint::read(file.path(), CPU)?.into_keys()), ["1.weight"]);
    assert_eq!(model.forward(&random((2, 3), 0))?.dims(), [6]);
    assert_refused(Sequential::open(file.path(), CPU), &["no model config"]);
    Ok(())
}

#[test]
fn candle_nn_layers_keep_their_settings_through_the_tree() -> Result<()> {
    #[derive(Clone)]
    struct Block {
        conv: Conv2d,
        bn: BatchNorm,
    }
    impl_layer!(Block { conv, bn });

    let map = VarMap::new();
    let builder = VarBuilder::from_varmap(&map, DType::F32, CPU);
    let config = candle_nn::BatchNormConfig { remove_mean: false, momentum: 0.5, ..Default::default() };
    let stride = candle_nn::Conv2dConfig { stride: 2, ..Default::default() };
    let block = Block {
        conv: candle_nn::conv2d(1, 2, 3, stride, builder.pp("conv"))?,
        bn: BatchNorm::new(2, config, builder.pp("bn"))?,
    };
    assert_eq!(names(block.named_parameters()), ["conv.weight", "conv.bias", "bn.weight", "bn.bias"]);
    assert_eq!(names(block.named_buffers()), ["bn.running_mean", "bn.running_var"]);
    assert_eq!(names(map.named_buffers()), names(block.named_buffers()));

    let (mut copy, x) = (block.deep_clone()?, random((2, 1, 7, 7), 0));
    let run = |block: &Block| block.bn.forward(&block.conv.forward(&x)?).map(|y| values(&y));
    assert_eq!(run(&copy)?, run(&block)?);
    assert_eq!(values(&copy.buffers()[1]), values(&block.buffers()[1]));
    assert_ne!(values(&map.buffers()[1]), [1.0; 2], "the statistics stay the map's variables");
    copy.eval();
    assert!(!copy.is_training() && run(&copy)? != run(&block)?);
    assert!(!block.inference_copy()?.bn.forward(&random((1, 2, 2), 0))?.track_op());
    assert_refused(map.clone().to_dtype(DType::F16), &["VarMap"]);
    Ok(())
}

#[derive(Clone)]
struct Stack<L, const DEPTH: usize>
where
    L: Clone,
{
    inner: Vec<L>,
    norm: LayerNorm,
    ids: Tensor,
}

impl_layer!(
    impl<L, const DEPTH: usize> Layer for Stack<L, DEPTH> where L: Layer + Clone { inner as "self", norm as "LayerNorm" },
    buffers: { ids as "position_ids" },
);

fn stack() -> Result<Stack<Linear, 4>> {
    let linear = |outputs| LinearOptions::new(2, outputs).bias(false).build(DType::F32, CPU, &mut Generator::new(0));
    let inner = [2, 2, 2, 3].map(linear).into_iter().collect::<candle_core::Result<_>>()?;
    Ok(Stack { inner, norm: LayerNormOptions::new(vec![2]).build(DType::F32, CPU)?, ids: random(2, 0) })
}

#[test]
fn a_generic_struct_joins_the_tree_under_other_names() -> Result<()> {
    let model = stack()?;
    assert_eq!(names(model.named_parameters())[3..], ["self.3.weight", "LayerNorm.weight", "LayerNorm.bias"]);
    assert_eq!((model.name(), names(model.named_buffers())), ("Stack".into(), vec!["position_ids".into()]));
    Ok(())
}

#[test]
fn the_printout_folds_equal_layers() -> Result<()> {
    let mut model = stack()?.inner;
    let expected = "\
ModuleList(
  (0-2): 3 x Linear(in_features=2, out_features=2, bias=false)  # 4 parameters
  (3): Linear(in_features=2, out_features=3, bias=false)  # 6 parameters
)  # 18 parameters";
    assert_eq!(model.summary(), expected);
    model.freeze("0")?;
    assert!(model.summary().contains("(1-2): 2 x Linear"));
    Ok(())
}

#[test]
fn several_layers_can_be_changed_at_once() -> Result<()> {
    let mut model = Container::new();
    model.register_module("stack", stack()?)?;
    model.register_module("chain", Sequential::new().with(stack()?.inner.remove(0)))?;
    let [first, second] = model.modules_at_mut(["stack.self.3", "chain.0"])?;
    std::mem::swap(first.downcast_mut::<Linear>().unwrap(), second.downcast_mut().unwrap());
    assert_eq!(model.parameters().last().unwrap().dims(), [3, 2]);

    assert_refused(model.modules_at_mut(["stack", "stack.self"]), &["overlap"]);
    assert_refused(model.modules_at_mut(["chain", "chain"]), &["overlap"]);
    assert_refused(model.modules_at_mut(["chain.1"]), &["no layer at \"chain.1\""]);
    Ok(())
}
