//! The kinds of record, and what is wrong with one that is none of them.

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

use crate::tokenizer::{Chat, Message};

const ROLES: [&str; 7] = ["system", "user", "assistant", "tool", "developer", "function", "ipython"];
/// Finding the answers takes time in the square of this.
const MAX_MESSAGES: usize = 2048;

pub enum Record {
    Chat(Chat),
    Completion { prompt: String, completion: String },
    Text(String),
}

impl Record {
    /// Other keys are passed over, and a null counts as missing.
    pub fn read(record: &Value) -> Result<Self> {
        let chat = |messages| chat(record, messages).map(Self::Chat);
        match ["messages", "prompt", "completion", "text"].map(|key| field(record, key)) {
            [Some(all), ..] => chat(messages(&all, "messages")?),
            [_, Some(prompt), Some(completion), _] if prompt.kind() == ValueKind::Seq => {
                let prompt = messages(&prompt, "prompt")?.into_iter().map(|each| Message { is_answer: false, ..each });
                chat(prompt.chain(messages(&completion, "completion")?).collect())
            }
            [_, Some(prompt), Some(completion), _] => Ok(Self::Completion {
                prompt: string(&prompt, "prompt")?.into(),
                completion: string(&completion, "completion")?.into(),
            }),
            [.., Some(text)] => Ok(Self::Text(string(&text, "text")?.into())),
            _ => {
                let keys = Vec::from_iter(entries(record)?.into_iter().map(|(key, _)| key.to_string()));
                bail!(
                    "a record needs \"messages\", or \"prompt\" and \"completion\", or \"text\", but has {:.200}",
                    format!("{keys:?}")
                )
            }
        }
    }
}

/// The `messages`, with what the rest of their `record` says about them.
fn chat(record: &Value, mut messages: Vec<Message>) -> Result<Chat> {
    ensure!(messages.len() <= MAX_MESSAGES, "a chat may have at most {MAX_MESSAGES} messages");
    ensure!(messages.iter().any(|message| message.is_answer), "the chat has no assistant's message to learn");
    if let Some(system) = field(record, "system").filter(|system| system.is_true() && messages[0].role != "system") {
        messages.insert(0, Message::new("system", &content(system).context("\"system\"")?));
    }
    let tools = field(record, "tools").filter(Value::is_true).map(tools).transpose()?;
    let variables = field(record, "chat_template_kwargs").map(|object| entries(&object)).transpose();
    Ok(Chat { messages, tools, variables: variables.context("\"chat_template_kwargs\"")?.unwrap_or_default() })
}

/// Data sets often hold the list as a string of JSON.
fn tools(value: Value) -> Result<Value> {
    let list = value.as_str().map_or(Ok(value.clone()), serde_json::from_str).context("\"tools\" is not JSON")?;
    ensure!(list.kind() == ValueKind::Seq, "\"tools\" must be a list, but is a {}", list.kind());
    Ok(list)
}

fn messages(list: &Value, key: &str) -> Result<Vec<Message>> {
    ensure!(list.kind() == ValueKind::Seq, "\"{key}\" must be a list of messages, but is a {}", list.kind());
    let read = |(value, number)| message(&value).with_context(|| format!("message {number} of \"{key}\""));
    list.try_iter()?.zip(1..).map(read).collect()
}

fn message(value: &Value) -> Result<Message> {
    ensure!(value.kind() == ValueKind::Map, "it must be an object with a \"role\" and a \"content\"");
    let role = field(value, "role").context("it has no \"role\"")?;
    let role = string(&role, "role")?;
    ensure!(ROLES.contains(&role), "its role is {:.40}, and must be one of {}", format!("{role:?}"), ROLES.join(", "));
    let content = field(value, "content").map(content).transpose()?;
    let mut others = entries(value)?;
    others.retain(|(key, value)| match key.as_str() {
        Some("role" | "content") => false,
        // Templates take even an empty list for a call.
        Some("tool_calls") => value.is_true(),
        _ => true,
    });
    // They also tell a null content from a missing one.
    if value.get_attr("content")?.is_none() {
        others.push(("content".into(), ().into()));
    }
    // A weight of 0 is OpenAI's mark for a turn that is not to be learnt.
    let is_answer = role == "assistant" && field(value, "weight") != Some(0.into());
    let message = Message { role: role.into(), content, others, is_answer };
    ensure!(message.content.is_some() || message.calls_tools(), "it has no \"content\"");
    Ok(message)
}

/// A string, or a list of parts that are all text.
fn content(value: Value) -> Result<String> {
    if value.kind() == ValueKind::Seq {
        return value.try_iter()?.map(text_part).collect();
    }
    Ok(string(&value, "content")?.into())
}

fn text_part(part: Value) -> Result<String> {
    let text = field(&part, "text").context("a part of its \"content\" is not text")?;
    Ok(string(&text, "text")?.into())
}

fn field(object: &Value, key: &str) -> Option<Value> {
    object.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

fn entries(object: &Value) -> Result<Vec<(Value, Value)>> {
    let entry = |key: Value| Some((key.clone(), field(object, key.as_str()?)?));
    Ok(object.try_iter()?.filter_map(entry).collect())
}

fn string<'a>(value: &'a Value, key: &str) -> Result<&'a str> {
    value.as_str().with_context(|| format!("\"{key}\" must be a string, but is a {}", value.kind()))
}
