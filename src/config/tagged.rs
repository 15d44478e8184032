//! Enums of options, written as `{"type": name, ...}`.

use super::invalid::{Checked, Invalid};
use super::json::Json;

/// A PyTorch argument that has no counterpart here. It is accepted and ignored, so that a script's settings can be
/// copied whole.
pub(crate) struct IgnoredArgument {
    pub name: &'static str,
    /// The one value at which it does nothing. With none, no value changes the results.
    pub only: Option<Json>,
}

pub(crate) fn without_ignored(fields: Json, ignored: &[IgnoredArgument]) -> Checked<Json> {
    let Json::Object(mut entries) = fields else { return Ok(fields) };
    for IgnoredArgument { name, only } in ignored {
        let Some(place) = entries.iter().position(|(key, _)| key == name) else { continue };
        let (_, value) = entries.remove(place);
        if let Some(only) = only
            && *only != value
        {
            return Err(Invalid::new(format!("only {only} is supported, but it is {}", value.brief())).within(name));
        }
    }
    Ok(Json::Object(entries))
}

/// Declares an enum with a variant for each type of options. `inner` gives any of them as a `dyn $trait`.
macro_rules! tagged {
    (
        $(#[$attribute:meta])*
        $name:ident: $trait:ident, $kind:literal, $ignored:expr;
        $($variant:ident($options:ident) = $type:literal,)+
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum $name {
            $(
                #[doc = concat!("`\"", $type, "\"`")]
                $variant($options),
            )+
        }

        $(impl From<$options> for $name {
            fn from(options: $options) -> Self {
                Self::$variant(options)
            }
        })+

        impl $name {
            pub(crate) fn inner(&self) -> &dyn $trait {
                match self {
                    $(Self::$variant(options) => options,)+
                }
            }
        }

        impl $crate::config::Setting for $name {
            fn read(json: $crate::config::Json) -> $crate::config::Checked<Self> {
                let (name, fields) = $crate::config::split_type(json)?;
                let fields = $crate::config::without_ignored(fields, $ignored)?;
                $(if $crate::config::same_name(&name, $type) {
                    return $options::read(fields).map(Self::$variant);
                })+
                Err($crate::config::unknown_name($kind, &name, &[$($type),+]).within("type"))
            }

            fn write(&self) -> $crate::config::Json {
                match self {
                    $(Self::$variant(options) => $crate::config::with_type($type, options.write()),)+
                }
            }

            fn check(&self) -> $crate::config::Checked {
                match self {
                    $(Self::$variant(options) => options.check(),)+
                }
            }
        }

        $crate::config::serde_by_setting!($name);
    };
}
pub(crate) use tagged;
