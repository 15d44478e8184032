//! Reading, checking, writing and printing options, with errors that give the path of the field.
//!
//! serde's derives lose that path inside a tagged enum, so every type here converts to and from one [`Json`] tree.
//!
//! - [`options!`] declares a struct of options, [`choice!`] an enum of names, and [`tagged!`] an enum of options.
//! - [`Setting`] is what they and their fields implement. [`require!`] checks a field, and [`Invalid`] is its error.
//! - [`PerAxis`] and [`OneOrEach`] take one value or several, and [`PathPattern`] matches the paths of layers.

mod invalid;
mod json;
mod listing;
mod options;
mod pattern;
mod per_axis;
mod setting;
mod tagged;

pub(crate) use invalid::{Checked, Invalid, require};
pub(crate) use json::Json;
pub(crate) use listing::{listing, quoted};
pub(crate) use options::{Options, check_field, choice, options, serde_by_setting, write_fields};
pub(crate) use pattern::{PathIndex, PathPattern, ancestors, ends_in, layer_of};
pub use per_axis::{OneOrEach, PerAxis};
pub(crate) use setting::{Fields, Setting, expected, same_name, split_type, unknown_name, with_type};
pub(crate) use tagged::{IgnoredArgument, tagged, without_ignored};
