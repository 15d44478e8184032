//! The kinds of data, as people save them, and bad records.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::common::{Scratch, answer, chat, chats, jsonl, lines_of};

/// The last question and answer of each chat.
fn pairs() -> Vec<[String; 2]> {
    let pair = |chat: Value| {
        let turns = chat["messages"].as_array().unwrap().last_chunk::<2>().unwrap();
        turns.each_ref().map(|turn| turn["content"].as_str().unwrap().to_owned())
    };
    chats().into_iter().map(pair).collect()
}

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn each_kind_of_record_has_the_loss_of_transformers() {
    let scratch = Scratch::new();
    let write = |name, record: fn(&str, &str) -> Value| {
        scratch.write(name, jsonl(pairs().iter().map(|[prompt, answer]| record(prompt, answer))));
    };
    write("completions.jsonl", |prompt, answer| json!({"prompt": prompt, "completion": answer}));
    write("raw.jsonl", |prompt, answer| json!({"prompt": prompt, "completion": format!(" {answer}")}));
    write("texts.jsonl", |_, answer| json!({"text": answer}));
    write("marked.jsonl", |_, answer| json!({"text": format!("<s>{answer}</s>")}));

    scratch.evaluates_to("model chats.jsonl", "chats");
    scratch.evaluates_to("model chats.jsonl --batch 1", "chats");
    scratch.evaluates_to("model completions.jsonl", "completions");
    scratch.evaluates_to("model raw.jsonl --raw", "raw completions");
    scratch.evaluates_to("model texts.jsonl --length 8", "texts");
    scratch.evaluates_to("model marked.jsonl --length 8", "texts");
}

#[test]
fn only_the_completion_of_a_list_of_messages_counts() {
    let scratch = Scratch::new();
    let split = |mut chat: Value| {
        let completion = chat["messages"].as_array_mut().unwrap().pop();
        json!({"prompt": chat["messages"], "completion": [completion]})
    };
    let unweighted = |mut chat: Value| {
        let (_, earlier) = chat["messages"].as_array_mut().unwrap().split_last_mut().unwrap();
        earlier.iter_mut().for_each(|message| message["weight"] = 0.into());
        chat
    };
    scratch.write("split.jsonl", jsonl(chats().into_iter().map(split)));
    scratch.write("unweighted.jsonl", jsonl(chats().into_iter().map(unweighted)));

    assert_eq!(scratch.eval("model split.jsonl").1, answer("completions")["tokens"]);
    assert_eq!(scratch.eval("model split.jsonl"), scratch.eval("model unweighted.jsonl"));
}

/// It is longer than a block of the reader, and than many pieces of the tokenizer.
#[test]
fn a_long_plain_text_has_the_tokens_of_the_whole() {
    let scratch = Scratch::new();
    let text = pairs().concat().join("\n").repeat(1000);
    scratch.write("windows.txt", format!("\u{feff}{}", text.replace('\n', "\r\n")));
    scratch.evaluates_to("model windows.txt --length 512", "plain text");
}

#[test]
fn a_file_as_people_save_it_works_like_a_clean_one() {
    let scratch = Scratch::new();
    let clean = jsonl(chats());
    let with_extras = |mut chat: Value| {
        for message in chat["messages"].as_array_mut().unwrap() {
            message["tool_calls"] = Value::Null;
            message["content"] = json!([{"type": "text", "text": message["content"]}]);
        }
        json!({"id": 7, "text": "a summary", "prompt": null, "messages": chat["messages"], "more": {"nested": [1]}})
    };
    let files: [(&str, Vec<u8>); 8] = [
        ("windows.jsonl", format!("\u{feff}{}", clean.replace('\n', "\r\n")).into()),
        ("blank.jsonl", format!("\n  \n{}\t\n", clean.replace('\n', " \n\n")).into()),
        ("unended.JSONL", clean.trim_end().into()),
        ("joined.jsonl", clean.replace('\n', "\n\u{feff}").into()),
        ("misnamed.txt", clean.clone().into()),
        ("utf16.jsonl", utf16(&clean)),
        ("list.json", format!("{:#}", json!(chats())).into()),
        ("extras.jsonl", jsonl(chats().into_iter().map(with_extras)).into()),
    ];
    for (name, contents) in files {
        scratch.write(name, contents);
        scratch.evaluates_to(&format!("model {name}"), "chats");
    }
}

#[test]
fn a_bad_record_is_refused_with_its_line_before_anything_is_written() {
    let scratch = Scratch::new();
    let messages = |list: &str| format!(r#"{{"messages": {list}}}"#).into_bytes();
    let cases: [(Vec<u8>, &str); 15] = [
        (br#"{"messages": [{"role": "user", "content": "Hi"}"#.into(), "runs on to line 4"),
        (b"{'text': 'Python'}".into(), "not valid JSON at column 2"),
        (b"Chats of May".into(), "expected a JSON object"),
        (b"{\"text\": \"caf\xe9\"}".into(), "UTF-8"),
        (br#"{"question": "a", "prompt": "b"}"#.into(), "\"question\""),
        (br#"{"prompt": "a", "completion": 4}"#.into(), "\"completion\" must be a string"),
        (br#"{"text": "a", "score": NaN}"#.into(), "JSON has no NaN"),
        (messages(r#""Hi""#), "must be a list"),
        (messages(r#"[{"role": "user", "content": "Hi"}]"#), "no assistant's message"),
        (messages(r#"[{"role": "gpt", "content": "Hi"}]"#), "its role is \"gpt\""),
        (messages(r#"[{"from": "gpt", "value": "Hi"}]"#), "message 1 of \"messages\": it has no \"role\""),
        (messages(r#"[{"role": "assistant", "content": [{"type": "image"}]}]"#), "not text"),
        (messages(r#"[{"role": "assistant", "content": null, "tool_calls": [{}]}]"#), "leaves out its tool_calls"),
        (messages(&"[".repeat(100_000)), "recursion limit"),
        (messages(&" ".repeat(17 << 20)), "at most 16 MiB"),
    ];
    let good = jsonl([chat("Hi", "Hello")]);
    for (record, cause) in cases {
        scratch.write("bad.jsonl", [good.as_bytes(), b"\n", &record, b"\n", good.as_bytes()].concat());
        scratch.refuses("train model bad.jsonl", &["bad.jsonl: line 3:", cause]);
    }
    scratch.refuses("train model chats.jsonl --validation bad.jsonl", &["bad.jsonl: line 3:"]);
    assert!(!scratch.path("out").exists());
}

#[test]
fn a_file_that_is_no_data_says_why() {
    let scratch = Scratch::new();
    let cases: [(&str, &[u8], &str); 6] = [
        ("cut.json", b"[{\"text\": \"a\"},", "ends before its list does"),
        ("chats.jsonl.gz", b"", "unpack"),
        ("empty.jsonl", b"\n{\"text\": \"\"}\n", "nothing to learn"),
        ("table.csv", b"prompt,completion\na,b\n", "save it as JSONL"),
        ("latin.txt", b"one\ncaf\xe9\n", "line 2: this is not text in UTF-8"),
        ("wide.txt", b"o\0n\0e\0", "line 1: this is not text in UTF-8"),
    ];
    for (name, contents, cause) in cases {
        scratch.write(name, contents);
        scratch.refuses(&format!("eval model {name}"), &[name, cause]);
    }
    scratch.refuses("eval model absent.jsonl", &["absent.jsonl"]);
    scratch.refuses("eval model model", &["it is a folder"]);
}

#[test]
fn a_record_whose_answer_is_cut_away_is_counted_and_left_out() {
    let scratch = Scratch::new();
    let long = "? ".repeat(100);
    scratch.write("long.jsonl", jsonl([chat("a", "b"), chat(&long, "lost"), chat("a", &long), chat("c", "d")]));
    let (_, notes) = scratch.run("train model long.jsonl --length 40 --epochs 1 --out out");
    assert!(notes.contains("1 record cut to --length 40, with a part of the answer (the first on line 3)"), "{notes}");
    assert!(notes.contains("1 record left out, since --length 40 would cut the whole answer away"), "{notes}");
    assert_eq!(BTreeSet::from_iter(lines_of(&scratch.steps("out"))), [1, 3, 4].into());
    scratch.refuses("train model long.jsonl --length 2", &["every answer lies past --length 2"]);
}

#[test]
fn a_record_can_give_the_template_its_tools_variables_and_system_message() {
    let scratch = Scratch::new();
    let template = std::fs::read_to_string(scratch.path("model/chat_template.jinja")).unwrap();
    scratch.write("model/chat_template.jinja", format!("{{{{ tools | tojson }}}}{{{{ mood }}}}\n{template}"));
    let loss = |extras: Value| {
        let mut record = chat("a", "b");
        record.as_object_mut().unwrap().extend(extras.as_object().unwrap().clone());
        scratch.write("one.jsonl", record.to_string());
        scratch.eval("model one.jsonl").0
    };
    assert_eq!(loss(json!({"tools": "[{\"name\": \"f\"}]"})), loss(json!({"tools": [{"name": "f"}]})));
    assert_ne!(loss(json!({"chat_template_kwargs": {"mood": "glad"}})), loss(json!({})));
    let mut messages = chat("a", "b")["messages"].take();
    messages.as_array_mut().unwrap().insert(0, json!({"role": "system", "content": "Be brief."}));
    assert_eq!(loss(json!({"system": "Be brief."})), loss(json!({"messages": messages})));
}

#[test]
fn a_template_that_drops_text_or_never_stops_is_pointed_out() {
    let scratch = Scratch::new();
    assert_eq!(scratch.run("eval model chats.jsonl").1.lines().count(), 1);
    scratch.write("plain.jinja", "{% for it in messages if it.role != 'system' %}# {{ it.content }}\n{% endfor %}");
    let (_, notes) = scratch.run("eval model chats.jsonl --template plain.jinja");
    assert!(notes.contains("4 records with text that the chat template drops") && notes.contains("line 5"), "{notes}");
    assert!(notes.contains("24 records with no token to stop at"), "{notes}");
}
