//! RReLU, Dropout and the generator.

use anyhow::Result;
use candle_core::{DType, ModuleT, Tensor, Var};
use candle_layers::*;

use crate::common::*;
use crate::{CPU, network};

const COUNT: usize = 100_000;

fn slopes(layer: &impl ModuleT) -> Vec<f64> {
    values(&layer.forward_t(&vector(&[-1.0; COUNT], CPU, DType::F32), true).unwrap().neg().unwrap())
}

fn correlation(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a - 0.5) * (b - 0.5)).sum::<f64>() * 12.0 / b.len() as f64
}

#[test]
fn rrelu_slopes_are_uniform_and_independent() -> Result<()> {
    let options = RReLUOptions::default().lower(0.25).upper(0.75);
    let layer = RReLU::new(options)?.with_seed(0);
    let unit = |layer: &RReLU| Vec::from_iter(slopes(layer).iter().map(|slope| (slope - 0.25) * 2.0));
    let (first, second, neighbour) = (unit(&layer), unit(&layer), unit(&RReLU::new(options)?.with_seed(1)));

    let noise = 1.0 / (COUNT as f64).sqrt();
    for other in [&second[..], &neighbour, &first[1..], &first[16..], &first[8192..]] {
        assert!(correlation(&first, other).abs() < 4.0 * noise);
    }
    // Kolmogorov and Smirnov's test, at the 0.1% level.
    let mut sorted = first;
    sorted.sort_by(f64::total_cmp);
    assert!(sorted[0] >= 0.0 && sorted[COUNT - 1] <= 1.0);
    assert!(sorted.iter().enumerate().all(|(rank, draw)| (draw - rank as f64 / COUNT as f64).abs() < 1.95 * noise));
    Ok(())
}

#[test]
fn a_seed_repeats_and_nothing_else_does() -> Result<()> {
    let seeded = || RReLU::default().with_seed(7);
    assert_eq!(slopes(&seeded()), slopes(&seeded()));
    let function = |options: RReLUFuncOptions| slopes(&|x: &Tensor| rrelu(x, options.training(true)));
    assert_eq!(function(RReLUFuncOptions::default().seed(7)), slopes(&seeded()));
    assert_ne!(function(RReLUFuncOptions::default()), function(RReLUFuncOptions::default()));
    assert_ne!(slopes(&RReLU::default()), slopes(&RReLU::default()));

    let layer = seeded();
    assert_ne!(slopes(&layer.clone()), slopes(&layer));
    assert_eq!(slopes(&layer.deep_clone()?), slopes(&layer));

    let reset = |generator: &mut Generator| {
        let mut layer = RReLU::default();
        layer.reset(generator).map(|()| slopes(&layer))
    };
    let mut generator = Generator::new(1);
    assert_eq!(reset(&mut generator)?, reset(&mut Generator::new(1))?);
    assert_ne!(reset(&mut generator)?, reset(&mut Generator::new(1))?);
    assert_eq!(
        generator.permutation(20),
        Generator::new(1).permutation(20),
        "seeding a layer doesn't move PyTorch's stream"
    );
    Ok(())
}

#[test]
fn the_backward_pass_uses_its_own_calls_draws() -> Result<()> {
    for (device, dtype) in targets() {
        for layer in [&RReLU::default() as &dyn ModuleT, &Dropout::default()] {
            let x = Var::from_tensor(&vector(&[-1.0; 300], &device, dtype))?;
            let (first, later) = (layer.forward_t(&x, true)?, layer.forward_t(&x, true)?);
            assert_ne!(values(&first), values(&later));
            assert_eq!(values(first.backward()?.get(&x).unwrap()), values(&first.neg()?));
        }
    }
    Ok(())
}

#[test]
fn dropout_keeps_the_mean() -> Result<()> {
    let with = |p| Dropout::new(DropoutOptions::default().p(p)).map(|layer| slopes(&layer.with_seed(0)));
    let kept = with(0.75)?;
    assert!(kept.iter().all(|&value| value == 0.0 || value == 4.0));
    assert!((kept.iter().sum::<f64>() / COUNT as f64 - 1.0).abs() < 4.0 * (3.0 / COUNT as f64).sqrt());
    assert_eq!((with(0.0)?, with(1.0)?), (vec![1.0; COUNT], vec![0.0; COUNT]));
    let x = random(9, 0);
    assert_eq!(values(&dropout(&x, DropoutFuncOptions::default().training(false))?), values(&x));
    Ok(())
}

#[test]
fn a_train_flag_is_never_ignored() -> Result<()> {
    let x = vector(&[-1.0; 4], CPU, DType::F32);
    let is_mean = |y: Tensor| check_close(&values(&y), &[-0.229_166_7; 4], 1e-6, 0.0).is_ok();
    let mut model = Sequential::new().with(Sequential::new().with(Activation::from(RReLU::default())));
    assert!(!is_mean(model.forward(&x)?) && is_mean(model.forward_t(&x, false)?));
    model.eval();
    assert!(is_mean(model.forward(&x)?) && !is_mean(model.forward_t(&x, true)?));
    model.get_mut(0).unwrap().train();
    assert!(!is_mean(model.forward(&x)?), "a child keeps its own mode");
    assert!(is_mean(rrelu(&x, RReLUFuncOptions::default())?));
    Ok(())
}

#[test]
fn a_block_that_stores_no_mode_follows_its_children() -> Result<()> {
    #[derive(Clone, Default)]
    struct Block {
        drop: Dropout,
    }
    impl_layer!(Block { drop });
    impl ModuleT for Block {
        fn forward_t(&self, x: &Tensor, train: bool) -> candle_core::Result<Tensor> {
            self.drop.forward_t(x, train)
        }
    }

    let (mut model, x) = (Sequential::new().with(Block::default()), random(50, 0));
    assert_ne!(values(&model.forward(&x)?), values(&x));
    model.get_mut(0).unwrap().eval();
    assert_eq!(values(&model.forward(&x)?), values(&x));
    Ok(())
}

#[test]
fn fusing_changes_no_draw() -> Result<()> {
    let x = random((5, 6), 0);
    let (fused, apart) = (network(0, DType::F32, CPU), network(0, DType::F32, CPU));
    let linear = apart.get(0).and_then(|layer| layer.downcast_ref::<Linear>()).unwrap();
    let rrelu = apart.get(1).and_then(|layer| layer.downcast_ref::<RReLU>()).unwrap();
    let head = Sequential::new()
        .with(linear.clone())
        .with(fused.get(1).and_then(|layer| layer.downcast_ref::<RReLU>()).unwrap().clone());
    assert_eq!(values(&head.forward(&x)?), values(&rrelu.forward(&linear.forward_t(&x, true)?)?));
    Ok(())
}

#[test]
fn a_generator_resumes_from_any_point() -> Result<()> {
    let mut generator = Generator::new(5);
    let draw = |generator: &mut Generator, count| {
        Init::Normal(NormalOptions::default()).sample(count, DType::F64, CPU, generator).map(|x| values(&x))
    };
    for count in [3, 0, 700, 1] {
        draw(&mut generator, count)?;
        let mut resumed: Generator = serde_json::from_str(&serde_json::to_string(&generator)?)?;
        assert_eq!(draw(&mut resumed, 5)?, draw(&mut generator, 5)?);
        let mut twice: Generator = serde_json::from_str(&serde_json::to_string(&resumed)?)?;
        assert_eq!(draw(&mut twice, 2000)?, draw(&mut generator, 2000)?);
    }
    let short = r#"{"version": 1, "seed": 0, "streams": 0, "spare_normal": null, "upcoming": [1]}"#;
    assert_refused(serde_json::from_str::<Generator>(short), &["624"]);
    Ok(())
}
