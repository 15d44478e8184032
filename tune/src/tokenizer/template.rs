//! Renders a chat as `transformers` does.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use fancy_regex::Regex;
use jiff::civil::Date;
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value, context};

use super::chat::Chat;
use super::tojson::tojson;

/// A model may have several templates by name.
pub const DEFAULT: &str = "default";
const WITH_TOOLS: &str = "tool_use";
/// Stops a template that would never end. Real ones take about a hundred instructions for a message.
const MAX_INSTRUCTIONS: u64 = 100_000_000;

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

    /// The text of `messages`, with the tools and the variables of `chat`.
    pub fn render(&self, chat: &Chat, messages: &[Value], add_generation_prompt: bool) -> Result<String> {
        let with_tools = chat.tools.as_ref().and_then(|_| self.0.get_template(WITH_TOOLS).ok());
        let template = with_tools.map_or_else(|| self.0.get_template(DEFAULT), Ok).map_err(explain)?;
        let variables = Value::from_pairs(chat.variables.iter().cloned());
        let context = context! { messages, tools => &chat.tools, documents => (), add_generation_prompt, ..variables };
        template.render(context).map_err(explain)
    }
}

pub fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

fn explain(error: Error) -> anyhow::Error {
    let cause = error.detail().map_or_else(|| error.kind().to_string(), String::from);
    let place = error.line().map(|line| format!(" at its line {line}")).unwrap_or_default();
    anyhow!("the chat template fails{place}: {cause}")
}
