//! A train flag reaches every layer, however it is wrapped.

use anyhow::Result;
use candle_core::{DType, Module, ModuleT, Tensor, Var};
use candle_layers::lora::LoraOptions;
use candle_layers::*;

use crate::CPU;
use crate::common::*;

const SIZE: usize = 64;

fn ones() -> Tensor {
    Tensor::ones((1, SIZE), DType::F32, CPU).unwrap()
}

fn drops(y: candle_core::Result<Tensor>) -> bool {
    values(&y.unwrap()) != [1.0; SIZE]
}

fn dropout() -> Dropout {
    Dropout::default().with_seed(0)
}

type Forward = fn(&Wrapper, &Tensor) -> candle_core::Result<Tensor>;

/// A `Module`, at which candle drops the flag.
#[derive(Clone)]
struct Wrapper {
    dropout: Dropout,
    inner: Sequential,
    unlisted: Dropout,
    training: bool,
    forward: Forward,
}

impl_layer!(Wrapper { dropout, inner }, training: training);

impl Module for Wrapper {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        (self.forward)(self, x)
    }
}

fn wrapper(forward: Forward) -> Wrapper {
    let inner = Sequential::new().with(dropout());
    Wrapper { dropout: dropout(), inner, unlisted: dropout(), training: true, forward }
}

fn wrapping(forward: Forward) -> Sequential {
    Sequential::new().with(wrapper(forward))
}

const WAYS_TO_DROP: [Forward; 6] = [
    |this, x| this.dropout.forward(x),
    |this, x| this.inner.forward(x),
    |this, x| this.unlisted.forward(x),
    |this, x| this.unlisted.forward_t(x, this.training),
    |this, x| this.unlisted.forward_t(x, this.is_training()),
    |this, x| std::thread::scope(|scope| scope.spawn(|| this.dropout.forward(x)).join().unwrap()),
];

#[test]
fn the_flag_and_the_stored_mode_reach_a_dropout_however_it_is_wrapped() {
    let captured = dropout();
    let mut models = vec![Sequential::new().with(Functional::new(move |x| captured.forward(x)))];
    models.extend(WAYS_TO_DROP.map(wrapping));
    let nested = Vec::from_iter(models.iter().map(|model| Sequential::new().with(model.clone())));
    for (index, mut model) in models.into_iter().chain(nested).enumerate() {
        for stored in [None, Some(false), Some(true)] {
            if let Some(training) = stored {
                model.set_training(training);
            }
            for flag in [false, true] {
                assert_eq!(drops(model.forward_t(&ones(), flag)), flag, "model {index} in mode {stored:?}");
            }
            assert_eq!(drops(model.forward(&ones())), stored != Some(false), "model {index}");
        }
    }
}

/// A `ModuleT` that hands its flag to a `Module`.
#[derive(Clone)]
struct Outer<M> {
    inner: M,
}

impl_layer!(impl<M> candle_layers::Layer for Outer<M> where M: Layer + Clone { inner });

impl<M: Module> ModuleT for Outer<M> {
    fn forward_t(&self, x: &Tensor, train: bool) -> candle_core::Result<Tensor> {
        x.apply_t(&self.inner, train)
    }
}

#[test]
fn a_users_struct_needs_no_sequential_around_it() {
    for (index, inner) in WAYS_TO_DROP.map(wrapper).into_iter().enumerate() {
        let mut model = Outer { inner };
        for stored in [None, Some(false), Some(true)] {
            if let Some(training) = stored {
                model.set_training(training);
            }
            for flag in [false, true] {
                let outputs = [model.forward_t(&ones(), flag), model.inner.forward_t(&ones(), flag)];
                assert_eq!(outputs.map(drops), [flag; 2], "model {index} in mode {stored:?}");
            }
            assert_eq!(model.is_training(), stored != Some(false));
        }
    }
}

#[test]
fn a_struct_of_several_inputs_keeps_its_own_forward_t() {
    #[derive(Clone)]
    struct Masked<A> {
        dropout: A,
    }
    impl_layer!(impl<A: Layer + Clone> Layer for Masked<A> { dropout });
    impl<A: ModuleT> Masked<A> {
        fn forward_t(&self, x: &Tensor, mask: &Tensor, train: bool) -> candle_core::Result<Tensor> {
            self.dropout.forward_t(x, train)? * mask
        }
    }

    let model = Masked { dropout: dropout() };
    assert_eq!([false, true].map(|flag| drops(model.forward_t(&ones(), &ones(), flag))), [false, true]);
}

#[test]
fn training_overrides_the_evaluation_of_the_whole_and_not_of_a_part() {
    #[derive(Clone)]
    struct Net {
        backbone: Sequential,
        head: Option<Linear>,
    }
    impl_layer!(Net { backbone, head });
    impl Module for Net {
        fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
            self.backbone.forward(x)
        }
    }

    for is_whole in [false, true] {
        for new_head in [None, Some(Linear::new(ones(), None))] {
            let mut model = Net { backbone: Sequential::new().with(dropout()), head: None };
            if is_whole {
                model.eval()
            } else {
                model.backbone.eval()
            }
            model.head = new_head;
            let outputs = [model.forward_t(&ones(), true), Sequential::new().with(model).forward_t(&ones(), true)];
            assert_eq!(outputs.map(drops), [is_whole; 2]);
        }
    }
}

#[test]
fn a_layer_keeps_a_mode_that_it_was_given() -> Result<()> {
    let always = wrapping(|this, x| this.dropout.forward_t(x, true));
    assert!(drops(always.forward_t(&ones(), false)));

    let mut model = wrapping(|this, x| this.dropout.forward(x));
    model.modules_at_mut(["0.dropout"])?[0].eval();
    assert!(!drops(model.forward(&ones())));
    Ok(())
}

#[test]
fn the_flag_ends_with_its_call() {
    let failing = Sequential::new().with(Functional::new(|_| candle_core::bail!("no")));
    assert!(failing.forward_t(&ones(), false).is_err());
    assert!(drops(dropout().forward(&ones())));
}

#[test]
fn a_recomputed_closure_runs_again_under_the_same_flag() -> Result<()> {
    let model = wrapping(|this, x| {
        let dropout = this.unlisted.clone();
        autograd::recompute([x], move |[x]| dropout.forward(x))
    });
    let x = Var::from_tensor(&ones())?;
    let gradients = autograd::backward(&model.forward_t(&x, false)?)?;
    assert_eq!(values(gradients.get(&x).unwrap()), [1.0; SIZE]);
    Ok(())
}

#[test]
fn evaluation_leaves_a_wrapped_norms_statistics_alone() -> Result<()> {
    let norm = BatchNorm1dOptions::new(1).build(DType::F32, CPU, &mut Generator::new(0))?;
    let captured = norm.clone();
    let model = Sequential::new().with(Functional::new(move |x| captured.forward(x)));
    let x = Tensor::new(&[[1f32], [3.0]], CPU)?;
    model.forward_t(&x, false)?;
    assert_eq!(values(norm.running_mean().unwrap()), [0.0]);
    model.forward_t(&x, true)?;
    check_close(&values(norm.running_mean().unwrap()), &[0.2], 1e-6, 0.0)
}

#[test]
fn the_flag_reaches_the_dropout_of_a_wrapped_adapter() -> Result<()> {
    let mut layers = vec![Linear::new(Tensor::eye(SIZE, DType::F32, CPU)?, None)];
    lora::attach(&mut layers, &LoraOptions::new(["0"]).r(1).lora_alpha(1.0).lora_dropout(0.3), &mut Generator::new(0))?;
    layers.trainable_variables().iter().try_for_each(|factor| Init::Ones.fill(factor, &mut Generator::new(0)))?;
    let outer = Outer { inner: layers[0].clone() };
    let model = Sequential::new().with(Functional::new(move |x| x.apply(&layers[0])));
    for flag in [false, true] {
        for y in [model.forward_t(&ones(), flag)?, outer.forward_t(&ones(), flag)?] {
            assert_eq!(values(&y) != [65.0; SIZE], flag);
        }
    }
    Ok(())
}

#[test]
fn one_childs_mode_is_not_its_siblings() {
    #[derive(Clone)]
    struct Net {
        backbone: ReLU,
        dropout: Dropout,
    }
    impl_layer!(Net { backbone, dropout });
    impl Module for Net {
        fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
            self.dropout.forward(&self.backbone.forward(x)?)
        }
    }

    let mut net = Net { backbone: ReLU::default(), dropout: dropout() };
    net.backbone.eval();
    assert!(drops(Sequential::new().with(net).forward(&ones())));
}

#[test]
fn a_captured_teacher_stays_in_evaluation() -> Result<()> {
    let teacher = Sequential::new().with(dropout()).inference_copy()?;
    let model = Sequential::new().with(Functional::new(move |x| teacher.forward(x)));
    assert!(!drops(model.forward_t(&ones(), true)));

    let captured = dropout();
    assert!(!drops(Functional::new(move |x| captured.forward(x)).forward_t(&ones(), false)));
    Ok(())
}
