//! `candle-tune.json`: how a folder's contents were made.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_layers::quant::QuantizeOptions;
use jiff::civil::Date;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub const RECORD: &str = "candle-tune.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Record {
    version: u32,
    /// The date that the chat template saw, which a resumed run must see too.
    pub date: Date,
    /// Whether prompts were left out of the template, as they then are when the results are used.
    pub raw: bool,
    /// Absent for a merged model.
    pub run: Option<RunRecord>,
}

/// What a resumed run must share with its start.
#[derive(Serialize, Deserialize)]
pub struct RunRecord {
    /// By their names.
    pub flags: Map<String, Value>,
    /// Of the model's config.
    pub config_crc32: u32,
    /// Of the data's tokens.
    pub data_crc32: u32,
}

impl Record {
    pub fn new(date: Date, raw: bool, run: Option<RunRecord>) -> Self {
        Self { version: VERSION, date, raw, run }
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(RECORD);
        let read = || {
            let json: Value = serde_json::from_slice(&fs::read(&path)?)?;
            ensure!(json["version"].as_u64() <= Some(VERSION.into()), "it is from a later version of candle-tune");
            Ok(serde_json::from_value(json)?)
        };
        read().with_context(|| path.display().to_string())
    }

    /// Whether this program wrote `folder`, with `--raw`.
    pub fn is_raw(folder: &Path) -> Result<bool> {
        Ok(folder.join(RECORD).exists() && Self::read(folder)?.raw)
    }

    /// How the run in `folder` quantised its model, if this program wrote that.
    pub fn quantization(folder: &Path) -> Result<Option<QuantizeOptions>> {
        let record = folder.join(RECORD).exists().then(|| Self::read(folder)).transpose()?;
        let flag = record.and_then(|record| record.run?.flags.remove("quantize"));
        serde_json::from_value(flag.unwrap_or_default()).with_context(|| folder.join(RECORD).display().to_string())
    }
}

impl RunRecord {
    /// A flag that is newer than this record isn't compared.
    pub fn check_same(&self, now: &Self) -> Result<()> {
        let show =
            |value: Option<&Value>| value.filter(|it| !it.is_null()).map_or("not given".into(), Value::to_string);
        if let Some((name, value)) = self.flags.iter().find(|(name, value)| now.flags.get(*name) != Some(value)) {
            bail!("--{name} was {}, and now is {}", show(Some(value)), show(now.flags.get(name)))
        }
        ensure!(self.config_crc32 == now.config_crc32, "the model's config is not the one that it began with");
        ensure!(self.data_crc32 == now.data_crc32, "the data, the tokenizer or the template is not what it began with");
        Ok(())
    }
}
