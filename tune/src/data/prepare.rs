//! Checks and tokenises a whole file, before any of it is used.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use minijinja::Value;
use rayon::prelude::*;

use super::dataset::Dataset;
use super::record::Record;
use super::source::Source;
use super::store::{Totals, Writer};
use super::windows::Windows;
use crate::console::Console;
use crate::tokenizer::{CONTEXT_BYTES, Chat, Message, Tokenizer, Tokens};

/// So much of the file is tokenised at a time, on all cores.
const BLOCK_BYTES: u64 = 1 << 19;

/// The most input tokens in a sequence.
#[derive(Clone, Copy)]
pub struct Lengths {
    /// A longer chat or completion is cut.
    pub chat: usize,
    /// A longer text is split.
    pub text: usize,
}

/// How many records lost a part of their answers to the length, and how many all.
#[derive(Default)]
struct Cuts {
    cut: u64,
    left_out: u64,
}

/// Reads the file at `path`, and says what it holds.
pub fn prepare(path: &Path, tokenizer: &Tokenizer, lengths: Lengths, console: &Console) -> Result<Dataset> {
    let read = || {
        let bar = console.bar(0, "reading {bar:24} {bytes}/{total_bytes}, {eta} left")?;
        let mut source = Source::open(path, &bar)?;
        let mut writer = Writer::new()?;
        let mut cuts = Cuts::default();
        if source.has_records {
            cuts = read_records(&mut source, tokenizer, lengths, &mut writer)?;
        } else {
            read_plain_text(&mut source, tokenizer, lengths.text, &mut writer)?;
        }
        let store = writer.finish()?;
        let is_empty = store.totals.sequences == 0;
        ensure!(!is_empty || cuts.left_out == 0, "every answer lies past --length {}", lengths.chat);
        ensure!(!is_empty, "it has nothing to learn");
        Ok((store, cuts))
    };
    let (store, Cuts { cut, left_out }) = read().with_context(|| path.display().to_string())?;

    let name = path.display();
    let Totals { sequences, tokens, targets, .. } = store.totals;
    console.note(format_args!("{name}: {sequences} sequences of {tokens} tokens, {targets} of them in the loss"));
    if cut + left_out > 0 {
        console.note(format_args!(
            "{name}: {} records were cut to --length {}; {left_out} of them lost their whole answer, and are left out",
            cut + left_out,
            lengths.chat
        ));
    }
    Ok(Dataset::new(store))
}

fn read_records(source: &mut Source, tokenizer: &Tokenizer, lengths: Lengths, writer: &mut Writer) -> Result<Cuts> {
    let mut cuts = Cuts::default();
    loop {
        let mut records = Vec::new();
        let end = source.position + BLOCK_BYTES;
        while source.position < end
            && let Some(record) = source.next_record()?
        {
            records.push(record);
        }
        if records.is_empty() {
            return Ok(cuts);
        }
        let encoded: Vec<_> = records.par_iter().map(|(_, record)| encode(record, tokenizer, lengths.text)).collect();
        for (&(line, _), sequences) in records.iter().zip(encoded) {
            for mut tokens in sequences.with_context(|| format!("line {line}"))? {
                let targets = tokens.target_count();
                tokens.truncate(lengths.chat.saturating_add(1));
                if tokens.target_count() == 0 {
                    cuts.left_out += 1;
                    continue;
                }
                cuts.cut += u64::from(tokens.target_count() < targets);
                writer.push(Some(line), &tokens)?;
            }
        }
    }
}

fn encode(record: &Value, tokenizer: &Tokenizer, window: usize) -> Result<Vec<Tokens>> {
    let tokens = match Record::read(record)? {
        Record::Chat(chat) => tokenizer.encode_chat(&chat)?,
        Record::Completion { prompt, completion } if tokenizer.has_template() => {
            let turns = vec![Message::new("user", &prompt), Message::new("assistant", &completion)];
            tokenizer.encode_chat(&Chat::new(turns))?
        }
        Record::Completion { prompt, completion } => tokenizer.encode_completion(&prompt, &completion)?,
        Record::Text(text) => return encode_text(&text, tokenizer, window),
    };
    ensure!(tokens.target_count() > 0, "its answer has no tokens");
    Ok(vec![tokens])
}

/// A text may have been through a template already, and have its first and last tokens.
fn encode_text(text: &str, tokenizer: &Tokenizer, window: usize) -> Result<Vec<Tokens>> {
    let start = tokenizer.start_of_text();
    let ids = tokenizer.encode_part(text, 0..text.len())?;
    let ids = ids.strip_prefix(&start.ids[..]).unwrap_or(&ids);
    let eos = tokenizer.eos()?;
    let ids = ids.strip_suffix(&[eos]).unwrap_or(ids);

    let mut windows = Windows::new(start, window);
    let mut sequences = windows.extend(ids.iter().copied().chain([eos]));
    sequences.extend(windows.finish());
    Ok(sequences)
}

fn read_plain_text(source: &mut Source, tokenizer: &Tokenizer, window: usize, writer: &mut Writer) -> Result<()> {
    let mut windows = Windows::new(tokenizer.start_of_text(), window);
    // The first `done` bytes are there only as context.
    let mut text = String::new();
    let mut done = 0;
    let mut has_more = true;
    while has_more {
        has_more = source.read_text(&mut text, BLOCK_BYTES)?;
        let end = if has_more { text.len().saturating_sub(CONTEXT_BYTES).max(done) } else { text.len() };
        for tokens in windows.extend(tokenizer.encode_part(&text, done..end)?) {
            writer.push(None, &tokens)?;
        }
        let spent = text.floor_char_boundary(end.saturating_sub(CONTEXT_BYTES));
        text.drain(..spent);
        done = end - spent;
    }
    windows.finish().map_or(Ok(()), |last| writer.push(None, &last))
}
