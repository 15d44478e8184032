//! Quantised models. `tests/pytorch/check_quantized.py` holds them to mlx-lm and bitsandbytes.

use std::fs;

use serde_json::{Value, json};

use crate::common::Scratch;

/// The stored model's rows are 32 long.
const FOUR_BITS: &str = "--quantize 4 --group-size 32";

/// With a quantised copy of the model, in `packed`.
fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.run(&format!("merge model {FOUR_BITS} --out packed"));
    scratch
}

fn config(scratch: &Scratch, folder: &str) -> Value {
    serde_json::from_slice(&fs::read(scratch.path(folder).join("config.json")).unwrap()).unwrap()
}

#[test]
fn quantising_on_the_way_in_gives_the_saved_model() {
    let scratch = scratch();
    assert_eq!(config(&scratch, "packed")["quantization"], json!({"group_size": 32, "bits": 4, "mode": "affine"}));
    let (loss, _) = scratch.eval("packed chats.jsonl");
    assert_eq!(loss, scratch.eval(&format!("model chats.jsonl {FOUR_BITS}")).0);
    let (float_loss, _) = scratch.eval("model chats.jsonl");
    assert_ne!(loss, float_loss);
    let answer = |model: &str| scratch.run(&format!("generate {model} Hello --max-tokens 9")).0;
    assert_eq!(answer("packed"), answer(&format!("model {FOUR_BITS}")));
}

#[test]
fn adapters_train_and_merge_to_floats_or_codes() {
    let scratch = scratch();
    scratch.run("train packed chats.jsonl --lora --steps 20 --lr 3e-3 --out adapter");
    let (before, _) = scratch.eval("packed chats.jsonl");
    let (after, _) = scratch.eval("packed chats.jsonl --adapter adapter");
    assert!(after < before - 0.5, "{before} to {after}");

    for (flags, out, share) in [
        ("--save-dtype f32", "floats", 1e-4),
        ("--quantize 4", "codes", 0.3),
        ("--quantize 8 --group-size 32", "wider", 0.03),
    ] {
        scratch.run(&format!("merge packed --adapter adapter {flags} --out {out}"));
        let (merged, _) = scratch.eval(&format!("{out} chats.jsonl"));
        assert!((merged - after).abs() < share * (before - after), "{flags}: {before} to {after}, and then {merged}");
    }
    let settings = ["floats", "codes", "wider"].map(|folder| config(&scratch, folder)["quantization"]["bits"].take());
    assert_eq!(settings, [Value::Null, json!(4), json!(8)]);

    scratch.run("export adapter --out mlx");
    assert_eq!(scratch.eval("packed chats.jsonl --adapter mlx").0, after);
    scratch.refuses("export adapter --out mlx", &["has files already"]);
}

#[test]
fn updates_far_under_a_step_survive_a_merge_into_any_codes() {
    let scratch = scratch();
    scratch.run("train packed chats.jsonl --lora --steps 2 --lr 1e-3 --warmup 0 --out adapter");
    let loss = |model: &str| scratch.eval(&format!("{model} chats.jsonl")).0;
    let gain = loss("packed") - scratch.eval("packed chats.jsonl --adapter adapter").0;
    scratch.run("merge packed --quantize 8 --out before");
    let (_, notes) = scratch.run("merge packed --quantize 8 --adapter adapter --out after");
    assert!(notes.contains("% of the weights stay floats"), "{notes}");
    let kept = (loss("before") - loss("after")) / gain;
    assert!((0.8..1.2).contains(&kept), "{kept} of {gain}");
}

#[test]
fn a_run_that_quantises_saves_a_quantised_model_and_resumes_only_so() {
    let scratch = Scratch::new();
    let train = "train model chats.jsonl --lora --merge --steps 2 --out out";
    scratch.run(&format!("{train} {FOUR_BITS}"));
    assert_eq!(config(&scratch, "out")["quantization"]["bits"], 4);
    scratch.run(&format!("{train} {FOUR_BITS} --resume"));
    scratch.refuses(&format!("{train} --resume --quantize 8 --group-size 32"), &["--quantize was", r#""bits":4"#]);

    // It is the model that was trained, with the updates in its codes.
    scratch.run(&format!("train model chats.jsonl --lora --steps 2 --out adapter {FOUR_BITS}"));
    scratch.run(&format!("merge model {FOUR_BITS} --out packed"));
    scratch.run("merge packed --adapter adapter --quantize 4 --out merged");
    let weights = |folder| fs::read(scratch.path(folder).join("model.safetensors")).unwrap();
    scratch.run(&format!("merge model --adapter adapter {FOUR_BITS} --out from-floats"));
    assert!(weights("out") == weights("merged") && weights("out") == weights("from-floats"));
    assert!(scratch.run("eval model chats.jsonl --adapter adapter").1.contains("trained with --quantize 4"));
}

#[test]
fn flags_that_do_not_go_with_codes_are_refused() {
    let scratch = scratch();
    scratch.refuses("train packed chats.jsonl", &["add --lora"]);
    scratch.refuses(&format!("train model chats.jsonl {FOUR_BITS}"), &["add --lora"]);
    scratch.refuses("train packed chats.jsonl --lora --save-dtype f32", &["--save-dtype", "--merge"]);
    scratch.refuses("eval packed chats.jsonl --quantize 8", &["quantised already"]);
    scratch.refuses("eval model chats.jsonl --quantize 3", &["4, 8"]);
    scratch.refuses("eval model chats.jsonl --quantize 4", &["multiple of 64"]);
    scratch.refuses("merge packed --quantize 4 --save-dtype f16", &["--save-dtype"]);
    scratch.refuses("merge model", &["--adapter"]);
    scratch.refuses("merge packed --quantize 8 --memory 0.01", &["merging needs"]);
    assert!(!scratch.path("out").exists());
}

#[test]
fn another_format_or_a_config_that_does_not_fit_the_weights_is_named() {
    let scratch = scratch();
    let refuses = |folder: &str, key: &str, value: Value, phrases: &[&str]| {
        let mut changed = config(&scratch, "model");
        changed[key] = value;
        scratch.write(format!("{folder}/config.json"), changed.to_string());
        scratch.refuses(&format!("eval {folder} chats.jsonl"), &[&["config.json"], phrases].concat());
    };
    let nf4 = json!({"quant_method": "bitsandbytes", "load_in_4bit": true, "bnb_4bit_quant_type": "nf4"});
    for (settings, phrase) in [
        (json!({"bits": 6, "group_size": 32}), "but is 6"),
        (json!({"bits": 4, "group_size": 32, "mode": "mxfp4"}), "mxfp4"),
        (json!({"bits": 4, "group_size": 32, "lm_head": {"bits": 3}}), "lm_head"),
        (json!({"bits": 8, "group_size": 32}), "8 bits in groups of 32, but its weight has 4 bits"),
        (json!(4), "quantization"),
        (Value::Null, "floats"),
    ] {
        refuses("packed", "quantization", settings, &[phrase]);
    }
    for (settings, phrase) in [
        (json!({"quant_method": "awq", "bits": 4}), "awq"),
        (json!({"quant_method": "bitsandbytes", "load_in_8bit": true}), "LLM.int8"),
        (json!({"load_in_4bit": true}), "fp4"),
        (nf4.clone(), "NF4, but its weight"),
    ] {
        refuses("packed", "quantization_config", settings, &[phrase]);
    }
    refuses("model", "quantization_config", nf4, &["but none is"]);
}
