//! Turns generated tokens into text as they come.

use anyhow::{Error, Result};

use super::Tokenizer;

/// A token's text depends on the one before it, and a character may take several tokens.
pub struct TextStream<'a> {
    tokenizer: &'a tokenizers::Tokenizer,
    /// The tokens whose text was given last, and then those that are held back.
    ids: Vec<u32>,
    given: usize,
}

impl Tokenizer {
    /// A stream for what follows `prompt`. An answer starts afresh, while a raw text may go on with a space.
    pub fn stream_after(&self, prompt: &[u32]) -> TextStream<'_> {
        let ids = if self.wraps_prompts() { Vec::new() } else { prompt.to_vec() };
        TextStream { tokenizer: &self.inner, given: ids.len(), ids }
    }
}

impl TextStream<'_> {
    /// The text that this token completes.
    pub fn push(&mut self, id: u32) -> Result<String> {
        self.ids.push(id);
        let text = self.held_back()?;
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.ids.drain(..self.given);
        self.given = self.ids.len();
        Ok(text)
    }

    /// The text that has not been given yet.
    pub fn held_back(&self) -> Result<String> {
        let decode = |ids| self.tokenizer.decode(ids, true).map_err(Error::msg);
        let given = decode(&self.ids[..self.given])?;
        match decode(&self.ids)?.strip_prefix(&given) {
            Some(new) => Ok(new.into()),
            // A stray byte spoils the bytes before it too.
            None => decode(&self.ids[self.given..]),
        }
    }
}
