//! PEFT's `adapter_config.json`.

use candle_core::{Error, Result};
use serde_json::Value;

use super::options::LoraOptions;
use crate::checkpoint::names::ADAPTER_CONFIG;
use crate::checkpoint::{Folder, file_error, read_text_in};
use crate::config::{Checked, Invalid, Json, Setting, expected};

pub const MAX_MIB: u64 = 16;
/// Where PEFT keeps the model, and so the start of every name in its weights' file.
pub const PREFIX: &str = "base_model.model.";

const SUPPORTED: [&str; 13] = [
    "target_modules",
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "use_dora",
    "layers_to_transform",
    "layers_pattern",
    "fan_in_fan_out",
    "modules_to_save",
    "ensure_weight_tying",
    "task_type",
    "base_model_name_or_path",
];

/// Fields that don't affect the results, or do so only together with a field that is refused.
const BOOKKEEPING: [&str; 8] = [
    "auto_mapping",
    "eva_config",
    "inference_mode",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
];

/// The other ways to initialise an adapter, such as PiSSA, change the base weights too.
const SUPPORTED_INITS: [&str; 3] = ["eva", "gaussian", "orthogonal"];

pub fn read(folder: &Folder) -> Result<LoraOptions> {
    let path = &folder.path().join(ADAPTER_CONFIG);
    let json = serde_json::from_str(&read_text_in(folder, ADAPTER_CONFIG, MAX_MIB)?)
        .map_err(|cause| file_error(path, cause))?;
    options_in(json).map_err(|cause| file_error(path, cause))
}

fn options_in(json: Json) -> Checked<LoraOptions> {
    let Json::Object(mut fields) = json else { return Err(expected("an object", &json)) };
    fields.retain(|(_, value)| *value != Json::Null);
    // Check `peft_type` first: an error about one of another method's fields would be less clear.
    fields.sort_by_key(|(name, _)| name != "peft_type");
    let (supported, others): (Vec<_>, Vec<_>) =
        fields.into_iter().partition(|(name, _)| SUPPORTED.contains(&name.as_str()));
    if let Some((name, value)) = others.iter().find(|(name, value)| !changes_nothing(name, value)) {
        let reason = format!("{} is not supported, and would change the results", value.brief());
        return Err(Invalid::new(reason).within(format_args!("{name:.60}")));
    }
    LoraOptions::read(Json::Object(supported))
}

/// PEFT gains fields with every release, and each is off by default.
fn changes_nothing(name: &str, value: &Json) -> bool {
    match (name, value) {
        _ if BOOKKEEPING.contains(&name) => true,
        ("peft_type", Json::Text(text)) => text.eq_ignore_ascii_case("lora"),
        ("bias", Json::Text(text)) => text == "none",
        ("init_lora_weights", Json::Bool(_)) => true,
        ("init_lora_weights", Json::Text(text)) => SUPPORTED_INITS.contains(&text.to_ascii_lowercase().as_str()),
        (_, Json::Bool(is_on)) => !is_on,
        (_, Json::List(items)) => items.is_empty(),
        (_, Json::Object(fields)) => fields.is_empty(),
        _ => false,
    }
}

/// By default it has only fields that every release of PEFT since rsLoRA knows.
pub fn written(options: &LoraOptions) -> Result<Value> {
    let mut config = serde_json::to_value(options).map_err(Error::wrap)?;
    config["peft_type"] = "LORA".into();
    if options.modules_to_save.is_empty() {
        config["modules_to_save"] = Value::Null;
    }
    let later_fields = [
        ("ensure_weight_tying", options.ensure_weight_tying),
        ("use_dora", options.use_dora),
        ("layers_to_transform", !options.layers_to_transform.is_empty()),
        // PEFT refuses it alone.
        ("layers_pattern", !options.layers_to_transform.is_empty() && !options.layers_pattern.is_empty()),
    ];
    if let Some(fields) = config.as_object_mut() {
        fields.retain(|name, _| !later_fields.contains(&(name, false)));
    }
    // PEFT declares an integer, and some servers insist on one.
    if f64::from(options.lora_alpha as i32) == options.lora_alpha {
        config["lora_alpha"] = (options.lora_alpha as i32).into();
    }
    Ok(config)
}
