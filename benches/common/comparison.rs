//! A table of our steps beside PyTorch's, under each instruction set.

use anyhow::Result;
use serde::Serialize;
use serde_json::Value;

use super::turns::{Measured, take_turns};
use super::{Args, Simd, Table, peak};

/// What a table gives. Each has all that those before it have.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Columns {
    Speed,
    Memory,
    /// The script must count each step's operations.
    ShareOfPeak,
}

pub struct Comparison<'a> {
    args: &'a Args,
    script: &'a str,
    columns: Columns,
    /// One for each set.
    peaks: Vec<f64>,
    table: Table,
}

impl<'a> Comparison<'a> {
    /// `script` is PyTorch's side.
    pub fn new(args: &'a Args, script: &'a str, heading: &str, columns: Columns) -> Self {
        let mut of_a_set = vec!["ms", "× PyTorch's speed"];
        let mut peaks = Vec::new();
        if columns >= Columns::ShareOfPeak {
            of_a_set.push("% of the peak");
            peaks.extend(Simd::all().into_iter().map(peak::operations_per_second));
        }
        let mut headings = [vec![heading.into()], Simd::headings(&of_a_set)].concat();
        if columns >= Columns::Memory {
            headings.extend(["MiB".into(), "× PyTorch's memory".into()]);
        }
        Self { args, script, columns, peaks, table: Table::new(&headings) }
    }

    /// Adds a row, if it is wanted. PyTorch has the fastest of the `variants`, and the memory is that of our worst set.
    pub fn row(&mut self, name: &str, work: &impl Serialize, variants: &[Value]) -> Result<()> {
        if !self.args.wants(name) {
            return Ok(());
        }
        let results = self.measure(work, variants)?;
        let mut figures = Vec::new();
        for (set, [ours, theirs]) in results.iter().enumerate() {
            figures.extend([ours.seconds * 1e3, theirs.seconds / ours.seconds]);
            figures.extend(self.peaks.get(set).map(|peak| 100.0 * theirs.operations / ours.seconds / peak));
        }
        if self.columns >= Columns::Memory {
            let worst = |figure: fn(&[Measured; 2]) -> f64| results.iter().map(figure).fold(f64::NAN, f64::max);
            figures.extend([worst(|[ours, _]| ours.mib), worst(|[ours, theirs]| ours.mib / theirs.mib)]);
        }
        self.table.row(name, &figures);
        Ok(())
    }

    /// Adds a row for each name and work in a JSON list, and publishes the table.
    pub fn publish_rows<W>(mut self, marker: &str, rows: &str, variants: impl Fn(&W) -> Vec<Value>) -> Result<()>
    where
        W: Serialize + serde::de::DeserializeOwned,
    {
        for (name, work) in serde_json::from_str::<Vec<(String, W)>>(rows)? {
            self.row(&name, &work, &variants(&work))?;
        }
        self.publish(marker)
    }

    pub fn publish(self, marker: &str) -> Result<()> {
        self.args.publish(marker, &self.table.0)
    }

    /// Ours and PyTorch's, for each set.
    fn measure(&self, work: &impl Serialize, variants: &[Value]) -> Result<Vec<[Measured; 2]>> {
        let sets = Simd::all();
        let mut contenders = Vec::new();
        for set in &sets {
            contenders.push((set.child("ours")?, Value::Null));
            if let Some(python) = &self.args.python {
                contenders.extend(variants.iter().map(|variant| (set.pytorch(python, self.script), variant.clone())));
            }
        }
        let results = take_turns(work, contenders)?;
        let fastest = |all: &[Measured]| all.iter().copied().min_by(|a, b| a.seconds.total_cmp(&b.seconds));
        let pair = |of_a_set: &[Measured]| [of_a_set[0], fastest(&of_a_set[1..]).unwrap_or(Measured::NOTHING)];
        Ok(results.chunks(results.len() / sets.len()).map(pair).collect())
    }
}

/// For work that PyTorch has one way to do.
pub fn one_variant<W>(_: &W) -> Vec<Value> {
    vec![Value::Null]
}

/// For work on images.
pub fn both_layouts<W>(_: &W) -> Vec<Value> {
    vec!["row major".into(), "channels last".into()]
}
