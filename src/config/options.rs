//! Macros that declare an options struct, or an enum of names.

use super::invalid::Checked;
use super::json::Json;
use super::setting::Setting;

pub(crate) trait Options: Setting + Sized {
    /// Checks the options of the op or layer called `owner`.
    fn checked(self, owner: &str) -> candle_core::Result<Self> {
        match self.check() {
            Ok(()) => Ok(self),
            Err(error) => Err(error.of(owner)),
        }
    }

    /// `name=value` pairs, as PyTorch prints them.
    fn describe(&self) -> String {
        describe(self)
    }
}

fn describe(options: &dyn Setting) -> String {
    let Json::Object(entries) = options.write() else { return String::new() };
    let shown = entries.iter().filter(|(key, value)| key != "inplace" || *value == Json::Bool(true));
    shown.map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(", ")
}

/// An object of fields, each a name, a value and any default. A null is left out where it is the default.
pub(crate) fn write_fields(fields: &[(&str, &dyn Setting, Option<&dyn Setting>)]) -> Json {
    let mut entries = Vec::new();
    for &(name, value, default) in fields {
        let written = value.write();
        if written != Json::Null || default.is_none_or(|default| default.write() != Json::Null) {
            entries.push((name.to_owned(), written));
        }
    }
    Json::Object(entries)
}

/// Checks the value of the field called `name`.
#[inline]
pub(crate) fn check_field(name: &str, value: &impl Setting) -> Checked {
    value.check().map_err(|error| error.within(name))
}

macro_rules! serde_by_setting {
    ($type:ty $(, const $axes:ident)?) => {
        impl$(<const $axes: usize>)? serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
                $crate::config::Setting::write(self).serialize(serializer)
            }
        }

        impl<'de $(, const $axes: usize)?> serde::Deserialize<'de> for $type {
            fn deserialize<R: serde::Deserializer<'de>>(deserializer: R) -> std::result::Result<Self, R::Error> {
                let json = $crate::config::Json::deserialize(deserializer)?;
                $crate::config::Setting::read(json).map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use serde_by_setting;

/// Declares a struct with public fields, chained setters and checked serde.
///
/// - `<D>` after the name makes the struct generic over a number of axes.
/// - Fields in parentheses have no default, and become the arguments of `new`. With none, the struct is `Default`.
/// - `as Type` gives a setter another argument type, and `=> Some` after that wraps what it converts to.
/// - The `check` block sees each field as a variable, after NaN has been refused.
macro_rules! options {
    (
        $(#[$attribute:meta])*
        $name:ident $(<$axes:ident>)?
        $(($($(#[$required_doc:meta])* $required:ident: $required_type:ty $(as $required_argument:ty)?,)+))? {
            $($(#[$doc:meta])* $field:ident: $type:ty $(as $argument:ty $(=> $wrap:ident)?)? = $default:expr,)*
        }
        $(check $check:block)?
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub struct $name$(<const $axes: usize>)? {
            $($($(#[$required_doc])* pub $required: $required_type,)+)?
            $($(#[$doc])* #[doc = concat!("\n\nThe default is `", stringify!($default), "`.")] pub $field: $type,)*
        }

        $crate::config::options!(
            @constructor $name [$($axes)?]
            [$($($required: [$($required_argument,)? $required_type]),+)?]
            [$($field: $default),*]
        );

        impl$(<const $axes: usize>)? $name$(<$axes>)? {
            $($($crate::config::options!(
                @setter [$(#[$required_doc])*] $required, $($required_argument,)? $required_type
            );)+)?
            $($crate::config::options!(@setter [$(#[$doc])*] $field $($(=> $wrap)?)?, $($argument,)? $type);)*
        }

        #[allow(unused_mut, unused_variables, clippy::clone_on_copy, reason = "it depends on the fields")]
        impl$(<const $axes: usize>)? $crate::config::Setting for $name$(<$axes>)? {
            fn read(json: $crate::config::Json) -> $crate::config::Checked<Self> {
                let known: &[&str] = &[$($(stringify!($required),)+)? $(stringify!($field)),*];
                let mut fields = $crate::config::Fields::new(json, known)?;
                let options = Self {
                    $($($required: fields.required(stringify!($required))?,)+)?
                    $($field: fields.or_default(stringify!($field), $default)?,)*
                };
                $crate::config::Setting::check(&options)?;
                Ok(options)
            }

            fn write(&self) -> $crate::config::Json {
                $crate::config::write_fields(&[
                    $($((stringify!($required), &self.$required, None),)+)?
                    $((stringify!($field), &self.$field, Some(&std::convert::identity::<$type>($default))),)*
                ])
            }

            fn check(&self) -> $crate::config::Checked {
                let Self { $($($required,)+)? $($field),* } = self.clone();
                $($($crate::config::check_field(stringify!($required), &$required)?;)+)?
                $($crate::config::check_field(stringify!($field), &$field)?;)*
                $($check)?
                Ok(())
            }
        }

        impl$(<const $axes: usize>)? $crate::config::Options for $name$(<$axes>)? {}

        $crate::config::serde_by_setting!($name$(<$axes>, const $axes)?);
    };
    (@constructor $name:ident [$($axes:ident)?] [] [$($field:ident: $default:expr),*]) => {
        #[allow(clippy::derivable_impls, reason = "it depends on the fields")]
        impl$(<const $axes: usize>)? Default for $name$(<$axes>)? {
            fn default() -> Self {
                Self { $($field: $default),* }
            }
        }
    };
    (
        @constructor $name:ident [$($axes:ident)?]
        [$($required:ident: [$argument:ty $(, $type:ty)?]),+] [$($field:ident: $default:expr),*]
    ) => {
        impl$(<const $axes: usize>)? $name$(<$axes>)? {
            /// Takes the options that have no default.
            #[allow(clippy::useless_conversion, reason = "it depends on the fields")]
            pub fn new($($required: $argument),+) -> Self {
                Self { $($required: $required.into(),)+ $($field: $default),* }
            }
        }
    };
    // Of the types that it is given, the first is the argument's: the one after `as`, or else the field's own.
    (@setter [$(#[$doc:meta])*] $field:ident $(=> $wrap:ident)?, $argument:ty $(, $type:ty)?) => {
        $(#[$doc])*
        #[must_use]
        #[allow(dead_code, clippy::useless_conversion, reason = "it depends on the field, and on who can see it")]
        pub fn $field(mut self, $field: $argument) -> Self {
            self.$field = $($wrap)?($field.into());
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
                                found.map(|(_, value)| *value).ok_or_else(|| $crate::config::unknown_name($kind, &typed, &[$($text),+]))
            }

            fn write(&self) -> $crate::config::Json {
                $crate::config::Json::Text(self.to_string())
            }
        }

        $crate::config::serde_by_setting!($name);
    };
}
pub(crate) use choice;
