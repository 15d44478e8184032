//! `Layer`, `AsLayer`, `Container`, and the public forms of `impl_layer!`.

use std::any::Any;

use candle_core::{DType, Result, Tensor, Var};
use candle_layers::{
    Activation, AsLayer, Container, Generator, Init, Layer, Linear, Member, MemberMut, ReLU, Visitor, VisitorMut,
    impl_layer,
};

use crate::check::{CPU, close, matrix, names, shareable, variable, vector};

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
        "size=2".into()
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

    fn is_serializable(&self) -> bool {
        false
    }
}

/// No method is required.
#[derive(Clone)]
struct Bare;

impl Layer for Bare {}

/// A field of every kind that the macro takes.
#[derive(Clone)]
struct Block {
    r#in: ByHand,
    heads: Vec<Linear>,
    gain: Tensor,
    absent: Option<Tensor>,
    boxed: Option<Box<dyn Layer>>,
    mask: Tensor,
    mode: bool,
}

impl_layer!(Block { r#in, heads, gain, absent, boxed }, buffers: { mask }, training: mode);

/// The const parameter gives each form of the macro a type of its own.
#[derive(Clone)]
struct Form<const N: usize> {
    a: Tensor,
    b: Tensor,
    flag: bool,
}

impl_layer!(Form<0> {});
impl_layer!(Form<1> { a, b });
impl_layer!(Form<2> { a }, buffers: { b });
impl_layer!(Form<3> { a }, training: flag);
candle_layers::impl_layer!(Form<4> { b, }, buffers: { a, }, training: flag,);

fn block() -> Block {
    let scale = variable(vector(&[2.0, 3.0]));
    Block {
        r#in: ByHand { scale, count: vector(&[7.0]), act: ReLU::default(), training: true },
        heads: vec![Linear::new(variable(matrix([[4.0, 5.0, 6.0]])), None)],
        gain: variable(vector(&[1.0])),
        absent: None,
        boxed: Some(Box::new(Bare)),
        mask: vector(&[8.0]),
        mode: true,
    }
}

pub fn run() -> Result<()> {
    forms();
    listing();
    visiting()?;
    modes();
    changing()?;
    trait_objects();
    container()
}

fn forms() {
    #[track_caller]
    fn check<const N: usize>(parameters: &[&str], buffers: &[&str], stores_mode: bool)
    where
        Form<N>: Layer,
    {
        let mut form = Form::<N> { a: vector(&[1.0]), b: vector(&[2.0]), flag: true };
        assert_eq!(names(form.named_parameters()), parameters);
        assert_eq!(names(form.named_buffers()), buffers);
        form.eval();
        assert_eq!((form.own_mode(), form.flag), (stores_mode.then_some(false), !stores_mode));
    }
    check::<0>(&[], &[], false);
    check::<1>(&["a", "b"], &[], false);
    check::<2>(&["a"], &["b"], false);
    check::<3>(&["a"], &[], true);
    check::<4>(&["b"], &["a"], true);
}

/// Through a trait object, which these methods must keep allowing.
fn listing() {
    let block: &dyn Layer = &block();
    let kinds = |layers: Vec<&dyn Layer>| Vec::from_iter(layers.into_iter().map(Layer::name));
    let joined = |tensors: Vec<Tensor>| Tensor::cat(&Vec::from_iter(tensors.iter().flat_map(Tensor::flatten_all)), 0);
    assert_eq!(names(block.named_parameters()), ["gain", "in.scale", "heads.0.weight"]);
    close(&joined(block.parameters()).unwrap(), &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    assert_eq!(block.parameter_count(), 6);
    assert_eq!(names(block.named_buffers()), ["mask", "in.count"]);
    close(&joined(block.buffers()).unwrap(), &[8.0, 7.0]);
    assert_eq!(names(block.named_children()), ["in", "heads", "boxed"]);
    assert_eq!(kinds(block.children()), ["Scale", "ModuleList", "Bare"]);
    assert_eq!(names(block.named_modules()), ["", "in", "in.act", "heads", "heads.0", "boxed"]);
    assert_eq!(kinds(block.modules()), ["Block", "Scale", "ReLU", "ModuleList", "Linear", "Bare"]);

    let by_hand = block.children()[0];
    assert_eq!(by_hand.own_settings(), "size=2");
    assert_eq!((block.is_serializable(), by_hand.is_serializable()), (true, false));
    assert!(block.summary().contains("(in): Scale(size=2"));
    assert_eq!(block.to_string(), block.summary());
}

fn visiting() -> Result<()> {
    let (mut block, mut seen) = (block(), Vec::new());
    block.visit(&mut |name, member| match member {
        Member::Parameter(_) => seen.push(format!("parameter {name}")),
        Member::Buffer(_) => seen.push(format!("buffer {name}")),
        Member::Child(_) => seen.push(format!("child {name}")),
        _ => {}
    });
    assert_eq!(seen, ["child in", "child heads", "parameter gain", "child boxed", "buffer mask"]);

    block.visit_mut(&mut |_, member| {
        if let MemberMut::Buffer(tensor) = member {
            *tensor = tensor.neg()?;
        }
        Ok(())
    })?;
    close(&block.mask, &[-8.0]);

    block.apply(&mut |path, layer| {
        layer.set_own_mode(path != "in.act");
        Ok(())
    })?;
    assert_eq!((block.r#in.training, block.r#in.act.own_mode()), (true, Some(false)));
    Ok(())
}

fn modes() {
    let mut block = block();
    let state = |block: &Block| [block.mode, block.r#in.training, block.heads[0].is_training()];
    block.eval();
    assert_eq!(state(&block), [false; 3]);
    block.train();
    assert_eq!(state(&block), [true; 3]);
    block.set_training(false);
    assert_eq!(state(&block), [false; 3]);
}

fn changing() -> Result<()> {
    let mut block = block();
    let (copy, view): (Block, Block) = (block.deep_clone()?, block.inference_copy()?);
    block.reset(&mut Generator::new(0))?;
    close(&block.r#in.scale, &[1.0, 1.0]);
    close(&copy.r#in.scale, &[2.0, 3.0]);
    close(&view.r#in.scale, &[1.0, 1.0]);
    assert!(!view.is_training() && view.trainable_variables().is_empty());

    let block: &mut dyn Layer = &mut block;
    let sizes = |variables: Vec<Var>| Vec::from_iter(variables.iter().map(|variable| variable.elem_count()));
    block.freeze("in")?;
    assert_eq!(sizes(block.trainable_variables()), [1, 3]);
    block.unfreeze("in.scale")?;
    assert_eq!(sizes(block.trainable_variables()), [1, 2, 3]);
    assert!(block.freeze("nowhere").is_err());

    block.to_dtype(DType::F32)?;
    assert!(block.parameters().iter().chain(&block.buffers()).all(|tensor| tensor.dtype() == DType::F32));
    // What doesn't move stays the same variable.
    let id = block.parameters()[0].id();
    block.to_device(CPU)?;
    assert_eq!(block.parameters()[0].id(), id);
    Ok(())
}

fn trait_objects() {
    let mut activation = Activation::from(ReLU::default());
    AsLayer::as_layer_mut(&mut activation).downcast_mut::<ReLU>().unwrap().eval();
    assert!(!AsLayer::as_layer(&activation).downcast_ref::<ReLU>().unwrap().is_training());
    assert!(activation.as_layer().downcast_ref::<Linear>().is_none());

    let boxed: Box<dyn Layer> = AsLayer::boxed(&activation);
    assert_eq!(Box::clone(&boxed).to_string(), "ReLU()");
    assert!((&*boxed as &dyn Any).is::<Activation>());
    assert_eq!(Layer::name(&Box::new(Bare)), "Bare");
    shareable(&boxed);
}

fn container() -> Result<()> {
    assert!(Container::default().children().is_empty());
    let mut container = Container::new();
    container.register_module("act", ReLU::default())?;
    container.register_buffer("mask", &vector(&[3.0]))?;
    let weight: Tensor = container.register_parameter("weight", &vector(&[1.0, 2.0]))?;
    assert!(container.register_module("act", Bare).is_err());

    assert_eq!(container.trainable_variables()[0].id(), weight.id());
    assert_eq!(names(container.clone().named_buffers()), ["mask"]);
    close(container.tensor("weight").unwrap(), &[1.0, 2.0]);
    assert!(container.to_string().contains("(act): ReLU()"));
    shareable(&container);

    container.module_mut("act").unwrap().eval();
    assert!(!container.module("act").unwrap().is_training());
    let removed: Box<dyn Layer> = container.unregister_module("act")?;
    assert_eq!(removed.name(), "ReLU");
    assert!(container.module("act").is_none());
    Ok(())
}
