//! A scratch folder in which to run the program.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

pub fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)
}

/// What transformers gives for this case.
pub fn answer(case: &str) -> Value {
    serde_json::from_slice::<Value>(&fs::read(stored("answers.json")).unwrap()).unwrap()[case].take()
}

pub fn json_lines(path: &Path) -> Vec<Value> {
    fs::read_to_string(path).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn chats() -> Vec<Value> {
    json_lines(&stored("chats.jsonl"))
}

pub fn chat(question: &str, answer: &str) -> Value {
    json!({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]})
}

pub fn jsonl(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}

/// Every file below `folder`, by its path there.
pub fn files_in(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = PathBuf::from(entry.file_name());
        if entry.path().is_dir() {
            files.extend(files_in(&entry.path()).into_iter().map(|(path, bytes)| (name.join(path), bytes)));
        } else {
            files.insert(name, fs::read(entry.path()).unwrap());
        }
    }
    files
}

/// It starts with `model` and `chats.jsonl`.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        let scratch = Self(TempDir::new().unwrap());
        scratch.copy_in("model", "model");
        scratch.write("chats.jsonl", jsonl(chats()));
        scratch
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn copy_in(&self, stored_folder: &str, name: &str) {
        for (path, bytes) in files_in(&stored(stored_folder)) {
            self.write(Path::new(name).join(path), bytes);
        }
    }

    pub fn write(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    pub fn files(&self, folder: &str) -> BTreeMap<PathBuf, Vec<u8>> {
        files_in(&self.path(folder))
    }

    /// The program, with the words of `line` for its arguments. It can reach no hub.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_candle-tune"));
        let mut words = line.split_whitespace();
        let name = words.next().unwrap();
        // On a GPU the default would be bf16.
        command.arg(name).args((!["merge", "export"].contains(&name)).then_some("--dtype=f32")).args(words);
        command.current_dir(self.0.path()).env("HF_HOME", self.path("cache")).env("HF_HUB_OFFLINE", "1");
        command.env_remove("HF_HUB_CACHE").env_remove("HF_TOKEN");
        command
    }

    /// What it prints on stdout and on stderr.
    #[track_caller]
    pub fn run(&self, line: &str) -> (String, String) {
        succeeds(&mut self.command(line))
    }

    #[track_caller]
    pub fn refuses(&self, line: &str, phrases: &[&str]) {
        fails(&mut self.command(line), phrases);
    }

    /// The loss and the number of tokens.
    #[track_caller]
    pub fn eval(&self, arguments: &str) -> (f64, u64) {
        let (printed, _) = self.run(&format!("eval {arguments}"));
        match printed.split_whitespace().collect::<Vec<_>>()[..] {
            ["loss", loss, "over", tokens, "tokens"] => (loss.parse().unwrap(), tokens.parse().unwrap()),
            _ => panic!("eval printed {printed:?}"),
        }
    }

    #[track_caller]
    pub fn evaluates_to(&self, arguments: &str, case: &str) {
        let (loss, tokens) = self.eval(arguments);
        let expected = answer(case);
        assert_eq!(tokens, expected["tokens"], "{arguments}");
        assert!((loss - expected["loss"].as_f64().unwrap()).abs() < 2e-5, "{arguments}: {loss}, not {expected}");
    }

    /// The metrics of a run's steps, without those of its validations.
    pub fn steps(&self, folder: &str) -> Vec<Value> {
        let mut metrics = json_lines(&self.path(folder).join("metrics.jsonl"));
        metrics.retain(|metric| metric.get("loss").is_some());
        metrics
    }
}

#[track_caller]
pub fn succeeds(command: &mut Command) -> (String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let stderr = String::from_utf8(stderr).unwrap();
    assert!(status.success(), "{command:?}: {stderr}");
    (String::from_utf8(stdout).unwrap(), stderr)
}

/// With an error that has all the `phrases`, and no panic.
#[track_caller]
pub fn fails(command: &mut Command, phrases: &[&str]) {
    let Output { status, stderr, .. } = command.output().unwrap();
    let stderr = String::from_utf8(stderr).unwrap();
    assert!(matches!(status.code(), Some(1 | 2)), "{command:?}: {status}, {stderr}");
    assert!(phrases.iter().all(|phrase| stderr.contains(phrase)), "{phrases:?} are not all in: {stderr}");
}

/// The lines of the data file that these steps took, in order.
pub fn lines_of(steps: &[Value]) -> Vec<u64> {
    steps.iter().flat_map(|step| step["lines"].as_array().unwrap()).map(|line| line.as_u64().unwrap()).collect()
}
