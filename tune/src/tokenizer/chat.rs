//! A conversation, as a template sees it.

use minijinja::Value;

#[derive(Clone)]
pub struct Chat {
    pub messages: Vec<Message>,
    /// The schemas of the functions that the assistant may call.
    pub tools: Option<Value>,
}

impl Chat {
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, tools: None }
    }
}

#[derive(Clone)]
pub struct Message {
    pub role: String,
    /// A call of tools may have none.
    pub content: Option<String>,
    /// Its other fields, such as `tool_calls`, in their order.
    pub others: Vec<(Value, Value)>,
    /// Whether the loss covers it.
    pub is_answer: bool,
}

impl Message {
    pub fn new(role: &str, content: &str) -> Self {
        Self { role: role.into(), content: Some(content.into()), others: Vec::new(), is_answer: role == "assistant" }
    }

    pub fn calls_tools(&self) -> bool {
        self.others.iter().any(|(key, calls)| key.as_str() == Some("tool_calls") && calls.is_true())
    }

    pub fn to_value(&self) -> Value {
        let own = [("role".into(), Value::from(&self.role)), ("content".into(), Value::from(&self.content))];
        Value::from_pairs(own.into_iter().chain(self.others.iter().cloned()))
    }
}
