//! What a step takes, and what a run learns.

use std::collections::BTreeSet;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use candle_layers::checkpoint;

use crate::common::{Scratch, answer, chat, chats, json_lines, jsonl, lines_of};

/// With no dropout, so that passes of any size give the same numbers.
fn scratch_without_dropout() -> Scratch {
    let scratch = Scratch::new();
    let config = std::fs::read_to_string(scratch.path("model/config.json")).unwrap();
    scratch.write("model/config.json", config.replace("\"attention_dropout\": 0.1", "\"attention_dropout\": 0.0"));
    scratch
}

#[test]
fn accumulated_batches_are_weighed_by_their_tokens() {
    let scratch = scratch_without_dropout();
    let run = |flags: &str| {
        scratch.run(&format!("train model chats.jsonl --steps 3 --lr 1e-2 --out out {flags}"));
        Vec::from_iter(
            scratch.steps("out").iter().flat_map(|step| ["loss", "gradient_norm"].map(|key| step[key].as_f64())),
        )
    };
    let whole = run("--batch 24 --pass-tokens 100000");
    assert!((whole[0].unwrap() - answer("chats")["loss"].as_f64().unwrap()).abs() < 1e-5);
    for flags in ["--batch 1 --accumulate 24", "--batch 8 --accumulate 3 --recompute", "--batch 24 --pass-tokens 200"] {
        for (ours, expected) in run(flags).into_iter().flatten().zip(whole.iter().flatten()) {
            assert!((ours / expected - 1.0).abs() < 1e-4, "{flags}: {ours}, not {expected}");
        }
    }
}

#[test]
fn attention_drops_in_training_only() {
    let scratch = Scratch::new();
    scratch.run("train model chats.jsonl --steps 2 --lr 0 --batch 24 --validation chats.jsonl --out out");
    let undropped = answer("chats")["loss"].as_f64().unwrap();
    let metrics = json_lines(&scratch.path("out/metrics.jsonl"));
    let gap = |index: usize, key: &str| metrics[index][key].as_f64().unwrap() - undropped;
    assert!(gap(0, "validation_loss").abs() < 1e-5 && gap(3, "validation_loss").abs() < 1e-5);
    assert!(gap(1, "loss").abs() > 1e-4 && (gap(1, "loss") - gap(2, "loss")).abs() > 1e-4);
}

#[test]
fn an_epoch_takes_each_record_once_in_batches_of_like_lengths() {
    let scratch = Scratch::new();
    let length = |line: u64| line * 37 % 101 + 1;
    for (count, batch) in [(1, 1), (2, 3), (17, 4), (64, 1), (301, 8)] {
        scratch.write("texts.jsonl", jsonl((1..=count).map(|line| chat("", &"#".repeat(length(line) as usize)))));
        scratch.run(&format!("train model texts.jsonl --lora --epochs 2 --batch {batch} --seed {count} --out out"));
        let steps = scratch.steps("out");
        let (first, second) = steps.split_at(steps.len() / 2);
        for epoch in [first, second] {
            let mut lines = lines_of(epoch);
            lines.sort();
            assert_eq!(lines, Vec::from_iter(1..=count));
        }
        assert!(count < 10 || lines_of(first) != lines_of(second));

        let padded = |step: &[_]| lines_of(step).len() as u64 * lines_of(step).into_iter().map(length).max().unwrap();
        let padded: u64 = first.chunks(1).map(padded).sum();
        let needed: u64 = (1..=count).map(length).sum();
        assert!(count < 300 || padded < needed * 11 / 10, "{padded} for {needed}");
    }
}

#[test]
fn a_split_is_never_trained_on_whatever_the_seed() {
    let scratch = Scratch::new();
    let trained = |seed| {
        scratch.run(&format!("train model chats.jsonl --lora --validation-split 0.25 --seed {seed} --out out"));
        BTreeSet::from_iter(lines_of(&scratch.steps("out")))
    };
    let lines = trained(0);
    assert_eq!((lines.len(), &lines), (18, &trained(1)));

    let others = chats().into_iter().zip(1..).filter(|(_, line)| !lines.contains(line));
    scratch.write("held-out.jsonl", jsonl(others.map(|(chat, _)| chat)));
    let last = json_lines(&scratch.path("out/metrics.jsonl")).pop().unwrap();
    let (expected, _) = scratch.eval("model held-out.jsonl --adapter out");
    assert!((last["validation_loss"].as_f64().unwrap() - expected).abs() < 2e-5);
    assert!(String::from_utf8_lossy(&scratch.files("out")[Path::new("loss.svg")]).contains("validation"));
}

#[test]
fn a_tuned_model_gives_the_answers_and_stops() {
    let scratch = Scratch::new();
    scratch.write("two.jsonl", jsonl([chat("cat", "die Katze 🐈"), chat("sun", "Sonne")]));
    scratch.write("one-wrong.jsonl", jsonl([chat("cat", "die Katze 🐈"), chat("sun", "Sonn")]));
    for dtype in ["f32", "bf16", "f16"] {
        let (printed, _) = scratch.run(&format!(
            "train model two.jsonl --steps 150 --lr 2e-2 --dtype {dtype} --out {dtype} --prompt sun --sample-tokens 9"
        ));
        assert!(printed.contains("after: \"Sonne\""), "{printed}");
        assert_eq!(scratch.run(&format!("generate {dtype} cat")), ("die Katze 🐈\n".into(), String::new()));
    }
    assert!(scratch.run("eval f32 one-wrong.jsonl --accuracy").0.ends_with("accuracy 50.0%: 1 of 2 exactly right\n"));
}

#[test]
fn frozen_layers_keep_their_weights() {
    let scratch = Scratch::new();
    scratch.run("train model chats.jsonl --steps 2 --lr 0.1 --freeze lm_head --freeze-blocks 1 --out out");
    let read = |folder| checkpoint::read(scratch.path(folder), &Device::Cpu).unwrap();
    let values =
        |tensor: &Tensor| tensor.to_dtype(DType::F32).unwrap().flatten_all().unwrap().to_vec1::<f32>().unwrap();
    let tuned = read("out");
    for (name, weight) in read("model") {
        let is_frozen = name.starts_with("model.layers.0.") || name == "model.embed_tokens.weight";
        assert_eq!(
            (values(&weight) == values(&tuned[&name]), weight.dtype()),
            (is_frozen, tuned[&name].dtype()),
            "{name}"
        );
    }
    scratch.refuses("train model chats.jsonl --freeze model.layers.9", &["model.layers.9"]);
}

#[test]
fn a_job_that_cannot_fit_says_what_would_help() {
    let scratch = Scratch::new();
    scratch.write("long.txt", "# ".repeat(500_000));
    let job = "train model long.txt --length 500000 --memory 0.5";
    scratch.refuses(job, &["but there is 0.50 GiB", "--dtype bf16: ", "--length 250000: "]);

    let config = std::fs::read_to_string(scratch.path("model/config.json")).unwrap();
    scratch.write("model/config.json", config.replace("\"hidden_size\": 32", "\"hidden_size\": 16000000"));
    scratch.refuses("train model chats.jsonl", &["the model needs", "take a smaller model"]);
    assert!(!scratch.path("out").exists());
}

#[test]
fn flags_are_checked() {
    let scratch = Scratch::new();
    for flag in ["--lr=nan", "--lr=-1", "--batch=0", "--epochs=inf", "--length=0", "--device=tpu", "--lora-rank=4"] {
        scratch.refuses(&format!("train model chats.jsonl {flag}"), &[flag.split('=').next().unwrap()]);
    }
    scratch.refuses("train model chats.jsonl --validation-split 1", &["--validation-split"]);
    scratch.refuses("train model chats.jsonl --lora --lora-targets lm_head --merge", &["tied"]);
    assert!(!scratch.path("out").exists());
}
