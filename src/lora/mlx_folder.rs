//! The folders that mlx-lm reads and writes. Its factors are the transposes of PEFT's.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{DType, Error, Result, bail};
use serde::Deserialize;
use serde_json::json;

use super::options::LoraOptions;
use super::plan::Plan;
use super::{peft_config, targets};
use crate::checkpoint::names::{ADAPTER_CONFIG as CONFIG, ADAPTER_WEIGHTS, MLX_ADAPTER_WEIGHTS as WEIGHTS};
use crate::checkpoint::{FileSet, Folder, LoadOptions, Source, add_tensors, file_error, read_text_in};
use crate::config::{Options, quoted};
use crate::random::Generator;
use crate::tensor::convert;
use crate::tree::Layer;

/// PEFT's name for each factor within its layer, and mlx-lm's.
const FACTORS: [(&str, &str); 2] = [(".lora_A.weight", ".lora_a"), (".lora_B.weight", ".lora_b")];

/// The other fields say how it was trained, or which layers the file has adapters for.
#[derive(Deserialize)]
struct Config {
    fine_tune_type: Option<String>,
    #[serde(default)]
    use_dora: bool,
    lora_parameters: Option<Parameters>,
}

#[derive(Deserialize)]
struct Parameters {
    rank: usize,
    scale: f64,
    #[serde(default)]
    dropout: f64,
}

/// Whether the folder has mlx-lm's adapters, and none of PEFT's.
pub fn holds_adapters(folder: &Folder) -> Result<bool> {
    Ok(folder.has(WEIGHTS)? && !folder.has(ADAPTER_WEIGHTS)?)
}

pub fn load(model: &mut dyn Layer, folder: &Folder) -> Result<()> {
    let source = Source::file_in(folder, WEIGHTS)?;
    let config = folder.path().join(CONFIG);
    let text = read_text_in(folder, CONFIG, peft_config::MAX_MIB)?;
    let plan = || {
        let options = options_for(model, &source, serde_json::from_str(&text).map_err(Error::msg)?)?;
        Plan::new(model, &options, &mut Generator::default())
    };
    let plan = plan().map_err(|cause| file_error(&config, cause))?;

    let mut factors = Vec::new();
    for (name, factor) in plan.tensors() {
        let Some(name) = mlx_name(&name) else {
            return Err(file_error(
                &source.path,
                format_args!("only mlx-lm's adapters on Linear layers load, not {name}"),
            ));
        };
        factors.push((name, factor.detach().t()?));
    }
    source.load_without_hints(&factors, &LoadOptions::default())?;
    plan.apply(model, Vec::new())
}

fn options_for(model: &dyn Layer, source: &Source, config: Config) -> Result<LoraOptions> {
    let method = config.fine_tune_type.as_deref().unwrap_or(if config.use_dora { "dora" } else { "lora" });
    if method != "lora" {
        bail!("the fine_tune_type {} is not supported, only \"lora\"", quoted(method))
    }
    let Some(Parameters { rank, scale, dropout }) = config.lora_parameters else { bail!("lora_parameters is missing") };
    // A small file must not be able to ask for huge adapters.
    if !source.entries.values().any(|entry| entry.dims().contains(&rank)) {
        bail!("rank is {rank}, but no tensor of {WEIGHTS} has that rank")
    }
    let paths = Vec::from_iter(source.entries.keys().filter_map(|name| name.strip_suffix(FACTORS[0].1)));
    targets::check_each_name_matches(model, &paths.clone().into())?;
    let options = LoraOptions::new(targets::matching_exactly(model, paths));
    options.r(rank).lora_alpha(scale * rank as f64).lora_dropout(dropout).checked("lora_parameters")
}

/// Converts the adapters in the folder `from`, which PEFT or [`save`](super::save) wrote, for mlx-lm's `--adapter-path`.
///
/// Both call their config `adapter_config.json`, so `to` must be another folder. mlx-lm has no place for any
/// `modules_to_save`, and they are an error.
pub fn export_to_mlx(from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
    let folder = Folder::open(from.as_ref())?;
    if holds_adapters(&folder)? {
        return Err(file_error(folder.path(), "these adapters are in mlx-lm's format already"));
    }
    let options = peft_config::read(&folder)?;
    let source = Source::file_in(&folder, ADAPTER_WEIGHTS)?;
    let mut factors = Vec::new();
    for (key, entry) in &source.entries {
        let Some(name) = key.strip_prefix(peft_config::PREFIX).and_then(mlx_name) else {
            return Err(file_error(&source.path, format_args!("mlx-lm's adapters have no place for {key}")));
        };
        let factor = entry.read()?;
        let rank_axis = usize::from(name.ends_with(FACTORS[1].1));
        if factor.rank() != 2 || factor.dims()[rank_axis] != options.r {
            let cause = format_args!("r is {}, but {key} has shape {:?}", options.r, factor.dims());
            return Err(file_error(&source.path, cause));
        }
        // MLX reads no f64.
        let dtype = if factor.dtype() == DType::F64 { DType::F32 } else { factor.dtype() };
        factors.push((name, convert(&factor, dtype)?.t()?));
    }
    // Its lock would keep the save from beginning in the same folder.
    drop(folder);

    let paths = Vec::from_iter(factors.iter().filter_map(|(name, _)| name.strip_suffix(FACTORS[0].1)));
    // With whole paths as keys, mlx-lm adapts those layers and no others.
    let parameters =
        json!({"rank": options.r, "scale": options.scale(), "dropout": options.lora_dropout, "keys": paths});
    let config = json!({"fine_tune_type": "lora", "num_layers": -1, "lora_parameters": parameters});
    let write = || -> Result<()> {
        let mut set = FileSet::begin(to.as_ref())?;
        if set.folder().has(ADAPTER_WEIGHTS)? {
            bail!("it holds PEFT's adapters, whose {CONFIG} would be lost; give another folder")
        }
        set.write_json(CONFIG, &config)?;
        add_tensors(&mut set, WEIGHTS, &factors, &BTreeMap::new(), Vec::new())?;
        set.commit()
    };
    write().map_err(|cause| file_error(to.as_ref(), cause))
}

fn mlx_name(path: &str) -> Option<String> {
    FACTORS.iter().find_map(|(peft, mlx)| Some(format!("{}{mlx}", path.strip_suffix(peft)?)))
}
