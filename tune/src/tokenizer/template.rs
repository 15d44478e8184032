//! Renders a chat as `transformers` does, and finds the assistant's turns in the result.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, anyhow, ensure};
use fancy_regex::Regex;
use jiff::civil::Date;
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value, context};

use super::chat::{Chat, Message};
use super::tojson::tojson;

/// A model may have several templates by name.
pub const DEFAULT: &str = "default";
const WITH_TOOLS: &str = "tool_use";
/// Stops a template that would never end. Real ones take about a hundred instructions for a message.
const MAX_INSTRUCTIONS: u64 = 100_000_000;
/// Unicode's private use area, from which a character that the chat lacks is taken.
const PLACEHOLDERS: Range<char> = '\u{e000}'..'\u{f8ff}';

pub struct ChatTemplate(Environment<'static>);

impl ChatTemplate {
    /// Templates see the `special_tokens` by their names, such as `bos_token`, and take `today` for the date.
    pub fn new(
        sources: BTreeMap<String, String>,
        special_tokens: BTreeMap<String, String>,
        today: Date,
    ) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(MAX_INSTRUCTIONS));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        // minijinja's own test passes none, and Python's doesn't.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
        environment.add_function("strftime_now", move |format: String| {
            jiff::fmt::strtime::format(format, today.at(0, 0, 0, 0)).map_err(failure)
        });
        for (name, token) in special_tokens {
            environment.add_global(name, token);
        }

        // These tags of `transformers` only mark the assistant's turns.
        let start = Regex::new(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})")?;
        let end = Regex::new(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})")?;
        for (name, source) in sources {
            // Jinja reads every kind of line end as a line feed.
            let source = source.replace("\r\n", "\n");
            let source = start.try_replacen(&source, 0, "${1}if true$2")?;
            let source = end.try_replacen(&source, 0, "${1}endif$2")?;
            environment.add_template_owned(name, source.into_owned()).map_err(explain)?;
        }
        Ok(Self(environment))
    }

    pub fn render(&self, chat: &Chat, add_generation_prompt: bool) -> Result<String> {
        let messages = Vec::from_iter(chat.messages.iter().map(Message::to_value));
        self.render_values(&messages, &chat.tools, add_generation_prompt)
    }

    fn render_values(&self, messages: &[Value], tools: &Option<Value>, add_generation_prompt: bool) -> Result<String> {
        let with_tools = tools.as_ref().and_then(|_| self.0.get_template(WITH_TOOLS).ok());
        let template = with_tools.map_or_else(|| self.0.get_template(DEFAULT), Ok).map_err(explain)?;
        template.render(context! { messages, tools, documents => (), add_generation_prompt }).map_err(explain)
    }

    /// Where each answer lies in `text`, the chat's rendering.
    ///
    /// An answer is what changes when its message is replaced by a placeholder. So nothing that a message says can be
    /// taken for the template's own marks, and a template may trim an answer or treat the last one differently.
    pub fn answers(&self, chat: &Chat, text: &str) -> Result<Vec<Range<usize>>> {
        let placeholder = PLACEHOLDERS.into_iter().find(|&each| !text.contains(each));
        let placeholder = placeholder.context("the chat has every private-use character")?;
        let messages = Vec::from_iter(chat.messages.iter().map(Message::to_value));
        let locate = |index: usize, messages: &[Value], text: &str| {
            let mut replaced = messages.to_vec();
            replaced[index] = Message::new("assistant", &placeholder.to_string()).to_value();
            let other = self.render_values(&replaced, &chat.tools, false)?;
            ensure!(other.contains(placeholder), "the chat template leaves it out");
            Ok(difference(text, &other))
        };

        let answer = |index: usize, message: &Message| {
            let mut answer = locate(index, &messages, text).or_else(|error| {
                // Mistral's template refuses a tool's result after a plain message, so look in the chat up to here.
                let start = self.render_values(&messages[..=index], &chat.tools, false)?;
                if text.starts_with(&start) { locate(index, &messages[..=index], &start) } else { Err(error) }
            })?;
            let content = message.content.as_deref().unwrap_or_default().trim();
            let is_only_content = text[answer.clone()].trim() == content;
            ensure!(!(message.calls_tools() && is_only_content), "the chat template leaves out its tool_calls");
            // A template that writes an empty `<think>` of its own has that in common with an answer that has one.
            if let Some(before) = text[..answer.end].trim_end().strip_suffix(content).filter(|_| !content.is_empty()) {
                answer.start = answer.start.min(before.len());
            }
            Ok(answer)
        };
        let answers = chat.messages.iter().enumerate().filter(|(_, message)| message.is_answer);
        answers
            .map(|(index, message)| answer(index, message).with_context(|| format!("message {}", index + 1)))
            .collect()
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

pub fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

fn explain(error: Error) -> anyhow::Error {
    let cause = error.detail().map_or_else(|| error.kind().to_string(), String::from);
    let place = error.line().map(|line| format!(" at its line {line}")).unwrap_or_default();
    anyhow!("the chat template fails{place}: {cause}")
}
