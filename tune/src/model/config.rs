//! What a `config.json` asks of the decoder. All that differs between the families is decided here.

use anyhow::{Context, Result, bail, ensure};
use candle_layers::Activation;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::fields::Fields;
use super::rope::Rope;

const MAX_LAYERS: usize = 1024;

/// The config's `model_type`.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Gemma3Text,
}

/// The shape and the options of a decoder.
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub heads: usize,
    pub key_value_heads: usize,
    pub head_dim: usize,
    /// For each block, its sliding window, if it has one.
    pub windows: Vec<Option<usize>>,
    pub activation: Activation,
    pub rms_norm_eps: f64,
    pub attention_scale: f64,
    pub attention_dropout: f64,
    pub embedding_scale: Option<f64>,
    pub pad_token_id: Option<i64>,
    pub ties_head: bool,
    pub has_qkv_bias: bool,
    pub has_output_bias: bool,
    pub has_mlp_bias: bool,
    /// Whether each head's queries and keys are normalised.
    pub has_qk_norm: bool,
    /// Whether the outputs of attention and of the MLP are normalised, as well as their inputs.
    pub has_post_norms: bool,
    /// Whether a norm multiplies by one plus its weight.
    pub has_offset_norms: bool,
    pub global_rope: Rope,
    /// For the blocks that have a window.
    pub local_rope: Rope,
}

impl Config {
    /// Gives missing fields the defaults that `transformers` does.
    pub fn read(json: &Map<String, Value>) -> Result<Self> {
        let is_multimodal = json.get("model_type").is_some_and(|name| name == "gemma3");
        ensure!(
            !is_multimodal,
            "the model_type gemma3 has a vision model too; take a text-only checkpoint, gemma3_text"
        );
        let family: Family = Fields(json.clone()).required("model_type")?;
        let mut fields = family.defaults();
        fields.0.extend(json.clone());
        refuse_unsupported(&fields)?;

        let is_gemma = family == Family::Gemma3Text;
        let hidden_size = fields.size("hidden_size")?;
        let heads = fields.size("num_attention_heads")?;
        let key_value_heads = fields.optional_size("num_key_value_heads")?.unwrap_or(heads);
        ensure!(
            heads.is_multiple_of(key_value_heads),
            "num_key_value_heads ({key_value_heads}) must divide num_attention_heads ({heads})"
        );
        let head_dim = fields.optional_size("head_dim")?.unwrap_or(hidden_size / heads);
        ensure!(head_dim > 0 && head_dim.is_multiple_of(2), "head_dim must be even and more than 0, but is {head_dim}");
        let attention_dropout = fields.optional("attention_dropout")?.unwrap_or(0.0);
        ensure!(
            (0.0..=1.0).contains(&attention_dropout),
            "attention_dropout must be from 0 to 1, but is {attention_dropout}"
        );
        let vocab_size = fields.size("vocab_size")?;
        let pad_token_id: Option<i64> = fields.optional("pad_token_id")?;
        let rows = -(vocab_size as i64)..vocab_size as i64;
        ensure!(
            pad_token_id.is_none_or(|id| rows.contains(&id)),
            "pad_token_id must be within vocab_size ({vocab_size})"
        );
        let has_attention_bias = !matches!(family, Family::Mistral | Family::Qwen2) && fields.flag("attention_bias")?;
        let score_divisor = if is_gemma { fields.positive("query_pre_attn_scalar")? } else { head_dim as f64 };
        let [global_rope, local_rope] = ropes(family, &fields, head_dim)?;

        Ok(Self {
            vocab_size,
            hidden_size,
            intermediate_size: fields.size("intermediate_size")?,
            heads,
            key_value_heads,
            head_dim,
            windows: windows(family, &fields)?,
            activation: fields.required(if is_gemma { "hidden_activation" } else { "hidden_act" })?,
            rms_norm_eps: fields.positive("rms_norm_eps")?,
            attention_scale: score_divisor.sqrt().recip(),
            attention_dropout,
            embedding_scale: is_gemma.then(|| (hidden_size as f64).sqrt()),
            pad_token_id,
            ties_head: fields.flag("tie_word_embeddings")?,
            has_qkv_bias: has_attention_bias || family == Family::Qwen2,
            has_output_bias: has_attention_bias,
            has_mlp_bias: family == Family::Llama && fields.flag("mlp_bias")?,
            has_qk_norm: is_gemma || family == Family::Qwen3,
            has_post_norms: is_gemma,
            has_offset_norms: is_gemma,
            global_rope,
            local_rope,
        })
    }

    /// The width of all heads' queries together.
    pub fn query_size(&self) -> usize {
        self.heads * self.head_dim
    }

    /// The same for the keys, or the values.
    pub fn key_size(&self) -> usize {
        self.key_value_heads * self.head_dim
    }

    /// For each length that a matrix's rows may have, the elements of all such matrices. They are nearly all the
    /// parameters.
    pub fn matrices(&self) -> [(usize, f64); 3] {
        let blocks = self.windows.len();
        let tables = if self.ties_head { 1 } else { 2 };
        let in_a_block = self.query_size() + 2 * self.key_size() + 2 * self.intermediate_size;
        let rows = [
            (self.hidden_size, blocks * in_a_block + tables * self.vocab_size),
            (self.query_size(), blocks * self.hidden_size),
            (self.intermediate_size, blocks * self.hidden_size),
        ];
        rows.map(|(length, count)| (length, length as f64 * count as f64))
    }

    pub fn matrix_elements(&self) -> f64 {
        self.matrices().iter().map(|(_, elements)| elements).sum()
    }
}

impl Family {
    fn defaults(self) -> Fields {
        let shared = json!({
            "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
            "num_attention_heads": 32, "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4,
            "sliding_window": 4096,
        });
        let qwen = json!({
            "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_window_layers": 28,
            "max_position_embeddings": 32768,
        });
        let own = match self {
            Self::Llama => vec![json!({"max_position_embeddings": 2048})],
            Self::Mistral => {
                vec![json!({"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072})]
            }
            Self::Qwen2 => vec![qwen],
            Self::Qwen3 => vec![qwen, json!({"head_dim": 128})],
            Self::Gemma3Text => vec![json!({
                "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
                "hidden_activation": "gelu_pytorch_tanh", "rope_theta": 1e6, "rope_local_base_freq": 1e4,
                "sliding_window_pattern": 6, "max_position_embeddings": 131072, "pad_token_id": 0,
                "tie_word_embeddings": true,
            })],
        };
        Fields([&shared].into_iter().chain(&own).filter_map(Value::as_object).flat_map(Map::clone).collect())
    }
}

/// The fields with which `transformers` or mlx-lm would compute something that this decoder doesn't.
fn refuse_unsupported(fields: &Fields) -> Result<()> {
    for name in ["attn_logit_softcapping", "final_logit_softcapping"] {
        fields.refuse_unless(name, Value::Null)?;
    }
    for name in ["use_bidirectional_attention", "rope_interleaved", "rope_traditional"] {
        fields.refuse_unless(name, false)?;
    }
    fields.refuse_unless("is_causal", true)?;
    fields.refuse_unless("partial_rotary_factor", 1)?;
    ensure!(
        fields.object("auto_map")?.get("AutoModelForCausalLM").is_none(),
        "auto_map names the model's own Python code, which can't be run"
    );
    let architectures: Vec<String> = fields.optional("architectures")?.unwrap_or_default();
    ensure!(
        !architectures.iter().any(|name| name.ends_with("Classification") || name.ends_with("QuestionAnswering")),
        "architectures is {architectures:?}, which predicts no text"
    );
    Ok(())
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

fn windows(family: Family, fields: &Fields) -> Result<Vec<Option<usize>>> {
    let count = fields.size("num_hidden_layers")?;
    ensure!(count <= MAX_LAYERS, "num_hidden_layers must be at most {MAX_LAYERS}, but is {count}");
    let window = match family {
        Family::Llama => None,
        Family::Qwen2 | Family::Qwen3 if !fields.flag("use_sliding_window")? => None,
        _ => fields.optional_size("sliding_window")?,
    };
    let slides: Vec<bool> = match (fields.optional::<Vec<LayerType>>("layer_types")?, family) {
        (Some(types), _) => types.iter().map(|kind| *kind == LayerType::SlidingAttention).collect(),
        (None, Family::Llama | Family::Mistral) => vec![window.is_some(); count],
        (None, Family::Qwen2 | Family::Qwen3) => {
            let first: usize = fields.required("max_window_layers")?;
            (0..count).map(|index| window.is_some() && index >= first).collect()
        }
        (None, Family::Gemma3Text) => {
            let period = fields.size("sliding_window_pattern")?;
            (1..=count).map(|number| !number.is_multiple_of(period)).collect()
        }
    };
    ensure!(slides.len() == count, "layer_types has {} entries for {count} layers", slides.len());
    if window.is_none() && slides.contains(&true) {
        bail!("layer_types asks for sliding attention, but no sliding_window is in use")
    }
    Ok(slides.into_iter().map(|slides| window.filter(|_| slides)).collect())
}

/// The global one and the local one. `transformers` 4 writes `rope_scaling`, and 5 `rope_parameters`.
fn ropes(family: Family, fields: &Fields, head_dim: usize) -> Result<[Rope; 2]> {
    let name = if fields.object("rope_scaling")?.0.is_empty() { "rope_parameters" } else { "rope_scaling" };
    let read = |own: Fields, base: &str| Rope::read(own, fields, base, head_dim).context(name);
    if family != Family::Gemma3Text {
        let rope = read(fields.object(name)?, "rope_theta")?;
        return Ok([rope.clone(), rope]);
    }
    let by_type = fields.object("rope_parameters")?;
    // `transformers` writes a null base and the default type beside those two, and reads neither.
    let is_stray =
        |(key, value): &(&String, &Value)| !key.ends_with("_attention") && !value.is_null() && *value != "default";
    if let Some((key, _)) = by_type.0.iter().find(is_stray) {
        bail!("rope_parameters has {key:?}, where this model takes full_attention and sliding_attention")
    }
    let mut global = by_type.object("full_attention")?;
    global.0.extend(fields.object("rope_scaling")?.0);
    Ok([read(global, "rope_theta")?, read(by_type.object("sliding_attention")?, "rope_local_base_freq")?])
}
