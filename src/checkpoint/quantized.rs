//! Recognises a quantised checkpoint by the tensors that a model of floats has no place for.

use crate::backend::NF4_STATE;
use crate::config::ends_in;

/// A name that only that format has, and the format.
const UNSUPPORTED: [(&str, &str); 7] = [
    ("quant_state.bitsandbytes__fp4", "bitsandbytes' FP4"),
    ("SCB", "bitsandbytes' 8-bit format, LLM.int8"),
    ("qweight", "the format of GPTQ or AWQ"),
    ("weight_packed", "the format of compressed-tensors"),
    ("weight_scale_inv", "FP8"),
    ("weight_scale", "FP8 or int8 with a weight_scale"),
    ("W_q", "HQQ's format"),
];

/// The error for a file with these `unexpected` names, if they show a format that can't be read.
pub fn unsupported_format(unexpected: &[String]) -> Option<String> {
    let (_, format) = UNSUPPORTED.iter().find(|(ending, _)| has(unexpected, ending))?;
    Some(format!("its weights are in {format}, which is not supported; MLX's affine format and bitsandbytes' NF4 are"))
}

/// Whether these names show a format that can be read.
pub fn has_quantized_weights<'a>(names: impl IntoIterator<Item = &'a String> + Clone) -> bool {
    has(names.clone(), NF4_STATE) || has(names.clone(), "scales") && has(names, "biases")
}

pub fn hint(unexpected: &[String]) -> Option<String> {
    let advice = "it has quantised weights, which `quant::build_and_load` reads into `Linear` and `Embedding` layers";
    unsupported_format(unexpected).or(has_quantized_weights(unexpected).then(|| advice.into()))
}

fn has<'a>(names: impl IntoIterator<Item = &'a String>, ending: &str) -> bool {
    names.into_iter().any(|name| ends_in(name, ending))
}
