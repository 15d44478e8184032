//! Downloads into the cache that `transformers` uses.

use std::path::PathBuf;
use std::{env, fs, io};

use anyhow::{Context, Result, anyhow, ensure};
use hf_hub::api::sync::{ApiBuilder, ApiError, ApiRepo};
use hf_hub::{Cache, Repo};
use indicatif::{ProgressBar, ProgressStyle};
use tempfile::NamedTempFile;

use super::{CONFIG, TOKENIZER_FILES};

const RETRIES: usize = 3;

/// The newest version of a model or, if the hub can't be reached, the one in the cache.
pub struct Snapshot {
    pub folder: PathBuf,
    name: String,
    remote: ApiRepo,
    token: Option<String>,
    /// Those that the hub lists.
    files: Vec<String>,
}

impl Snapshot {
    /// Fetches all but the weights.
    pub fn open(name: &str) -> Result<Self> {
        let cache = env::var_os("HF_HUB_CACHE").map_or_else(Cache::from_env, |path| Cache::new(path.into()));
        let token = env::var("HF_TOKEN").ok().filter(|token| !token.is_empty()).or_else(|| Cache::from_env().token());
        let api = ApiBuilder::from_env().with_cache_dir(cache.path().clone()).with_token(token.clone());
        let remote = api.with_retries(RETRIES).build()?.model(name.into());
        let cached = cache.model(name.into());

        let is_offline =
            env::var("HF_HUB_OFFLINE").is_ok_and(|value| value == "1" || value.eq_ignore_ascii_case("true"));
        let info = if is_offline { Err(anyhow!("HF_HUB_OFFLINE is set")) } else { remote.info().map_err(explain) };
        let (folder, files) = match (info, cached.get(CONFIG)) {
            (Ok(info), config) => {
                ensure!(info.sha.chars().all(|digit| digit.is_ascii_hexdigit()), "the hub named no version of {name}");
                let folder =
                    cache.path().join(Repo::model(name.into()).folder_name()).join("snapshots").join(&info.sha);
                if config != Some(folder.join(CONFIG)) {
                    // So that every file is looked for in this version.
                    cached.create_ref(&info.sha).with_context(|| cache.path().display().to_string())?;
                }
                (folder, info.siblings.into_iter().map(|file| file.rfilename).collect())
            }
            (Err(_), Some(config)) => (config.with_file_name(""), Vec::new()),
            (Err(cause), None) => {
                return Err(cause.context(format!("{name} is no folder, and can't be had from the hub")));
            }
        };
        let snapshot = Self { folder, name: name.into(), remote, token, files };
        snapshot.fetch(|file| file == CONFIG || TOKENIZER_FILES.contains(&file))?;
        Ok(snapshot)
    }

    pub fn fetch_weights(&self) -> Result<()> {
        self.fetch(|file| file.starts_with("model") && file.contains(".safetensors") && !file.contains(['/', '\\']))
    }

    fn fetch(&self, is_wanted: impl Fn(&str) -> bool) -> Result<()> {
        for file in self.files.iter().filter(|file| is_wanted(file)) {
            let fetched = match self.remote.get(file) {
                Err(ApiError::MissingHeader(_)) => self.fetch_from_mirror(file),
                fetched => fetched.map(drop).map_err(explain),
            };
            fetched.with_context(|| format!("fetching {file} of {}", self.name))?;
        }
        Ok(())
    }

    /// Some mirrors answer a GET without the hub's headers, which hf-hub needs to name and resume a download.
    fn fetch_from_mirror(&self, file: &str) -> Result<()> {
        let mut request = ureq::builder().try_proxy_from_env(true).build().get(&self.remote.url(file));
        if let Some(token) = &self.token {
            request = request.set("Authorization", &format!("Bearer {token}"));
        }
        let response = request.call()?;
        let size = response.header("Content-Length").and_then(|size| size.parse().ok());
        let style = ProgressStyle::with_template("{msg} {bar:24} {bytes}/{total_bytes}, {eta} left")?;
        let bar = ProgressBar::new(size.unwrap_or(0)).with_style(style).with_message(file.to_owned());

        fs::create_dir_all(&self.folder)?;
        let mut partial = NamedTempFile::new_in(&self.folder)?;
        io::copy(&mut bar.wrap_read(response.into_reader()), &mut partial)?;
        partial.persist(self.folder.join(file))?;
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
