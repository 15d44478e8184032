//! LoRA's options, under PEFT's names.

use crate::config::{Checked, Json, Setting, expected, options, require};

/// Far above any that is used, and low enough to be allocated.
const MAX_RANK: usize = 1 << 16;

/// PEFT's tasks, each with the names that its head may have.
const TASKS: [(&str, &[&str]); 6] = [
    ("CAUSAL_LM", &[]),
    ("FEATURE_EXTRACTION", &[]),
    ("QUESTION_ANS", &["qa_outputs"]),
    ("SEQ_2_SEQ_LM", &[]),
    ("SEQ_CLS", &["classifier", "score"]),
    ("TOKEN_CLS", &["classifier", "score"]),
];

options! {
    /// The options of [`attach`](super::attach), as PEFT's `LoraConfig` has them.
    LoraOptions(
        /// Which `Linear` and `Embedding` layers get an adapter.
        target_modules: TargetModules as impl Into<TargetModules>,
    ) {
        /// The rank of each update.
        r: usize = 8,
        /// The update is scaled by `lora_alpha / r`.
        lora_alpha: f64 = 8.0,
        /// The chance that an element of the adapter's input is zeroed, in training.
        lora_dropout: f64 = 0.0,
        /// Whether the scale is `lora_alpha / √r` instead.
        use_rslora: bool = false,
        /// Whether each output also learns the length of its weights, apart from their direction: DoRA.
        use_dora: bool = false,
        /// The numbers of the blocks whose layers the names in `target_modules` choose. With none, all.
        layers_to_transform: Vec<usize> as impl Into<Vec<usize>> = Vec::new(),
        /// What stands before a block's number in a path, such as `layers`. With none, the last number counts.
        layers_pattern: Vec<String> = Vec::new(),
        /// Whether PEFT's model stores these weights transposed, as GPT-2 does. It changes nothing here.
        fan_in_fan_out: bool = false,
        /// The endings of the paths of layers that are trained whole and saved with the adapters, such as a new head.
        modules_to_save: Vec<String> = Vec::new(),
        /// Whether a layer that is tied to `embed_tokens` or `lm_head` stays so, if that is one of the
        /// `modules_to_save`.
        ensure_weight_tying: bool = false,
        /// One of PEFT's tasks, such as `CAUSAL_LM`. As there, one that has a new head adds it to the
        /// `modules_to_save`.
        task_type: Option<String> as impl Into<String> => Some = None,
        /// Where PEFT's `AutoPeftModel` finds the base model.
        base_model_name_or_path: Option<String> as impl Into<String> => Some = None,
    }
    check {
        require!((1..=MAX_RANK).contains(&r), r, "from 1 to {MAX_RANK}");
        require!(lora_alpha.is_finite(), lora_alpha, "finite");
        require!((0.0..=1.0).contains(&lora_dropout), lora_dropout, "from 0 to 1");
        require!(target_modules != TargetModules::Names(Vec::new()), target_modules, "at least one name");
        require!(!modules_to_save.iter().any(String::is_empty), modules_to_save, "names that aren't empty");
        let has_names = matches!(target_modules, TargetModules::Names(_));
        require!(has_names || layers_to_transform.is_empty(), layers_to_transform, "left out unless target_modules is a list");
        let tasks = TASKS.map(|(task, _)| task);
        require!(task_type.as_deref().is_none_or(|task| tasks.contains(&task)), task_type, "one of {}", tasks.join(", "));
    }
}

impl LoraOptions {
    /// The endings of the paths of the layers that are trained whole.
    pub(super) fn saved_endings(&self) -> impl Iterator<Item = &str> {
        let heads =
            TASKS.iter().filter(|(task, _)| self.task_type.as_deref() == Some(task)).flat_map(|(_, heads)| *heads);
        self.modules_to_save.iter().map(String::as_str).chain(heads.copied())
    }

    pub(super) fn scale(&self) -> f64 {
        let rank = self.r as f64;
        self.lora_alpha / if self.use_rslora { rank.sqrt() } else { rank }
    }
}

/// The layers to adapt. As in PEFT, a list holds names and one string is a regular expression.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TargetModules {
    /// Paths, or their last parts: `q_proj` is every layer of that name.
    Names(Vec<String>),
    /// A regular expression that matches the whole of each path.
    Regex(String),
    /// `"all-linear"`: every `Linear` but a language model's `lm_head` and the `out_proj` of a `MultiheadAttention`.
    AllLinear,
}

const ALL_LINEAR: &str = "all-linear";

impl From<&str> for TargetModules {
    fn from(text: &str) -> Self {
        if text.eq_ignore_ascii_case(ALL_LINEAR) { Self::AllLinear } else { Self::Regex(text.into()) }
    }
}

impl<S: Into<String>> From<Vec<S>> for TargetModules {
    fn from(names: Vec<S>) -> Self {
        Self::Names(names.into_iter().map(Into::into).collect())
    }
}

impl<S: Into<String>, const N: usize> From<[S; N]> for TargetModules {
    fn from(names: [S; N]) -> Self {
        Vec::from(names).into()
    }
}

impl Setting for TargetModules {
    fn read(json: Json) -> Checked<Self> {
        match json {
            Json::Text(text) => Ok(text.as_str().into()),
            Json::List(_) => Vec::read(json).map(Self::Names),
            other => Err(expected("a list of names, or a regular expression", &other)),
        }
    }

    fn write(&self) -> Json {
        match self {
            Self::Names(names) => names.write(),
            Self::Regex(pattern) => pattern.write(),
            Self::AllLinear => Json::Text(ALL_LINEAR.into()),
        }
    }
}
