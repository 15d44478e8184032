//! Every op's second and third derivatives.

use anyhow::{Context, Result};
use candle_core::{DType, ModuleT, Tensor};
use candle_layers::*;
use serde_json::json;

use crate::common::line::{check_derivatives, derivatives};
use crate::common::maker::Maker;
use crate::common::table::{ELEMENTWISE, all_ops};
use crate::common::*;
use crate::{CPU, derivative, variable};

#[test]
fn every_op_of_the_table_matches_finite_differences() -> Result<()> {
    for op in all_ops() {
        check_derivatives(&|line| op.along(line, CPU, DType::F64)).context(op.name)?;
    }
    Ok(())
}

#[test]
fn so_does_one_tensor_as_every_input() -> Result<()> {
    let is_uniform = |op: &table::Op| op.inputs.len() > 1 && op.inputs.iter().all(|&input| input == table::Input::Same);
    for op in all_ops().into_iter().filter(is_uniform) {
        let aliased = |line: &mut line::Line| {
            let x = line.moved(&place(&random((2, 3, 4), 0), CPU, DType::F64))?;
            Ok(vec![(op.run)(&vec![x; op.inputs.len()])?])
        };
        check_derivatives(&aliased).context(op.name)?;
    }
    Ok(())
}

#[test]
fn every_dtype_and_device_follows_f64() -> Result<()> {
    for op in all_ops() {
        for (device, dtype) in targets() {
            // The inputs are exact in every dtype, so each sees the same side of a kink.
            let along = |device, dtype| derivatives(&|line| op.along(line, device, dtype), 0.0, device, dtype);
            let [exact, actual] = [along(CPU, DType::F64)?, along(&device, dtype)?];
            // f16 has too little range for the third derivative of a cube.
            let orders = if dtype == DType::F16 { 3 } else { 4 };
            check_close(&actual[..orders], &exact[..orders], 0.0, 16.0 * epsilon(dtype) * largest(&exact))
                .with_context(|| format!("{}, {dtype:?}", op.name))?;
        }
    }
    Ok(())
}

#[test]
fn the_spatial_layers_match_finite_differences() -> Result<()> {
    for case in vision::cases() {
        let config: ModelConfig = serde_json::from_value(json!({"layers": [case.layer]}))?;
        // A layer with running statistics uses them only in evaluation.
        for training in [true, false] {
            check_derivatives(&|line| {
                let mut maker = Maker::along(line);
                let model = maker.adopt(config.build(DType::F64, CPU, &mut Generator::new(0))?)?;
                Ok(vec![model.forward_t(&maker.input(&case.shape)?, training)?])
            })
            .with_context(|| format!("{}, training: {training}", case.layer))?;
        }
    }
    Ok(())
}

#[test]
fn attention_and_its_kin_match_finite_differences() -> Result<()> {
    // These options make the gradient that of another function.
    let is_exact = |case: &transformers::Case| match case {
        transformers::Case::Embedding { options, .. } => {
            ["padding_idx", "max_norm", "scale_grad_by_freq"].iter().all(|option| options.get(option).is_none())
        }
        _ => true,
    };
    for case in transformers::cases().into_iter().filter(is_exact) {
        check_derivatives(&|line| case.outputs(&mut Maker::along(line))).with_context(|| format!("{case:?}"))?;
    }
    Ok(())
}

#[test]
fn the_losses_and_recurrent_layers_match_finite_differences() -> Result<()> {
    for case in recipe::cases().into_iter().filter(recipe::Case::is_differentiable) {
        check_derivatives(&|line| case.clone().outputs(&mut Maker::along(line)))
            .with_context(|| format!("{case:?}"))?;
    }
    Ok(())
}

#[test]
fn the_layers_of_several_tensors_match_finite_differences() -> Result<()> {
    // The row of padding gets no gradient.
    let is_exact = |case: &layers::Case| !format!("{case:?}").contains("padding_idx");
    for case in layers::cases().into_iter().filter(is_exact) {
        let tracked = |outputs: Vec<Tensor>| outputs.into_iter().filter(Tensor::track_op).collect();
        check_derivatives(&|line| case.clone().outputs(&mut Maker::along(line)).map(tracked))
            .with_context(|| format!("{case:?}"))?;
    }
    Ok(())
}

#[test]
fn the_tensor_functions_match_finite_differences() -> Result<()> {
    // The line leads away from ties and kinks. But rounding makes a staircase, and ids have no derivative.
    let is_smooth = |case: &functions::Case| !["to_dtype", "one_hot"].contains(&case.function.as_str());
    for case in functions::cases().into_iter().filter(is_smooth) {
        check_derivatives(&|line| case.outputs(&mut Maker::along(line))).with_context(|| format!("{case:?}"))?;
    }
    Ok(())
}

#[test]
fn an_adapted_layer_matches_finite_differences() -> Result<()> {
    check_derivatives(&|line| {
        let generator = &mut Generator::new(0);
        let mut layers = vec![LinearOptions::new(4, 3).build(DType::F64, CPU, generator)?];
        lora::attach(&mut layers, &lora::LoraOptions::new(["0"]).r(2).lora_dropout(0.25), generator)?;
        let mut maker = Maker::along(line);
        let layers = maker.adopt(layers)?;
        Ok(vec![layers[0].forward_t(&maker.input(&[2, 3, 4])?, true)?])
    })
}

#[test]
fn an_embedding_scales_its_second_derivative_as_it_does_its_first() -> Result<()> {
    let weight = variable(&Tensor::new(&[[1f32], [2.0], [3.0]], CPU)?);
    let scales = variable(&Tensor::new(&[[1f32], [3.0], [5.0], [7.0]], CPU)?);
    let options = EmbeddingFuncOptions::default().padding_idx(0).scale_grad_by_freq(true);
    let rows = functional::embedding(&Tensor::new(&[1u32, 1, 0, 2], CPU)?, &weight, options)?;
    let slope = derivative(&functional::mul(&rows, &scales)?, &weight)?;
    assert_eq!(values(&slope), [0.0, 2.0, 7.0]);
    assert_eq!(values(&derivative(&slope, &scales)?), [0.5, 0.5, 0.0, 1.0]);
    Ok(())
}

#[test]
fn elementwise_ops_match_pytorch() -> Result<()> {
    for (device, dtype) in targets() {
        let x = variable(&place(&answer("points"), &device, dtype));
        for row in ELEMENTWISE {
            let second = derivative(&derivative(&row.activation().forward_t(&x, false)?, &x)?, &x)?;
            let absolute = if dtype == DType::F64 { 1e-13 } else { 1e-6 };
            check_close(&values(&second), &values(&answer(row.json).get(2)?), 2.0 * epsilon(dtype), absolute)
                .with_context(|| format!("{}, {dtype:?}", row.json))?;
            // Far out in a tail PyTorch multiplies zero by infinity. At 20, where a softplus turns straight, its
            // derivatives take different sides.
            let expected = values(&answer(&format!("third/{}", row.json)));
            let all = values(&derivative(&second, &x)?).into_iter().zip(expected).zip(values(&x));
            let comparable = all.filter(|&((_, expected), x)| !expected.is_nan() && x != 20.0);
            let (third, expected): (Vec<_>, Vec<_>) = comparable.map(|(pair, _)| pair).unzip();
            check_close(&third, &expected, 8.0 * epsilon(dtype), 10.0 * absolute)
                .with_context(|| format!("{}, {dtype:?}, the third derivative", row.json))?;
        }
    }
    Ok(())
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

    let x = variable(&Tensor::new(&[0f32], CPU)?);
    assert_eq!(values(&derivative(&derivative(&Custom::new(Bell, [])?.forward_t(&x, false)?, &x)?, &x)?), [-2.0]);
    Ok(())
}

#[test]
fn a_fourth_derivative_is_an_error_and_never_a_zero() -> Result<()> {
    let x = variable(&Tensor::new(&[0.5f32], CPU)?);
    let outputs = [silu(&x, SiLUOptions::default())?, loss::binary_cross_entropy(&x, &x.ones_like()?)?];
    for (y, name) in outputs.into_iter().zip(["silu", "binary_cross_entropy"]) {
        let third = (0..3).try_fold(y, |y, _| derivative(&y, &x))?;
        assert_refused(derivative(&third, &x), &[name, "past the third"]);
    }
    Ok(())
}

#[test]
fn a_broadcast_in_a_half_type_is_summed_in_f32() -> Result<()> {
    let one = variable(&Tensor::ones(1, DType::BF16, CPU)?);
    let many = Tensor::ones(1024, DType::BF16, CPU)?;
    for op in [functional::add, functional::mul] {
        assert_eq!(values(&derivative(&op(&many, &one)?, &one)?), [1024.0]);
    }
    assert_eq!(values(&derivative(&functional::cat(&vec![&one; 1024], 0)?, &one)?), [1024.0]);
    assert_eq!(values(&derivative(&one.broadcast_as(1024)?, &one)?), [1024.0]);
    Ok(())
}

#[test]
fn a_norm_of_huge_values_has_its_gradient() -> Result<()> {
    let size = 2f32.powi(80);
    let x = variable(&Tensor::new(&[[-size], [-size], [size], [size]], CPU)?);
    let by_batch = functional::batch_norm(&x, None, None, None, NormFuncOptions::default())?;
    let by_row = LayerNormOptions::new(vec![4, 1]).build(DType::F32, CPU)?.forward_t(&x, false)?;
    for y in [by_batch, by_row] {
        // The first output's slopes are (1, 0, 0, 0), less their mean and their part along (−1, −1, 1, 1), over the size.
        let slopes = (derivative(&y.narrow(0, 0, 1)?, &x)? * f64::from(size))?;
        check_close(&values(&slopes), &[0.5, -0.5, 0.0, 0.0], 0.0, 1e-6)?;
    }
    Ok(())
}

#[test]
fn an_empty_batch_has_empty_derivatives() -> Result<()> {
    for op in all_ops() {
        let inputs = Vec::from_iter(op.inputs.iter().map(|input| variable(&random(input.shape(&[0, 2, 4]), 0))));
        let y = (op.run)(&inputs)?;
        let slope = derivative(&functional::mul(&y, &y)?, &inputs[0]).context(op.name)?;
        assert_eq!(derivative(&slope, &inputs[0]).context(op.name)?.dims(), [0, 2, 4], "{}", op.name);
    }
    Ok(())
}
