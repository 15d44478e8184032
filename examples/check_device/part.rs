//! One process's share of the checks.

use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};

/// Part `number`, counted from 1, of `count`.
#[derive(Clone, Copy)]
pub struct Part {
    number: u16,
    count: u16,
}

impl Part {
    /// A run of neighbours, since they share most of their kernels.
    pub fn of<T>(self, mut all: Vec<T>) -> Vec<T> {
        let end_of = |number: u16| all.len() * usize::from(number) / usize::from(self.count);
        let range = end_of(self.number - 1)..end_of(self.number);
        all.drain(range).collect()
    }
}

impl FromStr for Part {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (number, count) = text.split_once('/').context("expected a form such as 3/16")?;
        let part = Self { number: number.parse()?, count: count.parse()? };
        ensure!((1..=part.count).contains(&part.number), "the part must be from 1 to {}", part.count);
        Ok(part)
    }
}
