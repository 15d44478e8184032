//! A tensor that is written between a forward pass and its backward pass.

use anyhow::{Context, Result};
use candle_core::backprop::GradStore;
use candle_core::{DType, Module, ModuleT, Tensor, Var};
use candle_layers::autograd::{backward, grad, recompute};
use candle_layers::functional::{add, mul};
use candle_layers::optim::{AdamW, Optimizer};
use candle_layers::*;

use crate::common::table::all_ops;
use crate::common::*;
use crate::{CPU, PASSES, gradient, linear, random_variable, tanh, variable};

const STALE: [&str; 2] = ["has changed since", "run the forward pass again"];

fn step(variables: &[Tensor]) -> Result<()> {
    let mut gradients = GradStore::default();
    for variable in variables {
        gradients.insert(variable, variable.ones_like()?);
    }
    let variables = variables.iter().map(Var::from_tensor).collect::<Result<_, _>>()?;
    Ok(AdamW::new_lr(variables, 0.5)?.step(&gradients)?)
}

fn scalar_layer(weight: f32) -> Result<Linear> {
    Ok(Linear::new(variable(&Tensor::new(&[[weight]], CPU)?), None))
}

#[test]
fn a_discriminator_that_steps_too_early_is_found_out() -> Result<()> {
    for (_, pass) in PASSES {
        let [generator, discriminator] = [scalar_layer(1.0)?, scalar_layer(2.0)?];
        let fake = generator.forward(&Tensor::new(&[[1f32]], CPU)?)?;
        let early = discriminator.forward(&fake)?;
        step(&discriminator.parameters())?;
        assert_refused(pass(&early), &["linear", "[1, 1]", STALE[0], STALE[1]]);

        // The generator's part of the graph is still good.
        let gradients = pass(&discriminator.forward(&fake)?)?;
        assert_eq!(gradient(&gradients, generator.weight())?, values(discriminator.weight()));
    }
    Ok(())
}

#[test]
fn every_kind_of_write_is_noticed() -> Result<()> {
    type Write = fn(&mut Linear) -> Result<()>;
    let writes: [(&str, Write); 6] = [
        ("a step", |layer| step(&layer.parameters())),
        ("a load", |layer| load_from_a_file_in(DType::F32, layer)),
        ("a load that casts", |layer| load_from_a_file_in(DType::F64, layer)),
        ("a reset", |layer| Ok(layer.reset(&mut Generator::new(1))?)),
        ("a fill of a view", |layer| {
            Ok(Init::Zeros.fill(&layer.weight().detach().narrow(0, 17, 1)?, &mut Generator::new(0))?)
        }),
        ("max_norm", |layer| {
            let options = EmbeddingFuncOptions::default().max_norm(0.01);
            Ok(functional::embedding(&Tensor::new(&[17u32], CPU)?, layer.weight(), options).map(drop)?)
        }),
    ];
    for device in devices() {
        for (name, write) in writes {
            // Too many rows for a sample to find the one that changes.
            let mut layer = LinearOptions::new(2, 5000).build(DType::F32, &device, &mut Generator::new(0))?;
            let x = variable(&random((1, 2), 0).to_device(&device)?);
            let y = layer.forward(&x)?;
            write(&mut layer).context(name)?;
            assert_refused(grad(&y, [&x]), &STALE);
            PASSES.iter().for_each(|(_, pass)| assert_refused(pass(&y), &STALE));
        }
    }
    Ok(())
}

fn load_from_a_file_in(dtype: DType, layer: &mut Linear) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    layer.options().build(dtype, CPU, &mut Generator::new(1))?.save(file.path())?;
    Ok(layer.load(file.path()).map(drop)?)
}

#[test]
fn a_running_statistic_is_noticed() -> Result<()> {
    let norm = BatchNorm1dOptions::new(2).build(DType::F32, CPU, &mut Generator::new(0))?;
    let y = mul(&random_variable(2, 0), &norm.buffers()[1])?;
    norm.forward_t(&random((4, 2), 1), true)?;
    assert_refused(backward(&y), &["mul", STALE[0]]);
    Ok(())
}

#[test]
fn every_op_gives_the_gradient_of_its_forward_pass_or_an_error() -> Result<()> {
    for op in all_ops() {
        for written in 0..op.inputs.len() {
            let shapes = op.inputs.iter().map(|input| input.shape(&[2, 3, 4]));
            let inputs = Vec::from_iter(shapes.zip(0..).map(|(shape, seed)| random_variable(shape, seed)));
            let y = (op.run)(&inputs)?;
            let loss = mul(&y, random(y.shape(), 9))?;
            let all = |gradients: GradStore| Vec::from_iter(inputs.iter().map(|x| gradient(&gradients, x).unwrap()));
            let expected = all(loss.backward()?);
            step(&inputs[written..=written])?;
            match loss.backward() {
                Ok(gradients) => assert_eq!(all(gradients), expected, "{}, input {written}", op.name),
                refused => assert_refused(refused, &STALE),
            }
        }
    }
    Ok(())
}

#[test]
fn what_no_backward_pass_reads_may_change() -> Result<()> {
    let layer = linear(3, 2, 0);
    let x = random((4, 3), 0);
    // The input needs no gradient, so the weight is not kept.
    let y = add(&layer.forward(&x)?, layer.bias().context("no bias")?)?;
    step(&layer.parameters())?;
    check_close(&gradient(&backward(&y)?, layer.weight())?, &values(&x.sum(0)?).repeat(2), 1e-6, 0.0)
}

#[test]
fn candles_own_optimisers_are_noticed_on_the_cpu() -> Result<()> {
    for weight in [random_variable((300, 300), 0), random_variable((300, 300), 1).t()?] {
        let stored = Var::from_tensor(weight.sorted_nodes().last().context("no variable")?)?;
        let y = Linear::new(weight, None).forward(&random_variable((1, 300), 2))?;
        candle_nn::SGD::new(vec![stored], 1e-3)?.backward_step(&y)?;
        assert_refused(y.backward(), &["linear", STALE[0]]);
    }
    Ok(())
}

#[test]
fn a_variable_that_one_of_candles_ops_read_is_noticed_by_our_passes() -> Result<()> {
    let [x, weight] = [0, 1].map(|seed| random_variable((2, 2), seed));
    let kept_view = weight.t()?;
    let hidden = tanh(&x)?;
    let early = hidden.matmul(&kept_view)?;
    step(std::slice::from_ref(&weight))?;
    assert_refused(backward(&tanh(&early)?), &["one of candle's ops", "[2, 2]", STALE[0]]);

    let filled = random_variable((2, 2), 2);
    let early = x.matmul(&filled)?;
    Init::Zeros.fill(&filled.detach(), &mut Generator::new(0))?;
    assert_refused(backward(&early), &["one of candle's ops"]);

    // Neither an old view of the weight nor an old tensor beside it is stale.
    let hidden = tanh(&x)?;
    step(std::slice::from_ref(&weight))?;
    let gradients = backward(&hidden.matmul(&kept_view)?)?;
    check_close(&gradient(&gradients, &weight)?, &values(&hidden.sum(0)?).repeat(2), 1e-6, 0.0)
}

#[test]
fn a_recomputed_block_notices_its_weights() -> Result<()> {
    let layer = linear(3, 3, 0);
    let held = layer.clone();
    let y = recompute([&random((2, 3), 0)], move |[x]| held.forward(x))?;
    step(&layer.parameters())?;
    assert_refused(backward(&y), &["recompute", STALE[0]]);
    Ok(())
}

#[test]
fn a_thread_that_steps_a_weight_neither_blocks_nor_misleads_one_that_reads_it_twice() -> Result<()> {
    const ROUNDS: usize = 3000;
    let weight = random_variable((1, 1), 0);
    let (done, finished) = std::sync::mpsc::channel();
    let [stepped, read] = [weight.clone(), weight];
    let stepper_done = done.clone();
    std::thread::spawn(move || stepper_done.send((0..ROUNDS).try_for_each(|_| step(std::slice::from_ref(&stepped)))));
    std::thread::spawn(move || {
        let round = |round| {
            scaled_dot_product_attention(&read, &read, &read, None, Default::default())?;
            let square =
                if round % 2 == 0 { mul(&read, &read)? } else { Linear::new(read.clone(), None).forward(&read)? };
            match backward(&square) {
                Ok(gradients) => {
                    let halves = gradient(&gradients, &read)?.into_iter().map(|twice| (twice / 2.0).powi(2));
                    check_close(&Vec::from_iter(halves), &values(&square), 1e-6, 0.0)
                }
                Err(error) if error.to_string().contains(STALE[0]) => Ok(()),
                Err(error) => Err(error.into()),
            }
        };
        done.send((0..ROUNDS).try_for_each(round))
    });
    // A deadlock fails the test instead of hanging it.
    (0..2).try_for_each(|_| finished.recv_timeout(std::time::Duration::from_secs(300))?)
}
