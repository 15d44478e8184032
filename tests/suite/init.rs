//! Initialisers against PyTorch's stream.

use anyhow::{Context, Result};
use candle_core::{DType, Module, Tensor, Var};
use candle_layers::*;
use candle_nn::VarMap;

use crate::common::*;
use crate::{CPU, activation, snapshot};

fn init(json: &str) -> Init {
    serde_json::from_str(json).unwrap()
}

fn sample(json: &str, shape: &[usize], dtype: DType) -> candle_core::Result<Tensor> {
    init(json).sample(shape, dtype, CPU, &mut Generator::new(0))
}

fn deviation(values: &[f64]) -> f64 {
    (values.iter().map(|value| value * value).sum::<f64>() / values.len() as f64).sqrt()
}

#[test]
fn successive_draws_equal_pytorchs() -> Result<()> {
    let cases: Vec<(Init, Vec<usize>)> =
        serde_json::from_str(&std::fs::read_to_string("tests/data/initialisers.json")?)?;
    for (device, dtype) in targets() {
        let (drawn_as, tolerance) = if dtype == DType::F64 { ("float64", 1e-12) } else { ("float32", 5e-6) };
        let mut generator = Generator::new((1 << 32) + 7);
        for (index, (init, shape)) in cases.iter().enumerate() {
            let actual = init.sample(&shape[..], dtype, &device, &mut generator)?;
            assert_eq!((actual.dims(), actual.dtype()), (&shape[..], dtype));
            let (is_uniform, is_half) = (init.to_string().contains("uniform"), dtype.size_in_bytes() == 2);
            if !(is_uniform && is_half) {
                let absolute = if is_uniform && dtype == DType::F32 { 0.0 } else { tolerance };
                let expected = values(&answer(&format!("init/torch.{drawn_as}/{index}")));
                check_close(&values(&actual), &expected, if is_half { epsilon(dtype) } else { 0.0 }, absolute)
                    .with_context(|| format!("{init}, {dtype:?}"))?;
            }
            assert_eq!(&serde_json::from_str::<Init>(&serde_json::to_string(init)?)?, init);
        }
        if dtype == DType::F64 {
            assert_eq!(
                Vec::from_iter(generator.permutation(20).into_iter().map(f64::from)),
                values(&answer("permutation"))
            );
        }
    }
    check_close(&values(&sample(r#""uniform""#, &[3], DType::F32)?), &[0.4962566, 0.7682218, 0.0884774], 0.0, 5e-8)
}

#[test]
fn half_types_keep_to_the_bounds() -> Result<()> {
    let exact = sample(r#""uniform""#, &[20_000], DType::F32)?;
    for dtype in [DType::F16, DType::BF16] {
        let rounded = values(&exact.to_dtype(dtype)?);
        assert!(rounded.contains(&1.0));
        let expected = Vec::from_iter(rounded.iter().map(|value| value % 1.0));
        assert_eq!(values(&sample(r#""uniform""#, &[20_000], dtype)?), expected);
    }
    assert!(largest(&values(&sample(r#"{"type": "trunc_normal", "std": 0.01}"#, &[20_000], DType::BF16)?)) < 0.06);
    Ok(())
}

#[test]
fn a_linear_layer_starts_as_pytorchs_does() -> Result<()> {
    let weights = values(LinearOptions::new(1024, 256).build(DType::F32, CPU, &mut Generator::new(0))?.weight());
    check_close(&[largest(&weights), deviation(&weights)], &[0.03125, 0.01804], 3e-3, 0.0)
}

#[test]
fn sparse_zeroes_a_share_of_each_column() -> Result<()> {
    let matrix = sample(r#"{"type": "sparse", "sparsity": 0.251, "std": 2}"#, &[200, 100], DType::F32)?;
    let zeros = matrix.eq(0.0)?.to_dtype(DType::F32)?;
    assert_eq!(values(&zeros.sum(0)?), [51.0; 100]);
    assert!(values(&zeros.sum(1)?).iter().all(|count| (8.0..45.0).contains(count)));
    check_close(&[deviation(&values(&matrix))], &[2.0 * 0.745f64.sqrt()], 0.02, 0.0)
}

#[test]
fn orthogonal_rows_are_orthonormal_across_blocks() -> Result<()> {
    let q = sample(r#""orthogonal""#, &[150, 150], DType::F64)?;
    check_close(&values(&q.matmul(&q.t()?)?), &values(&Tensor::eye(150, DType::F64, CPU)?), 0.0, 1e-14)
}

#[test]
fn gains_and_fans() -> Result<()> {
    let ones =
        ["linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "sigmoid"];
    let others = [("tanh", 5.0 / 3.0), ("relu", 2f64.sqrt()), ("leaky_relu", 1.4141428569978354), ("selu", 0.75)];
    for (name, gain) in ones.map(|name| (name, 1.0)).into_iter().chain(others) {
        let nonlinearity: Nonlinearity = name.parse()?;
        assert_eq!((nonlinearity.to_string().as_str(), calculate_gain(nonlinearity, None)), (name, gain));
    }
    assert_eq!(calculate_gain(Nonlinearity::LeakyReLU, Some(1.0)), 1.0);
    assert_refused("silu".parse::<Nonlinearity>(), &["silu", "leaky_relu"]);
    assert_eq!(fan_in_and_fan_out((8, 3, 5, 2))?, (30, 80));

    let leaky = |slope: f64| (2.0 / (1.0 + slope * slope)).sqrt();
    // E[hardtanh(z)²] = 1 − 2φ(1).
    let clamped = (1.0 - 2.0 * (-0.5f64).exp() / std::f64::consts::TAU.sqrt()).powf(-0.5);
    let exact = [
        ("relu", leaky(0.0)),
        ("prelu", leaky(0.25)),
        ("rrelu", leaky(11.0 / 48.0)),
        ("selu", 1.0),
        ("linear", 1.0),
        ("hardtanh", clamped),
    ];
    for (name, gain) in exact {
        check_close(&[name.parse::<Activation>()?.gain()?], &[gain], 1e-8, 0.0).context(name)?;
    }
    check_close(&[activation(r#""silu""#).gain()?, activation(r#""gelu""#).gain()?], &[1.6765, 1.5335], 0.0, 5e-5)?;
    assert_refused(activation(r#"{"type": "hardshrink", "lambd": "inf"}"#).gain(), &["no gain"]);
    Ok(())
}

#[test]
fn an_activation_can_set_the_gain() -> Result<()> {
    let unit = values(&sample(r#""normal""#, &[4, 4], DType::F32)?);
    let scaled = Vec::from_iter(unit.iter().map(|z| z * 1.6765 / 2.0));
    for json in [
        r#"{"type": "kaiming_normal", "nonlinearity": "silu"}"#,
        r#"{"type": "xavier_normal", "gain": {"type": "SiLU"}}"#,
    ] {
        check_close(&values(&sample(json, &[4, 4], DType::F32)?), &scaled, 1e-4, 0.0)?;
        assert_eq!(init(&serde_json::to_string(&init(json))?), init(json));
    }
    assert_eq!(
        init(r#"{"type": "kaiming_normal", "nonlinearity": "silu"}"#),
        Init::KaimingNormal(KaimingOptions::default().nonlinearity(SiLU::default()))
    );
    Ok(())
}

#[test]
fn bad_requests_name_the_cause() {
    let shapes: &[(&str, &[usize], &[&str])] = &[
        (r#""kaiming_normal""#, &[5], &["kaiming_normal", "at least 2", "[5]"]),
        (r#""xavier_uniform""#, &[], &["at least 2"]),
        (r#""orthogonal""#, &[5], &["at least 2"]),
        (r#""eye""#, &[2, 2, 2], &["2 dimensions"]),
        (r#""dirac""#, &[2, 2], &["3, 4 or 5"]),
        (r#"{"type": "dirac", "groups": 2}"#, &[3, 2, 2], &["groups (2)", "3"]),
        (r#"{"type": "trunc_normal", "std": 5e38, "a": -3e38, "b": 3e38}"#, &[4, 4], &["too large for f32"]),
        (r#""zeros""#, &[1 << 40, 1 << 40], &["limit"]),
        (r#"{"type": "uniform", "b": 1e300}"#, &[2], &["too wide"]),
        (r#"{"type": "trunc_normal", "a": 50, "b": 1e9}"#, &[2], &["too little weight"]),
        (r#"{"type": "trunc_normal", "a": 1, "b": "inf"}"#, &[2], &["too little weight"]),
    ];
    for (json, shape, phrases) in shapes {
        assert_refused(sample(json, shape, DType::F32), phrases);
    }
    assert_refused(sample(r#""ones""#, &[2], DType::U32), &["ones", "u32"]);
    let options: &[(&str, &[&str])] = &[
        (r#"{"type": "normal", "std": -1}"#, &["std", "-1"]),
        (r#"{"type": "uniform", "a": 2}"#, &["b:", "a (2)"]),
        (r#"{"type": "kaiming_normal", "mode": "fan"}"#, &["mode", "fan_in, fan_out"]),
        (r#"{"type": "kaiming_normal", "nonlinearity": "softmax"}"#, &["nonlinearity", "not elementwise"]),
        (r#"{"type": "kaiming_normal", "nonlinearity": "rleu"}"#, &["rleu", "leaky_relu"]),
        (r#"{"type": "ones", "val": 2}"#, &["val", "unknown field"]),
        (r#""he""#, &["he", "kaiming_uniform"]),
    ];
    for (json, phrases) in options {
        assert_refused(serde_json::from_str::<Init>(json), phrases);
    }
    assert_refused(
        Init::Normal(NormalOptions::default().std(f64::NAN)).sample(2, DType::F32, CPU, &mut Generator::new(0)),
        &["std", "NaN"],
    );
}

#[test]
fn filling_a_variable_keeps_its_identity() -> Result<()> {
    for (device, dtype) in targets() {
        let variable = Var::zeros((3, 4), dtype, &device)?;
        let layer = candle_nn::Linear::new(variable.as_tensor().clone(), None);
        init(r#""xavier_normal""#).fill(&variable, &mut Generator::new(0))?;
        assert_eq!(values(layer.weight()), values(&sample(r#""xavier_normal""#, &[3, 4], dtype)?));
    }
    Ok(())
}

#[test]
fn a_stock_model_gets_seeded_weights_that_save_and_load() -> Result<()> {
    let build = |seed| -> Result<_> {
        let (map, mut generator) = (VarMap::new(), Generator::new(seed));
        let builder = init(r#""xavier_uniform""#).var_builder(&map, DType::F32, CPU, &mut generator);
        let model = candle_nn::seq().add(candle_nn::linear(4, 3, builder.pp("fc"))?).add(layer_norm(
            3,
            1e-5,
            builder.pp("norm"),
        )?);
        Ok((map, model))
    };
    let ((map, model), (mut other_map, other)) = (build(0)?, build(1)?);
    assert_eq!(snapshot(&map), snapshot(&build(0)?.0));
    assert_eq!(snapshot(&map)[1], ("fc.weight".into(), values(&sample(r#""xavier_uniform""#, &[3, 4], DType::F32)?)));
    assert_eq!(snapshot(&map)[3], ("norm.weight".into(), vec![1.0; 3]));
    assert_ne!(snapshot(&map), snapshot(&other_map));

    let file = tempfile::NamedTempFile::new()?;
    Layer::save(&map, file.path())?;
    Layer::load(&mut other_map, file.path())?;
    assert_eq!(values(&model.forward(&random((2, 4), 0))?), values(&other.forward(&random((2, 4), 0))?));
    Ok(())
}
