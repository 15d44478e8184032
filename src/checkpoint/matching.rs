//! Pairs a file's tensors with a model's by their names and shapes, under a load's rules.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use candle_core::{Result, Shape, Tensor};

use super::entry::Entry;
use super::error::file_error;
use super::load_options::{LoadOptions, LoadRule};
use super::load_report::{LoadReport, RuleReport};
use super::renaming::Renaming;
use super::source::Source;
use super::transformers::TransformersPreset;
use crate::config::PathPattern;
use crate::tensor::{Named, covers, ties};

/// One of the file's tensors, as the rules leave it.
pub struct Candidate<'a> {
    pub name_in_file: &'a str,
    pub entry: &'a Entry,
    pub is_transposed: bool,
    /// Its name after the renaming rules applied so far.
    name: String,
}

impl<'a> Candidate<'a> {
    fn new(name: &'a str, entry: &'a Entry) -> Self {
        Self { name_in_file: name, entry, is_transposed: false, name: name.to_owned() }
    }

    pub fn dims(&self) -> Vec<usize> {
        let dims = self.entry.dims().iter().copied();
        if self.is_transposed { dims.rev().collect() } else { dims.collect() }
    }

    /// The view of the model's tensor that has the file's shape.
    pub fn oriented(&self, target: &Tensor) -> Result<Tensor> {
        if self.is_transposed { target.detach().t() } else { Ok(target.clone()) }
    }

    fn matches(&self, pattern: &PathPattern) -> bool {
        pattern.matches(self.name_in_file) || pattern.matches(&self.name)
    }
}

pub struct Matching<'a> {
    /// For each of the model's tensors, the file's tensor of the same name and shape.
    pub candidates: Vec<Option<Candidate<'a>>>,
    /// For each name in the report's `mismatched`, the shape in the file and that in the model.
    pub wrong_shapes: Vec<[Vec<usize>; 2]>,
    pub report: LoadReport,
    /// By the index of the model's tensor, the file's that has its name and another shape.
    misshapen: HashMap<usize, Candidate<'a>>,
    renamings: Vec<Renaming>,
}

impl<'a> Matching<'a> {
    pub fn new(source: &'a Source, targets: &[Named], options: &LoadOptions) -> Result<Self> {
        let (mut matching, mut candidates) = Self::begin(source, options)?;
        let preset = matching.apply_preset(&mut candidates, targets)?;
        // Again, because the preset may have renamed tensors.
        matching.ignore(&mut candidates);
        matching.transpose(&mut candidates);

        matching.pair_up(by_name(candidates, &source.path)?, targets);
        matching.find_loaded_and_missing(targets);
        matching.excuse(preset.as_ref());
        matching.renamings.extend(preset.and_then(|preset| preset.prefix));
        Ok(matching)
    }

    /// The names and shapes of the file's tensors, after the rules that don't depend on a model.
    pub fn shapes(source: &'a Source, options: &LoadOptions) -> Result<HashMap<String, Shape>> {
        let (mut matching, mut candidates) = Self::begin(source, options)?;
        matching.transpose(&mut candidates);
        Ok(candidates.iter().map(|candidate| (candidate.name.clone(), candidate.dims().into())).collect())
    }

    /// Renames the file's tensors, and leaves out those to ignore.
    fn begin(source: &'a Source, options: &LoadOptions) -> Result<(Self, Vec<Candidate<'a>>)> {
        let rules = options.all_rules().map(RuleReport::new).collect();
        let report = LoadReport { rules, metadata: source.user_metadata(), ..LoadReport::default() };
        let mut matching = Self {
            candidates: Vec::new(),
            wrong_shapes: Vec::new(),
            report,
            misshapen: HashMap::new(),
            renamings: Vec::new(),
        };
        let mut candidates = Vec::from_iter(source.entries.iter().map(|(name, entry)| Candidate::new(name, entry)));
        matching.rename(&mut candidates)?;
        matching.ignore(&mut candidates);
        Ok((matching, candidates))
    }

    /// The index of each of the model's tensors whose name the file has, with the file's tensor, of whatever shape.
    pub fn into_namesakes(self) -> impl Iterator<Item = (usize, Candidate<'a>)> {
        let paired = self.candidates.into_iter().enumerate().filter_map(|(index, candidate)| Some((index, candidate?)));
        paired.chain(self.misshapen)
    }

    pub fn mismatch_count(&self) -> usize {
        self.report.missing.len() + self.report.unexpected.len() + self.report.mismatched.len()
    }

    /// The model's path for the layer that the file has at `path`. It is renamed as its tensors would be.
    pub fn renamed_layer(&self, path: &str) -> String {
        let renamed = self.renamings.iter().fold(format!("{path}."), |path, rule| rule.apply(&path).unwrap_or(path));
        renamed.trim_end_matches('.').to_owned()
    }

    fn rename(&mut self, candidates: &mut [Candidate]) -> Result<()> {
        for rule in &mut self.report.rules {
            if let Some(renaming) = Renaming::of(&rule.rule)? {
                rename_each(candidates, rule, |name| renaming.apply(name));
                self.renamings.push(renaming);
            }
        }
        Ok(())
    }

    fn ignore(&mut self, candidates: &mut Vec<Candidate>) {
        for rule in &mut self.report.rules {
            if let LoadRule::Ignore(pattern) = &rule.rule {
                let pattern = PathPattern::new(pattern);
                ignore_each(candidates, rule, |candidate| candidate.matches(&pattern));
            }
        }
    }

    fn apply_preset<'m>(
        &mut self,
        candidates: &mut Vec<Candidate>,
        targets: &'m [Named],
    ) -> Result<Option<TransformersPreset<'m>>> {
        let Some(rule) = self.report.rules.iter_mut().find(|rule| rule.rule == LoadRule::Transformers) else {
            return Ok(None);
        };
        let in_file = Vec::from_iter(candidates.iter().map(|candidate| candidate.name.as_str()));
        let preset = TransformersPreset::new(&in_file, targets);
        rename_each(candidates, rule, |name| preset.renamed(name));
        let file = BTreeMap::from_iter(candidates.iter().map(|candidate| (candidate.name.as_str(), candidate.entry)));
        let mut ignored = HashSet::new();
        for &name in file.keys() {
            if preset.ignores(name, &file)? {
                ignored.insert(name.to_owned());
            }
        }
        ignore_each(candidates, rule, |candidate| ignored.contains(&candidate.name));
        Ok(Some(preset))
    }

    fn transpose(&mut self, candidates: &mut [Candidate]) {
        for rule in &mut self.report.rules {
            let LoadRule::Transpose(pattern) = &rule.rule else { continue };
            let pattern = PathPattern::new(pattern);
            for candidate in candidates.iter_mut().filter(|candidate| candidate.entry.dims().len() == 2) {
                if !candidate.is_transposed && candidate.matches(&pattern) {
                    candidate.is_transposed = true;
                    rule.transposed.push(candidate.name_in_file.into());
                }
            }
        }
    }

    fn pair_up(&mut self, mut candidates: BTreeMap<String, Candidate<'a>>, targets: &[Named]) {
        for (index, (name, target)) in targets.iter().enumerate() {
            let mut candidate = candidates.remove(name);
            if let Some(wrong) = candidate.take_if(|candidate| candidate.dims() != target.dims()) {
                self.report.mismatched.push(name.clone());
                self.wrong_shapes.push([wrong.dims(), target.dims().into()]);
                self.misshapen.insert(index, wrong);
            }
            self.candidates.push(candidate);
        }
        self.report.unexpected = candidates.into_keys().filter(|name| !is_batch_count(name)).collect();
    }

    /// A tied tensor need not be in the file, if one that holds all of it is.
    fn find_loaded_and_missing(&mut self, targets: &[Named]) {
        let mismatched: HashSet<usize> = self.misshapen.keys().copied().collect();
        let mut loaded = HashSet::new();
        // Tensors with a wrong shape are reported as such, and not as missing too.
        let mut explained = mismatched.clone();
        for tie in ties(targets) {
            let provided = Vec::from_iter(tie.indexes().filter(|&index| self.candidates[index].is_some()));
            let wrong = Vec::from_iter(tie.indexes().filter(|index| mismatched.contains(index)));
            let is_within =
                |wholes: &[usize], part: usize| wholes.iter().any(|&whole| covers(&targets[whole].1, &targets[part].1));
            loaded.extend(tie.indexes().filter(|&index| !mismatched.contains(&index) && is_within(&provided, index)));
            explained.extend(tie.indexes().filter(|&index| is_within(&wrong, index)));
        }
        for (index, (name, _)) in targets.iter().enumerate() {
            if loaded.contains(&index) {
                self.report.loaded.push(name.clone());
            } else if !is_batch_count(name) && !explained.contains(&index) {
                self.report.missing.push(name.clone());
            }
        }
    }

    fn excuse(&mut self, preset: Option<&TransformersPreset>) {
        let LoadReport { missing, rules, .. } = &mut self.report;
        for rule in rules {
            rule.excused = match (&rule.rule, preset) {
                (LoadRule::AllowMissing(pattern), _) => {
                    let pattern = PathPattern::new(pattern);
                    missing.extract_if(.., |name| pattern.matches(name)).collect()
                }
                (LoadRule::Transformers, Some(preset)) => missing.extract_if(.., |name| preset.excuses(name)).collect(),
                _ => continue,
            };
        }
    }
}

fn by_name<'a>(candidates: Vec<Candidate<'a>>, path: &Path) -> Result<BTreeMap<String, Candidate<'a>>> {
    let mut named = BTreeMap::new();
    for candidate in candidates {
        let name = candidate.name_in_file;
        if let Some(Candidate { name_in_file: other, .. }) = named.insert(candidate.name.clone(), candidate) {
            return Err(file_error(path, format_args!("renaming gives {other:?} and {name:?} the same name")));
        }
    }
    Ok(named)
}

/// PyTorch's BatchNorm counts its batches, and candle's doesn't. So either side may lack the count.
fn is_batch_count(name: &str) -> bool {
    name.rsplit('.').next() == Some("num_batches_tracked")
}

fn rename_each(candidates: &mut [Candidate], rule: &mut RuleReport, renamed: impl Fn(&str) -> Option<String>) {
    for candidate in candidates {
        if let Some(name) = renamed(&candidate.name) {
            let old = std::mem::replace(&mut candidate.name, name.clone());
            rule.renamed.push((old, name));
        }
    }
}

fn ignore_each(candidates: &mut Vec<Candidate>, rule: &mut RuleReport, is_ignored: impl Fn(&Candidate) -> bool) {
    rule.ignored.extend(
        candidates.extract_if(.., |candidate| is_ignored(candidate)).map(|candidate| candidate.name_in_file.into()),
    );
}
