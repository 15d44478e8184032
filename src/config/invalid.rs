//! What is wrong with a config, and where.

use std::fmt::{self, Display};

use super::json::Json;

pub(crate) const UNKNOWN_FIELD: &str = "unknown field";

/// What is wrong with a config, and where.
#[derive(Debug)]
pub(crate) struct Invalid {
    path: String,
    reason: String,
}

pub(crate) type Checked<T = ()> = Result<T, Invalid>;

impl Invalid {
    #[cold]
    pub(crate) fn new(reason: impl Display) -> Self {
        Self { path: String::new(), reason: reason.to_string() }
    }

    /// The error of a field whose value breaks a rule.
    #[cold]
    pub(crate) fn must_be(field: &str, rule: fmt::Arguments, value: Json) -> Self {
        Self::new(format!("must be {rule}, but is {value}")).within(field)
    }

    /// Puts a field's name, or an `[index]`, in front of the path.
    #[cold]
    pub(crate) fn within(mut self, step: impl Display) -> Self {
        let dot = if self.path.is_empty() || self.path.starts_with('[') { "" } else { "." };
        self.path = format!("{step}{dot}{}", self.path);
        self
    }

    /// An unknown field's error lists only its own type's fields. This adds `names`, which every type takes.
    pub(crate) fn or_fields(mut self, names: &str) -> Self {
        if self.reason.starts_with(UNKNOWN_FIELD) {
            self.reason = format!("{}; and for any type: {names}", self.reason);
        }
        self
    }

    /// The error of the op or layer called `owner`.
    #[cold]
    pub(crate) fn of(self, owner: impl Display) -> candle_core::Error {
        candle_core::Error::msg(format!("{owner}: {self}"))
    }
}

impl Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.path.is_empty() { f.write_str(&self.reason) } else { write!(f, "{}: {}", self.path, self.reason) }
    }
}

/// Returns an error that names the field and its value, unless the condition holds.
macro_rules! require {
    ($condition:expr, $field:ident, $($rule:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            let value = $crate::config::Setting::write(&$field);
            return Err($crate::config::Invalid::must_be(stringify!($field), format_args!($($rule)+), value));
        }
    };
}
pub(crate) use require;
