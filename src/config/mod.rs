//! Reading, checking, writing and printing options, with errors that give the path of the field.
//!
//! serde's derives lose that path inside a tagged enum, so every type here converts to and from one [`Json`] tree.

mod invalid;
mod json;
mod options;
mod setting;

pub(crate) use invalid::{Checked, Invalid, require};
pub(crate) use json::Json;
pub(crate) use options::{Options, choice, options, serde_by_setting};
pub(crate) use setting::{Fields, Setting, same_name, split_type, unknown_name, with_type};
