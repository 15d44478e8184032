//! Each small model gives candle-nn's output. It then trains, or fails as docs/porting.md says.

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Tensor};
use candle_layers::optim::{AdamW, Optimizer};
use candle_layers::{Generator, Init, Layer, NormalOptions, Trainable, check_gradients, functional as f, loss, nn};
use families::Run;
use families::inputs::{CPU, noise};

/// The families that call one of `Tensor`'s faulty methods, and how that shows.
const FAULTS: [(&str, &str); 8] = [
    ("mixtral", "missing: model.layers.0.block_sparse_moe.gate.weight"),
    ("qwen2_moe", "missing: model.layers.0.mlp.gate.weight"),
    ("qwen3_moe", "missing: model.layers.0.mlp.gate.weight"),
    ("segment_anything", "missing: blocks.0.attn.rel_pos_h"),
    ("depth_anything_v2", "backward not supported for non integer upscaling"),
    ("resnet", "backward not supported for maxpool2d"),
    ("mimi", "backward is not supported for conv-transpose1d"),
    ("qwen3_vl", "shape mismatch in scatter"),
];

/// Those in which some parameters, beside the keys' biases, move the loss too little to be checked in f32.
const WEAK: [&str; 7] = ["deepseek2", "dinov2reg4", "eva2", "dac", "snac", "colpali", "trocr"];

/// Those that ask for weights which this forward pass never reads.
const PARTLY_USED: [&str; 7] = ["rwkv_v7", "snac", "colpali", "llava", "paddleocr_vl", "z_image", "mobilenetv4"];

/// Those that have no small config. They are so deep that some of their parameters are weak too.
const SLOW: [&str; 7] =
    ["convmixer", "efficientnet", "efficientvit", "mobilenetv4", "mobileone", "repvgg", "moondream"];

#[test]
fn small_models_train() {
    check_families(|name| !SLOW.contains(&name));
}

#[test]
#[ignore = "it takes minutes"]
fn larger_models_train() {
    check_families(|name| SLOW.contains(&name));
}

fn check_families(is_chosen: fn(&str) -> bool) {
    let mut failures = Vec::new();
    for ((name, ported), (_, stock)) in families::ported::small::all().into_iter().zip(families::stock::small::all()) {
        if is_chosen(name)
            && let Err(failure) = check_family(name, ported, stock)
        {
            failures.push(format!("{name}: {failure:#}"));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn check_family(name: &str, ported: Run, stock: Run) -> Result<()> {
    let model = with_random_weights(name, ported)?;
    let output = model.instance()?.detach();
    let tensors = model.named_parameters().into_iter().chain(model.named_buffers());
    let frozen = tensors.map(|(name, tensor)| (name, tensor.detach())).collect();
    let expected = stock(nn::VarBuilder::from_tensors(frozen, DType::F32, CPU)).context("on candle-nn")?;
    let distance = number(&f::norm(&f::sub(&output, &expected)?)?)? / number(&f::norm(&expected)?)?;
    ensure!(distance < 2e-5, "its output is {distance:e} from candle-nn's");

    let outcome = check_trains(name, &model, &output);
    match (FAULTS.iter().find(|(faulty, _)| *faulty == name), outcome) {
        (None, outcome) => outcome,
        (Some((_, fault)), Err(error)) if error.to_string().contains(fault) => Ok(()),
        (Some((_, fault)), outcome) => bail!("it should fail with {fault:?}, but gave {outcome:?}"),
    }
}

fn check_trains(name: &str, model: &Trainable<Tensor>, output: &Tensor) -> Result<()> {
    let spread = number(&f::norm(output)?)? / (output.elem_count() as f64).sqrt();
    let target = f::mul(&noise(output.shape()), spread)?;
    let loss = || loss::mse_loss(&*model.instance()?, &target);

    let report = check_gradients(model, loss)?;
    // The softmax takes away what such a bias adds.
    let is_key_bias =
        |name: &String| ["key.bias", "k_proj.bias", "k_lin.bias", "to_k.bias"].iter().any(|end| name.ends_with(end));
    let is_all_checked = report.uncertain.iter().all(is_key_bias);
    ensure!(
        report.is_ok() && !report.right.is_empty() && (is_all_checked || WEAK.contains(&name) || SLOW.contains(&name)),
        "{report}"
    );

    ensure!(report.unused.is_empty() || PARTLY_USED.contains(&name), "{report}");

    let first = number(&loss()?)?;
    let mut optimiser = AdamW::new_lr(model.trainable_variables(), 1e-4)?;
    for _ in 0..5 {
        optimiser.backward_step(&loss()?)?;
    }
    let last = number(&loss()?)?;
    ensure!(last < 0.99 * first, "the loss went from {first} to {last}");
    Ok(())
}

/// Many models ask for zeros, since they expect a checkpoint. These weights keep a signal's size from layer to layer.
fn with_random_weights(family: &str, run: Run) -> Result<Trainable<Tensor>> {
    let gain = match family {
        "convmixer" | "efficientnet" | "whisper" => 1.6,
        "efficientvit" => 0.5,
        _ => 1.0,
    };
    let mut generator = Generator::new(0);
    let model = Trainable::new(DType::F32, CPU, &mut generator, run)?;
    for (name, weight) in model.named_parameters() {
        let sizes = Vec::from_iter(weight.dims().iter().filter(|&&size| size > 1));
        let is_scale = ["weight", "weight_g", "gamma", "alpha", "scale"].iter().any(|ending| name.ends_with(ending));
        let normal = match sizes[..] {
            [outputs, _, ..] => {
                NormalOptions::default().std(gain * (*outputs as f64 / weight.elem_count() as f64).sqrt())
            }
            _ => NormalOptions::default().mean(f64::from(is_scale)).std(0.2),
        };
        Init::Normal(normal).fill(&weight, &mut generator)?;
    }
    Ok(model)
}

fn number(scalar: &Tensor) -> Result<f64> {
    Ok(scalar.to_scalar::<f32>()?.into())
}
