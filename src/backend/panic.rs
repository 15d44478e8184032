//! A user's formula may panic, and that must become an error.

/// Describes a panic in a user's formula.
pub fn panic_message(panic: Box<dyn std::any::Any + Send>) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref::<&str>().copied());
    format!("the formula panicked: {}", text.unwrap_or("no message"))
}
