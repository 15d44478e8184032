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
    pub content: String,
    /// Its other fields, such as `tool_calls`, in their order.
    pub others: Vec<(Value, Value)>,
    /// Whether the loss covers it.
    pub is_answer: bool,
}

impl Message {
    pub fn new(role: &str, content: &str) -> Self {
        Self { role: role.into(), content: content.into(), others: Vec::new(), is_answer: role == "assistant" }
    }

    pub fn to_value(&self) -> Value {
        let own = [("role", &self.role), ("content", &self.content)].map(|(key, text)| (key.into(), text.into()));
        Value::from_pairs(own.into_iter().chain(self.others.iter().cloned()))
    }
}
