//! Checks and tokenises a whole file, before any of it is used.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use super::dataset::Dataset;
use super::encoder::{Encoder, Remark};
use super::record::Record;
use super::source::Source;
use super::store::{Totals, Writer};
use crate::console::{Console, counted};
use crate::tokenizer::CONTEXT_BYTES;

/// So much of the file is tokenised at a time, on all cores.
const BLOCK_BYTES: u64 = 1 << 19;

/// The records to which a remark applies.
struct Affected {
    count: u64,
    first_line: u64,
}

type Remarks = BTreeMap<Remark, Affected>;

/// Reads the file at `path`, and says what it holds.
pub fn prepare(path: &Path, encoder: Encoder, console: &Console) -> Result<Dataset> {
    let length = encoder.chat_length;
    let mut remarks = Remarks::new();
    let mut read = || {
        let bar = console.bar(0, "reading {bar:24} {bytes}/{total_bytes}, {eta} left")?;
        let mut source = Source::open(path, &bar)?;
        let mut writer = Writer::new()?;
        if source.has_records {
            read_records(&mut source, encoder, &mut writer, &mut remarks)?;
        } else {
            read_plain_text(&mut source, encoder, &mut writer)?;
        }
        let store = writer.finish()?;
        let is_empty = store.totals.sequences == 0;
        ensure!(!(is_empty && remarks.contains_key(&Remark::CutAway)), "every answer lies past --length {length}");
        ensure!(!is_empty, "it has nothing to learn");
        Ok((store, source.has_records))
    };
    let name = path.display();
    let (store, has_records) = read().with_context(|| name.to_string())?;

    let Totals { sequences, tokens, targets, .. } = store.totals;
    let kind = if has_records { "records" } else { "plain text" };
    let sequences = counted(sequences, "sequence");
    console.note(format_args!("{name}, as {kind}: {sequences} of {tokens} tokens, {targets} of them in the loss"));
    for (remark, Affected { count, first_line }) in remarks {
        let what = match remark {
            Remark::PartlyCut => format!("cut to --length {length}, with a part of the answer"),
            Remark::CutAway => format!("left out, since --length {length} would cut the whole answer away"),
            Remark::OmitsText => "with text that the chat template drops, such as a system message or reasoning".into(),
            Remark::HasNoStop => "with no token to stop at, since the chat template writes none after an answer".into(),
        };
        console.note(format_args!("{name}: {} {what} (the first on line {first_line})", counted(count, "record")));
    }
    Ok(Dataset::new(store))
}

fn read_records(source: &mut Source, encoder: Encoder, writer: &mut Writer, remarks: &mut Remarks) -> Result<()> {
    loop {
        let mut records = Vec::new();
        let end = source.position + BLOCK_BYTES;
        while source.position < end
            && let Some(record) = source.next_record()?
        {
            records.push(record);
        }
        if records.is_empty() {
            return Ok(());
        }
        let encoded: Vec<_> = records.par_iter().map(|(_, record)| encoder.encode(Record::read(record)?)).collect();
        for (&(line, _), encoded) in records.iter().zip(encoded) {
            let encoded = encoded.with_context(|| format!("line {line}"))?;
            for tokens in &encoded.sequences {
                writer.push(Some(line), tokens)?;
            }
            for remark in encoded.remarks {
                remarks.entry(remark).or_insert(Affected { count: 0, first_line: line }).count += 1;
            }
        }
    }
}

fn read_plain_text(source: &mut Source, encoder: Encoder, writer: &mut Writer) -> Result<()> {
    let mut windows = encoder.windows();
    // The first `done` bytes are there only as context.
    let mut text = String::new();
    let mut done = 0;
    let mut has_more = true;
    while has_more {
        has_more = source.read_text(&mut text, BLOCK_BYTES)?;
        let end = if has_more { text.len().saturating_sub(CONTEXT_BYTES).max(done) } else { text.len() };
        for tokens in windows.extend(encoder.tokenizer.encode_part(&text, done..end)?) {
            writer.push(None, &tokens)?;
        }
        let spent = text.floor_char_boundary(end.saturating_sub(CONTEXT_BYTES));
        text.drain(..spent);
        done = end - spent;
    }
    windows.finish().map_or(Ok(()), |last| writer.push(None, &last))
}
