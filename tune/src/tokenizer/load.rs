//! Puts a tokenizer together from a model's files.

use std::collections::BTreeMap;

use anyhow::{Context, Error, Result, ensure};
use jiff::civil::Date;
use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::normalizers::NormalizerWrapper;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, Encoding, PostProcessorWrapper, Token};

use super::template::{self, ChatTemplate};
use super::{Chat, Coverage, Message, Tokenizer, next_visible, tokens_over};
use crate::pretrained::{CONFIG, Pretrained, read_text};

const LISTED_TOKENS: &str = "added_tokens_decoder";

type Json = Map<String, Value>;

impl Tokenizer {
    /// Its template takes `today` for the date. With `is_raw`, only chats go through it.
    pub fn load(pretrained: &Pretrained, is_raw: bool, today: Date) -> Result<Self> {
        let folder = &pretrained.folder;
        ensure!(
            folder.has("tokenizer.json"),
            "{} has no tokenizer.json; `AutoTokenizer.save_pretrained` of transformers writes one",
            folder.name()
        );
        let path = folder.path().join("tokenizer.json");
        let inner = read_text(&path)?.parse().map_err(Error::msg);
        let mut inner: tokenizers::Tokenizer = inner.with_context(|| path.display().to_string())?;
        // A saved limit would cut the text short.
        inner.with_padding(None).with_truncation(None).map_err(Error::msg)?;
        let prefix = take_prefix(&mut inner)?;

        let config = folder.json(CONFIG)?;
        let settings = folder.json("tokenizer_config.json")?;
        follow_class(&mut inner, &settings, &config)?;
        add_listed_tokens(&mut inner, &settings).context("tokenizer_config.json")?;
        let special_tokens = special_tokens(&settings, &folder.json("special_tokens_map.json")?);
        let mut stops = Vec::from_iter(special_tokens.get("eos_token").and_then(|token| inner.token_to_id(token)));
        stops.extend([&config, &folder.json("generation_config.json")?].into_iter().flat_map(eos_ids));
        let vocab_size = pretrained.config.vocab_size;
        stops.retain(|&id| (id as usize) < vocab_size);

        let sources = match pretrained.template_file() {
            Some(path) => [(template::DEFAULT.into(), read_text(&path)?)].into(),
            None => templates_in(&settings),
        };
        let template = (!sources.is_empty()).then(|| ChatTemplate::new(sources, special_tokens, today)).transpose()?;
        let mut tokenizer = Self { inner, template, is_raw, prefix, eos: stops.first().copied(), stops, vocab_size };
        tokenizer.stops.extend(tokenizer.end_of_turn());
        Ok(tokenizer)
    }

    /// The special token that the template puts after an answer. It need not be the model's EOS.
    fn end_of_turn(&self) -> Option<u32> {
        let chat = Chat::new(vec![Message::new("user", "a"), Message::new("assistant", "b")]);
        let chat = self.render(&chat).ok()?;
        let encoding = self.encode(&chat.text).ok()?;
        let answer = tokens_over(&encoding, chat.answers(Coverage::Text).ok()?.first()?);
        let id = encoding.get_ids()[next_visible(&encoding, &chat.text, answer.end)?];
        self.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id).then_some(id)
    }
}

/// Gives the tokens that the post-processor puts before a text, and removes it, as it also trims the tokens' offsets.
fn take_prefix(tokenizer: &mut tokenizers::Tokenizer) -> Result<Vec<u32>> {
    let text = Encoding::from_tokens(vec![Token::new(u32::MAX, String::new(), (0, 0))], 0);
    let processed = tokenizer.post_process(text, None, true).map_err(Error::msg)?;
    tokenizer.with_post_processor(None::<PostProcessorWrapper>);
    Ok(processed.get_ids().iter().copied().take_while(|&id| id != u32::MAX).collect())
}

/// For two classes of tokenizer, `transformers` 5 splits text in the class's own way, and not as `tokenizer.json` says.
fn follow_class(tokenizer: &mut tokenizers::Tokenizer, settings: &Json, config: &Json) -> Result<()> {
    let flag = |name: &str| settings.get(name).and_then(Value::as_bool);
    let class = settings.get("tokenizer_class").and_then(Value::as_str).unwrap_or_default();
    let is_llama = config["model_type"] == "llama";
    let prepends_space = serde_json::to_value(tokenizer.get_normalizer())?["normalizers"][0]["type"] == "Prepend";
    match class.trim_end_matches("Fast") {
        "GPT2Tokenizer" if is_llama => {
            tokenizer.with_pre_tokenizer(Some(ByteLevel::new(flag("add_prefix_space").unwrap_or(false), true, true)));
        }
        "LlamaTokenizer" if is_llama && prepends_space => {
            let scheme = match (flag("add_prefix_space"), flag("legacy")) {
                (Some(false), _) => PrependScheme::Never,
                (_, Some(true)) => PrependScheme::Always,
                _ => PrependScheme::First,
            };
            tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
        }
        _ => return Ok(()),
    }
    tokenizer.with_normalizer(None::<NormalizerWrapper>).map_err(Error::msg)?;
    Ok(())
}

/// The settings may list tokens that `tokenizer.json` lacks.
fn add_listed_tokens(tokenizer: &mut tokenizers::Tokenizer, settings: &Json) -> Result<()> {
    let Some(listed) = settings.get(LISTED_TOKENS) else { return Ok(()) };
    let mut by_id = BTreeMap::<u32, AddedToken>::deserialize(listed).context(LISTED_TOKENS)?;
    by_id.retain(|id, _| !tokenizer.get_added_vocabulary().get_added_tokens_decoder().contains_key(id));
    tokenizer.add_tokens(by_id.into_values()).map_err(Error::msg)?;
    Ok(())
}

/// By their names, such as `bos_token`. The older file `map` has the last word only beside settings as old.
fn special_tokens(settings: &Json, map: &Json) -> BTreeMap<String, String> {
    let files = if settings.contains_key(LISTED_TOKENS) { [map, settings] } else { [settings, map] };
    let entries = files.into_iter().flatten().filter(|(name, _)| name.ends_with("_token"));
    let text_of = |token: &Value| token.get("content").unwrap_or(token).as_str().map(String::from);
    entries.filter_map(|(name, token)| Some((name.clone(), text_of(token)?))).collect()
}

fn eos_ids(config: &Json) -> Vec<u32> {
    let ids = config.get("eos_token_id").unwrap_or(&Value::Null);
    let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
    ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}

/// The field holds one template, or a list of named ones.
fn templates_in(settings: &Json) -> BTreeMap<String, String> {
    let named = |entry: &Value| Some((entry["name"].as_str()?.into(), entry["template"].as_str()?.into()));
    match settings.get("chat_template") {
        Some(Value::String(source)) => [(template::DEFAULT.into(), source.clone())].into(),
        Some(Value::Array(entries)) => entries.iter().filter_map(named).collect(),
        _ => BTreeMap::new(),
    }
}
