//! Conversions between [`Json`] and the types that options are made of.

use super::invalid::{Checked, Invalid, UNKNOWN_FIELD};
use super::json::{Json, MAX_QUOTED_CHARS};

pub(crate) trait Setting {
    /// Reads a value that passes [`Setting::check`].
    fn read(json: Json) -> Checked<Self>
    where
        Self: Sized;

    fn write(&self) -> Json;

    fn check(&self) -> Checked {
        Ok(())
    }
}

pub(crate) fn expected(what: &str, found: &Json) -> Invalid {
    Invalid::new(format!("expected {what}, found {}", found.brief()))
}

impl Setting for bool {
    fn read(json: Json) -> Checked<Self> {
        if let Json::Bool(value) = json { Ok(value) } else { Err(expected("true or false", &json)) }
    }

    fn write(&self) -> Json {
        Json::Bool(*self)
    }
}

impl Setting for f64 {
    fn read(json: Json) -> Checked<Self> {
        let value = match &json {
            &Json::Number(value) => Some(value),
            &Json::Integer(value) => Some(value as f64),
            // JSON has no other way to write infinity.
            Json::Text(text) => text.parse::<f64>().ok().filter(|value| !value.is_finite()),
            _ => None,
        };
        let value = value.ok_or_else(|| expected("a number, \"inf\" or \"-inf\"", &json))?;
        value.check().map(|()| value)
    }

    fn write(&self) -> Json {
        Json::Number(*self)
    }

    fn check(&self) -> Checked {
        if self.is_nan() { Err(Invalid::new("must be a number, but is NaN")) } else { Ok(()) }
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Setting for $type {
            fn read(json: Json) -> Checked<Self> {
                let value = match json {
                    Json::Integer(value) => Self::try_from(value).ok(),
                    Json::Number(value) if value.fract() == 0.0 => Self::try_from(value as i128).ok(),
                    _ => None,
                };
                value.ok_or_else(|| expected(&format!("a whole number from {} to {}", Self::MIN, Self::MAX), &json))
            }

            fn write(&self) -> Json {
                Json::Integer(*self as i128)
            }
        }
    )*};
}
integers!(usize, isize, u64, i64);

impl<T: Setting> Setting for Option<T> {
    fn read(json: Json) -> Checked<Self> {
        if json == Json::Null { Ok(None) } else { T::read(json).map(Some) }
    }

    fn write(&self) -> Json {
        self.as_ref().map_or(Json::Null, T::write)
    }

    fn check(&self) -> Checked {
        self.as_ref().map_or(Ok(()), T::check)
    }
}

/// As with PyTorch's shapes, one number is a list of one.
impl<T: Setting> Setting for Vec<T> {
    fn read(json: Json) -> Checked<Self> {
        let Json::List(items) = json else { return Ok(vec![T::read(json)?]) };
        let read = |(index, item)| T::read(item).map_err(|error| error.within(format_args!("[{index}]")));
        items.into_iter().enumerate().map(read).collect()
    }

    fn write(&self) -> Json {
        Json::List(self.iter().map(T::write).collect())
    }

    fn check(&self) -> Checked {
        self.iter().try_for_each(T::check)
    }
}

impl<const N: usize> Setting for [f64; N] {
    fn read(json: Json) -> Checked<Self> {
        let values = Vec::read(json)?;
        values[..].try_into().map_err(|_| Invalid::new(format!("expected {N} numbers, found {}", values.len())))
    }

    fn write(&self) -> Json {
        self.to_vec().write()
    }

    fn check(&self) -> Checked {
        self.iter().try_for_each(f64::check)
    }
}

impl<A: Setting, B: Setting> Setting for (A, B) {
    fn read(json: Json) -> Checked<Self> {
        let Json::List(items) = &json else { return Err(expected("a list of two", &json)) };
        let [first, second] = &items[..] else { return Err(expected("a list of two", &json)) };
        Ok((A::read(first.clone())?, B::read(second.clone())?))
    }

    fn write(&self) -> Json {
        Json::List(vec![self.0.write(), self.1.write()])
    }

    fn check(&self) -> Checked {
        self.0.check().and(self.1.check())
    }
}

impl Setting for String {
    fn read(json: Json) -> Checked<Self> {
        if let Json::Text(text) = json { Ok(text) } else { Err(expected("text", &json)) }
    }

    fn write(&self) -> Json {
        Json::Text(self.clone())
    }
}

/// The fields of an object, taken one by one.
pub(crate) struct Fields(Vec<(String, Json)>);

impl Fields {
    /// For an object with a `type`, some of whose fields are not that type's. A bare name stands for the type.
    pub(crate) fn of_any(json: Json) -> Checked<Self> {
        match json {
            Json::Object(entries) => Ok(Self(entries)),
            Json::Text(_) => Ok(Self(vec![("type".into(), json)])),
            other => Err(expected("a name, or an object with a \"type\"", &other)),
        }
    }

    /// The fields that have not been taken.
    pub(crate) fn rest(self) -> Json {
        Json::Object(self.0)
    }

    /// Refuses any field that is not `known`.
    pub(crate) fn new(json: Json, known: &[&str]) -> Checked<Self> {
        let Json::Object(entries) = json else { return Err(expected("an object", &json)) };
        if let Some((key, _)) = entries.iter().find(|(key, _)| !known.contains(&key.as_str())) {
            let hint =
                if known.is_empty() { "there are none".into() } else { format!("expected {}", known.join(", ")) };
            let shown_key: String = key.escape_debug().take(MAX_QUOTED_CHARS).collect();
            return Err(Invalid::new(format!("{UNKNOWN_FIELD}; {hint}")).within(shown_key));
        }
        Ok(Self(entries))
    }

    pub(crate) fn take(&mut self, name: &str) -> Option<Json> {
        let place = self.0.iter().position(|(key, _)| key == name)?;
        let (_, value) = self.0.swap_remove(place);
        Some(value)
    }

    pub(crate) fn optional<T: Setting>(&mut self, name: &str) -> Checked<Option<T>> {
        self.take(name).map(T::read).transpose().map_err(|error| error.within(name))
    }

    // Inlined, these would be compiled again for each of some 400 fields.
    #[inline(never)]
    pub(crate) fn or_default<T: Setting>(&mut self, name: &str, default: T) -> Checked<T> {
        Ok(self.optional(name)?.unwrap_or(default))
    }

    #[inline(never)]
    pub(crate) fn required<T: Setting>(&mut self, name: &str) -> Checked<T> {
        self.optional(name)?.ok_or_else(|| Invalid::new("missing field").within(name))
    }
}

/// Splits `{"type": name, ...}` into the name and the other fields. A bare name has no fields.
pub(crate) fn split_type(json: Json) -> Checked<(String, Json)> {
    let mut fields = Fields::of_any(json)?;
    match fields.take("type") {
        Some(Json::Text(name)) => Ok((name, fields.rest())),
        Some(other) => Err(expected("a name", &other).within("type")),
        None => Err(Invalid::new("missing field").within("type")),
    }
}

/// The reverse of [`split_type`].
pub(crate) fn with_type(name: &str, fields: Json) -> Json {
    let mut entries = vec![("type".to_owned(), Json::Text(name.to_owned()))];
    if let Json::Object(fields) = fields {
        entries.extend(fields);
    }
    Json::Object(entries)
}

/// Whether someone who typed `typed` meant `name`: `LeakyReLU`, `nn.LeakyReLU` and `leaky_relu` are one name.
pub(crate) fn same_name(typed: &str, name: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|c| !matches!(c, '_' | '-')).map(|c| c.to_ascii_lowercase())
    }
    let mut bare = typed.trim();
    for module in ["torch.", "nn.", "functional.", "init.", "optim.", "lr_scheduler."] {
        bare = bare.strip_prefix(module).unwrap_or(bare);
    }
    letters(bare).eq(letters(name))
}

pub(crate) fn unknown_name(kind: &str, typed: &str, known: &[&str]) -> Invalid {
    let quoted = Json::Text(typed.into()).brief();
    let known = known.join(", ");
    Invalid::new(format!("unknown {kind} {quoted}; expected one of {known}"))
}
