//! What becomes of the folder that a command is to write.

use std::path::Path;

use candle_core::{DType, Device};
use candle_layers::checkpoint;

use crate::common::Scratch;

#[test]
fn a_folder_of_other_files_is_refused_and_left_alone() {
    let scratch = Scratch::new();
    scratch.run("train model chats.jsonl --lora --steps 1 --out adapter");
    scratch.write("notes/config.json", "mine");
    let before = scratch.files("");
    for command in
        ["train model chats.jsonl --steps 1", "train model chats.jsonl --resume", "merge model --adapter adapter"]
    {
        scratch.refuses(&format!("{command} --out notes"), &["notes has files that candle-tune didn't write"]);
        scratch.refuses(&format!("{command} --out model"), &["model is the model"]);
        scratch.refuses(&format!("{command} --out chats.jsonl"), &["--out chats.jsonl"]);
    }
    for file in ["chats.jsonl", "model/model.safetensors", "absent/first"] {
        scratch.refuses(&format!("train model chats.jsonl --first-step {file}"), &["--first-step", file]);
    }
    assert!(scratch.files("") == before);
}

#[test]
fn earlier_results_move_aside_and_the_users_files_stay() {
    let scratch = Scratch::new();
    scratch.write("out/.DS_Store", "");
    scratch.run("train model chats.jsonl --steps 1 --out out");
    let mut first = scratch.files("out");
    first.remove(Path::new(".DS_Store"));
    scratch.write("out/notes.txt", "mine");

    scratch.run("train model chats.jsonl --lora --steps 1 --lr 0.1 --out out");
    assert!(scratch.files("out/previous-1") == first);
    assert!(!scratch.path("out/model.safetensors").exists(), "transformers would put the adapter on it");

    let adapted = scratch.eval("model chats.jsonl --adapter out");
    scratch.refuses("train model chats.jsonl --adapter out --out out", &["out is the adapter"]);
    scratch.run("train model chats.jsonl --lora --steps 1 --out out");
    assert_eq!(scratch.eval("model chats.jsonl --adapter out/previous-2"), adapted);
    assert_eq!(scratch.files("out")[Path::new("notes.txt")], b"mine");
}

#[test]
fn every_way_to_merge_gives_the_same_model() {
    let scratch = Scratch::new();
    let train = "train model chats.jsonl --lora --steps 3 --lr 0.05";
    scratch.run(&format!("{train} --out adapter"));
    scratch.run("merge model --adapter adapter --out merged");
    scratch.run(&format!("{train} --merge --out at-once"));
    scratch.run("train model chats.jsonl --adapter adapter --merge --steps 0 --out no-steps");

    let weights = |folder| scratch.files(folder).remove(Path::new("model.safetensors")).unwrap();
    assert!(weights("merged") == weights("at-once") && weights("merged") == weights("no-steps"));
    assert_eq!(weights("merged").len(), weights("model").len(), "it is in the base's dtype");
    let [base, adapted, merged] = ["model chats.jsonl", "model chats.jsonl --adapter adapter", "merged chats.jsonl"]
        .map(|line| scratch.eval(line).0);
    assert!((merged - adapted).abs() < 0.02 * (base - adapted), "{base}, {adapted}, {merged}");
}

#[test]
fn a_given_template_goes_with_the_results() {
    let scratch = Scratch::new();
    std::fs::rename(scratch.path("model/chat_template.jinja"), scratch.path("own.jinja")).unwrap();
    scratch.refuses("train model chats.jsonl", &["--template"]);
    scratch.run("train model chats.jsonl --template own.jinja --lora --steps 0 --out adapter");
    scratch.run("merge model --adapter adapter --out merged");
    scratch.evaluates_to("model chats.jsonl --adapter adapter", "chats");
    scratch.evaluates_to("merged chats.jsonl", "chats");
    scratch.refuses("eval adapter chats.jsonl", &["holds only an adapter"]);
}

#[test]
fn so_does_raw() {
    let scratch = Scratch::new();
    scratch.write("pair.jsonl", r#"{"prompt": "2 + 2 =", "completion": " 4"}"#);
    scratch.run("train model pair.jsonl --raw --lora --steps 0 --out adapter");
    scratch.run("merge model --adapter adapter --out merged");
    let raw = scratch.eval("model pair.jsonl --raw");
    assert_ne!(scratch.eval("model pair.jsonl"), raw);
    assert_eq!([scratch.eval("model pair.jsonl --adapter adapter"), scratch.eval("merged pair.jsonl")], [raw; 2]);
    scratch.evaluates_to("merged chats.jsonl", "chats");
}

#[test]
fn a_run_that_diverges_keeps_its_last_save() {
    let scratch = Scratch::new();
    let run = "train model chats.jsonl --dtype f16 --lr 3e4 --steps 50 --schedule constant --save-every 1 --out out";
    scratch.refuses(run, &[]);
    assert!(scratch.eval("out chats.jsonl").0.is_finite());
}

/// Each update here is a small part of a step of bf16, so rounding to the nearest value would undo nearly all.
#[test]
fn small_updates_survive_the_bases_dtype() {
    let scratch = Scratch::new();
    let weights = |folder: &str| -> Vec<f64> {
        let tensors = checkpoint::read(scratch.path(folder), &Device::Cpu).unwrap().into_values();
        tensors
            .flat_map(|it| it.to_dtype(DType::F64).unwrap().flatten_all().unwrap().to_vec1::<f64>().unwrap())
            .collect()
    };
    let base = weights("model");
    for flags in ["--lr 1e-4", "--lora --merge --lr 2e-4", "--lr 1e-5 --save-dtype f16"] {
        scratch.run(&format!("train model chats.jsonl --steps 1 {flags} --out rounded"));
        scratch.run(&format!("train model chats.jsonl --steps 1 {flags} --out exact --save-dtype f32"));
        let [rounded, exact] = ["rounded", "exact"].map(weights);
        let along_the_update =
            |tuned: &[f64]| (0..base.len()).map(|at| (tuned[at] - base[at]) * (exact[at] - base[at])).sum::<f64>();
        let kept = along_the_update(&rounded) / along_the_update(&exact);
        assert!((kept - 1.0).abs() < 0.15, "{flags}: {kept}");
        assert!(
            rounded.iter().zip(&exact).all(|(rounded, exact)| (rounded - exact).abs() <= exact.abs() / 128.0 + 1e-7)
        );
    }
}
