//! Pairs a file's tensors with a model's by their names and shapes, under a load's rules. It reads no values.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use candle_core::{Result, Tensor};

use super::entry::Entry;
use super::error::file_error;
use super::load_options::{LoadOptions, LoadRule};
use super::load_report::{LoadReport, RuleReport};
use super::renaming::Renaming;
use super::source::Source;
use super::transformers::Forgiveness;
use crate::config::PathPattern;
use crate::tensor::{Named, covers, ties};

/// One of the file's tensors, as the rules leave it.
pub struct Offer<'a> {
    pub name_in_file: &'a str,
    pub entry: &'a Entry,
    pub is_transposed: bool,
    /// After the renaming so far.
    name: String,
}

impl<'a> Offer<'a> {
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
    /// For each of the model's tensors, the file's of the same name and shape.
    pub offers: Vec<Option<Offer<'a>>>,
    /// For each name in the report's `mismatched`, the shape in the file and that in the model.
    pub wrong_shapes: Vec<[Vec<usize>; 2]>,
    pub report: LoadReport,
    renamings: Vec<Renaming>,
}

impl<'a> Matching<'a> {
    pub fn new(source: &'a Source, targets: &[Named], options: &LoadOptions) -> Result<Self> {
        let rules = options.all_rules().map(RuleReport::new).collect();
        let report = LoadReport { rules, metadata: source.user_metadata(), ..LoadReport::default() };
        let mut matching = Self { offers: Vec::new(), wrong_shapes: Vec::new(), report, renamings: Vec::new() };
        let mut offers = Vec::from_iter(source.entries.iter().map(|(name, entry)| Offer::new(name, entry)));

        matching.rename(&mut offers)?;
        matching.ignore(&mut offers);
        let forgiveness = matching.forgive(&mut offers, targets);
        // The preset has renamed too.
        matching.ignore(&mut offers);
        matching.transpose(&mut offers);

        let misshapen = matching.pair_up(by_name(offers, &source.path)?, targets);
        matching.find_loaded_and_missing(targets, &misshapen);
        matching.excuse(forgiveness.as_ref());
        matching.renamings.extend(forgiveness.and_then(|forgiveness| forgiveness.prefix));
        Ok(matching)
    }

    pub fn fault_count(&self) -> usize {
        self.report.missing.len() + self.report.unexpected.len() + self.report.mismatched.len()
    }

    /// The model's path for that of one of the file's layers, which is renamed as its tensors would be.
    pub fn renamed_layer(&self, path: &str) -> String {
        let renamed = self.renamings.iter().fold(format!("{path}."), |path, rule| rule.apply(&path).unwrap_or(path));
        renamed.trim_end_matches('.').to_owned()
    }

    fn rename(&mut self, offers: &mut [Offer]) -> Result<()> {
        for rule in &mut self.report.rules {
            if let Some(renaming) = Renaming::of(&rule.rule)? {
                rename_each(offers, rule, |name| renaming.apply(name));
                self.renamings.push(renaming);
            }
        }
        Ok(())
    }

    fn ignore(&mut self, offers: &mut Vec<Offer>) {
        for rule in &mut self.report.rules {
            if let LoadRule::Ignore(pattern) = &rule.rule {
                let pattern = PathPattern::new(pattern);
                ignore_each(offers, rule, |offer| offer.matches(&pattern));
            }
        }
    }

    fn forgive<'m>(&mut self, offers: &mut Vec<Offer>, targets: &'m [Named]) -> Option<Forgiveness<'m>> {
        let rule = self.report.rules.iter_mut().find(|rule| rule.rule == LoadRule::Transformers)?;
        let in_model = Vec::from_iter(targets.iter().map(|(name, _)| name.as_str()));
        let in_file = Vec::from_iter(offers.iter().map(|offer| offer.name.as_str()));
        let forgiveness = Forgiveness::new(&in_file, &in_model);
        rename_each(offers, rule, |name| forgiveness.renamed(name));
        ignore_each(offers, rule, |offer| forgiveness.ignores(&offer.name));
        Some(forgiveness)
    }

    fn transpose(&mut self, offers: &mut [Offer]) {
        for rule in &mut self.report.rules {
            let LoadRule::Transpose(pattern) = &rule.rule else { continue };
            let pattern = PathPattern::new(pattern);
            for offer in offers.iter_mut().filter(|offer| offer.entry.dims().len() == 2) {
                if !offer.is_transposed && offer.matches(&pattern) {
                    offer.is_transposed = true;
                    rule.transposed.push(offer.name_in_file.into());
                }
            }
        }
    }

    /// Gives the indexes of the targets that have another shape in the file.
    fn pair_up(&mut self, mut offers: BTreeMap<String, Offer<'a>>, targets: &[Named]) -> HashSet<usize> {
        let mut misshapen = HashSet::new();
        for (index, (name, target)) in targets.iter().enumerate() {
            let mut offer = offers.remove(name);
            if let Some(wrong) = offer.take_if(|offer| offer.dims() != target.dims()) {
                self.report.mismatched.push(name.clone());
                self.wrong_shapes.push([wrong.dims(), target.dims().into()]);
                misshapen.insert(index);
            }
            self.offers.push(offer);
        }
        self.report.unexpected = offers.into_keys().filter(|name| !is_batch_count(name)).collect();
        misshapen
    }

    /// A tied tensor need not be in the file, if one that holds all of it is.
    fn find_loaded_and_missing(&mut self, targets: &[Named], misshapen: &HashSet<usize>) {
        let mut loaded = HashSet::new();
        // A wrong shape is fault enough, so these don't count as missing too.
        let mut explained = misshapen.clone();
        for tie in ties(targets) {
            let offered = Vec::from_iter(tie.indexes().filter(|&index| self.offers[index].is_some()));
            let wrong = Vec::from_iter(tie.indexes().filter(|index| misshapen.contains(index)));
            let is_within =
                |wholes: &[usize], part: usize| wholes.iter().any(|&whole| covers(&targets[whole].1, &targets[part].1));
            loaded.extend(tie.indexes().filter(|&index| !misshapen.contains(&index) && is_within(&offered, index)));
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

    fn excuse(&mut self, forgiveness: Option<&Forgiveness>) {
        let LoadReport { missing, rules, .. } = &mut self.report;
        for rule in rules {
            rule.excused = match (&rule.rule, forgiveness) {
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

fn by_name<'a>(offers: Vec<Offer<'a>>, path: &Path) -> Result<BTreeMap<String, Offer<'a>>> {
    let mut named = BTreeMap::new();
    for offer in offers {
        let name = offer.name_in_file;
        if let Some(Offer { name_in_file: other, .. }) = named.insert(offer.name.clone(), offer) {
            return Err(file_error(path, format_args!("renaming gives {other:?} and {name:?} the same name")));
        }
    }
    Ok(named)
}

/// PyTorch's BatchNorm counts its batches, and candle's doesn't. So either side may lack the count.
fn is_batch_count(name: &str) -> bool {
    name.rsplit('.').next() == Some("num_batches_tracked")
}

fn rename_each(offers: &mut [Offer], rule: &mut RuleReport, renamed: impl Fn(&str) -> Option<String>) {
    for offer in offers {
        if let Some(name) = renamed(&offer.name) {
            let old = std::mem::replace(&mut offer.name, name.clone());
            rule.renamed.push((old, name));
        }
    }
}

fn ignore_each(offers: &mut Vec<Offer>, rule: &mut RuleReport, is_ignored: impl Fn(&Offer) -> bool) {
    rule.ignored.extend(offers.extract_if(.., |offer| is_ignored(offer)).map(|offer| offer.name_in_file.into()));
}
