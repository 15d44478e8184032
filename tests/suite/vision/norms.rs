//! Statistics where they are hard to get right, and when running ones move. Also Dropout2d.

use anyhow::Result;
use candle_core::{DType, ModuleT, Tensor, Var};
use candle_layers::*;
use candle_nn::{BatchNormConfig, VarBuilder, VarMap};
use serde_json::json;

use super::{build, counting};
use crate::CPU;
use crate::common::*;

/// With two buffers, and with three.
fn batch_norms(channels: usize, dtype: DType) -> Result<[Sequential; 2]> {
    let builder = VarBuilder::from_varmap(&VarMap::new(), dtype, CPU);
    let counted = BatchNorm1dOptions::new(channels).build(dtype, CPU, &mut Generator::new(0))?;
    Ok([Sequential::new().with(BatchNorm::new(channels, 1e-5, builder)?), Sequential::new().with(counted)])
}

fn buffers(model: &impl Layer) -> Vec<Vec<f64>> {
    model.buffers().iter().map(values).collect()
}

fn column(numbers: &[f64], dtype: DType) -> Tensor {
    vector(numbers, CPU, dtype).unsqueeze(1).unwrap()
}

#[test]
fn a_refused_batch_changes_nothing() -> Result<()> {
    for model in batch_norms(2, DType::F32)? {
        let before = buffers(&model);
        assert_refused(model.forward(&counting((1, 2))), &["batch_norm", "[1, 2]", "more than one value"]);
        assert_refused(model.forward(&counting((4, 3))), &["batch_norm", "[4, 3]", "2"]);
        assert_refused(model.forward(&counting((4, 2)).to_dtype(DType::F64)?), &["f64", "f32"]);
        assert_refused(model.forward(&counting(4)), &["batch_norm", "[4]"]);
        assert_eq!(buffers(&model), before);
        model.forward_t(&counting((1, 2)), false)?;
    }
    Ok(())
}

#[test]
fn statistics_in_half_types_are_rounded_once() -> Result<()> {
    for dtype in [DType::F16, DType::BF16] {
        for model in batch_norms(1, dtype)?.into_iter().chain(batch_norms(1, DType::F32)?) {
            let y = model.forward(&column(&[-200.0, 200.0, -200.0, 200.0], dtype))?;
            assert_eq!((y.dtype(), values(&y)), (dtype, vec![-1.0, 1.0, -1.0, 1.0]));
            let variance = &model.buffers()[1];
            check_close(&values(variance), &values(&vector(&[5334.2333], CPU, variance.dtype())), 2e-7, 0.0)?;
        }
    }
    Ok(())
}

#[test]
fn statistics_are_accurate_far_from_zero_and_at_any_size() -> Result<()> {
    let layers = [
        json!({"type": "BatchNorm1d", "num_features": 2, "eps": 1e-30}),
        json!({"type": "InstanceNorm1d", "num_features": 2, "eps": 0}),
        json!({"type": "GroupNorm", "num_groups": 1, "num_channels": 2, "eps": 0}),
    ];
    // Every set has as many of one value as of the other, so the answer is ∓1.
    let signs = Tensor::from_iter((0..600_000).map(|index| (index % 2 * 2 - 1) as f32), CPU)?.reshape((3, 2, ()))?;
    for layer in layers {
        for (mean, spread) in [(1e7, 1.0), (-12345.0, 1.0 / 1024.0), (0.0, 1e30), (2f64.powi(127), 2f64.powi(110))] {
            let y = build(json!([layer]))?.forward(&signs.affine(spread, mean)?)?;
            check_close(&values(&y), &values(&signs), 3e-6, 0.0)
                .map_err(|error| error.context(format!("{layer}, {mean}")))?;
        }
    }
    Ok(())
}

#[test]
fn a_constant_channel_normalises_to_nearly_zero() -> Result<()> {
    for eps in [1e-5, 1e-30] {
        for value in [0.1, 12345.678, 1e10, -1e20, 3e38] {
            for count in [3, 49, 1000, 600_001] {
                let model = build(json!([{"type": "BatchNorm1d", "num_features": 1, "eps": eps}]))?;
                let y = model.forward(&column(&vec![value; count], DType::F32))?;
                assert!(largest(&values(&y)) < 0.01, "{count} of {value}, eps {eps}: {}", values(&y)[0]);
            }
        }
    }
    Ok(())
}

#[test]
fn without_momentum_every_batch_weighs_the_same_across_a_save() -> Result<()> {
    let model = build(json!([{"type": "BatchNorm1d", "num_features": 1, "momentum": null}]))?;
    model.forward(&column(&[1.0, 3.0], DType::F32))?;
    let file = tempfile::NamedTempFile::new()?;
    model.save(file.path())?;
    let mut model = Sequential::open(file.path(), CPU)?;
    model.forward(&column(&[4.0, 10.0], DType::F32))?;
    assert_eq!(buffers(&model), [[4.5], [10.0], [2.0]]);
    assert_eq!(model.buffers()[2].dtype(), DType::I64);

    model.reset(&mut Generator::new(0))?;
    assert_eq!(buffers(&model), [[0.0], [1.0], [0.0]]);
    Ok(())
}

#[test]
fn an_inference_copy_follows_the_statistics_and_never_moves_them() -> Result<()> {
    let x = column(&[1.0, 3.0], DType::F32);
    for model in batch_norms(1, DType::F32)? {
        let before = buffers(&model);
        let copy = model.inference_copy()?;
        check_close(&values(&copy.forward_t(&x, true)?), &[-1.0, 1.0], 1e-4, 0.0)?;
        let own = copy.deep_clone()?;
        own.forward_t(&x, true)?;
        assert_eq!(buffers(&model), before);

        model.forward(&x)?;
        assert_ne!(buffers(&model), before);
        assert_eq!([buffers(&copy), buffers(&own)], [buffers(&model), buffers(&model)]);
    }
    Ok(())
}

#[test]
fn a_recomputed_batch_counts_once_and_an_empty_one_moves_nothing() -> Result<()> {
    let [_, model] = batch_norms(1, DType::F32)?;
    let x = Var::from_tensor(&column(&[1.0, 3.0], DType::F32))?;
    let shared = model.clone();
    autograd::backward(&autograd::recompute([&x], move |[x]| shared.forward(x))?)?;
    check_close(&buffers(&model).concat(), &[0.2, 1.1, 1.0], 1e-6, 0.0)?;
    assert_eq!(model.forward(&x.narrow(0, 0, 0)?)?.dims(), [0, 1]);
    check_close(&buffers(&model).concat(), &[0.2, 1.1, 2.0], 1e-6, 0.0)
}

#[test]
fn the_two_buffer_norm_keeps_candle_nns_meaning() -> Result<()> {
    let x = (random((5, 3, 4), 0) + 2.0)?;
    for remove_mean in [true, false] {
        let config = BatchNormConfig { remove_mean, momentum: 0.3, ..Default::default() };
        let builder = || VarBuilder::from_varmap(&VarMap::new(), DType::F32, CPU);
        let ours = batch_norm(3, config, builder())?;
        let theirs = candle_nn::batch_norm(3, config, builder())?;
        for train in [true, false] {
            let [ours, theirs] = [&ours as &dyn ModuleT, &theirs].map(|layer| {
                let results = through_autograd(
                    |x| layer.forward_t(&x[0], train),
                    std::slice::from_ref(&x),
                    &random(x.shape(), 1),
                );
                Vec::from_iter(results.unwrap().iter().flat_map(values))
            });
            check_close(&ours, &theirs, 1e-5, 1e-5)?;
        }
    }
    Ok(())
}

#[test]
fn a_var_map_sees_the_statistics_move_and_a_file_does_not() -> Result<()> {
    let x = column(&[1.0, 3.0], DType::F32);
    let map = VarMap::new();
    BatchNorm1dOptions::new(1).build_from(VarBuilder::from_varmap(&map, DType::F32, CPU))?.forward(&x)?;
    check_close(&buffers(&map).concat(), &[1.0, 0.2, 1.1], 1e-6, 0.0)?;

    let stored = |value| vector(&[value], CPU, DType::F32);
    let tensors =
        [("running_mean", stored(4.0)), ("running_var", stored(6.0)), ("num_batches_tracked", Tensor::new(1i64, CPU)?)];
    let builder =
        VarBuilder::from_tensors(tensors.clone().map(|(name, tensor)| (name.into(), tensor)).into(), DType::F32, CPU);
    let layer = BatchNorm1dOptions::new(1).affine(false).momentum(None).build_from(builder)?;
    layer.forward(&x)?;
    assert_eq!(buffers(&layer), [[3.0], [4.0], [2.0]]);
    assert_eq!(tensors.map(|(_, tensor)| values(&tensor)[0]), [4.0, 6.0, 1.0]);
    Ok(())
}

#[test]
fn the_count_of_batches_survives_a_var_maps_file() -> Result<()> {
    let build = |map: &VarMap| {
        BatchNorm1dOptions::new(1).momentum(None).build_from(VarBuilder::from_varmap(map, DType::F32, CPU))
    };
    let (map, file) = (VarMap::new(), tempfile::NamedTempFile::new()?);
    build(&map)?.forward(&column(&[1.0, 3.0], DType::F32))?;
    for is_candles in [false, true] {
        let mut other = VarMap::new();
        let layer = build(&other)?;
        if is_candles {
            map.save(&file).and_then(|()| other.load(&file))?;
        } else {
            Layer::save(&map, &file).and_then(|()| Layer::load(&mut other, &file))?;
        }
        layer.forward(&column(&[4.0, 10.0], DType::F32))?;
        assert_eq!(values(layer.running_mean().unwrap()), [4.5]);
    }
    Ok(())
}

#[test]
fn the_functions_move_the_statistics_that_they_are_given() -> Result<()> {
    let x = counting((2, 1, 2));
    let options = NormFuncOptions::default().training(true).momentum(0.5);
    let [mean, variance] = [0.0, 1.0].map(|value| vector(&[value], CPU, DType::F32));
    functional::batch_norm(&x, Some((&mean, &variance)), None, None, options)?;
    check_close(&[values(&mean), values(&variance)].concat(), &[1.25, 4.0 / 3.0], 1e-6, 0.0)?;
    functional::instance_norm(&x, Some((&mean, &variance)), None, None, options)?;
    check_close(&[values(&mean), values(&variance)].concat(), &[1.875, 11.0 / 12.0], 1e-6, 0.0)?;
    let y = functional::batch_norm(
        &x,
        Some((&mean, &variance.ones_like()?)),
        None,
        None,
        NormFuncOptions::default().eps(0.0),
    )?;
    assert_eq!(values(&y), [-0.875, 0.125, 1.125, 2.125]);
    assert_refused(functional::batch_norm(&x, Some((&mean, &mean)), None, None, options), &["storage of its own"]);
    Ok(())
}

#[test]
fn dropout2d_drops_whole_channels_and_resumes_its_stream() -> Result<()> {
    let model = build(json!([{"type": "Dropout2d", "p": 0.75}]))?;
    let x = Tensor::ones((50, 40, 2, 3), DType::F32, CPU)?;
    let [y, gradient] = through_autograd(|x| model.forward(&x[0]), std::slice::from_ref(&x), &x)?.try_into().unwrap();
    assert_eq!(values(&y), values(&gradient));
    let channels = Vec::from_iter(values(&y).chunks(6).map(<[f64]>::to_vec));
    assert!(channels.iter().all(|channel| *channel == [0.0; 6] || *channel == [4.0; 6]));
    // 500 are expected, with a spread of 19.
    assert!((420..580).contains(&channels.iter().filter(|channel| channel[0] > 0.0).count()));
    assert_eq!(model.forward_t(&x, false)?.id(), x.id());

    let file = tempfile::NamedTempFile::new()?;
    model.save(file.path())?;
    assert_refused(model.forward(&counting(3)), &["dropout2d", "[3]"]);
    let next = values(&model.forward(&x)?);
    assert!(next != values(&y) && next == values(&Sequential::open(file.path(), CPU)?.forward(&x)?));

    assert_eq!(largest(&values(&functional::dropout2d(&x, DropoutFuncOptions::default().p(1.0))?)), 0.0);
    Ok(())
}

#[test]
fn dropout2d_drops_infinities_and_keeps_nan() -> Result<()> {
    for inplace in [false, true] {
        let x = column(&[f64::INFINITY, f64::NEG_INFINITY, f64::NAN], DType::F32);
        let y = values(&functional::dropout2d(&x, DropoutFuncOptions::default().p(1.0).inplace(inplace))?);
        assert!(y[..2] == [0.0; 2] && y[2].is_nan(), "{y:?}");
    }
    Ok(())
}
