//! A file of labelled texts, as spreadsheets save it or people type it.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use unicode_normalization::UnicodeNormalization;

use crate::common::read_text;

const LABEL_HEADINGS: [&str; 5] = ["label", "labels", "class", "category", "target"];
const TEXT_HEADINGS: [&str; 2] = ["text", "sentence"];

pub struct Sample {
    pub class: u32,
    pub text: String,
}

struct Row {
    line: usize,
    fields: Vec<String>,
}

/// Reads lines of a label, a tab and a text. Gives the labels in order, and the samples.
pub fn read_labelled(path: &Path) -> Result<(Vec<String>, Vec<Sample>)> {
    parse(&read_text(path)?).with_context(|| path.display().to_string())
}

fn parse(content: &str) -> Result<(Vec<String>, Vec<Sample>)> {
    let mut rows = rows(&content.replace("\r\n", "\n"))?;
    let named_columns = rows.first().and_then(columns_named_by);
    if named_columns.is_some() {
        rows.remove(0);
    }
    let mut pairs = Vec::new();
    for Row { line, fields } in &rows {
        ensure!(
            named_columns.is_some() || fields.len() <= 2,
            "line {line} has {} columns; keep two, or name the right ones `label` and `text` in a first row",
            fields.len()
        );
        match named_columns.unwrap_or([0, 1]).map(|column| fields.get(column).filter(|field| !field.is_empty())) {
            [Some(label), Some(text)] => pairs.push((String::from_iter(label.nfc()), text)),
            _ => bail!("line {line}: expected a label, a tab and a text"),
        }
    }

    let labels = Vec::from_iter(BTreeSet::from_iter(pairs.iter().map(|(label, _)| label.clone())));
    ensure!(labels.len() > 1, "it must have at least two different labels");
    ensure!(
        2 * labels.len() <= pairs.len(),
        "it has {} different labels in {} lines; the label must come first, and the text after the tab",
        labels.len(),
        pairs.len()
    );
    check_spellings(&labels)?;
    let first = &pairs[0].0;
    ensure!(
        named_columns.is_some() || pairs[1..].iter().any(|(label, _)| label == first),
        "only the first line has the label {first:?}; if that is a header, call the columns `label` and `text`"
    );
    let class = |label| labels.binary_search(label).expect("it was listed") as u32;
    let samples = pairs.iter().map(|(label, text)| Sample { class: class(label), text: text.to_string() }).collect();
    Ok((labels, samples))
}

/// The rows that aren't blank. Quotes enclose a field only if the whole file uses them so: a typed text may start
/// with one.
fn rows(content: &str) -> Result<Vec<Row>> {
    let read = |quoting| {
        let mut format = csv::ReaderBuilder::new();
        format.delimiter(b'\t').has_headers(false).flexible(true).quoting(quoting);
        format.from_reader(content.as_bytes()).into_records().collect::<csv::Result<Vec<_>>>()
    };
    let start = |record: &csv::StringRecord| record.position().map_or(0, |position| position.byte() as usize);
    let mut records = read(true)?;
    let ends = records.iter().skip(1).map(start).chain([content.len()]);
    if !records.iter().zip(ends).all(|(record, end)| is_well_quoted(record, &content[start(record)..end])) {
        records = read(false)?;
    }

    let row = |record: &csv::StringRecord| {
        let mut fields = Vec::from_iter(record.iter().map(|field| field.trim().to_owned()));
        fields.truncate(fields.iter().rposition(|field| !field.is_empty())? + 1);
        let blank_lines = content[start(record)..].bytes().take_while(|&byte| byte == b'\n').count();
        Some(Row { line: record.position()?.line() as usize + blank_lines, fields })
    };
    Ok(records.iter().filter_map(row).collect())
}

fn is_well_quoted(record: &csv::StringRecord, written: &str) -> bool {
    record.iter().all(|field| {
        let has_swallowed_rows = field.contains('\n') && field.contains('\t');
        let quoted = format!("\"{}\"", field.replace('"', "\"\""));
        !has_swallowed_rows && (written.contains(&quoted) || written.split(['\t', '\n']).any(|plain| plain == field))
    })
}

/// The columns of the label and the text, if this row is a header.
fn columns_named_by(row: &Row) -> Option<[usize; 2]> {
    let find = |headings: &[&str]| row.fields.iter().position(|field| headings.contains(&&*field.to_lowercase()));
    match (find(&LABEL_HEADINGS)?, find(&TEXT_HEADINGS)) {
        (label, Some(text)) => Some([label, text]),
        (0, None) if row.fields.len() == 2 && row.fields[0].eq_ignore_ascii_case("label") => Some([0, 1]),
        _ => None,
    }
}

fn check_spellings(labels: &[String]) -> Result<()> {
    let mut by_key = HashMap::new();
    for label in labels {
        if let Some(other) = by_key.insert(String::from_iter(label.nfkc()).to_lowercase(), label) {
            bail!("the labels {other:?} and {label:?} differ only in case or form; spell them alike, or rename one")
        }
    }
    Ok(())
}
