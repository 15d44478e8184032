//! Downloads into the cache that `transformers` uses.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use hf_hub::api::sync::{ApiBuilder, ApiError, ApiRepo};
use hf_hub::{Cache, CacheRepo};

use super::{ADAPTER_CONFIG, CONFIG, TOKENIZER_FILES};

const RETRIES: usize = 3;

/// The newest version of a model or, if the hub can't be reached, the one in the cache.
pub struct Snapshot {
    name: String,
    remote: ApiRepo,
    cached: CacheRepo,
    /// Those that the hub lists.
    files: Vec<String>,
}

impl Snapshot {
    pub fn open(name: &str) -> Result<Self> {
        let cache = env::var_os("HF_HUB_CACHE").map_or_else(Cache::from_env, |path| Cache::new(path.into()));
        let mut api = ApiBuilder::from_env().with_cache_dir(cache.path().clone()).with_retries(RETRIES);
        if let Ok(token) = env::var("HF_TOKEN") {
            api = api.with_token(Some(token));
        }
        let remote = api.build()?.model(name.into());
        let cached = cache.model(name.into());

        let is_offline =
            env::var("HF_HUB_OFFLINE").is_ok_and(|value| value == "1" || value.eq_ignore_ascii_case("true"));
        let info = if is_offline { Err(anyhow!("HF_HUB_OFFLINE is set")) } else { remote.info().map_err(explain) };
        let files = match info {
            Ok(info) => {
                ensure!(info.siblings.iter().any(|file| file.rfilename == CONFIG), "{name} has no {CONFIG}");
                // So that every file is looked for in the same version.
                cached.create_ref(&info.sha).with_context(|| cache.path().display().to_string())?;
                info.siblings.into_iter().map(|file| file.rfilename).collect()
            }
            Err(_) if cached.get(CONFIG).is_some() => Vec::new(),
            Err(cause) => return Err(cause.context(format!("{name} is not a folder, and can't be had from the hub"))),
        };
        Ok(Self { name: name.into(), remote, cached, files })
    }

    /// Gives the folder.
    pub fn fetch_all_but_weights(&self) -> Result<PathBuf> {
        self.fetch(|file| [CONFIG, ADAPTER_CONFIG].contains(&file) || TOKENIZER_FILES.contains(&file))?;
        let mut path = self.cached.get(CONFIG).with_context(|| format!("{} has left the cache", self.name))?;
        path.pop();
        Ok(path)
    }

    pub fn fetch_weights(&self) -> Result<()> {
        self.fetch(|file| file.starts_with("model") && file.contains(".safetensors") && !file.contains('/'))
    }

    fn fetch(&self, is_wanted: impl Fn(&str) -> bool) -> Result<()> {
        for file in self.files.iter().filter(|file| is_wanted(file)) {
            self.remote.get(file).map_err(explain).with_context(|| format!("fetching {file} of {}", self.name))?;
        }
        Ok(())
    }
}

fn explain(error: ApiError) -> anyhow::Error {
    match &error {
        ApiError::RequestError(cause) if matches!(**cause, ureq::Error::Status(401 | 403 | 404, _)) => {
            anyhow!("{cause}; check the name, and for a private or gated model set HF_TOKEN")
        }
        _ => anyhow!("{error}"),
    }
}
