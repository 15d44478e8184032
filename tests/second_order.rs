//! Second derivatives. They have a process of their own, because candle reads an environment variable for them.

mod common;

use anyhow::{Context, Result};
use candle_core::{DType, Device, ModuleT, Tensor, Var};
use candle_layers::*;
use common::table::{ELEMENTWISE, Medley, functional_ops, other_ops};
use common::*;

/// The gradient of the sum, as a tensor that can be differentiated again. Each thread reads the variable once.
fn derivative(y: &Tensor, x: &Tensor) -> Result<Tensor> {
    y.backward()?.remove(x).context("no gradient")
}

fn keep_backward_graphs() {
    static SET: std::sync::Once = std::sync::Once::new();
    // SAFETY: each test starts here, so no other thread is reading the environment yet.
    SET.call_once(|| unsafe { std::env::set_var("CANDLE_GRAD_DO_NOT_DETACH", "1") });
}

#[test]
fn elementwise_ops_match_pytorch() -> Result<()> {
    keep_backward_graphs();
    for (device, dtype) in targets() {
        let x = Var::from_tensor(&place(&answer("points"), &device, dtype))?;
        for row in ELEMENTWISE {
            let curvature = derivative(&derivative(&row.activation().forward_t(&x, false)?, &x)?, &x)?;
            let absolute = if dtype == DType::F64 { 1e-13 } else { 1e-6 };
            check_close(&values(&curvature), &values(&answer(row.json).get(2)?), 2.0 * epsilon(dtype), absolute)
                .with_context(|| format!("{}, {dtype:?}", row.json))?;
        }
    }
    Ok(())
}

#[test]
fn a_users_formula_matches_finite_differences() -> Result<()> {
    keep_backward_graphs();
    let layer = Custom::new(Medley, [1.5])?;
    let slope = |x: &Tensor| {
        let x = if x.is_variable() { x.clone() } else { Var::from_tensor(x)?.into_inner() };
        // The square makes the gradient that enters the backward pass depend on x too.
        derivative(&layer.forward_t(&x, false)?.sqr()?, &x).map_err(candle_core::Error::msg)
    };
    Ok(check_gradient(&slope, &random(20, 0))?)
}

#[test]
fn a_users_formula_bends_where_its_slope_is_zero() -> Result<()> {
    struct Bell;

    impl Formula for Bell {
        const NAME: &str = "Bell";
        const OPTIONS: [&str; 0] = [];

        #[inline(always)]
        fn value<R: Real>(x: R, _: [R; 0]) -> R {
            (-x * x).exp()
        }
    }

    keep_backward_graphs();
    let x = Var::new(&[0f32], &Device::Cpu)?;
    assert_eq!(values(&derivative(&derivative(&Custom::new(Bell, [])?.forward_t(&x, false)?, &x)?, &x)?), [-2.0]);
    Ok(())
}

#[test]
fn a_gradient_penalty_matches_pytorch() -> Result<()> {
    keep_backward_graphs();
    for device in devices() {
        let mut generator = Generator::new(4);
        let mut linear = |inputs, outputs, bias| {
            LinearOptions::new(inputs, outputs).bias(bias).build(DType::F32, &device, &mut generator)
        };
        let model = Sequential::new()
            .with(linear(3, 5, true)?)
            .with(SiLU::default())
            .with(linear(5, 4, true)?)
            .with(Tanh::default())
            .with(linear(4, 1, false)?);
        let x = Var::from_tensor(&Init::Normal(NormalOptions::default()).sample(
            (6, 3),
            DType::F32,
            &device,
            &mut generator,
        )?)?;
        let gradients = derivative(&model.forward(&x)?, &x)?.sqr()?.sum_all()?.backward()?;
        for (name, parameter) in model.named_parameters() {
            let actual = gradients.get(&parameter).context("no gradient")?;
            check_close(&values(actual), &values(&answer(&format!("penalty/{name}"))), 1e-4, 1e-8).context(name)?;
        }
    }
    Ok(())
}

#[test]
fn what_is_not_supported_is_an_error_and_never_a_zero() -> Result<()> {
    keep_backward_graphs();
    let x = Var::new(&[0f32], &Device::Cpu)?;
    let second = derivative(&derivative(&silu(&x, SiLUOptions::default())?, &x)?, &x)?;
    assert_eq!(values(&second), [0.5]);
    assert_refused(derivative(&second, &x), &["silu", "third derivatives"]);

    for op in other_ops().iter().filter(|op| !op.name.contains("linear") && !op.name.starts_with("prelu")) {
        let inputs =
            op.inputs.iter().map(|input| Ok(Var::from_tensor(&random(input.shape(&[2, 3, 4]), 0))?.into_inner()));
        let inputs: Vec<Tensor> = inputs.collect::<Result<_>>()?;
        let first = derivative(&(op.run)(&inputs)?, &inputs[0])?;
        assert_refused(derivative(&first, &inputs[0]), &["second derivatives"]);
    }
    Ok(())
}

#[test]
fn prelu_has_second_derivatives_in_both_inputs() -> Result<()> {
    keep_backward_graphs();
    let (x, weight) = (Var::new(&[[-2f32, 3.0]], &Device::Cpu)?, Var::new(&[0.25f32, 0.5], &Device::Cpu)?);
    // For y = prelu(x)², the slope is 2w²x below zero and 2x above.
    let slope = derivative(&prelu(&x, &weight)?.sqr()?, &x)?;
    assert_eq!(values(&slope), [-0.25, 6.0]);
    assert_eq!(values(&derivative(&slope, &x)?), [0.125, 2.0]);
    assert_eq!(values(&derivative(&slope, &weight)?), [-2.0, 0.0]);
    Ok(())
}

#[test]
fn sums_views_and_recomputation_have_second_derivatives() -> Result<()> {
    use functional::{add, cat, mul, narrow, reshape, transpose};

    keep_backward_graphs();
    let x = Var::new(&[1f32, 2.0, 3.0, 4.0], &Device::Cpu)?;
    let cubes = autograd::recompute([&x], |[x]| mul(&mul(x, x)?, x))?;
    // The first column of [[a³, b³], [c³, d³]], and then all four again with x added.
    let column = narrow(&transpose(&reshape(&cubes, (2, 2))?, 0, 1)?, 0, 0, 1)?;
    let y = cat(&[reshape(&column, 2)?, add(&cubes, &x)?], 0)?;
    let slope = autograd::backward(&y)?.remove(&x).context("no gradient")?;
    assert_eq!(values(&slope), [7.0, 13.0, 55.0, 49.0]);
    assert_eq!(values(&derivative(&slope, &x)?), [12.0, 12.0, 36.0, 24.0]);
    Ok(())
}

/// Holds the gradients of `x` and of `others`, as one function of `x`, against finite differences.
fn check_second_derivatives(
    function: &dyn Fn(&Tensor) -> candle_core::Result<Tensor>,
    x: &Tensor,
    others: &[Tensor],
) -> Result<()> {
    let slopes = |x: &Tensor| {
        let x = if x.is_variable() { x.clone() } else { Var::from_tensor(x)?.into_inner() };
        let y = function(&x)?;
        // The square makes the gradient that enters the backward pass depend on x too.
        let gradients = (&y + random(y.shape(), 1).to_dtype(DType::F64)?)?.sqr()?.backward()?;
        let slopes = [&x].into_iter().chain(others).map(|tensor| gradients.get(tensor).unwrap().flatten_all());
        Tensor::cat(&slopes.collect::<candle_core::Result<Vec<_>>>()?, 0)
    };
    Ok(check_gradient(&slopes, x)?)
}

fn variable(shape: &[usize], seed: u64) -> Result<Tensor> {
    Ok(Var::from_tensor(&random(shape, seed).to_dtype(DType::F64)?)?.into_inner())
}

#[test]
fn arithmetic_views_linear_and_prelu_match_finite_differences_in_each_input() -> Result<()> {
    keep_backward_graphs();
    let layers = other_ops().into_iter().filter(|op| op.name.starts_with("linear") || op.name.starts_with("prelu"));
    for op in functional_ops().into_iter().chain(layers) {
        let inputs = op.inputs.iter().zip(0..).map(|(input, seed)| variable(&input.shape(&[2, 3, 4]), seed));
        let inputs: Vec<Tensor> = inputs.collect::<Result<_>>()?;
        for index in 0..inputs.len() {
            let (before, after) = (&inputs[..index], &inputs[index + 1..]);
            let function = |x: &Tensor| (op.run)(&[before, std::slice::from_ref(x), after].concat());
            check_second_derivatives(&function, &inputs[index], &[before, after].concat())
                .with_context(|| format!("{}, input {index}", op.name))?;
        }
    }
    Ok(())
}

#[test]
fn an_adapted_layer_matches_finite_differences() -> Result<()> {
    keep_backward_graphs();
    let generator = &mut Generator::new(0);
    let mut layers = vec![LinearOptions::new(4, 3).build(DType::F64, &Device::Cpu, generator)?];
    lora::attach(&mut layers, &lora::LoraOptions::new(["0"]).r(2), generator)?;
    layers.unfreeze("")?;
    for parameter in layers.trainable_variables() {
        Init::Normal(NormalOptions::default()).fill(&parameter, generator)?;
    }
    check_second_derivatives(&|x| layers[0].forward_t(x, false), &variable(&[2, 3, 4], 0)?, &layers.parameters())
}

#[test]
fn a_broadcast_in_a_half_type_is_summed_in_f32() -> Result<()> {
    keep_backward_graphs();
    let one = Var::ones(1, DType::BF16, &Device::Cpu)?;
    let many = Tensor::ones(1024, DType::BF16, &Device::Cpu)?;
    for op in [functional::add, functional::mul] {
        assert_eq!(values(&derivative(&op(&many, &one)?, &one)?), [1024.0]);
    }
    Ok(())
}

#[test]
fn a_norm_of_huge_values_has_its_gradient() -> Result<()> {
    keep_backward_graphs();
    let size = 2f32.powi(80);
    let x = Var::new(&[[-size], [-size], [size], [size]], &Device::Cpu)?;
    let y = functional::batch_norm(&x, None, None, None, NormFuncOptions::default())?;
    // The first output's slopes are (1, 0, 0, 0), less their mean and their part along (−1, −1, 1, 1), over the size.
    let slopes = (derivative(&y.narrow(0, 0, 1)?, &x)? * f64::from(size))?;
    check_close(&values(&slopes), &[0.5, -0.5, 0.0, 0.0], 0.0, 1e-6)
}

#[test]
fn the_spatial_layers_match_finite_differences() -> Result<()> {
    keep_backward_graphs();
    for case in vision::cases() {
        let config: ModelConfig = serde_json::from_value(serde_json::json!({"layers": [case.layer]}))?;
        let model = config.build(DType::F64, &Device::Cpu, &mut Generator::new(0))?;
        let x = variable(&case.shape, 0)?;
        if model.get(0).context("no layer")?.name().contains("MaxPool") {
            let slope = derivative(&model.forward(&x)?.sqr()?, &x)?;
            assert_refused(derivative(&slope, &x), &["max_pool", "second derivatives"]);
            continue;
        }
        // A layer with running statistics uses them only in evaluation.
        for training in [true, false] {
            check_second_derivatives(&|x| model.forward_t(x, training), &x, &model.parameters())
                .with_context(|| format!("{}, training: {training}", case.layer))?;
        }
    }
    Ok(())
}

#[test]
fn a_rotary_embedding_has_second_derivatives_and_attention_says_that_it_has_none() -> Result<()> {
    keep_backward_graphs();
    let x = Var::from_tensor(&random((2, 3, 4), 0))?;
    // A rotation keeps lengths, so the slope of their squares is 2x.
    let turned = RotaryEmbedding::new(RotaryEmbeddingOptions::new(4))?.forward_at(&x.transpose(0, 1)?, 5)?;
    let slope = derivative(&turned.sqr()?, &x)?;
    check_close(&values(&derivative(&slope, &x)?), &[2.0; 24], 1e-6, 0.0)?;

    let mixed = scaled_dot_product_attention(&x, &x, &x, None, AttentionOptions::default())?;
    assert_refused(derivative(&derivative(&mixed, &x)?, &x), &["attention", "second derivatives"]);
    Ok(())
}
