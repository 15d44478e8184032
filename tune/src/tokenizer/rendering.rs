//! Finds the assistant's answers in the text of a chat.
//!
//! An answer is what changes when its message is replaced by a placeholder. So nothing that a message says can be taken
//! for the template's own marks, and a template may trim an answer or treat the last one differently.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use minijinja::Value;

use super::chat::{Chat, Message};
use super::template::ChatTemplate;

/// Unicode's private use area, from which a character that the chat lacks is taken.
const PLACEHOLDERS: Range<char> = '\u{e000}'..'\u{f8ff}';

/// What the loss covers of an assistant's turn, before the token that ends it.
#[derive(Clone, Copy, PartialEq)]
pub enum Coverage {
    /// The message's own text.
    Text,
    /// All that the model must generate. A template may add to the text, as Qwen3's adds an empty `<think>` block.
    Generated,
}

/// A chat that has been through a template.
pub struct Rendering<'a> {
    pub text: String,
    template: &'a ChatTemplate,
    chat: &'a Chat,
    messages: Vec<Value>,
}

impl<'a> Rendering<'a> {
    pub fn new(template: &'a ChatTemplate, chat: &'a Chat) -> Result<Self> {
        let messages = chat.values();
        Ok(Self { text: template.render(chat, &messages, false)?, template, chat, messages })
    }

    /// Whether the template has left out what someone said. It may rewrite a tool's result.
    pub fn omits_text(&self) -> bool {
        let mut spoken = self.chat.messages.iter().filter(|message| !message.is_from_tool());
        spoken.any(|message| !self.text.contains(message.trimmed_content()))
    }

    /// The bytes of each answer.
    pub fn answers(&self, coverage: Coverage) -> Result<Vec<Range<usize>>> {
        let indices = (0..self.messages.len()).filter(|&index| self.chat.messages[index].is_answer);
        indices.map(|index| self.answer(index, coverage).with_context(|| format!("message {}", index + 1))).collect()
    }

    fn answer(&self, index: usize, coverage: Coverage) -> Result<Range<usize>> {
        let message = &self.chat.messages[index];
        if message.calls_tools() {
            self.check_writes_calls(index)?;
        }
        let mut answer = self.locate(index, &self.messages, &self.text).or_else(|error| {
            // Mistral's template refuses a tool's result after a plain message, so look in the chat up to here.
            let start = self.start_of_text(index + 1, false).ok_or(error)?;
            self.locate(index, &self.messages[..=index], &start)
        })?;

        // An answer's own `<think>` is also in the placeholder's rendering, if the template adds an empty block.
        let content = Some(message.trimmed_content()).filter(|content| !content.is_empty());
        if let Some(before) = content.and_then(|content| self.text[..answer.end].trim_end().strip_suffix(content)) {
            answer.start = answer.start.min(before.len());
        }
        if coverage == Coverage::Generated
            && let Some(prompt) = self.start_of_text(index, true)
        {
            answer.start = answer.start.min(prompt.len());
        }
        Ok(answer)
    }

    /// Where one of the `messages` is in `text`, their rendering.
    fn locate(&self, index: usize, messages: &[Value], text: &str) -> Result<Range<usize>> {
        let placeholder = PLACEHOLDERS.into_iter().find(|&each| !text.contains(each));
        let placeholder = placeholder.context("the chat has every private-use character")?;
        let other = self.render_replacing(index, messages, &Message::new("assistant", &placeholder.to_string()))?;
        ensure!(other.contains(placeholder), "the chat template leaves it out");
        Ok(difference(text, &other))
    }

    fn check_writes_calls(&self, index: usize) -> Result<()> {
        let without = self.render_replacing(index, &self.messages, &self.chat.messages[index].without_calls());
        ensure!(!without.is_ok_and(|text| text == self.text), "the chat template leaves out its tool_calls");
        Ok(())
    }

    /// The rendering of the first `count` messages, if the whole text starts so.
    fn start_of_text(&self, count: usize, add_generation_prompt: bool) -> Option<String> {
        let start = self.template.render(self.chat, &self.messages[..count], add_generation_prompt).ok()?;
        self.text.starts_with(&start).then_some(start)
    }

    fn render_replacing(&self, index: usize, messages: &[Value], replacement: &Message) -> Result<String> {
        let mut messages = messages.to_vec();
        messages[index] = replacement.to_value();
        self.template.render(self.chat, &messages, false)
    }
}

/// What is left of `text` without the start and the end that it shares with `other`.
fn difference(text: &str, other: &str) -> Range<usize> {
    fn shared(ours: impl Iterator<Item = char>, theirs: impl Iterator<Item = char>) -> usize {
        ours.zip(theirs).take_while(|(ours, theirs)| ours == theirs).map(|(each, _)| each.len_utf8()).sum()
    }
    let start = shared(text.chars(), other.chars());
    start..text.len() - shared(text[start..].chars().rev(), other[start..].chars().rev())
}
