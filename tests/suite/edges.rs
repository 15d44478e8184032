//! Kinks, extremes and bad input: where other libraries are known to go wrong.

use anyhow::{Context, Result};
use candle_core::{DType, Module, ModuleT, Tensor};
use candle_layers::loss::*;
use candle_layers::*;

use crate::common::table::{ELEMENTWISE, Op, all_ops, functional_ops, mechanism_ops};
use crate::common::*;
use crate::{CPU, activation};

const INF: f64 = f64::INFINITY;

/// The values, and then the gradients.
fn run(layer: &impl ModuleT, x: &Tensor, upstream: f64) -> Result<[Vec<f64>; 2]> {
    let upstream = vector(&[upstream], x.device(), x.dtype());
    let results = through_autograd(|x| layer.forward_t(&x[0], false), std::slice::from_ref(x), &upstream)?;
    Ok([values(&results[0]), values(&results[1])])
}

#[test]
fn known_faults_of_other_libraries() -> Result<()> {
    use DType::{BF16, F16, F32};
    let softplus = r#"{"type": "softplus", "beta": 5}"#;
    let cases = [
        (r#""relu""#, F32, 0.0, 0.0, 0.0),
        (r#"{"type": "leaky_relu", "negative_slope": 0.1}"#, F32, 0.0, 0.0, 0.1),
        (r#""hardtanh""#, F32, 1.0, 1.0, 0.0),
        (r#""hardtanh""#, F32, -1.0, -1.0, 0.0),
        (r#""hardswish""#, F32, -3.0, 0.0, 0.0),
        (r#""hardswish""#, F32, 3.0, 3.0, 1.0),
        (r#""mish""#, F32, 100.0, 100.0, 1.0),
        (r#""mish""#, F16, 12.0, 12.0, 1.0),
        (softplus, F32, 20.0, 20.0, 1.0),
        (softplus, F32, 50.0, 50.0, 1.0),
        (softplus, F32, 100.0, 100.0, 1.0),
        (r#""logsigmoid""#, F32, -100.0, -100.0, 1.0),
        (r#""silu""#, BF16, 300.0, 300.0, 1.0),
        (r#""sigmoid""#, F32, 15.0, 0.999_999_7, 3.059_021e-7),
        (r#""gelu""#, F32, -5.5, -1.044_43e-7, -5.733_48e-7),
        (r#""gelu""#, F32, 1.0, 0.841_344_7, 1.083_315),
        (r#""gelu_new""#, F32, 1.0, 0.841_192, 1.082_964),
        (r#""gelu_pytorch_tanh""#, F32, 1.0, 0.841_192, 1.082_964),
    ];
    for device in devices() {
        for (json, dtype, x, value, slope) in cases {
            let actual = run(&activation(json), &vector(&[x], &device, dtype), 1.0)?.concat();
            check_close(&actual, &[value, slope], 1e-5, 0.0).with_context(|| format!("{json} at {x}"))?;
        }
    }
    Ok(())
}

#[test]
fn infinities_give_the_limit_and_nan_gives_nan() -> Result<()> {
    for (device, dtype) in targets() {
        let x = vector(&[INF, -INF, f64::NAN], &device, dtype);
        for row in ELEMENTWISE {
            let limit = |y: f64| if y.abs() > 1e40 { y * INF } else { y };
            for (actual, exact) in run(&row.activation(), &x, 1.0)?.iter().zip([row.value, row.slope]) {
                // A square root takes longer to get there.
                let far = if row.json.contains("sqrt") { 1e250 } else { 1e60 };
                let expected = [limit(exact(far)), limit(exact(-far)), f64::NAN];
                check_close(actual, &expected, 2.0 * epsilon(dtype), 1e-100)
                    .with_context(|| format!("{}, {dtype:?}", row.json))?;
            }
        }
    }
    Ok(())
}

#[test]
fn finite_inputs_never_give_nan() -> Result<()> {
    for (device, dtype) in targets() {
        let max = match dtype {
            DType::F64 => f64::MAX,
            DType::F16 => 65504.0,
            _ => 3.38e38,
        };
        let rows = [[max, -max, max, 0.0], [max; 4], [-max, 0.0, 1e-44, 1.0], [0.0; 4]];
        let x = vector(rows.as_flattened(), &device, dtype).reshape((2, 2, 4))?;
        // A sum of products can overflow both ways.
        let has_products = |name: &str| ["linear", "conv", "attention"].iter().any(|kind| name.contains(kind));
        for op in all_ops().iter().filter(|op| !has_products(op.name)) {
            let inputs = op.inputs.iter().skip(1).map(|input| Tensor::ones(input.shape(x.dims()), dtype, &device));
            let inputs = std::iter::once(Ok(x.clone())).chain(inputs).collect::<candle_core::Result<Vec<_>>>()?;
            for upstream in [0.0, 1.0] {
                for result in through_autograd(&op.run, &inputs, &vector(&[upstream], &device, dtype).reshape(())?)? {
                    assert!(!values(&result).iter().any(|value| value.is_nan()), "{}, {dtype:?}: {result}", op.name);
                }
            }
        }
    }
    Ok(())
}

#[test]
fn odd_options_give_no_nan() -> Result<()> {
    let x = vector(&[-3e38, -1.0, 0.0, 1.0, 3e38], CPU, DType::F32);
    let options = [
        ("leaky_relu", "negative_slope"),
        ("elu", "alpha"),
        ("celu", "alpha"),
        ("softplus", "beta"),
        ("softplus", "threshold"),
        ("hardshrink", "lambd"),
    ];
    for (name, field) in options {
        for value in [r#""inf""#, r#""-inf""#, "1e30", "-1e-30", "1e-60"] {
            let layer = activation(&format!(r#"{{"type": "{name}", "{field}": {value}}}"#));
            assert!(!run(&layer, &x, 1.0)?.concat().iter().any(|value| value.is_nan()), "{layer}");
        }
    }
    Ok(())
}

#[test]
fn an_infinite_gradient_stops_at_a_dead_unit() -> Result<()> {
    for device in devices() {
        let dead = [
            (r#""relu""#, -1.0),
            (r#""relu6""#, 7.0),
            (r#""relu2""#, -1.0),
            (r#""hardtanh""#, 2.0),
            (r#""hardswish""#, -4.0),
            (r#""hardsigmoid""#, 4.0),
            (r#""hardshrink""#, 0.1),
            (r#""softshrink""#, 0.1),
            (r#"{"type": "leaky_relu", "negative_slope": 0}"#, -1.0),
        ];
        for (json, x) in dead {
            assert_eq!(run(&activation(json), &vector(&[x], &device, DType::F32), INF)?[1], [0.0], "{json}");
        }
    }
    Ok(())
}

#[test]
fn softmax_masks_as_pytorch_does() -> Result<()> {
    const NAN: f64 = f64::NAN;
    for (device, dtype) in targets() {
        let x = vector(&[0.0, -INF, 0.0, -INF, -INF, -INF, 1.0, NAN, 2.0, 1.0, INF, -INF], &device, dtype)
            .reshape((4, 3))?;
        let [shares, gradient] = run(&Softmax::new(SoftmaxOptions::default().dim(-1))?, &x, 1.0)?;
        let expected = [0.5, 0.0, 0.5, NAN, NAN, NAN, NAN, NAN, NAN, 0.0, 1.0, 0.0];
        check_close(&shares, &expected, 0.0, 0.0)?;
        assert_eq!(gradient[..3], [0.0; 3]);
        let [logs, gradient] = run(&LogSoftmax::default(), &x, 1.0)?;
        check_close(&logs, &expected.map(f64::ln), epsilon(dtype), 0.0)?;
        check_close(&gradient[..3], &[-0.5, 1.0, -0.5], 4.0 * epsilon(dtype), 0.0)?;
    }
    Ok(())
}

#[test]
fn gradients_that_candle_nn_loses() -> Result<()> {
    for device in devices() {
        let squares = |x: &Tensor| softmax(x, SoftmaxOptions::default())?.sqr();
        check_close(
            &run(&squares, &vector(&[1.0, 2.0, 3.0], &device, DType::F32), 1.0)?[1],
            &[-0.075718, -0.130105, 0.205823],
            0.0,
            1e-6,
        )?;

        let inputs =
            [vector(&[-1.0; 4], &device, DType::F32).reshape((1, 2, 2))?, vector(&[0.1, 0.2], &device, DType::F32)];
        let upstream = vector(&[1.0, 2.0, 3.0, 4.0], &device, DType::F32).reshape((1, 2, 2))?;
        assert_eq!(values(&through_autograd(|x| prelu(&x[0], &x[1]), &inputs, &upstream)?[2]), [-3.0, -7.0]);
    }
    Ok(())
}

#[test]
fn norms_keep_their_digits_far_from_zero() -> Result<()> {
    let norm = LayerNormOptions::new(vec![4]).eps(0.0).build(DType::F32, CPU)?;
    let expected = [-3.0, -1.0, 1.0, 3.0].map(|x| x / 5f64.sqrt());
    for x in [[1e7, 1e7 + 1.0, 1e7 + 2.0, 1e7 + 3.0], [-3e38, -1e38, 1e38, 3e38]] {
        check_close(&values(&norm.forward(&vector(&x, CPU, DType::F32))?), &expected, 1e-6, 0.0)?;
    }
    Ok(())
}

#[test]
fn losses_stay_finite_and_accurate() -> Result<()> {
    for device in devices() {
        let f32s = |values: &[f64]| vector(values, &device, DType::F32);
        let bce = |x: &Tensor| binary_cross_entropy_with_logits(x, &f32s(&[1.0]));
        check_close(&run(&bce, &f32s(&[20.0]), 1.0)?.concat(), &[2.061_153_6e-9, -2.061_153_6e-9], 1e-6, 0.0)?;
        check_close(&run(&bce, &f32s(&[-3e38]), 1.0)?.concat(), &[3e38, -1.0], 1e-6, 0.0)?;

        // The first row's own loss would overflow, but the mean doesn't.
        let targets = Tensor::new(&[1i64, 0], &device)?;
        let logits = f32s(&[3e38, -3e38, 0.0, -INF]).reshape((2, 2))?;
        check_close(
            &run(&|x: &Tensor| cross_entropy(x, &targets), &logits, 1.0)?.concat(),
            &[3e38, 0.5, -0.5, 0.0, 0.0],
            1e-6,
            0.0,
        )?;

        let ignored = Tensor::new(&[-100i64, -100], &device)?;
        assert_eq!(run(&|x: &Tensor| cross_entropy(x, &ignored), &logits, 1.0)?.concat(), [0.0; 5]);
        check_close(&values(&cross_entropy(&f32s(&[0.0; 4]), &Tensor::new(2u8, &device)?)?), &[4f64.ln()], 1e-6, 0.0)?;
    }
    Ok(())
}

#[test]
fn an_integer_dtype_is_an_error_that_names_the_op() -> Result<()> {
    let mut take_integers = Vec::from_iter(functional_ops().into_iter().chain(mechanism_ops()).map(|op| op.name));
    take_integers.push("replication_pad1d");
    let needs_floats = |op: &&Op| !take_integers.contains(&op.name) || ["fuse", "matmul, stacks"].contains(&op.name);
    for op in all_ops().iter().filter(needs_floats) {
        let inputs = op.inputs.iter().map(|input| Tensor::ones(input.shape(&[2, 2, 2]), DType::I64, CPU));
        assert_refused((op.run)(&inputs.collect::<candle_core::Result<Vec<_>>>()?), &["i64"]);
    }
    assert_refused(SiLU::default().forward(&Tensor::ones(0, DType::U8, CPU)?), &["silu", "u8"]);
    Ok(())
}

#[test]
fn bad_shapes_are_errors_that_name_the_cause() -> Result<()> {
    let (x, half) = (random((2, 3), 0), random((2, 3), 0).to_dtype(DType::F16)?);
    assert_refused(softmax(&x, SoftmaxOptions::default().dim(2)), &["softmax", "dim 2", "[2, 3]"]);
    assert_refused(softmin(&x, SoftminOptions::default().dim(isize::MIN)), &["softmin", "out of range"]);
    assert_refused(Softmax2d::default().forward(&x), &["rank 3 or 4"]);
    assert_refused(GLU::default().forward(&x), &["glu", "even"]);
    assert_refused(GLU::default().forward(&random((), 0)), &["glu", "even"]);
    assert_refused(swiglu_pair(&x, &x.t()?), &["[2, 3]", "[3, 2]"]);
    assert_refused(swiglu_pair(&x, &half), &["f32", "f16"]);
    assert_refused(prelu(&x, &random(2, 0)), &["[2]", "3 channels"]);
    assert_refused(PReLU::default().forward(&half), &["f16", "weight"]);
    assert_refused(Linear::new(random((4, 5), 0), None).forward(&x), &["in_features is 5", "3 features"]);
    assert_refused(Linear::new(random((4, 3), 0), Some(random(3, 0))).forward(&x), &["out_features is 4", "[3]"]);
    assert_refused(Linear::new(random((4, 3), 0), None).forward(&half), &["f16", "f32"]);
    assert_refused(Linear::new(random(3, 0), None).forward(&x), &["matrix"]);
    assert_refused(RMSNorm::new(random(4, 0), 1e-5).forward(&x), &["[2, 3]", "[4]"]);
    assert_refused(LayerNorm::new_no_bias(random(3, 0), f64::NAN).forward(&x), &["eps", "NaN"]);
    assert_refused(cross_entropy(&x, &Tensor::new(&[0u32, 3], CPU)?), &["target 3", "position 1", "3 classes"]);
    assert_refused(cross_entropy(&x, &Tensor::new(&[-1i64, 0], CPU)?), &["target -1"]);
    assert_refused(cross_entropy(&x, &Tensor::new(&[0u32], CPU)?), &["[1]", "[2, 3]"]);
    assert_refused(cross_entropy(&x, &random(2, 0)), &["integer", "f32"]);
    assert_refused(binary_cross_entropy_with_logits(&x, &random(3, 0)), &["[3]", "[2, 3]"]);
    assert_refused(SiLU::default().forward(&random((), 0).broadcast_as(1 << 60)?), &["not enough memory"]);
    Ok(())
}
