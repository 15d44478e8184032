//! Whole training steps: the fused layers, the accumulator and AdamW.

use anyhow::{Context, Result};
use candle_core::{CpuStorage, DType, Module, Shape, Tensor, Var};
use candle_layers::loss::cross_entropy;
use candle_layers::optim::{Accumulator, AdamW, Optimizer, ParamsAdamW};
use candle_layers::*;
use candle_nn::{VarBuilder, VarMap};

use crate::common::*;
use crate::{CPU, network, snapshot};

fn classes(x: &Tensor) -> candle_core::Result<Tensor> {
    Tensor::from_iter((0..x.dim(0)? as u32).map(|row| row % 3), x.device())
}

pub fn take_steps(model: &Sequential, optimiser: &mut AdamW, count: usize) -> Result<()> {
    let first = &model.parameters()[0];
    let x = place(&random((8, 6), 0), first.device(), first.dtype());
    (0..count).try_for_each(|_| Ok(optimiser.backward_step(&cross_entropy(&model.forward(&x)?, &classes(&x)?)?)?))
}

#[test]
fn a_config_starts_and_trains_as_pytorchs_sequential_does() -> Result<()> {
    for device in devices() {
        let mut generator = Generator::new(3);
        let mut model =
            ModelConfig::from_file("tests/data/network.json")?.build(DType::F32, &device, &mut generator)?;
        model.eval();
        let compare = |stage: &str, tolerance| {
            let mut parameters = snapshot(&model).into_iter();
            parameters.try_for_each(|(name, actual)| {
                check_close(&actual, &values(&answer(&format!("{stage}/{name}"))), 0.0, tolerance).context(name)
            })
        };
        compare("start", 1e-6)?;

        let x = Init::Normal(NormalOptions::default()).sample((16, 6), DType::F32, &device, &mut generator)?;
        let params = ParamsAdamW { lr: 0.01, beta1: 0.8, beta2: 0.9, eps: 1e-6, weight_decay: 0.1 };
        let (mut optimiser, mut gradients) =
            (AdamW::new(model.trainable_variables(), params)?, Accumulator::new(&model));
        let mut norms = Vec::new();
        for _ in 0..10 {
            gradients.zero_grad();
            for start in [0, 8] {
                gradients.backward(&cross_entropy(
                    &model.forward(&x.narrow(0, start, 8)?)?,
                    &classes(&x)?.narrow(0, start, 8)?,
                )?)?;
            }
            norms.push(gradients.clip_norm(0.5)?);
            gradients.step(&mut optimiser)?;
        }
        assert!(norms.iter().any(|&norm| norm > 0.5) && norms.iter().any(|&norm| norm < 0.5), "{norms:?}");
        check_close(&norms, &values(&answer("norms")), 1e-4, 0.0)?;
        compare("end", 2e-5)?;
    }
    Ok(())
}

#[test]
fn resuming_gives_the_same_bits() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [weights, state] = ["model", "optimiser"].map(|name| folder.path().join(name));
    for (device, dtype) in targets() {
        let straight = network(0, dtype, &device);
        let mut optimiser = AdamW::new_lr(straight.trainable_variables(), 0.05)?;
        take_steps(&straight, &mut optimiser, 5)?;
        straight.save(&weights)?;
        optimiser.save(&straight, &state)?;
        take_steps(&straight, &mut optimiser, 5)?;

        for random_state in [true, false] {
            let mut resumed = network(1, dtype, &device);
            let mut optimiser = AdamW::new_lr(resumed.trainable_variables().into_iter().rev().collect(), 1.0)?;
            resumed.load_with(&weights, &LoadOptions::default().random_state(random_state))?;
            optimiser.load(&resumed, &state)?;
            take_steps(&resumed, &mut optimiser, 5)?;
            assert_eq!(snapshot(&resumed) == snapshot(&straight), random_state, "{dtype:?}");
        }
        let moments = checkpoint::read(&state, CPU)?;
        assert_eq!(moments["0.weight.exp_avg_sq"].dtype(), if dtype == DType::F64 { dtype } else { DType::F32 });
    }
    Ok(())
}

#[test]
fn adamw_refuses_bad_settings_and_state() -> Result<()> {
    let (file, mut model) = (tempfile::NamedTempFile::new()?, network(0, DType::F32, CPU));
    assert_refused(AdamW::new(vec![], ParamsAdamW { beta2: 1.0, ..Default::default() }), &["beta2", "1"]);
    let mut optimiser = AdamW::new_lr(model.trainable_variables(), 0.1)?;
    model.save(file.path())?;
    assert_refused(optimiser.load(&model, file.path()), &["no AdamW state"]);
    AdamW::new_lr(model.trainable_variables()[1..].into(), 0.5)?.save(&model, file.path())?;
    assert_refused(optimiser.load(&model, file.path()), &["0.weight"]);
    assert_eq!(optimiser.learning_rate(), 0.1);

    optimiser.set_learning_rate(f64::NAN);
    assert_refused(take_steps(&model, &mut optimiser, 1), &["lr", "NaN"]);
    optimiser.set_learning_rate(0.1);
    model.freeze("0")?;
    optimiser.save(&model, file.path())?;
    model.to_dtype(DType::F64)?;
    assert_refused(take_steps(&model, &mut optimiser, 1), &["8.weight", "no optimiser holds"]);
    assert_refused(optimiser.save(&model, file.path()), &["not in this Sequential"]);
    Ok(())
}

#[test]
fn adamw_steps_a_tied_variable_once() -> Result<()> {
    let variable = Var::new(&[1f32], CPU)?;
    let params = ParamsAdamW { lr: 0.25, eps: 0.0, weight_decay: 0.0, ..Default::default() };
    AdamW::new(vec![variable.clone(), variable.clone()], params)?.backward_step(&variable.sum_all()?)?;
    check_close(&values(&variable), &[0.75], 1e-6, 0.0)
}

#[test]
fn the_accumulator_names_what_candles_norm_cuts_off() -> Result<()> {
    let (map, x) = (VarMap::new(), random((4, 3), 0));
    let builder = VarBuilder::from_varmap(&map, DType::F32, CPU);
    let (first, last) = (candle_nn::linear(3, 3, builder.pp("first"))?, candle_nn::linear(3, 1, builder.pp("last"))?);
    let stock = candle_nn::rms_norm(3, 1e-5, builder.pp("norm"))?;
    let gradients_through = |norm: &dyn Module| -> Result<Accumulator> {
        let mut gradients = Accumulator::new(&map);
        gradients.backward(&last.forward(&norm.forward(&first.forward(&x)?)?)?.sum_all()?)?;
        Ok(gradients)
    };
    let mut sgd = candle_nn::SGD::new(map.all_vars(), 0.1)?;
    let (cut, before) = (gradients_through(&stock)?, snapshot(&map));
    assert_eq!(cut.missing(), ["first.bias", "first.weight", "norm.weight"]);
    assert_refused(cut.step(&mut sgd), &["first.bias, first.weight, norm.weight"]);
    assert_eq!(snapshot(&map), before);
    cut.allow_missing(true).step(&mut sgd)?;
    check_close(&snapshot(&map)[2].1, &[before[2].1[0] - 0.4], 0.0, 1e-6)?;

    assert!(gradients_through(&rms_norm(3, 1e-5, builder.pp("norm"))?)?.missing().is_empty());
    assert!(gradients_through(&layer_norm_no_bias(3, 1e-5, builder.pp("norm"))?)?.missing().is_empty());
    Ok(())
}

#[test]
fn half_gradients_accumulate_in_f32() -> Result<()> {
    let mut model = Container::new();
    let weight = model.register_parameter("w", &vector(&[1.0], CPU, DType::BF16))?;
    let mut gradients = Accumulator::new(&model);
    (0..301).try_for_each(|_| gradients.backward(&weight.sum_all()?))?;
    assert_eq!(values(gradients.get("w").unwrap()), [301.0]);
    gradients.backward(&(weight * f64::INFINITY)?)?;
    assert_refused(gradients.clip_norm(1.0), &["inf"]);
    Ok(())
}

#[test]
fn a_fused_run_computes_only_the_gradients_that_are_wanted() -> Result<()> {
    let x = Var::from_tensor(&random((2, 5, 4), 0))?;
    let mut generator = Generator::new(0);
    let mut linear = || LinearOptions::new(4, 4).build(DType::F32, CPU, &mut generator);
    let whole = Sequential::new()
        .with(linear()?)
        .with(Mish::default())
        .with(linear()?)
        .with(ReLU::default())
        .with(Tanh::default())
        .with(linear()?);
    let all = whole.forward(&x)?.sqr()?.backward()?;
    let paths = Vec::from_iter(whole.named_parameters().into_iter().map(|(name, _)| name));

    // Every choice of frozen parameters, with a tracked input and without.
    for choice in 0..(1 << (paths.len() + 1)) - 1 {
        let mut model = whole.clone();
        paths
            .iter()
            .enumerate()
            .filter(|(bit, _)| choice >> bit & 1 == 1)
            .try_for_each(|(_, path)| model.freeze(path))?;
        let input = if choice >> paths.len() == 1 { x.as_detached_tensor() } else { x.as_tensor().clone() };
        let y = model.forward(&input)?;
        let gradients = y.sqr()?.backward()?;
        let tensors = [model.parameters(), vec![input]].concat();
        for tensor in &tensors {
            assert_eq!(gradients.get(tensor).map(values), all.get(tensor).map(values));
        }
        assert_eq!(gradients.get_ids().count(), tensors.iter().filter(|tensor| tensor.is_variable()).count());
    }
    Ok(())
}

#[test]
fn a_layer_used_twice_gets_both_gradients_from_any_thread() -> Result<()> {
    let shared = Linear::new(Var::new(&[[3f32]], CPU)?.into_inner(), Some(Var::new(&[0f32], CPU)?.into_inner()));
    let y = Sequential::new()
        .with(shared.clone())
        .with(shared.clone())
        .with(shared.clone())
        .forward(&Tensor::new(&[2f32], CPU)?)?;
    let gradients = || {
        shared
            .parameters()
            .iter()
            .flat_map(|tensor| values(y.backward().unwrap().get(tensor).unwrap()))
            .collect::<Vec<_>>()
    };
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..50).for_each(|_| assert_eq!(gradients(), [54.0, 13.0])));
        }
    });
    Ok(())
}

/// Past the size at which the product is cut between threads, both ways.
#[test]
fn a_large_linear_layer_matches_candles() -> Result<()> {
    for (rows, inputs, outputs) in [(203, 70, 33), (19, 130, 301)] {
        let tensors = [random((rows, inputs), 0), random((outputs, inputs), 1), random(outputs, 2)];
        let upstream = random((rows, outputs), 3);
        let ours =
            through_autograd(|x| Linear::new(x[1].clone(), Some(x[2].clone())).forward(&x[0]), &tensors, &upstream)?;
        let stock = through_autograd(
            |x| candle_nn::Linear::new(x[1].clone(), Some(x[2].clone())).forward(&x[0]),
            &tensors,
            &upstream,
        )?;
        ours.iter().zip(&stock).try_for_each(|(ours, stock)| check_close(&values(ours), &values(stock), 0.0, 1e-4))?;
    }
    Ok(())
}

#[test]
fn the_accumulators_backward_pass_gives_candles_gradients() -> Result<()> {
    /// Recomputes its layer in the backward pass, as gradient checkpointing does, and records what it finds.
    struct Recompute(Linear, std::sync::mpsc::Sender<bool>);

    impl candle_core::CustomOp1 for Recompute {
        fn name(&self) -> &'static str {
            "recompute"
        }

        fn cpu_fwd(&self, x: &CpuStorage, layout: &candle_core::Layout) -> candle_core::Result<(CpuStorage, Shape)> {
            Ok((x.clone(), layout.shape().clone()))
        }

        fn bwd(&self, x: &Tensor, _: &Tensor, grad: &Tensor) -> candle_core::Result<Option<Tensor>> {
            self.1.send(self.0.forward(&x.detach())?.backward()?.get(self.0.weight()).is_some()).unwrap();
            Ok(Some(grad.clone()))
        }
    }

    // The weight is used twice by our ops, and once by candle's.
    let layer = LinearOptions::new(3, 3).build(DType::F64, CPU, &mut Generator::new(0))?;
    let (sender, found) = std::sync::mpsc::channel();
    let x = random((2, 3), 0).to_dtype(DType::F64)?.apply(&layer)?.apply_op1(Recompute(layer.clone(), sender))?;
    let loss = x.apply(&layer)?.matmul(layer.weight())?.sqr()?.sum_all()?;
    let (mut ours, candles) = (Accumulator::new(&layer), loss.backward()?);
    ours.backward(&loss)?;
    for (name, parameter) in layer.named_parameters() {
        check_close(&values(ours.get(&name).unwrap()), &values(candles.get(&parameter).unwrap()), 1e-13, 0.0)?;
    }
    assert_eq!(Vec::from_iter(found.try_iter()), [true, true]);
    Ok(())
}
