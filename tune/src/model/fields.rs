//! The fields of a JSON object, read so that an error names the field.

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// Far above any model's width or vocabulary, and small enough that products of sizes can't overflow.
const MAX_SIZE: usize = 1 << 24;

/// A null counts as missing.
#[derive(Clone, Default)]
pub struct Fields(pub Map<String, Value>);

impl Fields {
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name).filter(|value| !value.is_null())
    }

    pub fn optional<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.get(name).map(T::deserialize).transpose().map_err(|cause| anyhow!("{name}: {cause}"))
    }

    pub fn required<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.optional(name)?.with_context(|| format!("{name} is missing"))
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.optional(name)?.unwrap_or(false))
    }

    pub fn object(&self, name: &str) -> Result<Self> {
        Ok(Self(self.optional(name)?.unwrap_or_default()))
    }

    pub fn optional_size(&self, name: &str) -> Result<Option<usize>> {
        self.get(name).map(|_| self.size(name)).transpose()
    }

    pub fn size(&self, name: &str) -> Result<usize> {
        let size = self.required(name)?;
        ensure!((1..=MAX_SIZE).contains(&size), "{name} must be from 1 to {MAX_SIZE}, but is {size}");
        Ok(size)
    }

    pub fn optional_positive(&self, name: &str) -> Result<Option<f64>> {
        self.get(name).map(|_| self.positive(name)).transpose()
    }

    pub fn positive(&self, name: &str) -> Result<f64> {
        let number = self.required(name)?;
        ensure!(number > 0.0, "{name} must be more than 0, but is {number}");
        Ok(number)
    }

    /// Refuses a field that is set to anything but `neutral`.
    pub fn refuse_unless(&self, name: &str, neutral: impl Into<Value>) -> Result<()> {
        let neutral = neutral.into();
        let Some(value) = self.get(name) else { return Ok(()) };
        let is_neutral = *value == neutral || (value.is_number() && value.as_f64() == neutral.as_f64());
        ensure!(is_neutral, "{name} is {:.80}, which is not supported", value.to_string());
        Ok(())
    }
}
