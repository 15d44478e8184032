//! A conversation, as a template sees it.

use minijinja::Value;

#[derive(Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    /// The schemas of the functions that the assistant may call.
    pub tools: Option<Value>,
    /// More variables for the template, such as `enable_thinking`.
    pub variables: Vec<(Value, Value)>,
}

impl Chat {
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }

    pub fn values(&self) -> Vec<Value> {
        self.messages.iter().map(Message::to_value).collect()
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

    pub fn trimmed_content(&self) -> &str {
        self.content.as_deref().unwrap_or_default().trim()
    }

    pub fn is_from_tool(&self) -> bool {
        matches!(&*self.role, "tool" | "function" | "ipython")
    }

    pub fn calls_tools(&self) -> bool {
        self.others.iter().any(is_tool_calls)
    }

    pub fn without_calls(&self) -> Self {
        let mut message = self.clone();
        message.others.retain(|field| !is_tool_calls(field));
        message
    }

    pub fn to_value(&self) -> Value {
        let role = ("role".into(), Value::from(&self.role));
        let content = self.content.as_ref().map(|text| ("content".into(), text.into()));
        Value::from_pairs([role].into_iter().chain(content).chain(self.others.iter().cloned()))
    }
}

fn is_tool_calls((key, _): &(Value, Value)) -> bool {
    key.as_str() == Some("tool_calls")
}
