//! Macros that declare an options struct, or an enum of names.

use super::json::Json;
use super::setting::Setting;

pub(crate) trait Options: Setting {
    /// Checks the options of the op or layer called `owner`.
    fn checked(self, owner: &str) -> candle_core::Result<Self> {
        self.check().map(|()| self).map_err(|error| error.of(owner))
    }

    /// `name=value` pairs, as PyTorch prints them.
    fn describe(&self) -> String {
        let Json::Object(entries) = self.write() else { return String::new() };
        let shown = entries.iter().filter(|(key, value)| key != "inplace" || *value == Json::Bool(true));
        shown.map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(", ")
    }
}

macro_rules! serde_by_setting {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
                $crate::config::Setting::write(self).serialize(serializer)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
                let json = $crate::config::Json::deserialize(deserializer)?;
                $crate::config::Setting::read(json).map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use serde_by_setting;

/// Declares a struct with public fields, chained setters and checked serde.
///
/// Fields in parentheses have no default and become the arguments of `new`. `as Type` gives a setter another
/// argument type. The `check` block sees each field as a variable, after NaN has been refused.
macro_rules! options {
    (
        $(#[$attribute:meta])*
        $name:ident $(($($(#[$required_doc:meta])* $required:ident: $required_type:ty,)+))? {
            $($(#[$doc:meta])* $field:ident: $type:ty $(as $argument:ty)? = $default:expr,)*
        }
        $(check $check:block)?
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub struct $name {
            $($($(#[$required_doc])* pub $required: $required_type,)+)?
            $($(#[$doc])* pub $field: $type,)*
        }

        $crate::config::options!(@constructor $name [$($($required: $required_type),+)?] [$($field: $default),*]);

        impl $name {
            $($($crate::config::options!(@setter [$(#[$required_doc])*] $required, $required_type);)+)?
            $($crate::config::options!(@setter [$(#[$doc])*] $field, $($argument,)? $type);)*
        }

        #[allow(unused_mut, unused_variables, clippy::clone_on_copy, reason = "it depends on the fields")]
        impl $crate::config::Setting for $name {
            fn read(json: $crate::config::Json) -> $crate::config::Checked<Self> {
                let known: &[&str] = &[$($(stringify!($required),)+)? $(stringify!($field)),*];
                let mut fields = $crate::config::Fields::new(json, known)?;
                let options = Self {
                    $($($required: fields.required(stringify!($required))?,)+)?
                    $($field: fields.optional(stringify!($field))?.unwrap_or($default),)*
                };
                $crate::config::Setting::check(&options).map(|()| options)
            }

            fn write(&self) -> $crate::config::Json {
                let entries: Vec<(&str, $crate::config::Json)> = vec![
                    $($((stringify!($required), $crate::config::Setting::write(&self.$required)),)+)?
                    $((stringify!($field), $crate::config::Setting::write(&self.$field)),)*
                ];
                let given = entries.into_iter().filter(|(_, value)| *value != $crate::config::Json::Null);
                $crate::config::Json::Object(given.map(|(key, value)| (key.to_owned(), value)).collect())
            }

            fn check(&self) -> $crate::config::Checked {
                let Self { $($($required,)+)? $($field),* } = self.clone();
                $($($crate::config::Setting::check(&$required).map_err(|e| e.within(stringify!($required)))?;)+)?
                $($crate::config::Setting::check(&$field).map_err(|e| e.within(stringify!($field)))?;)*
                $($check)?
                Ok(())
            }
        }

        impl $crate::config::Options for $name {}

        $crate::config::serde_by_setting!($name);
    };
    (@constructor $name:ident [] [$($field:ident: $default:expr),*]) => {
        #[allow(clippy::derivable_impls, reason = "it depends on the fields")]
        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default),* }
            }
        }
    };
    (@constructor $name:ident [$($required:ident: $type:ty),+] [$($field:ident: $default:expr),*]) => {
        impl $name {
            /// Takes the options that have no default.
            pub fn new($($required: $type),+) -> Self {
                Self { $($required,)+ $($field: $default),* }
            }
        }
    };
    (@setter [$(#[$doc:meta])*] $field:ident, $argument:ty $(, $type:ty)?) => {
        $(#[$doc])*
        #[must_use]
        #[allow(clippy::useless_conversion, reason = "it depends on the field")]
        pub fn $field(mut self, $field: $argument) -> Self {
            self.$field = $field.into();
            self
        }
    };
}
pub(crate) use options;

/// Declares an enum that is parsed from, and printed as, one name for each variant.
macro_rules! choice {
    ($(#[$attribute:meta])* $name:ident, $kind:literal { $($(#[$doc:meta])* $variant:ident = $text:literal,)+ }) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$doc])* $variant,)+
        }

        impl $name {
            const NAMES: &[(&str, Self)] = &[$(($text, Self::$variant)),+];
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.pad(Self::NAMES[*self as usize].0)
            }
        }

        impl std::str::FromStr for $name {
            type Err = candle_core::Error;

            fn from_str(name: &str) -> candle_core::Result<Self> {
                $crate::config::Setting::read($crate::config::Json::Text(name.into())).map_err(candle_core::Error::msg)
            }
        }

        impl $crate::config::Setting for $name {
            fn read(json: $crate::config::Json) -> $crate::config::Checked<Self> {
                let typed = if let $crate::config::Json::Text(text) = json { text } else { json.brief() };
                let found = Self::NAMES.iter().find(|(name, _)| $crate::config::same_name(&typed, name));
                let names = Self::NAMES.iter().map(|(name, _)| *name);
                found.map(|(_, value)| *value).ok_or_else(|| $crate::config::unknown_name($kind, &typed, names))
            }

            fn write(&self) -> $crate::config::Json {
                $crate::config::Json::Text(self.to_string())
            }
        }

        $crate::config::serde_by_setting!($name);
    };
}
pub(crate) use choice;
