//! Runs that are stopped, and go on.

use std::io::{BufRead, BufReader};
use std::process::{Command, ExitStatus, Stdio};

use crate::common::{Scratch, chats, json_lines, jsonl, lines_of, stored};

const RUN: &str = "train model chats.jsonl --steps 400 --batch 2 --lr 1e-3 --validation-split 0.1 --eval-every 7";

/// Sends the `signal` once the run has reported a step of at least `step`.
fn stop(scratch: &Scratch, line: &str, step: usize, signal: &str) -> ExitStatus {
    let mut command = scratch.command(line);
    let mut child = command.arg("--log-every=1").stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let step_of = |line: &str| line.strip_prefix("step ")?.split(':').next()?.parse::<usize>().ok();
    let mut printed = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(printed.any(|line| step_of(&line) >= Some(step)), "{line} ended early");
    assert!(Command::new("sh").args(["-c", &format!("kill -{signal} {}", child.id())]).status().unwrap().success());
    child.wait().unwrap()
}

#[test]
fn a_resumed_run_ends_with_the_bytes_of_an_unbroken_one() {
    for flags in ["--lora --lora-dropout 0.1", "--lora --merge", "--dtype bf16 --accumulate 2 --freeze-blocks 1"] {
        let scratch = Scratch::new();
        scratch.run(&format!("{RUN} {flags} --out unbroken"));
        let resume = format!("{RUN} {flags} --out broken --resume");
        assert_eq!(stop(&scratch, &resume, 3, "INT").code(), Some(130));
        assert_eq!(stop(&scratch, &resume, 20, "TERM").code(), Some(130));
        let saved = scratch.steps("broken").len();
        assert_eq!(stop(&scratch, &format!("{resume} --save-every 9"), saved + 13, "KILL").code(), None);

        let (_, notes) = scratch.run(&resume);
        let left: usize = notes.lines().find_map(|line| line.split_once(" of 400 steps")).unwrap().0.parse().unwrap();
        assert!(left > 0 && left < 400 - saved, "it saves as it goes: {notes}");
        scratch.run(&resume);
        let [unbroken, broken] = ["unbroken", "broken"].map(|folder| {
            // It has the date, which may have changed meanwhile.
            std::fs::remove_file(scratch.path(folder).join("candle-tune.json")).unwrap();
            scratch.files(folder)
        });
        assert_eq!(Vec::from_iter(broken.keys()), Vec::from_iter(unbroken.keys()));
        assert!(broken.iter().all(|(name, bytes)| *bytes == unbroken[name]), "{flags}");
    }
}

#[test]
fn a_run_resumes_only_with_its_own_data_and_settings() {
    let scratch = Scratch::new();
    let run = "train model chats.jsonl --lora --steps 2 --out out";
    scratch.run(run);
    scratch.write("out/loss.svg", "edited since");
    let before = scratch.files("out");
    scratch.run(&format!("{run} --resume"));
    scratch.refuses(&format!("{run} --resume --lr 0.5"), &["--lr was not given, and now is 0.5"]);
    scratch.refuses(&format!("{run} --resume --dtype bf16"), &["--dtype"]);
    scratch.write("chats.jsonl", jsonl(chats().into_iter().skip(1)));
    scratch.refuses(&format!("{run} --resume"), &["the data"]);
    scratch.write(
        "model/config.json",
        std::fs::read_to_string(stored("model/config.json")).unwrap().replace("0.1", "0.2"),
    );
    scratch.refuses(&format!("{run} --resume"), &["the model's config"]);
    assert!(scratch.files("out") == before);
}

#[test]
fn a_second_run_cannot_share_the_folder() {
    let scratch = Scratch::new();
    let mut command = scratch.command("train model chats.jsonl --lora --steps 1000000 --out out");
    let mut first = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    BufReader::new(first.stdout.take().unwrap()).lines().next();
    let second = scratch.command("train model chats.jsonl --steps 1 --out out").output().unwrap();
    first.kill().unwrap();
    first.wait().unwrap();
    assert!(String::from_utf8_lossy(&second.stderr).contains("another candle-tune is writing to out"));
}

#[test]
fn a_stored_run_of_format_1_goes_on_as_it_would_have() {
    let scratch = Scratch::new();
    scratch.copy_in("format-1/interrupted-run", "out");
    let flags = "--lora --lora-rank 2 --steps 60 --batch 5 --lr 1e-3 --validation-split 0.1";
    let (_, notes) = scratch.run(&format!("train model chats.jsonl {flags} --out out --resume"));
    assert!(!notes.contains("60 of 60 steps"), "{notes}");

    let mut expected = json_lines(&stored("format-1/unbroken-metrics.jsonl"));
    expected.retain(|metric| metric.get("loss").is_some());
    let steps = scratch.steps("out");
    assert_eq!(lines_of(&steps), lines_of(&expected));
    for (ours, expected) in steps.iter().zip(&expected) {
        assert!((ours["loss"].as_f64().unwrap() - expected["loss"].as_f64().unwrap()).abs() < 1e-3);
    }
}
