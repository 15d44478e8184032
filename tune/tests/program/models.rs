//! Configs and templates that can't be run, and generation. tests/pytorch/check_tune.py has the families.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::common::{Scratch, answer, stored};

#[test]
fn a_field_that_is_unsupported_or_wrong_is_named() {
    let scratch = Scratch::new();
    let original: Value = serde_json::from_slice(&std::fs::read(stored("model/config.json")).unwrap()).unwrap();
    let cases = json!([
        ["model_type", "gpt2", "gemma3_text"],
        ["quantization_config", {"quant_method": "gptq"}, "not supported"],
        ["final_logit_softcapping", 30.0, "not supported"],
        ["attn_logit_softcapping", 50.0, "not supported"],
        ["use_bidirectional_attention", true, "not supported"],
        ["partial_rotary_factor", 0.5, "not supported"],
        ["rope_interleaved", true, "not supported"],
        ["rope_scaling", {"type": "dynamic", "factor": 2.0}, "\"dynamic\" is not supported"],
        ["rope_scaling", {"rope_type": "linear"}, "factor is missing"],
        ["rope_parameters", {"mrope_section": [1, 2]}, "\"mrope_section\" is not supported"],
        ["rope_theta", 0, "more than 0"],
        ["layer_types", ["full_attention", "chunked_attention"], "chunked_attention"],
        ["layer_types", ["full_attention"], "for 2 layers"],
        ["auto_map", {"AutoModelForCausalLM": "own.Model"}, "Python"],
        ["architectures", ["LlamaForSequenceClassification"], "predicts no text"],
        ["hidden_act", "wiggle", "wiggle"],
        ["num_attention_heads", 0, "from 1"],
        ["num_key_value_heads", 3, "must divide"],
        ["num_hidden_layers", 1000000, "at most"],
        ["pad_token_id", 340, "within vocab_size"],
        ["model_type", "gemma3", "text-only"],
        ["head_dim", 7, "even"],
        ["vocab_size", "many", "many"],
        ["attention_dropout", 1.5, "from 0 to 1"],
    ]);
    for (field, value, cause) in serde_json::from_value::<Vec<(String, Value, String)>>(cases).unwrap() {
        let mut config = original.clone();
        config[&field] = value;
        scratch.write("model/config.json", config.to_string());
        scratch.refuses("eval model chats.jsonl", &["config.json", &field, &cause]);
    }
}

#[test]
fn a_template_that_fails_says_where() {
    let scratch = Scratch::new();
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% for c in range(9999) %}";
    let cases = [
        ("\n{{ raise_exception('roles must alternate') }}".into(), "at its line 2: roles must alternate"),
        ("{% if %}".into(), "at its line 1"),
        ("{{ messages[0].content }}".into(), "line 1: message 2: the chat template leaves it out"),
        (format!("{endless}{}", "{% endfor %}".repeat(3)), "fuel"),
    ];
    scratch.write("one.jsonl", crate::common::chat("a", "b").to_string());
    for (template, cause) in cases {
        scratch.write("model/chat_template.jinja", template);
        scratch.refuses("eval model one.jsonl", &[cause]);
    }
}

#[test]
fn generation_is_that_of_transformers_and_follows_its_seed() {
    let scratch = Scratch::new();
    let generate = |flags: &str| scratch.run(&format!("generate model --prompt Hello --max-tokens 20 {flags}")).0;
    let greedy = format!("{}\n", answer("greedy").as_str().unwrap());
    for flags in ["", "--top-k 1", "--top-p 0", "--temperature 1e-6"] {
        assert_eq!(generate(flags), greedy, "{flags}");
    }
    let samples = [0, 1, 2, 0].map(|seed| generate(&format!("--temperature 0.8 --seed {seed}")));
    assert_eq!((BTreeSet::from_iter(&samples).len(), &samples[0]), (3, &samples[3]));
}
