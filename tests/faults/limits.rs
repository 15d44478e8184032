//! Large inputs, each in a process with 4 GiB of address space and macOS's 256 open files. None may abort.

use std::fmt::Display;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_layers::lora::{self, LoraOptions};
use candle_layers::optim::{AdamWOptions, OptimizerConfig};
use candle_layers::parallel::Sampler;
use candle_layers::*;
use serde_json::{Value, json};

const CPU: &Device = &Device::Cpu;

type Case = fn() -> Result<()>;

const CASES: [(&str, Case); 7] = [
    ("a layer that fits once", one_large_layer),
    ("initialisers", initialisers),
    ("outputs", outputs),
    ("a sampler", sampler),
    ("configs", configs),
    ("patterns", patterns),
    ("shards", shards),
];

pub fn run_all() -> Result<()> {
    for (name, _) in CASES {
        let mut shell = Command::new("bash");
        shell
            .args(["-c", r#"ulimit -v 4194304 -n 256 && exec "$0" limit "$1""#])
            .arg(std::env::current_exe()?)
            .arg(name);
        // Each thread reserves address space for a heap of its own.
        let status = shell.env("RAYON_NUM_THREADS", "2").env("RUST_BACKTRACE", "0").status()?;
        ensure!(status.success(), "{name}: {status}");
        println!("{name}: no abort");
    }
    Ok(())
}

pub fn run(name: &str) -> Result<()> {
    CASES.iter().find(|(known, _)| *known == name).context("no such case")?.1()
}

/// The error must be short, and have `phrase` in it.
fn refused<T>(result: Result<T, impl Display>, phrase: &str) -> Result<()> {
    let Err(error) = result else { bail!("it should have been refused for {phrase:?}") };
    let message = error.to_string();
    ensure!(message.contains(phrase) && message.len() < 2000, "{phrase:?} is not in: {message:.3000}");
    Ok(())
}

fn build(layers: Value, dtype: DType) -> Result<Sequential> {
    Ok(serde_json::from_value::<ModelConfig>(json!({"layers": layers}))?.build(dtype, CPU, &mut Generator::new(0))?)
}

/// It takes 2.5 GB.
fn one_large_layer() -> Result<()> {
    let layers = json!([{"type": "linear", "in_features": 25_000, "out_features": 25_000, "init": {"type": "ones"}, "bias": false}]);
    refused(build(layers.clone(), DType::F64), "not enough memory")?;
    let mut model = build(layers, DType::F32)?;
    refused(model.deep_clone(), "not enough memory")?;
    refused(model.to_dtype(DType::F64), "not enough memory")?;
    refused(model.to_dtype(DType::F16), "not enough memory")?;
    refused(model.reset(&mut Generator::new(0)), "not enough memory")?;
    refused(OptimizerConfig::new(AdamWOptions::default()).build(&model), "not enough memory")?;
    let transposed = model.parameters()[0].detach().t()?;
    refused(Container::new().register_parameter("copy", &transposed), "not enough memory")?;
    let file = tempfile::NamedTempFile::new()?;
    refused(checkpoint::save(&[("t".into(), transposed)], &file, &SaveOptions::default()), "not enough memory")?;

    let y = model.forward(&Tensor::ones((1, 25_000), DType::F32, CPU)?)?;
    ensure!(y.to_vec2::<f32>()? == [[25_000.0; 25_000]], "a refusal changed the model");
    refused(autograd::backward(&y), "not enough memory")?;
    drop(y);
    model.freeze("")?;
    refused(model.unfreeze(""), "not enough memory")
}

/// Each has room for the tensor, but not for what it works in.
fn initialisers() -> Result<()> {
    let draw = |init: Value, shape: (usize, usize)| -> Result<Tensor> {
        Ok(serde_json::from_value::<Init>(init)?.sample(shape, DType::F32, CPU, &mut Generator::new(0))?)
    };
    let _ballast = Vec::<u8>::with_capacity(3 << 30);
    std::hint::black_box(&_ballast);
    refused(draw(json!({"type": "trunc_normal"}), (8_000, 10_000)), "not enough memory")?;
    refused(draw(json!({"type": "orthogonal"}), (8_000, 10_000)), "not enough memory")?;
    refused(draw(json!({"type": "sparse", "sparsity": 0.5}), (150_000_000, 1)), "not enough memory")
}

/// Small models and inputs whose outputs are huge.
fn outputs() -> Result<()> {
    let layers = [
        json!({"type": "upsample", "scale_factor": 20_000}),
        json!({"type": "upsample", "size": [40_000, 40_000], "mode": "bicubic"}),
        json!({"type": "adaptive_avg_pool2d", "output_size": 40_000}),
        json!({"type": "conv2d", "in_channels": 1, "out_channels": 1, "kernel_size": 1, "padding": 20_000}),
        json!({"type": "conv2d", "in_channels": 1, "out_channels": 1, "kernel_size": 1, "padding": 20_000, "padding_mode": "replicate"}),
        json!({"type": "conv_transpose2d", "in_channels": 1, "out_channels": 1, "kernel_size": 1, "stride": 40_000}),
    ];
    let x = Tensor::ones((1, 1, 2, 2), DType::F32, CPU)?;
    for layer in layers {
        refused(build(json!([layer]), DType::F32)?.forward(&x), "not enough memory")
            .with_context(|| layer.to_string())?;
    }
    let table = EmbeddingOptions::new(2, 16).build(DType::F32, CPU, &mut Generator::new(0))?;
    let ids = Tensor::new(0u8, CPU)?.broadcast_as(1 << 28)?;
    refused(table.forward(&ids), "not enough memory")?;
    let logits = Tensor::new(0f32, CPU)?.broadcast_as((1 << 28, 16))?;
    refused(loss::cross_entropy(&logits, &ids), "not enough memory")?;
    refused(relu(&logits, Default::default()), "not enough memory")
}

fn sampler() -> Result<()> {
    refused(Sampler::new(4_000_000_000, 4, 0), "not enough memory")?;
    refused(Sampler::new(600_000_000, 600_000_000, 0), "not enough memory")
}

fn configs() -> Result<()> {
    let lstm = json!({"type": "lstm", "input_size": 1, "hidden_size": 1, "num_layers": 1024});
    refused(build(json!(vec![lstm; 10_000]), DType::F32), "limit of 65536 stacked layers")?;
    refused(build(json!(vec!["relu"; 1_000_000]), DType::F32), "limit of 10000 layers")?;
    let file = tempfile::NamedTempFile::new()?;
    for opening in ["[", r#"{"layers":"#, r#"{"layers":[{"type":"sequential","layers":["#] {
        std::fs::write(&file, opening.repeat(300_000))?;
        refused(ModelConfig::from_file(&file), "nested deeper than the limit")?;
    }
    Ok(())
}

fn patterns() -> Result<()> {
    let linear = LinearOptions::new(1, 1).build(DType::F32, CPU, &mut Generator::new(0))?;
    let mut model = Container::new();
    model.register_module(&"a".repeat(60), linear)?;
    let long = "(".repeat(100_000) + &")".repeat(100_000);
    let mut attach = |options: LoraOptions| lora::attach(&mut model, &options, &mut Generator::new(0));
    refused(attach(LoraOptions::new(long.as_str())), "not a usable regular expression")?;
    refused(attach(LoraOptions::new("a|".repeat(1 << 20).as_str())), "longer than the limit")?;
    refused(attach(LoraOptions::new(r"(?=a)\w{100}|".repeat(20_000).as_str())), "longer than the limit")?;
    refused(attach(LoraOptions::new(r"(?:(?:(?:(?=a)(?=a)){9999}){9999}){9999}")), "nested counts")?;
    refused(attach(LoraOptions::new(r"(a*)*\1b")), "backtracking")?;
    refused(attach(LoraOptions::new([&long])), "matches no layer")?;
    refused(attach(LoraOptions::new("all-linear").modules_to_save(vec![long.clone()])), "matches no layer")?;
    refused(model.freeze(&long), "no layer or parameter")?;
    refused(
        OptimizerConfig::new(AdamWOptions::default()).group([&long], AdamWOptions::default()).build(&model),
        "matches no",
    )?;
    Ok(lora::attach(&mut model, &LoraOptions::new(r"\w{1,64}"), &mut Generator::new(0))?)
}

fn shards() -> Result<()> {
    let model = build(json!(vec![json!({"type": "linear", "in_features": 2, "out_features": 2}); 300]), DType::F32)?;
    let folder = tempfile::tempdir()?;
    model.save_to(&folder, &SaveOptions::default().max_shard_size(1))?;
    ensure!(folder.path().read_dir()?.count() == 601);
    let values = |model: &Sequential| -> Result<Vec<Vec<f32>>> {
        model.parameters().iter().map(|weight| Ok(weight.flatten_all()?.to_vec1()?)).collect()
    };
    ensure!(values(&Sequential::open(&folder, CPU)?)? == values(&model)?);
    Ok(())
}
