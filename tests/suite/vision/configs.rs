//! Options, configs and impossible shapes.

use anyhow::Result;
use candle_core::{DType, Module, Tensor};
use candle_layers::*;
use candle_nn::{VarBuilder, VarMap};
use serde_json::{Value, json};

use super::{build, counting};
use crate::common::vision::cases;
use crate::common::*;
use crate::{CPU, snapshot};

fn conv(inputs: usize, outputs: usize, size: usize) -> Value {
    json!({"type": "Conv2d", "in_channels": inputs, "out_channels": outputs, "kernel_size": size})
}

fn with(mut layer: Value, field: &str, value: Value) -> Value {
    layer[field] = value;
    layer
}

#[test]
fn every_case_round_trips_and_opens_from_its_file() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    for case in cases() {
        let config: ModelConfig = serde_json::from_value(json!({"layers": [case.layer]}))?;
        assert_eq!(serde_json::from_str::<ModelConfig>(&serde_json::to_string(&config)?)?, config);
        let model = config.build(DType::F16, CPU, &mut Generator::new(0))?;
        assert_eq!(model.get(0).unwrap().name(), case.layer["type"]);
        model.save(file.path())?;
        let opened = Sequential::open(file.path(), CPU)?;
        assert_eq!((ModelConfig::describing(&opened), snapshot(&opened)), (Some(config), snapshot(&model)));
    }
    Ok(())
}

#[test]
fn setters_and_json_agree() -> Result<()> {
    let options = Conv2dOptions::new(3, 8, [3, 5]).padding(Padding::Same).dilation(2).bias(false);
    let written = json!({
        "in_channels": 3, "out_channels": 8, "kernel_size": [3, 5], "stride": [1, 1], "padding": "same",
        "dilation": [2, 2], "groups": 1, "bias": false, "padding_mode": "zeros",
    });
    assert_eq!(serde_json::to_value(&options)?, written);
    assert_eq!(serde_json::to_value(BatchNorm2dOptions::new(8).momentum(None))?["momentum"], Value::Null);
    assert_eq!(MaxPool2dOptions::new(3).stride(2), serde_json::from_value(json!({"kernel_size": [3], "stride": 2}))?);
    assert_eq!(
        AdaptiveAvgPool2dOptions::new([None, Some(2)]),
        serde_json::from_value(json!({"output_size": [null, 2]}))?
    );
    assert_eq!(
        UpsampleOptions::default().size([2, 3]),
        serde_json::from_value(json!({"size": [2, 3], "scale_factor": null}))?
    );
    let layer = options.build(DType::F32, CPU, &mut Generator::new(0))?;
    assert!(layer.to_string().starts_with("Conv2d(in_channels=3, out_channels=8, kernel_size=[3, 5], stride=[1, 1],"));
    Ok(())
}

#[test]
fn a_seed_gives_pytorchs_weights() -> Result<()> {
    let config = ModelConfig::from_file("tests/data/convolutional.json")?;
    let mut model = config.build(DType::F32, CPU, &mut Generator::new(5))?;
    for _ in 0..2 {
        for (name, actual) in snapshot(&model) {
            check_close(&actual, &values(&answer(&format!("convolutional/{name}"))), 0.0, 1e-6)?;
        }
        model.reset(&mut Generator::new(5))?;
    }
    Ok(())
}

#[test]
fn a_builder_gives_tensors_of_pytorchs_names_and_shapes() -> Result<()> {
    let map = VarMap::new();
    let builder = VarBuilder::from_varmap(&map, DType::F32, CPU);
    Conv3dOptions::new(4, 6, [1, 2, 3]).groups(2).build_from(builder.pp("a"))?;
    ConvTranspose1dOptions::new(4, 6, 5).groups(2).bias(false).build_from(builder.pp("b"))?;
    InstanceNorm2dOptions::new(3).affine(true).bias(false).build_from(builder.pp("c"))?;
    let found =
        Vec::from_iter(map.named_parameters().iter().map(|(name, tensor)| format!("{name} {:?}", tensor.dims())));
    assert_eq!(found, ["a.bias [6]", "a.weight [6, 2, 1, 2, 3]", "b.weight [4, 3, 5]", "c.weight [3]"]);
    Ok(())
}

#[test]
fn bad_options_name_the_field_and_the_value() {
    let pool = json!({"type": "max_pool2d", "kernel_size": 3});
    let transposed = with(conv(2, 2, 3), "type", json!("conv_transpose2d"));
    let upsample = json!({"type": "upsample", "scale_factor": 2});
    let cases: [(Value, &[&str]); 16] = [
        (conv(2, 2, 0), &["kernel_size", "[0, 0]"]),
        (with(conv(2, 2, 1), "kernel_size", json!([1, 2, 3])), &["kernel_size", "2 axes", "3"]),
        (with(conv(2, 2, 1), "stride", json!(1u64 << 62)), &["stride", "1073741824"]),
        (with(conv(4, 6, 1), "groups", json!(4)), &["out_channels", "6", "(4)"]),
        (with(conv(4, 4, 1), "groups", json!(0)), &["groups", "0"]),
        (with(conv(2, 2, 1), "padding", json!("full")), &["padding", "full", "same"]),
        (with(with(conv(2, 2, 1), "padding", json!("same")), "stride", json!(2)), &["stride", "same"]),
        (with(conv(2, 2, 1), "padding_mode", json!("mirror")), &["padding_mode", "mirror", "reflect"]),
        (conv(1 << 20, 1 << 20, 1 << 20), &["limit"]),
        (with(transposed.clone(), "output_padding", json!(1)), &["output_padding", "[1, 1]"]),
        (with(transposed, "padding_mode", json!("reflect")), &["padding_mode", "reflect"]),
        (with(pool, "padding", json!(2)), &["padding", "half", "[2, 2]"]),
        (json!({"type": "group_norm", "num_groups": 4, "num_channels": 6}), &["num_channels", "6", "(4)"]),
        (with(upsample.clone(), "size", json!(4)), &["size", "scale_factor"]),
        (with(upsample, "align_corners", json!(false)), &["align_corners", "nearest"]),
        (json!({"type": "unflatten", "dim": 1, "unflattened_size": [-1, -1]}), &["unflattened_size", "[-1, -1]"]),
    ];
    for (layer, phrases) in cases {
        assert_refused(build(json!([layer])), &[&["layers[0]"], phrases].concat());
    }
    let unchecked = ModelConfig::new([LayerConfig::MaxPool1d(MaxPool1dOptions::new(0))]);
    assert_refused(unchecked.build(DType::F32, CPU, &mut Generator::new(0)), &["layers[0].kernel_size"]);
    assert_refused(MaxPool2d::new(MaxPool2dOptions::new(2).stride(0)), &["MaxPool2d", "stride"]);
}

#[test]
fn a_config_whose_shapes_cannot_fit_is_refused() {
    let linear =
        |inputs: usize, outputs: usize| json!({"type": "linear", "in_features": inputs, "out_features": outputs});
    let image = json!({"type": "unflatten", "dim": 1, "unflattened_size": [1, 4, 4]});
    let mean = json!({"type": "adaptive_avg_pool2d", "output_size": 2});
    let norm = |name: &str, channels: usize| json!({"type": name, "num_features": channels});
    let cases: [(Value, &[&str]); 9] = [
        (json!([image, conv(1, 2, 3), linear(8, 2)]), &["layers[2]: linear", "[?, 2, 2, 2]", "in_features is 8"]),
        (json!([image, {"type": "upsample", "size": 8, "mode": "linear"}]), &["layers[1]", "[?, 1, 4, 4] from"]),
        (json!([conv(3, 8, 3), "relu", conv(4, 8, 3)]), &["layers[2]", "conv2d", "[?, 8, ?, ?]", "in_channels is 4"]),
        (json!([conv(3, 8, 3), norm("BatchNorm2d", 4)]), &["layers[1]", "num_features is 4, not 8"]),
        (json!([conv(3, 8, 3), norm("BatchNorm3d", 8)]), &["layers[1]", "at least 5 dimensions"]),
        (json!([conv(3, 8, 3), mean, "flatten", linear(8, 2)]), &["layers[3]: linear", "is 8, not 32"]),
        (json!([image, conv(1, 2, 5)]), &["layers[1]", "[?, 1, 4, 4]", "spans 5"]),
        (json!([image, conv(1, 2, 3), "flatten", linear(9, 2)]), &["layers[3]: linear", "is 9, not 8"]),
        (json!([norm("BatchNorm1d", 15), image]), &["layers[1]", "15", "[1, 4, 4]"]),
    ];
    for (layers, phrases) in cases {
        assert_refused(build(layers), phrases);
    }
    // Only an input can tell.
    assert!(build(json!([conv(3, 8, 3), "flatten", linear(8 * 77, 2)])).is_ok());
    assert!(build(json!([linear(3, 16), image, conv(1, 2, 3), "flatten", linear(8, 2)])).is_ok());
}

#[test]
fn an_impossible_input_names_the_layer_and_the_sizes() -> Result<()> {
    let reflecting = with(with(conv(2, 2, 3), "padding", json!(3)), "padding_mode", json!("reflect"));
    let shrinking = with(with(conv(2, 2, 1), "type", json!("ConvTranspose2d")), "padding", json!(2));
    let cases: [(Value, &[usize], &[&str]); 11] = [
        (conv(3, 2, 1), &[1, 2, 4, 4], &["conv2d", "in_channels is 3, not 2"]),
        (conv(2, 2, 5), &[2, 9, 4], &["conv2d", "spans 5", "axis 1", "only 4"]),
        (conv(2, 2, 1), &[4, 4], &["conv2d", "(batch, channels, height, width)"]),
        (conv(2, 2, 1), &[1, 2, 0, 4], &["conv2d", "from 1"]),
        (reflecting, &[1, 2, 3, 9], &["conv2d", "reflect", "at most 2"]),
        (shrinking, &[1, 2, 3, 3], &["conv_transpose2d", "-1"]),
        (json!({"type": "AvgPool1d", "kernel_size": 5}), &[2, 4], &["avg_pool1d", "spans 5"]),
        (json!({"type": "InstanceNorm2d", "num_features": 2}), &[3, 2, 1, 1], &["instance_norm2d", "more than one"]),
        (json!({"type": "Upsample", "size": 3, "mode": "bilinear"}), &[1, 2, 3], &["upsample", "2 spatial"]),
        (json!({"type": "Upsample", "scale_factor": 1e30}), &[1, 2, 3], &["upsample", "size of"]),
        (json!({"type": "Flatten", "start_dim": 2}), &[2, 3], &["flatten", "start_dim is 2"]),
    ];
    for (layer, shape, phrases) in cases {
        let x = Tensor::zeros(shape, DType::F32, CPU)?;
        assert_refused(build(json!([layer]))?.forward(&x), &[&[&*format!("{shape:?}")], phrases].concat());
    }

    let x = counting((1, 2, 3));
    let layer = |weight, bias| Conv1d::new(weight, bias, Conv1dFuncOptions::default()).forward(&x);
    assert_refused(layer(counting((1, 2, 1, 1)), None), &["conv1d", "[1, 2, 1, 1]"]);
    assert_refused(layer(counting((1, 2, 1)), Some(counting(2))), &["conv1d", "bias", "[2]"]);
    assert_refused(layer(counting((1, 2, 1)).to_dtype(DType::F16)?, None), &["conv1d", "f32", "f16"]);
    Ok(())
}

#[test]
fn absurd_sizes_are_errors_and_never_aborts() -> Result<()> {
    let x = counting((1, 1, 2, 2));
    let vast = 1usize << 29;
    let layers = [
        with(conv(1, 1, 1), "padding", json!(vast)),
        with(with(conv(1, 1, 2), "padding", json!(vast / 2)), "dilation", json!(vast)),
        with(with(conv(1, 1, 1), "padding", json!(vast)), "padding_mode", json!("replicate")),
        with(with(conv(1, 1, 1), "type", json!("ConvTranspose2d")), "stride", json!(vast)),
        json!({"type": "AdaptiveAvgPool2d", "output_size": vast}),
        json!({"type": "Upsample", "size": [1, vast]}),
        json!({"type": "MaxPool2d", "kernel_size": vast, "padding": vast / 2}),
    ];
    for dtype in [DType::F32, DType::F64] {
        for layer in &layers {
            let mut model = build(json!([layer]))?;
            model.to_dtype(dtype)?;
            let outcome =
                through_autograd(|x| model.forward(&x[0]), &[x.to_dtype(dtype)?], &vector(&[1.0], CPU, dtype));
            let message = message(outcome);
            assert!(["limit", "memory", "too large"].iter().any(|cause| message.contains(cause)), "{layer}: {message}");
        }
    }

    let stretching = json!({"type": "ConvTranspose1d", "in_channels": 1, "out_channels": 1, "kernel_size": 1});
    let stretching = build(json!([with(stretching, "stride", json!(1 << 20))]))?;
    assert_refused(stretching.forward(&counting((1, 1, 2))), &["conv_transpose1d", "strides", "limit"]);
    let padded = build(json!([with(conv(1, 4, 1), "padding", json!(2 * vast))]))?;
    assert_refused(padded.forward(&x), &["too large"]);
    let pool = build(json!([{"type": "AdaptiveAvgPool3d", "output_size": vast}]))?;
    assert_refused(pool.forward(&counting((0, 1, 1, 1, 1))), &["too large"]);
    Ok(())
}
