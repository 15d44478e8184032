//! Reads a file a little at a time, as JSON records or as plain text.

use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use indicatif::ProgressBar;
use minijinja::Value;
use serde::Deserialize;

const MAX_RECORD_MIB: u64 = 16;
/// What may stand between records: white space, commas, and the byte-order marks of joined files.
const SEPARATORS: &[u8] = b" \t\r\n,\xef\xbb\xbf";

pub struct Source {
    reader: BufReader<Box<dyn Read>>,
    /// Of the next byte.
    line: u64,
    /// How many bytes have been read.
    pub position: u64,
    pub has_records: bool,
    is_in_list: bool,
}

impl Source {
    pub fn open(path: &Path, bar: &ProgressBar) -> Result<Self> {
        ensure!(!path.is_dir(), "it is a folder; give one file, such as its train.jsonl");
        let file = File::open(path)?;
        bar.set_length(file.metadata()?.len());
        let mut text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bar.wrap_read(file));
        let mut start = Vec::new();
        text.by_ref().take(4096).read_to_end(&mut start)?;

        let marks = Vec::from_iter(start.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).take(2));
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let has_records = match extension.as_str() {
            "jsonl" | "jsonlines" | "ndjson" | "json" => true,
            "gz" | "zst" | "xz" | "bz2" | "zip" => bail!("it is compressed; unpack it first"),
            "csv" | "tsv" | "parquet" | "arrow" => bail!("tables are not supported; save it as JSONL"),
            _ => matches!(&marks[..], b"{\"" | b"{'" | b"[{"),
        };
        let reader = BufReader::new(Box::new(Cursor::new(start).chain(text)) as Box<dyn Read>);
        Ok(Self { reader, line: 1, position: 0, has_records, is_in_list: false })
    }

    /// A record, and the line on which it starts. It may span lines, and the file may be one JSON list.
    pub fn next_record(&mut self) -> Result<Option<(u64, Value)>> {
        loop {
            match self.reader.fill_buf()?.first() {
                None if self.is_in_list => bail!("line {}: the file ends before its list does", self.line),
                None => return Ok(None),
                Some(b'{') => break,
                Some(bracket @ (b'[' | b']')) => self.is_in_list = *bracket == b'[',
                Some(byte) if SEPARATORS.contains(byte) => {}
                Some(_) => bail!("line {}: expected a JSON object, such as {{\"messages\": [...]}}", self.line),
            }
            self.read_exact(&mut [0])?;
        }
        let line = self.line;
        let mut limited = self.take(MAX_RECORD_MIB << 20);
        match Value::deserialize(&mut serde_json::Deserializer::from_reader(&mut limited)) {
            Ok(value) => Ok(Some((line, value))),
            Err(_) if limited.limit() == 0 => bail!("line {line}: a record may have at most {MAX_RECORD_MIB} MiB"),
            Err(error) => Err(explain(&error, line)),
        }
    }

    /// Adds about `bytes` of whole characters to `text`, with line feeds for CRLF. False at the end of the file.
    pub fn read_text(&mut self, text: &mut String, bytes: u64) -> Result<bool> {
        let first_line = self.line;
        let mut block = Vec::new();
        self.take(bytes).read_to_end(&mut block)?;
        // Neither a character nor a CRLF may be cut in two.
        for _ in 0..3 {
            match self.reader.fill_buf()?.first() {
                Some(b'\n' | 0x80..=0xbf) => self.take(1).read_to_end(&mut block)?,
                _ => break,
            };
        }
        let valid = block.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let valid = valid.split('\0').next().unwrap_or_default();
        let line = first_line + valid.matches('\n').count() as u64;
        ensure!(valid.len() == block.len(), "line {line}: this is not text in UTF-8; save the file as that");
        text.push_str(&valid.replace("\r\n", "\n"));
        Ok(!block.is_empty())
    }
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.position += count as u64;
        self.line += buffer[..count].iter().filter(|&&byte| byte == b'\n').count() as u64;
        Ok(count)
    }
}

/// serde counts lines from the record's own first one.
fn explain(error: &serde_json::Error, first_line: u64) -> anyhow::Error {
    let text = error.to_string();
    let cause = text.split(" at line ").next().unwrap_or_default();
    let advice = match cause {
        "invalid unicode code point" => "; save the file as UTF-8",
        "expected value" | "expected ident" => "; JSON has no NaN, None or True",
        _ => "",
    };
    let place = match error.line() as u64 {
        0 | 1 => format!("at column {}", error.column()),
        line => format!("where it runs on to line {}", first_line + line - 1),
    };
    anyhow!("line {first_line}: the record is not valid JSON {place}: {cause}{advice}")
}
