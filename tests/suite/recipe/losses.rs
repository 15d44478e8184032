//! The losses at their edges, and what they refuse.

use anyhow::Result;
use candle_core::{DType, Tensor, Var};
use candle_layers::autograd;
use candle_layers::loss::*;
use serde_json::{Value, from_value, json};

use super::parse;
use crate::CPU;
use crate::common::*;

const INFINITY: f64 = f64::INFINITY;
const POINTWISE: [&str; 7] =
    ["MSELoss", "L1Loss", "SmoothL1Loss", "HuberLoss", "KLDivLoss", "BCELoss", "BCEWithLogitsLoss"];

/// The elements' losses, and the input's gradient.
fn each(mut options: Value, input: &[f64], target: &[f64]) -> Result<[Vec<f64>; 2]> {
    options["reduction"] = json!("none");
    let input = Var::from_tensor(&vector(input, CPU, DType::F32))?;
    let losses = parse::<Loss>(options).forward(&input, &vector(target, CPU, DType::F32))?;
    Ok([values(&losses), values(autograd::backward(&losses)?.get(&input).unwrap())])
}

#[test]
fn cross_entropy_takes_class_weights_and_probabilities() -> Result<()> {
    let logits = Tensor::new(&[[1f64, 2., 0.], [0., -1., 3.], [2., 2., 1.]], CPU)?;
    let targets = Tensor::new(&[0i64, 2, -100], CPU)?;
    let loss: Loss = parse(json!({"type": "CrossEntropyLoss", "weight": [1, 2, 4]}));
    check_close(&values(&loss.forward(&logits, &targets)?), &[0.3342283], 0.0, 5e-8)?;
    let of_a_tensor = CrossEntropyOptions::default().weight(Tensor::new(&[1u8, 2, 4], CPU)?);
    assert_eq!(loss, of_a_tensor.clone().into());
    check_close(&values(&cross_entropy_with(&logits, &targets, of_a_tensor)?), &[0.3342283], 0.0, 5e-8)?;

    let soft = cross_entropy(&logits.narrow(0, 0, 1)?, &Tensor::new(&[[0.25f64, 0.75, 0.]], CPU)?)?;
    check_close(&values(&soft), &[0.657606], 0.0, 5e-7)
}

#[test]
fn a_masked_class_or_an_ignored_sample_adds_nothing() -> Result<()> {
    let logits = Var::new(&[[0f32, f32::NEG_INFINITY], [f32::NAN, f32::NAN]], CPU)?;
    let soft = cross_entropy(&logits.narrow(0, 0, 1)?, &Tensor::new(&[[1f32, 0.]], CPU)?)?;
    assert_eq!(values(&soft), [0.0]);
    for name in ["CrossEntropyLoss", "NLLLoss"] {
        let loss: Loss = parse(json!({"type": name, "weight": [2, 0]}));
        let value = loss.forward(&logits, &Tensor::new(&[0i64, -100], CPU)?)?;
        assert_eq!(values(&value), [0.0], "{name}");
        assert_eq!(values(autograd::backward(&value)?.get(&logits).unwrap())[1..], [0.0; 3], "{name}");
        let weightless = loss.forward(&logits, &Tensor::new(&[1i64, -100], CPU)?)?;
        assert_eq!(values(&weightless), [0.0], "{name}");
    }
    Ok(())
}

#[test]
fn kinks_ends_and_infinities() -> Result<()> {
    let distances = [0.0, 1.0, -1.0, -INFINITY];
    let at = |options| each(options, &distances, &[0.0; 4]);
    let absolute = [vec![0.0, 1.0, 1.0, INFINITY], vec![0.0, 1.0, -1.0, -1.0]];
    assert_eq!(at(json!({"type": "L1Loss"}))?, absolute);
    assert_eq!(at(json!({"type": "SmoothL1Loss", "beta": 0}))?, absolute);
    assert_eq!(at(json!({"type": "HuberLoss"}))?, [vec![0.0, 0.5, 0.5, INFINITY], absolute[1].clone()]);
    assert_eq!(at(json!({"type": "MSELoss"}))?, [absolute[0].clone(), vec![0.0, 2.0, -2.0, -INFINITY]]);

    // PyTorch's bounds on the logarithm and on the divisor.
    let [losses, slopes] = each(json!({"type": "BCELoss"}), &[0.0, 1.0, 0.0], &[0.0, 1.0, 1.0])?;
    assert_eq!(losses, [0.0, 0.0, 100.0]);
    check_close(&slopes, &[0.0, 0.0, -1e12], 1e-6, 0.0)?;
    let with_logits = json!({"type": "BCEWithLogitsLoss", "pos_weight": 3});
    assert_eq!(
        each(with_logits, &[INFINITY, -INFINITY, -200.0], &[1.0, 0.0, 1.0])?,
        [[0.0, 0.0, 600.0], [0.0, 0.0, -3.0]]
    );
    assert_eq!(each(json!({"type": "KLDivLoss"}), &[-INFINITY, -1.0], &[0.0, 0.0])?, [[0.0; 2]; 2]);
    assert_eq!(
        each(json!({"type": "KLDivLoss", "log_target": true}), &[-INFINITY, -1.0], &[-INFINITY; 2])?,
        [[0.0; 2]; 2]
    );

    for name in POINTWISE {
        let [losses, _] = each(json!({"type": name}), &[f64::NAN, 0.5], &[0.5, f64::NAN])?;
        assert!(losses.iter().all(|loss| loss.is_nan()), "{name}: {losses:?}");
    }
    Ok(())
}

#[test]
fn a_mean_is_summed_in_f32_and_does_not_overflow() -> Result<()> {
    // A prime count can't be cut into rows.
    for count in [70_001, 1 << 17] {
        let filled = |value: f64, dtype| vector(&vec![value; count], CPU, dtype);
        check_close(&values(&mse_loss(&filled(200.0, DType::F16), &filled(0.0, DType::F16))?), &[40000.0], 1e-5, 0.0)?;
        check_close(&values(&l1_loss(&filled(3e38, DType::F32), &filled(0.0, DType::F32))?), &[3e38], 1e-5, 0.0)?;
    }
    Ok(())
}

/// No sum here is a number of bf16, and each is past the largest of f16.
#[test]
fn a_reduced_loss_of_a_half_type_is_in_f32() -> Result<()> {
    const ROWS: usize = 100_663;
    let ln_2 = std::f64::consts::LN_2;
    for (device, dtype) in targets().into_iter().filter(|(_, dtype)| dtype.size_in_bytes() == 2) {
        let filled = |value: f64| vector(&vec![value; 2 * ROWS], &device, dtype).reshape((ROWS, 2));
        let classes = Tensor::zeros(ROWS, DType::U32, &device)?;
        let cases = [
            ("CrossEntropyLoss", 0.0, classes.clone(), ln_2),
            ("CrossEntropyLoss", 0.0, filled(0.5)?, ln_2),
            ("NLLLoss", -1.0, classes.clone(), 1.0),
            ("BCELoss", 0.5, filled(1.0)?, 2.0 * ln_2),
            ("BCEWithLogitsLoss", 0.0, filled(1.0)?, 2.0 * ln_2),
            ("MSELoss", 0.0, filled(1.0)?, 2.0),
            ("L1Loss", 0.0, filled(1.0)?, 2.0),
            ("HuberLoss", 0.0, filled(1.0)?, 1.0),
            ("KLDivLoss", -1.0, filled(1.0)?, 2.0),
        ];
        for (name, value, target, of_a_row) in cases {
            let input = candle_core::Var::from_tensor(&filled(value)?)?;
            let loss =
                |reduction| parse::<Loss>(json!({"type": name, "reduction": reduction})).forward(&input, &target);
            let sum = loss("sum")?;
            assert_eq!([&sum, &loss("mean")?, &loss("none")?].map(Tensor::dtype), [DType::F32, DType::F32, dtype]);
            check_close(&values(&sum), &[of_a_row * ROWS as f64], 1e-5, 0.0).map_err(|error| error.context(name))?;
            assert_eq!(sum.backward()?.get(&input).unwrap().dtype(), dtype);
        }
        let summed = CrossEntropyOptions::default().reduction(Reduction::Sum);
        let fused = linear_cross_entropy_with(&filled(0.0)?, &filled(0.0)?.narrow(0, 0, 2)?, None, &classes, summed)?;
        check_close(&values(&fused), &[ln_2 * ROWS as f64], 1e-5, 0.0)?;
    }
    Ok(())
}

/// Enough rows for several threads, in bands that don't divide them.
#[test]
fn many_short_rows_each_get_their_own_loss_and_gradient() -> Result<()> {
    const CLASSES: usize = 5;
    for (batch, width) in [(9001, 1), (3, 3001)] {
        let x = random((batch, CLASSES, width), 0);
        let class_of = |sample: usize| sample * sample % CLASSES;
        let classes = Tensor::from_iter((0..batch * width).map(|sample| class_of(sample) as u32), CPU)?;
        let classes = classes.reshape((batch, width))?;
        let by_sample = |tensor: &Tensor| values(&tensor.transpose(1, 2).unwrap());
        for (name, is_normalised) in [("NLLLoss", false), ("CrossEntropyLoss", true)] {
            let mut losses = Vec::new();
            let mut slopes = Vec::new();
            for (sample, row) in by_sample(&x).chunks(CLASSES).enumerate() {
                let class = class_of(sample);
                let weight = class as f64 + 1.0;
                let total: f64 = row.iter().map(|x| x.exp()).sum();
                let share = f64::from(is_normalised);
                losses.push(weight * (share * total.ln() - row[class]));
                slopes.extend(
                    (0..CLASSES).map(|other| weight * (share * row[other].exp() / total - f64::from(other == class))),
                );
            }
            let loss: Loss = parse(json!({"type": name, "weight": [1, 2, 3, 4, 5], "reduction": "none"}));
            let ours = through_autograd(
                |x| loss.forward(&x[0], &classes),
                std::slice::from_ref(&x),
                &Tensor::new(1f32, CPU)?,
            )?;
            check_close(&values(&ours[0]), &losses, 1e-6, 2e-6)?;
            check_close(&by_sample(&ours[1]), &slopes, 1e-6, 2e-6)?;
        }
    }
    Ok(())
}

#[test]
fn scalars_and_empty_tensors() -> Result<()> {
    let empty = Tensor::zeros((0, 3), DType::F32, CPU)?;
    for name in POINTWISE.into_iter().chain(["CrossEntropyLoss"]) {
        assert_eq!(values(&parse::<Loss>(json!(name)).forward(&empty, &empty)?), [0.0], "{name}");
    }
    assert_eq!(values(&nll_loss(&empty, &Tensor::zeros(0, DType::U32, CPU)?)?), [0.0]);
    assert_eq!(values(&mse_loss(&Tensor::new(3f32, CPU)?, &Tensor::new(1f32, CPU)?)?), [4.0]);
    assert_eq!(values(&nll_loss(&Tensor::new(&[1f32, -2.], CPU)?, &Tensor::new(1u8, CPU)?)?), [2.0]);
    Ok(())
}

#[test]
fn shapes_that_would_broadcast_are_refused_with_both() -> Result<()> {
    let zeros = |dims: &[usize]| Tensor::zeros(dims, DType::F32, CPU).unwrap();
    for name in POINTWISE.into_iter().chain(["CrossEntropyLoss", "NLLLoss"]) {
        let loss: Loss = parse(json!(name));
        assert_refused(loss.forward(&zeros(&[4, 3]), &zeros(&[4, 1])), &["[4, 3]", "[4, 1]"]);
        assert_refused(loss.forward(&zeros(&[4, 3]), &zeros(&[3])), &["[4, 3]", "[3]"]);
    }
    let x = zeros(&[4, 3]);
    let with = |options, target| parse::<Loss>(options).forward(&x, target);
    assert_refused(with(json!({"type": "BCELoss", "weight": [1, 2]}), &x), &["weight", "[2]", "[4, 3]"]);
    assert_refused(with(json!({"type": "BCEWithLogitsLoss", "pos_weight": [[[1]]]}), &x), &["pos_weight", "[1, 1, 1]"]);
    assert_refused(with(json!({"type": "CrossEntropyLoss", "weight": [1]}), &x), &["weight", "[1]", "3 classes"]);
    assert_refused(with(json!({"type": "CrossEntropyLoss", "ignore_index": 0}), &x), &["ignore_index"]);
    assert_refused(mse_loss(&x, &x.to_dtype(DType::F64)?), &["f32", "f64"]);
    assert_refused(binary_cross_entropy(&(&x - 1.0)?, &x), &["from 0 to 1", "12 places", "logits"]);
    assert_refused(nll_loss(&x, &Tensor::new(&[0u32, 3, 0, 0], CPU)?), &["target 3 (at position 1)"]);
    let learnt = BCEOptions::default().weight(Var::new(1f32, CPU)?.into_inner());
    assert_refused(binary_cross_entropy_with(&x, &x, learnt), &["weight is tracked"]);
    assert_refused(binary_cross_entropy_with(&x, &x, BCEOptions::default().weight([f64::NAN])), &["weight", "NaN"]);
    Ok(())
}

#[test]
fn configs_round_trip_and_name_their_faults() -> Result<()> {
    let typed = json!({"type": "nn.bcewithlogitsloss", "pos_weight": [[1], [2.5]], "weight": 2, "reduce": null});
    let written =
        json!({"type": "bce_with_logits_loss", "weight": 2.0, "reduction": "mean", "pos_weight": [[1.0], [2.5]]});
    assert_eq!(serde_json::to_value(parse::<Loss>(typed.clone()))?, written);
    assert_eq!(parse::<Loss>(written), parse(typed));

    let refused = |json, phrases| assert_refused(from_value::<Loss>(json), phrases);
    refused(json!("SoftMarginLoss"), &["unknown loss", "mse_loss"]);
    refused(json!({"type": "MSELoss", "reduction": "batchmean"}), &["reduction", "batchmean"]);
    refused(json!({"type": "MSELoss", "size_average": false}), &["size_average", "only null"]);
    refused(json!({"type": "HuberLoss", "delta": 0}), &["delta", "0"]);
    refused(json!({"type": "HuberLoss", "beta": 1}), &["beta", "unknown field"]);
    refused(json!({"type": "BCELoss", "weight": [[1], [1, 2]]}), &["weight", "equal lengths"]);
    Ok(())
}
